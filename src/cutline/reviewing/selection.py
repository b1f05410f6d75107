"""Selects the images whose captions teach a model most about the rest of a collection."""

from collections.abc import Sequence

import numpy as np

from cutline.features.similarity import Vectors, normalize_vectors


def select_representatives(
    embeddings: Vectors, captioned_indices: Sequence[int], count: int
) -> list[int]:
    """Return up to `count` indices of other images, most useful first.

    This is greedy facility location: each image adds the most to the sum, over all images, of the
    similarity to the nearest captioned one. So it spreads over the clusters, and avoids outliers.
    """
    vectors = normalize_vectors(embeddings - embeddings.mean(0))
    similarities = vectors @ vectors.T
    coverage = similarities[list(captioned_indices)].max(0, initial=-1)
    is_taken = np.isin(np.arange(len(vectors)), captioned_indices)
    selected = []
    for _ in range(min(count, int((~is_taken).sum()))):
        totals = np.maximum(similarities, coverage).sum(1)
        selected.append(index := int(np.where(is_taken, -np.inf, totals).argmax()))
        coverage, is_taken[index] = np.maximum(coverage, similarities[index]), True
    return selected
