"""Clustering of embeddings by cosine distance: k-medoids sweeps, silhouettes and the elbow."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cutline.features.similarity import Vectors, normalize_vectors

type Labels = NDArray[np.intp]

CLUSTER_COUNTS = range(3, 51)
MAX_CLUSTERED_VECTORS = 8000
"""With more vectors than this, medoids are fitted on a random sample of this size."""

_BLOCK_ROWS = 4096
_MIN_ELBOW_HEIGHT, _SILHOUETTE_TOLERANCE = 0.01, 0.05
_INSERTION_CANDIDATE_COUNT, _CENTRAL_CANDIDATE_COUNT = 192, 4
_LOSS_BLOCK_ROWS = 16
_DISTANCE_EPSILON = 1e-6


@dataclass(frozen=True)
class Clustering:
    medoids: list[int]
    loss: float
    """The mean distance to the nearest medoid, in the sample."""
    silhouette: float
    """The mean silhouette coefficient, in the sample."""


def compute_silhouettes(vectors: Vectors, groups: Sequence[object] | Labels) -> NDArray[np.float64]:
    """Each unit vector's silhouette coefficient. It is 0 in a singleton group, or with one group.

    The mean cosine to a group is the dot product with the group's mean, so this takes linear time
    where scikit-learn's pairwise distances take quadratic time.
    """
    _, labels, sizes = np.unique(np.asarray(groups), return_inverse=True, return_counts=True)
    silhouettes = np.zeros(len(labels))
    if len(sizes) < 2:
        return silhouettes
    blocks = [slice(start, start + _BLOCK_ROWS) for start in range(0, len(labels), _BLOCK_ROWS)]
    group_ids = np.arange(len(sizes))[:, None]
    group_sums = sum((labels[rows] == group_ids) @ vectors[rows].astype(float) for rows in blocks)
    for rows in blocks:
        block, block_labels = vectors[rows].astype(float), labels[rows]
        cosines, row_indices = block @ np.transpose(group_sums), np.arange(len(block_labels))
        same_group_cosines = cosines[row_indices, block_labels] - np.einsum(
            "ij,ij->i", block, block
        )
        intra_distances = (1 - same_group_cosines / np.maximum(sizes[block_labels] - 1, 1)).clip(0)
        cosines[row_indices, block_labels] = -np.inf
        inter_distances = (1 - (cosines / sizes).max(1)).clip(0)
        scale = np.maximum(intra_distances, inter_distances)
        np.divide(
            inter_distances - intra_distances,
            scale,
            silhouettes[rows],
            where=(sizes[block_labels] > 1) & (scale > 1e-6),
        )
    return silhouettes


def sweep_kmedoids(
    vectors: Vectors, counts: Sequence[int] = CLUSTER_COUNTS
) -> dict[int, Clustering]:
    """k-medoids of unit `vectors`, for each k in `counts` for which enough of them are distinct."""
    rows = sample_indices(len(vectors), MAX_CLUSTERED_VECTORS)
    vectors, clusterings = vectors[rows], {}
    for medoids, distances in itertools.islice(
        _iterate_medoids(vectors), min(max(counts), len(rows) - 1)
    ):
        if len(medoids) in counts:
            silhouette = float(
                compute_silhouettes(vectors, assign_clusters(vectors, medoids)).mean()
            )
            clusterings[len(medoids)] = Clustering(
                rows[medoids].tolist(), float(distances.mean()), silhouette
            )
    return clusterings


def assign_clusters(vectors: Vectors, medoids: Sequence[int]) -> Labels:
    """Each unit vector's cluster label. A medoid is always in its cluster, so none is empty."""
    labels = np.asarray((vectors @ vectors[list(medoids)].T).argmax(1))
    labels[list(medoids)] = np.arange(len(medoids))
    return labels


def find_elbow(curve: dict[int, float]) -> int:
    """The k at which the running maximum of `curve` (k -> silhouette) is furthest above its chord.

    If the curve has no elbow, the smallest k whose silhouette is near the maximum.
    """
    counts, running_maximum = np.array(list(curve)), np.maximum.accumulate(list(curve.values()))
    chord = (
        (running_maximum[-1] - running_maximum[0])
        * (counts - counts[0])
        / max(1, counts[-1] - counts[0])
    )
    heights, is_near_maximum = (
        running_maximum - running_maximum[0] - chord,
        running_maximum >= running_maximum[-1] - _SILHOUETTE_TOLERANCE,
    )
    return int(
        counts[heights.argmax() if heights.max() > _MIN_ELBOW_HEIGHT else is_near_maximum.argmax()]
    )


def compute_mean_silhouette(embeddings: Vectors, groups: Sequence[object] | int) -> float:
    """`groups` is a label for each embedding, or a number of k-medoids clusters to fit."""
    vectors = normalize_vectors(embeddings)
    if isinstance(groups, int):
        return next(
            (clustering.silhouette for clustering in sweep_kmedoids(vectors, [groups]).values()),
            0.0,
        )
    return float(compute_silhouettes(vectors, groups).mean())


def sample_indices(count: int, max_count: int) -> Labels:
    """A sorted random sample of up to `max_count` indices below `count`, with a fixed seed."""
    return np.sort(np.random.default_rng(0).permutation(count)[:max_count])


def _iterate_medoids(vectors: Vectors) -> Iterator[tuple[list[int], Vectors]]:
    """Yield the medoid indices of the unit `vectors` for k = 1, 2, ..., until the loss is 0.

    The second element is each vector's cosine distance to its nearest medoid.

    PAM (Schubert and Rousseeuw, 2021) evaluates swapping every point with every medoid. This
    evaluates only the points whose insertion lowers the loss most, and each cluster's most central.
    """
    distances = vectors @ vectors.T
    np.subtract(1, distances, out=distances).clip(0, out=distances)
    np.fill_diagonal(distances, 0)
    medoids, nearest_distances = list[int](), np.full(len(vectors), 2, np.float32)
    while nearest_distances.max() > _DISTANCE_EPSILON:
        insertion_candidates = _compute_insertion_losses(distances, nearest_distances).argsort()[
            :_INSERTION_CANDIDATE_COUNT
        ]
        medoids = [*medoids, int(insertion_candidates[0])]
        while True:
            candidates = np.union1d(
                insertion_candidates, _find_central_points(vectors, distances, medoids)
            )
            previous_medoids, medoids = medoids, _apply_swaps(distances, medoids, candidates)
            if medoids == previous_medoids:
                break
        nearest_distances = distances[medoids].min(0)
        yield medoids, nearest_distances


def _compute_insertion_losses(distances: Vectors, nearest_distances: Vectors) -> Vectors:
    """For each point, the loss if it were added as a medoid. A block of rows fits the CPU cache."""
    ones = np.ones_like(nearest_distances)
    return np.concatenate(
        [
            np.minimum(distances[start : start + _LOSS_BLOCK_ROWS], nearest_distances) @ ones
            for start in range(0, len(distances), _LOSS_BLOCK_ROWS)
        ]
    )


def _find_central_points(
    vectors: Vectors, distances: Vectors, medoids: list[int]
) -> NDArray[np.intp]:
    membership = _compute_membership(distances[medoids])
    centrality = np.where(membership, membership @ vectors @ vectors.T, -np.inf)
    count = min(_CENTRAL_CANDIDATE_COUNT, len(vectors))
    return np.argpartition(centrality, -count, axis=1)[:, -count:].flatten()


def _apply_swaps(distances: Vectors, medoids: list[int], candidates: NDArray[np.intp]) -> list[int]:
    """Apply the best swap of a candidate for a medoid, until no swap lowers the loss."""
    medoids, candidate_distances = list(medoids), distances[candidates]
    while True:
        medoid_distances = np.vstack([distances[medoids], np.full(len(distances), 2, np.float32)])
        nearest_distances, second_distances = np.partition(medoid_distances, 1, axis=0)[:2]
        inserted_distances = np.minimum(candidate_distances, nearest_distances)
        removal_costs = (
            np.minimum(candidate_distances, second_distances) - inserted_distances
        ) @ _compute_membership(medoid_distances[:-1]).T
        losses = inserted_distances.sum(1, keepdims=True) + removal_costs  # [candidates, medoids]
        candidate_index, medoid_index = np.unravel_index(losses.argmin(), losses.shape)
        if (
            losses[candidate_index, medoid_index]
            >= nearest_distances.sum() * (1 - 1e-5) - _DISTANCE_EPSILON
        ):
            return medoids
        medoids[medoid_index] = int(candidates[candidate_index])


def _compute_membership(medoid_distances: Vectors) -> Vectors:
    """[medoids, points]: 1 where that medoid is the point's nearest."""
    return np.asarray(
        medoid_distances.argmin(0) == np.arange(len(medoid_distances))[:, None], np.float32
    )
