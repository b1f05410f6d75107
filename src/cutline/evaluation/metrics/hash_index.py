"""Vectorized joins on 64-bit hashes, which compare whole corpora without a Python loop."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

type Keys = NDArray[np.uint64]
type Ints = NDArray[np.int64]
type Floats = NDArray[np.float64]


def hash_words(words: Iterable[str]) -> Keys:
    """A 64-bit key for each word. Keys are the same in every process, so they can be stored."""
    hashes = (hashlib.blake2s(word.encode(errors="replace"), digest_size=8) for word in words)
    return np.frombuffer(b"".join(word_hash.digest() for word_hash in hashes), "<u8")


def combine_keys(keys: Keys, suffixes: NDArray[np.integer[Any]]) -> Keys:
    """Hash each key together with its suffix: the next word's key, or an index."""
    mixed = (keys ^ (keys >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)
    return mixed + suffixes.astype(np.uint64)


def compute_offsets(counts: Ints) -> Ints:
    """The exclusive cumulative sum of `counts`."""
    return np.cumsum(counts) - counts


def expand_ranges(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Concatenate every `range(start, start + count)`. Returns (range index, value) arrays."""
    range_indices = np.repeat(np.arange(len(counts)), counts)
    shifts = (starts - compute_offsets(counts))[range_indices]
    return range_indices, np.arange(len(range_indices)) + shifts


def find_run_starts(values: NDArray[Any]) -> Ints:
    """The index at which each run of equal values starts."""
    return np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]])[: len(values)])


def find_unique(values: NDArray[Any]) -> NDArray[Any]:
    """A sort-based `np.unique`. NumPy's uses a hash table, and is several times slower on keys."""
    ordered = np.sort(values)
    return ordered[find_run_starts(ordered)]


def sum_by_group(groups: Ints, values: NDArray[Any], group_count: int) -> Floats:
    return np.bincount(groups, values, group_count).astype(np.float64)


class HashIndex(NamedTuple):
    """A multimap in CSR layout: sorted `keys[n]` maps to `values[bounds[n] : bounds[n + 1]]`."""

    keys: Keys
    bounds: NDArray[Any]
    values: NDArray[Any]

    @classmethod
    def build(cls, keys: Keys, values: NDArray[Any] | None = None) -> Self:
        """Index `values` by `keys`. Without `values`, each key maps to its indices in `keys`."""
        order = np.argsort(keys)
        keys = keys[order]
        starts = find_run_starts(keys)
        return cls(
            keys[starts], np.append(starts, len(keys)), order if values is None else values[order]
        )

    @property
    def first_values(self) -> NDArray[Any]:
        """One value for each distinct key."""
        return np.asarray(self.values[self.bounds[:-1]])

    def locate_keys(self, queries: Keys) -> tuple[Ints, Ints]:
        """For each query that is present, its index in `queries` and its index in `keys`."""
        # Sorted queries are several times faster to search for, because of CPU cache locality.
        order = np.argsort(queries)[: len(queries) if len(self.keys) else 0]
        sorted_queries = queries[order]
        key_indices = np.minimum(np.searchsorted(self.keys, sorted_queries), len(self.keys) - 1)
        is_present = self.keys[key_indices] == sorted_queries
        return order[is_present], key_indices[is_present]

    def find_values(self, queries: Keys) -> tuple[Ints, NDArray[Any]]:
        """The inner join with `queries`, as (index in `queries`, value) arrays."""
        query_indices, key_indices = self.locate_keys(queries)
        starts = self.bounds[key_indices].astype(np.int64)
        hit_indices, value_indices = expand_ranges(starts, self.bounds[key_indices + 1] - starts)
        return query_indices[hit_indices], self.values[value_indices]
