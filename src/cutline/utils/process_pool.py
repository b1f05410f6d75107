"""Image decoding in worker processes, on machines with more cores than threads can use.

Pillow holds the GIL for a part of each image, so more than about four threads add no throughput.
Unlike `multiprocessing`, loky does not run the user's script again in each worker.
"""

import itertools
import os
import signal
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Any

import numpy as np

from cutline.errors import CutlineError, PictureError
from cutline.utils.parallel import catch_image_errors, count_cpu_cores, parallel_map

_MIN_CORES, _MAX_WORKERS, _MIN_INPUTS = 6, 16, 512
_BATCH_SIZE = 16
_IDLE_TIMEOUT_SECONDS = 60
_SINGLE_THREAD_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def can_use_processes(input_count: int) -> bool:
    """Whether workers would save more time than they take to start."""
    return input_count >= _MIN_INPUTS and count_cpu_cores() >= _MIN_CORES


def map_image_files[T, R](
    function: Callable[[T], R], inputs: Iterable[T], input_count: int
) -> Iterator[R | PictureError]:
    """Like `parallel_map`, but in processes if that is faster. A `PictureError` is yielded.

    `function` must be importable, or a partial of such a function. Its arrays must have one shape.
    Only paths and tuples are sent to a worker: an image in memory is processed on a thread.
    """
    if not can_use_processes(input_count):
        yield from parallel_map(catch_image_errors(function), inputs)
        return
    import loky

    worker_count = min(count_cpu_cores(), _MAX_WORKERS)
    executor = loky.get_reusable_executor(
        worker_count,
        timeout=_IDLE_TIMEOUT_SECONDS,
        initializer=signal.signal,  # Ctrl-C is for the main process to handle
        initargs=(signal.SIGINT, signal.SIG_IGN),
        env=_SINGLE_THREAD_ENVIRONMENT,
    )
    with tempfile.TemporaryDirectory(prefix="cutline-", ignore_cleanup_errors=True) as directory:

        def process_batch(batch: Sequence[T]) -> list[Any]:
            if not all(isinstance(value, str | Path | tuple) for value in batch):
                return list(map(catch_image_errors(function), batch))
            path = Path(directory, f"{uuid.uuid4().hex}.npy")
            try:
                results = executor.submit(_run_batch, function, batch, os.getcwd(), path).result()
            except BrokenExecutor:
                raise CutlineError(
                    "A process that was decoding images was killed. Memory may have run out."
                ) from None
            arrays = iter(np.load(path))
            path.unlink()
            return [next(arrays) if result is None else result for result in results]

        batches = itertools.batched(inputs, _BATCH_SIZE)
        for results in parallel_map(
            process_batch, batches, 2 * worker_count, max_pending=2 * worker_count
        ):
            yield from results


def _run_batch(
    function: Callable[[Any], Any], batch: Sequence[Any], working_directory: str, array_path: Path
) -> list[Any]:
    """Return the results, with None for each array.

    The arrays go through a file: a pipe is read in small pieces, each of which waits for the GIL.
    """
    os.chdir(working_directory)  # a worker outlives the call that started it
    results = list(map(catch_image_errors(function), batch))
    np.save(array_path, [result for result in results if isinstance(result, np.ndarray)])
    return [None if isinstance(result, np.ndarray) else result for result in results]
