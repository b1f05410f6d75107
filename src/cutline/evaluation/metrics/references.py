"""`References`: reference captions, preprocessed once, against which captions are scored."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np

from cutline.errors import CutlineError
from cutline.evaluation.metrics.hash_index import Floats, Ints
from cutline.evaluation.metrics.meteor.score import MeteorReferences, compute_meteor
from cutline.evaluation.metrics.ngrams import (
    DocumentFrequencies,
    NgramReferences,
    Pairs,
    Sentences,
    compute_bleu,
)
from cutline.evaluation.metrics.ptb_tokenizer import tokenize
from cutline.evaluation.metrics.rouge import compute_rouge_l

METRICS = ("bleu", "meteor", "rouge_l", "cider")
MAX_WORDS = 2000
NO_CIDER_MESSAGE = (
    "CIDEr weights n-grams by inverse document frequency, so it requires two or more "
    "images with different references, or document frequencies from a larger dataset."
)

type Statistics = Mapping[str, Floats]
"""Each metric's sufficient statistics, [captions, n]. Summed rows give a corpus-level score."""

_MAX_TOKEN_PAIRS_PER_BATCH = 1_000_000


class References:
    """Reference captions, tokenized and indexed once, for repeated scoring as in a reward.

    Args:
        references: For each image, a list of one or more reference captions.
        frequencies: CIDEr's document frequencies: the `frequencies` of another `References`.
            By default they are computed from `references`.

    Raises:
        CutlineError: An image has no list of references, or a reference has over 2,000 words.
    """

    def __init__(
        self, references: Sequence[Sequence[str]], frequencies: DocumentFrequencies | None = None
    ) -> None:
        counts = [0 if isinstance(captions, str) else len(captions) for captions in references]
        if not min(counts, default=0):
            raise CutlineError(
                "references must have a list of one or more captions for each image."
            )
        self.tokens = _tokenize_captions(caption for captions in references for caption in captions)
        self._bounds = np.cumsum([0, *counts])
        self._image_indices = np.repeat(np.arange(len(counts)), counts)
        self._token_counts = np.bincount(self._image_indices, _count_tokens(self.tokens))
        self._external_frequencies = frequencies

    @property
    def frequencies(self) -> DocumentFrequencies:
        """CIDEr's document frequencies, which another `References` accepts."""
        return self._ngrams.frequencies

    @property
    def has_cider(self) -> bool:
        """Whether CIDEr is defined. It is not if every IDF is 0, as with a single image."""
        return bool(self._ngrams.norms.any())

    def score(
        self,
        captions: Sequence[str],
        pictures: Sequence[int] | None = None,
        metrics: Sequence[str] = METRICS,
    ) -> dict[str, Floats]:
        """Compute sentence-level scores.

        Args:
            captions: The captions to score. An image may have any number of them.
            pictures: For each caption, the index of its image in `references`. By default there is
                one caption for each image, in order.
            metrics: Any of `"bleu"`, `"meteor"`, `"rouge_l"` and `"cider"`.

        Returns:
            For each metric, an array with one score for each caption. `"bleu"` gives `bleu_1` to
            `bleu_4`.

        Raises:
            CutlineError: `pictures` does not match `captions`, a metric is unknown, a caption has
                over 2,000 words, or CIDEr is requested and `has_cider` is false.
        """
        if "cider" in metrics and not self.has_cider:
            raise CutlineError(NO_CIDER_MESSAGE)
        return compute_scores(self.compute_statistics(captions, pictures, metrics))

    def compute_statistics(
        self,
        captions: Sequence[str],
        pictures: Sequence[int] | None = None,
        metrics: Sequence[str] = METRICS,
    ) -> dict[str, Floats]:
        """Compute the sufficient statistics, whose sums give corpus-level scores.

        Args:
            captions: As in `score`.
            pictures: As in `score`.
            metrics: As in `score`.

        Returns:
            For each metric, an array with one row for each caption.

        Raises:
            CutlineError: As in `score`, except that an undefined CIDEr gives rows of zeros.
        """
        image_count = len(self._token_counts)
        images = np.arange(image_count) if pictures is None else np.array(pictures, np.int64)
        if not (0 < len(images) == len(captions) and 0 <= min(images) <= max(images) < image_count):
            raise CutlineError(
                f"pictures must have an image index from 0 to {image_count - 1} for each of one "
                f"or more captions. Got {len(images)} indices and {len(captions)} captions."
            )
        if unknown := set(metrics) - set(METRICS):
            raise CutlineError(f"Unknown metric '{min(unknown)}'. Use: {', '.join(METRICS)}.")
        lines = _tokenize_captions(captions)
        batches = [
            (lines[rows], Pairs.from_images(images[rows], self._bounds))
            for rows in self._slice_batches(lines, images)
        ]

        def compute_meteor_statistics() -> Floats:
            return np.concatenate([self._meteor.compute_statistics(*batch) for batch in batches])

        # METEOR takes as long as the other metrics together, and NumPy releases the GIL.
        with ThreadPoolExecutor(1) as pool:
            meteor_future = pool.submit(compute_meteor_statistics) if "meteor" in metrics else None
            statistics: dict[str, Floats] = {}
            if "bleu" in metrics or "cider" in metrics:
                batch_statistics = [
                    self._ngrams.compute_statistics(Sentences(batch_lines), pairs)
                    for batch_lines, pairs in batches
                ]
                statistics["bleu"], cider = map(np.concatenate, zip(*batch_statistics, strict=True))
                statistics["cider"] = build_mean_statistics(
                    cider if self.has_cider else cider * np.nan
                )
            if "rouge_l" in metrics:
                spans = zip(lines, self._bounds[images], self._bounds[images + 1], strict=True)
                rouge = [
                    compute_rouge_l(line, self.tokens[start:end]) for line, start, end in spans
                ]
                statistics["rouge_l"] = build_mean_statistics(np.array(rouge))
            if meteor_future:
                statistics["meteor"] = meteor_future.result()
        return {name: statistics[name] for name in METRICS if name in metrics}

    def _slice_batches(self, lines: list[str], image_indices: Ints) -> Iterator[slice]:
        """Bound the token pairs in a batch, so that memory does not grow with the caption count."""
        pair_counts = np.cumsum(self._token_counts[image_indices] * _count_tokens(lines))
        ends = [
            *(np.flatnonzero(np.diff(pair_counts // _MAX_TOKEN_PAIRS_PER_BATCH)) + 1),
            len(lines),
        ]
        return map(slice, [0, *ends], ends)

    @cached_property
    def _ngrams(self) -> NgramReferences:
        return NgramReferences(
            Sentences(self.tokens), self._image_indices, self._external_frequencies
        )

    @cached_property
    def _meteor(self) -> MeteorReferences:
        return MeteorReferences(self.tokens, self._image_indices)


def build_mean_statistics(values: Floats) -> Floats:
    """The (sum, count) statistics of a metric that is a plain mean. A NaN has count 0."""
    return np.column_stack([np.nan_to_num(values), ~np.isnan(values)])


def compute_scores(statistics: Statistics) -> dict[str, Floats]:
    """The scores of each row of `statistics`, or of one summed row."""
    scores: dict[str, Floats] = {}
    for name, rows in statistics.items():
        if name == "bleu":
            scores |= {
                f"bleu_{order}": values
                for order, values in enumerate(np.moveaxis(compute_bleu(rows), -1, 0), 1)
            }
        elif name == "meteor":
            scores[name] = compute_meteor(rows)
        else:
            with np.errstate(invalid="ignore"):
                scores[name] = rows[..., 0] / rows[..., 1]
    return scores


def _count_tokens(lines: Sequence[str]) -> list[int]:
    return [line.count(" ") + 1 for line in lines]


def _tokenize_captions(captions: Iterable[str]) -> list[str]:
    lines = list(map(tokenize, captions))
    for line in lines:
        if len(line) > MAX_WORDS and line.count(" ") >= MAX_WORDS:
            raise CutlineError(
                f"The caption '{line[:40]}...' has over {MAX_WORDS:,} words, the maximum."
            )
    return lines
