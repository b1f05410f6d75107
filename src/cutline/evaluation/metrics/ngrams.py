"""Vectorized n-gram extraction, and the metrics that count n-grams: BLEU and CIDEr-D."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from cutline.evaluation.metrics.hash_index import (
    Floats,
    HashIndex,
    Ints,
    Keys,
    combine_keys,
    compute_offsets,
    expand_ranges,
    hash_words,
    sum_by_group,
)

MAX_NGRAM_ORDER = 4

_LENGTH_PENALTY_SIGMA = 6.0
# pycocoevalcap's guards against division by zero. They determine how captions that score 0 rank.
_NUMERATOR_EPSILON, _DENOMINATOR_EPSILON = 1e-15, 1e-9


@dataclass(frozen=True)
class Ngrams:
    """Occurrences of n-grams. `starts` index the concatenated tokens of all sentences."""

    keys: Keys
    starts: Ints
    lengths: Ints

    def __getitem__(self, indices: Ints) -> "Ngrams":
        return Ngrams(self.keys[indices], self.starts[indices], self.lengths[indices])


class Sentences:
    """`token_ids`, `sentence_indices` and `positions` have one entry for each token."""

    def __init__(self, lines: Sequence[str]) -> None:
        token_lists = [line.split() for line in lines]
        tokens = list(itertools.chain.from_iterable(token_lists))
        self.vocabulary = list(dict.fromkeys(tokens))
        self.vocabulary_keys = hash_words(self.vocabulary)
        token_to_id = dict(zip(self.vocabulary, itertools.count()))
        self.token_ids = np.fromiter(map(token_to_id.__getitem__, tokens), np.int64, len(tokens))
        self.lengths = np.fromiter(map(len, token_lists), np.int64, len(lines))
        self.sentence_indices, self.positions = expand_ranges(
            np.zeros_like(self.lengths), self.lengths
        )

    def extract_ngrams(self, max_length: int) -> Ngrams:
        """Every n-gram of up to `max_length` tokens, shortest first."""
        token_keys = self.vocabulary_keys[self.token_ids]
        remaining_lengths = self.lengths[self.sentence_indices] - self.positions
        keys, starts = [token_keys], [np.arange(len(token_keys))]
        for length in range(1, max_length):
            can_extend = remaining_lengths[starts[-1]] > length
            starts.append(starts[-1][can_extend])
            keys.append(combine_keys(keys[-1][can_extend], token_keys[starts[-1] + length]))
        lengths = np.repeat(np.arange(1, max_length + 1), list(map(len, keys)))
        return Ngrams(np.concatenate(keys), np.concatenate(starts), lengths)

    def hash_sentences(self) -> Keys:
        """Each sentence's key, which equals that of the n-gram that spans all of it."""
        token_keys, starts = self.vocabulary_keys[self.token_ids], compute_offsets(self.lengths)
        keys, active = np.zeros(len(starts), np.uint64), np.arange(len(starts))
        for position in range(self.lengths.max(initial=0)):
            active = active[self.lengths[active] > position]
            keys[active] = combine_keys(keys[active], token_keys[starts[active] + position])
        return keys


@dataclass(frozen=True)
class Pairs:
    """Each caption paired with each reference of its image, ordered by caption."""

    image_indices: Ints
    """[captions]"""
    starts: Ints
    """[captions]: the index of the caption's first pair."""
    caption_indices: Ints
    """[pairs]"""
    reference_indices: Ints
    """[pairs]"""

    @classmethod
    def from_images(cls, image_indices: Ints, reference_bounds: Ints) -> Self:
        first_references = reference_bounds[image_indices]
        counts = reference_bounds[image_indices + 1] - first_references
        return cls(image_indices, compute_offsets(counts), *expand_ranges(first_references, counts))

    def __len__(self) -> int:
        return len(self.caption_indices)

    def get_pair_indices(self, caption_indices: Ints, reference_indices: Ints) -> Ints:
        starts = self.starts[caption_indices]
        return starts + reference_indices - self.reference_indices[starts]


class NgramCounts:
    """One entry for each distinct n-gram of each sentence. `orders` is 0 for a unigram."""

    def __init__(self, sentences: Sentences) -> None:
        ngrams = sentences.extract_ngrams(MAX_NGRAM_ORDER)
        sentence_indices = sentences.sentence_indices[ngrams.starts]
        occurrences = HashIndex.build(combine_keys(ngrams.keys, sentence_indices))
        distinct = occurrences.first_values
        self.keys, self.sentence_indices = ngrams.keys[distinct], sentence_indices[distinct]
        self.orders, self.counts = ngrams.lengths[distinct] - 1, np.diff(occurrences.bounds)
        self.sentence_lengths = sentences.lengths

    def sum_by_order(self, values: Floats | Ints) -> Floats:
        """[entries] -> [sentences, orders]"""
        sums = sum_by_group(
            (self.sentence_indices * MAX_NGRAM_ORDER + self.orders),
            values,
            len(self.sentence_lengths) * MAX_NGRAM_ORDER,
        )
        return sums.reshape(-1, MAX_NGRAM_ORDER)

    def compute_norms(self, idf: Floats) -> Floats:
        """The L2 norms of the TF-IDF vectors, [sentences, orders]."""
        return np.sqrt(self.sum_by_order((self.counts * idf) ** 2))


@dataclass(frozen=True)
class DocumentFrequencies:
    """For each n-gram, the number of images whose references contain it."""

    index: HashIndex
    image_count: int

    def compute_idf(self, keys: Keys) -> Floats:
        frequencies, bounds = np.ones(len(keys)), self.index.bounds
        present, key_indices = self.index.locate_keys(keys)
        frequencies[present] = bounds[key_indices + 1] - bounds[key_indices]
        return np.log(self.image_count / frequencies)


class NgramReferences:
    """The references' n-gram counts, indexed by n-gram and image."""

    def __init__(
        self, sentences: Sentences, image_indices: Ints, frequencies: DocumentFrequencies | None
    ) -> None:
        self._ngrams = ngrams = NgramCounts(sentences)
        self._index = HashIndex.build(
            combine_keys(ngrams.keys, image_indices[ngrams.sentence_indices])
        )
        self.frequencies = frequencies or DocumentFrequencies(
            HashIndex.build(ngrams.keys[self._index.first_values]), int(image_indices[-1]) + 1
        )
        self.norms = ngrams.compute_norms(self.frequencies.compute_idf(ngrams.keys))

    def compute_statistics(self, sentences: Sentences, pairs: Pairs) -> tuple[Floats, Floats]:
        """BLEU's sufficient statistics [captions, 9], and CIDEr-D [captions]."""
        captions, references = NgramCounts(sentences), self._ngrams
        caption_entries, reference_entries = self._index.find_values(
            combine_keys(captions.keys, pairs.image_indices[captions.sentence_indices])
        )
        reference_counts = references.counts[reference_entries]
        overlaps = np.minimum(captions.counts[caption_entries], reference_counts)
        caption_lengths = captions.sentence_lengths[pairs.caption_indices]
        reference_lengths = references.sentence_lengths[pairs.reference_indices]

        clipped_counts = np.zeros_like(captions.counts)
        np.maximum.at(clipped_counts, caption_entries, overlaps)
        # The closest reference length, in the low 32 bits. The shorter reference wins a tie.
        closest_lengths = np.minimum.reduceat(
            np.abs(reference_lengths - caption_lengths) << 32 | reference_lengths, pairs.starts
        )
        bleu = np.column_stack(
            [
                captions.sum_by_order(clipped_counts),
                captions.sum_by_order(captions.counts),
                closest_lengths % 2**32,
            ]
        )

        idf = self.frequencies.compute_idf(captions.keys)
        pair_indices = pairs.get_pair_indices(
            captions.sentence_indices[caption_entries],
            references.sentence_indices[reference_entries],
        )
        dot_products = sum_by_group(
            pair_indices * MAX_NGRAM_ORDER + captions.orders[caption_entries],
            overlaps * reference_counts * idf[caption_entries] ** 2,
            len(pairs) * MAX_NGRAM_ORDER,
        )
        norms = (
            captions.compute_norms(idf)[pairs.caption_indices] * self.norms[pairs.reference_indices]
        )
        cosines = dot_products.reshape(-1, MAX_NGRAM_ORDER) / np.where(norms, norms, 1)
        length_differences = np.maximum(caption_lengths, 1) - np.maximum(reference_lengths, 1)
        penalties = np.exp(-(length_differences**2) / (2 * _LENGTH_PENALTY_SIGMA**2))
        cider_sums = np.add.reduceat(10 * cosines.mean(1) * penalties, pairs.starts)
        return bleu, cider_sums / np.bincount(pairs.caption_indices)


def compute_bleu(statistics: Floats) -> Floats:
    """BLEU-1 to BLEU-4 from sufficient statistics: [..., 9] -> [..., 4]."""
    match_counts, ngram_counts, reference_length = np.split(
        statistics, [MAX_NGRAM_ORDER, 2 * MAX_NGRAM_ORDER], axis=-1
    )
    precisions = (match_counts + _NUMERATOR_EPSILON) / (ngram_counts + _DENOMINATOR_EPSILON)
    means = np.cumprod(precisions, axis=-1) ** (1 / np.arange(1, MAX_NGRAM_ORDER + 1))
    ratio = (ngram_counts[..., :1] + _NUMERATOR_EPSILON) / (reference_length + _DENOMINATOR_EPSILON)
    brevity_penalty = np.exp(np.minimum(0, 1 - 1 / ratio))
    return np.asarray(means * brevity_penalty)
