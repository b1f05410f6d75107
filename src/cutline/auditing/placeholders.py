"""Detection of placeholder images, such as card backs, from the captions that they repeat under."""

import itertools
import random
from collections.abc import Sequence

import numpy as np

from cutline.auditing.tfidf import compute_cosine, compute_tfidf_vectors

_MIN_GROUP_SIZE = 3
_MIN_CAPTIONS_PER_FILE = 8
_MAX_COMPARED_CAPTIONS = 32
_BASELINE_PAIR_COUNT = 2000
_MIN_SIMILARITY_MARGIN = 0.1
_MAX_PLACEHOLDERS, _MAX_PLACEHOLDER_FRACTION = 3, 0.01


def find_placeholder_groups(
    copy_groups: Sequence[Sequence[int]], captions: Sequence[Sequence[str]]
) -> list[list[int]]:
    """Return the repeated images whose captions are no more similar than a random pair's.

    A candidate is one of `copy_groups`, or a single file with far more captions than the median.
    A placeholder is rare: if many images repeat like this, the dataset reuses its images, and
    only one that repeats far more often than the rest is a placeholder.
    """
    min_caption_count = max(_MIN_CAPTIONS_PER_FILE, 4 * np.median(list(map(len, captions))))
    texts = list(map(" ".join, captions))
    # Each candidate is its image indices and its indices in `texts`.
    candidates: list[tuple[list[int], Sequence[int]]] = [
        (list(group), group) for group in copy_groups if len(group) >= _MIN_GROUP_SIZE
    ]
    for index, image_captions in enumerate(captions):
        if len(image_captions) >= min_caption_count:
            candidates.append(([index], range(len(texts), len(texts) + len(image_captions))))
            texts += image_captions
    vectors = compute_tfidf_vectors(texts) if candidates else []
    if len(non_empty := list(filter(None, vectors))) < _MIN_GROUP_SIZE:
        return []
    rng = random.Random(0)
    baseline = np.array(
        [compute_cosine(*rng.sample(non_empty, 2)) for _ in range(_BASELINE_PAIR_COUNT)]
    )
    placeholders = []
    for group, text_indices in candidates:
        members = [vectors[index] for index in text_indices if vectors[index]]
        if len(members) >= _MIN_GROUP_SIZE:
            members = rng.sample(members, min(len(members), _MAX_COMPARED_CAPTIONS))
            cosines = list(itertools.starmap(compute_cosine, itertools.combinations(members, 2)))
            margin = max(_MIN_SIMILARITY_MARGIN, 2 * baseline.std() / len(cosines) ** 0.5)
            if np.mean(cosines) < min(baseline.mean() + margin, 0.5):
                placeholders.append((group, len(text_indices)))
    image_count = len(captions) - sum(len(group) - 1 for group in copy_groups)
    max_count = max(_MAX_PLACEHOLDERS, _MAX_PLACEHOLDER_FRACTION * image_count)
    are_common = len(placeholders) > min(max_count, image_count / 2)
    min_row_count = 4 * np.median([count for _, count in placeholders]) if are_common else 0
    return [group for group, row_count in placeholders if row_count >= min_row_count]
