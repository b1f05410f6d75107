"""Batching for a GPU: large batches, merged across threads and halved when memory runs out."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Protocol, runtime_checkable

from cutline.errors import CutlineError, PictureError
from cutline.utils.parallel import map_valid_rows, parallel_map
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import logger

DEVICE_BATCH_SIZES = {"cuda": 256, "mps": 32}
"""Images in a batch, by the type of the device. Each is a power of two."""

_MAX_BATCH_SIZE = max(DEVICE_BATCH_SIZES.values())
_CONCURRENT_BATCHES = 3  # one on the device, while others are collated or turned into text


class DeviceMemoryError(CutlineError):
    def __init__(self, device: str) -> None:
        super().__init__(
            f"The device {device} is out of memory. Stop other programs that use it, or pass "
            f"{format_parameter('device', 'cpu')}."
        )


@runtime_checkable
class DeviceBackend(Protocol):
    """A backend that needs large batches, and that several threads cannot make faster."""

    @property
    def device_batch_size(self) -> int: ...


def get_device_batch_size(device: str) -> int | None:
    """Return None for a CPU."""
    return DEVICE_BATCH_SIZES.get(device.partition(":")[0])


def round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def round_down_to_power_of_two(count: int) -> int:
    return 1 << max(0, count.bit_length() - 1)


def map_device_batches[Row, R](
    rows: Iterable[Row | PictureError],
    process_batch: Callable[[list[Row]], Sequence[R]],
    batch_size: int,
) -> Iterator[R | PictureError]:
    """Keep loading the lazy `rows` while `process_batch` runs, and yield the results in order."""
    batches = itertools.batched(rows, batch_size)
    for results in parallel_map(
        lambda batch: map_valid_rows(batch, process_batch),
        batches,
        _CONCURRENT_BATCHES,
        max_pending=_CONCURRENT_BATCHES,
    ):
        yield from results


class AdaptiveBatchSize:
    """A batch size that is halved, for good, whenever the device runs out of memory."""

    def __init__(self, size: int = _MAX_BATCH_SIZE) -> None:
        self.size = size

    def map[Row, R](
        self, process_batch: Callable[[Sequence[Row]], Iterable[R]], rows: Sequence[Row]
    ) -> list[R]:
        results: list[R] = []
        while batch := rows[len(results) : len(results) + self.size]:
            try:
                results.extend(process_batch(batch))
            except DeviceMemoryError:
                if len(batch) == 1:  # the failure has freed the workspaces, so it may fit now
                    results.extend(process_batch(batch))
                elif (size := round_up_to_power_of_two(len(batch)) // 2) < self.size:
                    self.size = size
                    logger.info("The GPU is out of memory. The batch size is now %d.", size)
        return results


class BatchMerger[Key, Row, R]:
    """Merges the rows of calls that wait at the same time. A lone call does not wait."""

    def __init__(self) -> None:
        self._pending: list[tuple[Key, Sequence[Row], Future[Sequence[R]]]] = []
        self._pending_lock, self._processing_lock = threading.Lock(), threading.Lock()

    def process_rows(
        self, key: Key, rows: Sequence[Row], process_batch: Callable[[list[Row]], Sequence[R]]
    ) -> Sequence[R]:
        """Calls with an equal `key` must have an equivalent `process_batch`."""
        own_future: Future[Sequence[R]] = Future()
        with self._pending_lock:
            self._pending.append((key, rows, own_future))
        with self._processing_lock:
            if not own_future.done():
                self._process_pending(key, process_batch)
        return own_future.result()

    def _process_pending(self, key: Key, process_batch: Callable[[list[Row]], Sequence[R]]) -> None:
        with self._pending_lock:
            calls = [(rows, future) for other, rows, future in self._pending if other == key]
            self._pending = [call for call in self._pending if call[0] != key]
        try:
            results = iter(process_batch([row for rows, _ in calls for row in rows]))
        except BaseException as error:  # each caller raises it
            for _, future in calls:
                future.set_exception(error)
        else:
            for rows, future in calls:
                future.set_result(list(itertools.islice(results, len(rows))))
