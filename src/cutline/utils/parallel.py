"""Thread-based parallelism. Pillow, hashlib and ONNX Runtime all release the GIL."""

import contextlib
import functools
import itertools
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from cutline.errors import PictureError

MAX_BATCH_SIZE = 16

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CPU_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
"""The files that hold a quota and its period, in cgroup v2 and v1."""

_max_cpu_cores = sys.maxsize


def set_max_cpu_cores(core_count: int) -> None:
    """Limit `count_cpu_cores` in a worker process that shares its machine with others."""
    global _max_cpu_cores
    _max_cpu_cores = core_count


def count_cpu_cores() -> int:
    """Count the cores that this process may use, given its affinity and its container's quota."""
    return min(_count_available_cores(), _max_cpu_cores)


@functools.cache
def _count_available_cores() -> int:
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for names in _CPU_QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such cgroup, or a quota of "max"
            content = " ".join((_CGROUP_ROOT / name).read_text() for name in names)
            quota, period = map(int, content.split())
            if quota > 0 and period > 0:
                return min(core_count, math.ceil(quota / period))
    return core_count


def parallel_map[T, R](
    function: Callable[[T], R],
    inputs: Iterable[T],
    worker_count: int | None = None,
    on_exit: Callable[[], None] = lambda: None,
    max_pending: int | None = None,
) -> Iterator[R]:
    """Like `map`, on threads, with a bounded read-ahead so that memory use is constant.

    `Executor.map` consumes all of its input at once, and has `buffersize` only from Python 3.14.
    `on_exit` is called before the running calls are waited for, so that it can cancel them.
    `max_pending` is the read-ahead, which defaults to four inputs for each worker.
    """
    worker_count = worker_count or count_cpu_cores()
    pool = ThreadPoolExecutor(worker_count)
    pending: deque[Future[R]] = deque()
    try:
        for argument in inputs:
            pending.append(pool.submit(function, argument))
            if len(pending) > (max_pending or 4 * worker_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        on_exit()
        pool.shutdown()


def parallel_map_batches[T, R](
    inputs: Iterable[T], input_count: int, process_batch: Callable[[list[T], int], Sequence[R]]
) -> Iterator[R]:
    """Call `process_batch(batch, thread_count)` on threads, and yield the results in order.

    Each worker takes its batch through every stage, so no core waits for another. With fewer inputs
    than cores, `thread_count` gives each batch several cores.
    """
    worker_count = max(1, min(count_cpu_cores(), input_count))
    thread_count = count_cpu_cores() // worker_count
    batch_size = max(1, min(MAX_BATCH_SIZE, input_count // (4 * worker_count)))
    for results in parallel_map(
        lambda batch: process_batch(list(batch), thread_count),
        itertools.batched(inputs, batch_size),
        worker_count,
    ):
        yield from results


def catch_image_errors[T, R](function: Callable[[T], R]) -> Callable[[T], R | PictureError]:
    """Wrap `function` to return a PictureError instead of raising it."""

    def call_and_catch(argument: T) -> R | PictureError:
        try:
            return function(argument)
        except PictureError as error:
            return PictureError(error.name, error.reason)  # the traceback would retain the pixels

    return call_and_catch


def map_valid_rows[T, R](
    rows: Sequence[T | PictureError], process_batch: Callable[[list[T]], Sequence[R]]
) -> list[R | PictureError]:
    """Process the rows that are not errors as one batch. The errors keep their positions."""
    valid_rows = [row for row in rows if not isinstance(row, PictureError)]
    results = iter(process_batch(valid_rows) if valid_rows else ())
    return [row if isinstance(row, PictureError) else next(results) for row in rows]
