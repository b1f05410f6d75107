"""Captions as hashed TF-IDF vectors, whose dot products approximate CIDEr."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from cutline.features.similarity import Vectors, normalize_vectors
from cutline.tokenization.placeholders import split_template_words

# Stored sketches depend on these.
_SKETCH_SIZE = 2048
_PLACEHOLDER_WEIGHT = 2.0  # a placeholder is in every caption, but the value that fills it is not

_BUCKETS_PER_NGRAM, _MAX_BUCKET_COUNT = 8, 2**21


@dataclass(frozen=True)
class NgramSketcher:
    weights: NDArray[np.float16]
    """The inverse document frequency of the n-grams in each hash bucket."""
    max_order: int = 4

    @classmethod
    def fit(cls, documents: Sequence[Sequence[str]], max_order: int = 4) -> Self:
        """A document is the captions of one image."""
        hashes = np.concatenate(
            [np.unique(_hash_ngrams(captions, max_order)[:, 0]) for captions in documents]
        )
        bucket_count = min(_BUCKETS_PER_NGRAM * len(hashes) + 1, _MAX_BUCKET_COUNT - 1)
        counts = np.bincount(hashes % bucket_count, minlength=bucket_count)
        return cls(
            np.log(len(documents) / counts.clip(1, len(documents)) + 0.01).astype(np.float16),
            max_order,
        )

    def sketch_captions(self, captions: Sequence[str]) -> Vectors:
        """Return a unit vector for each caption, in which each n-gram order counts equally."""
        hashes, placeholder_counts, orders, rows = _hash_ngrams(captions, self.max_order).T
        weights = np.maximum(
            self.weights[hashes % len(self.weights)], _PLACEHOLDER_WEIGHT * placeholder_counts
        )
        groups = rows * self.max_order + orders
        weights /= np.sqrt(np.bincount(groups, weights**2))[groups]
        quotients, buckets = np.divmod(hashes, _SKETCH_SIZE)
        sketches = np.zeros((len(captions), _SKETCH_SIZE), np.float32)
        np.add.at(sketches, (rows, buckets), np.where(quotients % 2, -weights, weights))
        return normalize_vectors(sketches)


def _hash_ngrams(captions: Sequence[str], max_order: int) -> NDArray[np.int64]:
    """Return [distinct n-grams, 4]: hash, placeholder count, order from 0, and caption index."""
    entries = [
        (zlib.crc32(ngram.encode(errors="replace")), ngram.count("{"), order, index)
        for index, words in enumerate(map(split_template_words, captions))
        for order in range(max_order)
        for ngram in dict.fromkeys(
            " ".join(words[start : start + order + 1]) for start in range(len(words) - order)
        )
    ]
    return np.array(entries, np.int64).reshape(-1, 4)
