"""Image-caption agreement, as the sum of two standardized cosine similarities.

One is zero-shot: the image embedding against the TF-IDF-weighted mean of SigLIP's word
embeddings. The other is a leave-one-out ridge regression from image embeddings to TF-IDF
vectors, which learns the dataset's own vocabulary.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from cutline.auditing.findings import CaptionFit, Finding
from cutline.auditing.tfidf import compute_tfidf_vectors
from cutline.features.encoded_dataset import EncodedDataset
from cutline.features.similarity import Vectors, normalize_vectors
from cutline.features.text_embeddings import TextEmbedder

MAD_TO_STD = 1.4826
"""The ratio of a normal distribution's standard deviation to its median absolute deviation."""

_MIN_IMAGE_COUNT = 20
_VOCABULARY_SIZE = 1800
_RIDGE_PENALTY = 1.0
_BATCH_SIZE = 512
_MIN_MISMATCH_Z_SCORE = 2.5
_MAX_MISMATCH_NULL_QUANTILE = 0.9


def check_caption_fit(
    encoded: EncodedDataset, embedder: TextEmbedder
) -> tuple[list[CaptionFit], list[Finding]]:
    """Return each caption's score, and a finding for each mismatch, worst first."""
    encoded = encoded.select([i for i, sample in enumerate(encoded.samples) if sample.captions])
    if len(samples := encoded.samples) < _MIN_IMAGE_COUNT:
        return [], []
    scores, is_mismatch = score_captions(
        encoded.features.stack_pooled_tokens(),
        [sample.captions for sample in samples],
        embedder.embed_words,
    )
    pairs = ((sample.name, caption) for sample in samples for caption in sample.captions)
    fits = [
        CaptionFit(*pair, None if math.isnan(score) else round(score, 3))
        for pair, score in zip(pairs, scores.tolist(), strict=True)
    ]
    return fits, [
        Finding("caption_mismatch", fit.file_name, f"its fit is {fit.fit:.1f}", caption=fit.caption)
        for fit in (fits[index] for index in np.argsort(scores) if is_mismatch[index])
    ]


def score_captions(
    image_embeddings: Vectors,
    captions: Sequence[Sequence[str]],
    embed_words: Callable[[Sequence[str]], Vectors],
) -> tuple[Vectors, NDArray[np.bool_]]:
    """Return a score and a mismatch flag for each of the flattened `captions`.

    A score is a z-score against the null distribution of captions paired with random images. It
    is NaN for a caption with no word in the vocabulary. A mismatch is far below the dataset's
    median score and within the null distribution.
    """
    tfidf = compute_tfidf_vectors(itertools.chain.from_iterable(captions))
    word_counts = Counter(itertools.chain.from_iterable(tfidf))
    if not (vocabulary := [word for word, _ in word_counts.most_common(_VOCABULARY_SIZE)]):
        return np.full(len(tfidf), np.nan, np.float32), np.zeros(len(tfidf), bool)
    word_ids = {word: index for index, word in enumerate(vocabulary)}
    word_embeddings = embed_words(vocabulary)
    word_embeddings -= word_embeddings.mean(0)
    image_embeddings = normalize_vectors(image_embeddings)
    image_embeddings -= image_embeddings.mean(0)
    offsets = np.cumsum([0, *map(len, captions)])
    order = np.random.default_rng(0).permutation(len(captions))

    def iterate_batches() -> Iterator[tuple[Vectors, NDArray[np.int64], list[int], Vectors]]:
        """Yield image embeddings, caption counts, caption ids and [captions, words] TF-IDF."""
        for batch in np.array_split(order, len(order) // _BATCH_SIZE + 1):
            ids = [index for image in batch for index in range(offsets[image], offsets[image + 1])]
            rows = np.zeros((len(ids), len(vocabulary)), np.float32)
            for row, vector in zip(rows, (tfidf[index] for index in ids), strict=True):
                words = [word for word in vector if word in word_ids]
                row[[word_ids[word] for word in words]] = [vector[word] for word in words]
            yield image_embeddings[batch], np.diff(offsets)[batch], ids, normalize_vectors(rows)

    # Fit the regression by its normal equations. An image's target is its captions' mean.
    hidden_size = image_embeddings.shape[1]
    cross_moments = np.zeros((hidden_size, len(vocabulary)), np.float32)
    mean_target = np.zeros(len(vocabulary), np.float32)
    for images, counts, _, rows in iterate_batches():
        targets = _average_by_image(rows, counts)
        cross_moments += images.T @ targets
        mean_target += targets.sum(0) / len(image_embeddings)
    inverse_gram = np.linalg.inv(
        image_embeddings.T @ image_embeddings
        + _RIDGE_PENALTY * np.eye(hidden_size, dtype=np.float32)
    )
    weights = inverse_gram @ cross_moments
    mean_direction = normalize_vectors(mean_target @ word_embeddings)

    # Each is [2 methods, captions]. The null pairs a caption with the next image of its batch.
    cosines, null_cosines = np.full((2, 2, len(tfidf)), np.nan, np.float32)
    for images, counts, ids, rows in iterate_batches():
        leverage = ((images @ inverse_gram) * images).sum(1, keepdims=True)
        predictions = images @ weights - leverage * (_average_by_image(rows, counts) - mean_target)
        texts = normalize_vectors(rows @ word_embeddings)
        texts -= mean_direction * (texts @ mean_direction).mean()
        methods = (
            (normalize_vectors(images), normalize_vectors(texts)),
            (normalize_vectors(predictions), normalize_vectors(rows - mean_target)),
        )
        own_images = np.repeat(np.arange(len(images)), counts)
        for output, paired in ((cosines, own_images), (null_cosines, own_images + 1)):
            values = [(left[paired % len(images)] * right).sum(1) for left, right in methods]
            output[:, ids] = np.where(rows.any(1), values, np.nan)

    null_stds = np.nanstd(null_cosines, axis=1, keepdims=True) + 1e-6
    scores, null_scores = (cosines / null_stds).sum(0), (null_cosines / null_stds).sum(0)
    median = np.nanmedian(scores)
    robust_std = MAD_TO_STD * np.nanmedian(np.abs(scores - median))
    threshold = min(
        median - _MIN_MISMATCH_Z_SCORE * robust_std,
        np.nanquantile(null_scores, _MAX_MISMATCH_NULL_QUANTILE),
    )
    z_scores = (scores - np.nanmean(null_scores)) / (np.nanstd(null_scores) + 1e-6)
    return z_scores, scores < threshold - 1e-3


def _average_by_image(rows: Vectors, counts: NDArray[np.int64]) -> Vectors:
    """Map [captions, words] to [images, words], given each image's caption count."""
    sums = np.add.reduceat(rows, np.cumsum(counts) - counts)
    return np.asarray(sums / counts[:, None], np.float32)
