"""Detection of copies of held-out images, so that no model is fitted on them."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cutline.data.dataset import TRAIN, VALIDATION, Sample, SkippedSample
from cutline.errors import PictureError
from cutline.features.duplicates.detection import ImageComparer, ImageMatches
from cutline.features.image_statistics import (
    ImageStatistics,
    get_statistics_rows,
    stack_statistics_rows,
)
from cutline.features.similarity import normalize_vectors

_SPLIT_RANKS = {None: 0, TRAIN: 0, VALIDATION: 1}
_TEST_RANK = 2  # also the rank of a split with a custom name
_MIN_COSINE = 0.75
_COMPARED_COUNT = 3
_SHORTLIST_COUNT = 32


def find_leaked_copies(hashed_samples: Sequence[tuple[Sample, str]]) -> dict[int, SkippedSample]:
    """Return the samples to exclude, by index in `hashed_samples`. No encoder runs.

    Those are training copies of any held-out image, and validation copies of a test image.
    """
    ranks = np.array([_SPLIT_RANKS.get(sample.split, _TEST_RANK) for sample, _ in hashed_samples])
    if len(set(ranks.tolist())) < 2:
        return {}
    rows = get_statistics_rows(hashed_samples)
    samples = [sample for sample, _ in hashed_samples]
    readable = [index for index, row in enumerate(rows) if not isinstance(row, PictureError)]

    def select_images(indices: list[int]) -> tuple[list[tuple[Sample, str]], ImageStatistics]:
        statistics = stack_statistics_rows([rows[index] for index in indices])
        return [hashed_samples[index] for index in indices], statistics

    positions = _find_candidates(*select_images(readable), ranks[readable]) if readable else []
    if not (candidates := [readable[position] for position in positions]):
        return {}
    constant_embeddings = np.ones((len(candidates), 1), np.float32)
    leaks: dict[int, SkippedSample] = {}
    for positions in ImageMatches(*select_images(candidates), constant_embeddings).copy_groups:
        group = [candidates[position] for position in positions]
        original = max(group, key=lambda index: ranks[index])
        detail = f"it is a copy of {samples[original].name} in the {samples[original].split} split"
        leaks |= {
            index: SkippedSample("leak", samples[index].name, detail)
            for index in group
            if ranks[index] < ranks[original]
        }
    return dict(sorted(leaks.items()))


def _find_candidates(
    hashed_samples: Sequence[tuple[Sample, str]],
    statistics: ImageStatistics,
    ranks: NDArray[np.int64],
) -> list[int]:
    """Return the images with a look-alike in a higher-ranked split, and their neighbors there."""
    hashes = [content_hash for _, content_hash in hashed_samples]
    rank_counts = Counter(content_hash for content_hash, _ in set(zip(hashes, ranks, strict=True)))
    candidates = {index for index, key in enumerate(hashes) if rank_counts[key] > 1}
    # A tenth of the mean stays, so that nearly equal thumbnails keep a common direction.
    thumbnails = statistics.thumbnails - statistics.thumbnails.mean(1, keepdims=True) / 2
    vectors = normalize_vectors(np.asarray(thumbnails - 0.9 * thumbnails.mean(0)))
    shortlists: dict[int, list[int]] = {}
    for rank in np.unique(ranks)[:-1]:
        held_out = np.flatnonzero(ranks > rank)
        held_out_vectors = vectors[held_out]
        for batch in itertools.batched(np.flatnonzero(ranks == rank).tolist(), 256):
            for index, cosines in zip(
                batch, vectors[list(batch)] @ held_out_vectors.T, strict=True
            ):
                neighbors = np.flatnonzero(cosines >= _MIN_COSINE)
                order = np.argsort(-cosines[neighbors])[:_SHORTLIST_COUNT]
                shortlists[index] = held_out[neighbors[order]].tolist()
    comparer = ImageComparer([sample.path for sample, _ in hashed_samples], statistics.sizes)
    pairs = [
        (index, other) for index in shortlists for other in shortlists[index][:_COMPARED_COUNT]
    ]
    for index, _ in comparer.select_look_alikes(pairs):
        candidates.update([index, *shortlists[index]])
    return sorted(candidates)
