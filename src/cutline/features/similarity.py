"""Nearest neighbors by cosine similarity, in blocks, so that no n by n matrix is held."""

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]

_BLOCK_SIZE = 2048


def normalize_vectors(vectors: Vectors) -> Vectors:
    """Scale the last axis to unit L2 norm. A zero vector stays zero."""
    norms = np.sqrt(np.einsum("...i,...i->...", vectors, vectors))[..., None]
    return np.asarray(vectors / np.maximum(norms, 1e-12), np.float32)


def find_nearest_pairs(vectors: Vectors, neighbor_count: int) -> tuple[NDArray[np.int64], Vectors]:
    """Return the edges of the k-nearest-neighbor graph of unit `vectors`, and their cosines.

    The edges are [pairs, 2]. Each appears once, with the lower index first.
    """
    cosines = np.full((len(vectors), neighbor_count), -1.5, np.float32)
    neighbors = np.full((len(vectors), neighbor_count), -1)

    def merge_block(row_start: int, column_start: int, block: Vectors) -> None:
        thresholds = cosines[row_start : row_start + len(block)].min(1)
        improved = np.flatnonzero(block.max(1) > thresholds)
        rows = row_start + improved
        candidates = np.concatenate([cosines[rows], block[improved]], axis=1)
        top = np.argpartition(candidates, -neighbor_count, axis=1)[:, -neighbor_count:]
        previous = np.take_along_axis(neighbors[rows], np.minimum(top, neighbor_count - 1), 1)
        neighbors[rows] = np.where(
            top < neighbor_count, previous, column_start + top - neighbor_count
        )
        cosines[rows] = np.take_along_axis(candidates, top, 1)

    for first in range(0, len(vectors), _BLOCK_SIZE):
        for second in range(first, len(vectors), _BLOCK_SIZE):
            block = vectors[first : first + _BLOCK_SIZE] @ vectors[second : second + _BLOCK_SIZE].T
            if first == second:
                np.fill_diagonal(block, -2)
            else:
                merge_block(second, first, block.T)
            merge_block(first, second, block)
    rows, columns = np.nonzero(neighbors >= 0)
    pairs, unique_indices = np.unique(
        np.sort(np.stack([rows, neighbors[rows, columns]], axis=1)), axis=0, return_index=True
    )
    return pairs, cosines[rows[unique_indices], columns[unique_indices]]
