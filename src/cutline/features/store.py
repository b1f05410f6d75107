"""The on-disk feature store: append-only segments, each written by one process.

A segment is a directory with two files. `rows` holds the concatenated rows. `keys` holds each
row's key and checksum, and is written after the row, so a killed process leaves no partial entry.
"""

import contextlib
import math
import os
import uuid
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutline.utils.cache_directory import get_cache_path, list_cache_roots

_MAX_SEGMENT_BYTES = 256_000_000
_INDEX_ENTRY = np.dtype([("key", "S32"), ("checksum", "<u4")])
_LENGTH_PREFIX_BYTES = 4


@dataclass(frozen=True, eq=False)
class FeatureRows:
    """One row per image, read from the memory-mapped store on access."""

    rows: Sequence[NDArray[Any]]

    def __len__(self) -> int:
        return len(self.rows)

    def stack(self, indices: Iterable[int]) -> NDArray[Any]:
        return np.stack([self.rows[index] for index in indices])

    def select(self, indices: Iterable[int]) -> "FeatureRows":
        return FeatureRows([self.rows[index] for index in indices])

    def stack_pooled_tokens(self) -> NDArray[np.float32]:
        """Return [images, channels]: each image's first token, its pooled embedding."""
        return np.array([row[0] for row in self.rows], np.float32)


class FeatureStore:
    """Rows of one shape in one `namespace`, keyed by a 32-character hash."""

    def __init__(self, namespace: str, shape: tuple[int, ...], dtype: str = "<f2") -> None:
        self._namespace = namespace
        self._shape = shape
        self._dtype = np.dtype(dtype)
        self._segment: Path | None = None
        self._segment_bytes = 0

    def find_rows(self, keys: Iterable[str]) -> dict[str, NDArray[Any]]:
        """Return the stored rows of `keys`. A corrupt row counts as missing."""
        requested_keys = set(keys)
        rows: dict[str, NDArray[Any]] = {}
        pattern = f"features/{self._namespace}-*"
        for segment in sorted(path for root in list_cache_roots() for path in root.glob(pattern)):
            with contextlib.suppress(FileNotFoundError):  # another process removed the segment
                for key, row in self._read_segment(segment, requested_keys):
                    if key not in rows or row.size > rows[key].size:
                        rows[key] = row
        return rows

    def add_row(self, key: str, row: NDArray[Any]) -> None:
        if (
            self._segment is None
            or self._segment_bytes >= _MAX_SEGMENT_BYTES
            or not self._segment.exists()
        ):
            self._segment = get_cache_path("features", f"{self._namespace}-{uuid.uuid4().hex[:12]}")
            self._segment.mkdir()
            self._segment_bytes = 0
        content = row.astype(self._dtype).reshape(self._shape).tobytes()
        entry = np.array([(key, zlib.crc32(key.encode() + content))], _INDEX_ENTRY)
        for name, data in (("rows", self._frame_row(content)), ("keys", entry.tobytes())):
            with (self._segment / name).open("ab") as file:
                file.write(data)
        self._segment_bytes += len(content)

    def _frame_row(self, content: bytes) -> bytes:
        return content

    def _split_rows(self, content: NDArray[np.uint8]) -> Sequence[NDArray[Any]] | NDArray[Any]:
        """Return the complete rows in the bytes of a `rows` file."""
        row_bytes = math.prod(self._shape) * self._dtype.itemsize
        return (
            content[: len(content) // row_bytes * row_bytes]
            .view(self._dtype)
            .reshape(-1, *self._shape)
        )

    def _read_segment(self, segment: Path, keys: set[str]) -> list[tuple[str, NDArray[Any]]]:
        content = (segment / "keys").read_bytes()
        entries: list[Any] = np.frombuffer(
            content, _INDEX_ENTRY, len(content) // _INDEX_ENTRY.itemsize
        ).tolist()
        hits = [
            (index, key, checksum)
            for index, (key, checksum) in enumerate(entries)
            if key.decode("latin-1") in keys
        ]
        if not hits or not (segment / "rows").stat().st_size:
            return []
        with contextlib.suppress(OSError):  # the cache is read-only
            os.utime(segment)  # eviction is least recently used first
        rows = self._split_rows(_map_file(segment / "rows"))
        return [
            (key.decode(), rows[index])
            for index, key, checksum in hits
            if index < len(rows) and zlib.crc32(rows[index].data, zlib.crc32(key)) == checksum
        ]


class BytesStore(FeatureStore):
    """Length-prefixed byte rows. If a key has several rows, `find_rows` returns the longest."""

    def __init__(self, namespace: str) -> None:
        super().__init__(namespace, (-1,), "u1")

    def _frame_row(self, content: bytes) -> bytes:
        return len(content).to_bytes(_LENGTH_PREFIX_BYTES) + content

    def _split_rows(self, content: NDArray[np.uint8]) -> list[NDArray[Any]]:
        rows, end = [], 0
        while (start := end + _LENGTH_PREFIX_BYTES) <= len(content):
            end = start + int.from_bytes(content[end:start].data)
            rows.append(content[start:end])
        return rows


def _map_file(path: Path) -> NDArray[np.uint8]:
    """Unlike `np.memmap`, Arrow's mapping outlives its file descriptor, so none stays open."""
    import pyarrow

    with pyarrow.memory_map(os.fspath(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8)
