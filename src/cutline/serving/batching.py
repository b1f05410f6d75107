"""Dynamic batching of concurrent caption requests."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from cutline.errors import PictureError
from cutline.inference.model import Caption
from cutline.utils.parallel import MAX_BATCH_SIZE, count_cpu_cores


class Batcher[Request]:
    """One worker thread per core. Each takes an equal part of the queue, without delay."""

    def __init__(
        self, caption_batch: Callable[[Sequence[Request], int], Sequence[Caption | PictureError]]
    ) -> None:
        """`caption_batch` takes requests and a thread count."""
        self._caption_batch, self._active_count, self._is_open = caption_batch, 0, True
        self._pending: deque[tuple[Request, Future[Caption]]] = deque()
        self._condition = threading.Condition()
        self._workers = [
            threading.Thread(target=self._run_worker, daemon=True) for _ in range(count_cpu_cores())
        ]
        for worker in self._workers:
            worker.start()

    def submit(self, request: Request) -> Future[Caption]:
        future: Future[Caption] = Future()
        with self._condition:
            self._pending.append((request, future))
            self._condition.notify()
        return future

    def close(self) -> None:
        """Finish the pending requests, and stop the workers."""
        with self._condition:
            self._is_open = False
            self._condition.notify_all()
        for worker in self._workers:
            worker.join()

    def _run_worker(self) -> None:
        while self._process_batch():
            pass

    def _process_batch(self) -> bool:
        """Return False once closed and drained. Returning frees the images of the batch."""
        with self._condition:
            self._condition.wait_for(lambda: self._pending or not self._is_open)
            if not self._pending:
                return False
            is_only_request = len(self._pending) == 1 and not self._active_count
            batch_size = min(MAX_BATCH_SIZE, math.ceil(len(self._pending) / len(self._workers)))
            batch = [self._pending.popleft() for _ in range(batch_size)]
            self._active_count += 1
        batch = [request for request in batch if request[1].set_running_or_notify_cancel()]
        try:
            results: Sequence[Caption | Exception] = self._caption_batch(
                [request for request, _ in batch], count_cpu_cores() if is_only_request else 1
            )
        except Exception as error:  # the worker must survive, and each request must get the error
            results = [error] * len(batch)
        with self._condition:
            self._active_count -= 1
        for (_, future), result in zip(batch, results, strict=True):
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
        return True
