"""Shortcut checks: whether a caption model predicts complexity, or only the caption's subject."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import logit
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge

from cutline.complexity.results import Estimate, ShortcutCheck
from cutline.complexity.training_data import MIN_IMAGES_PER_SPLIT, Mask
from cutline.evaluation.bootstrap import bootstrap_statistic, compute_interval
from cutline.evaluation.statistics import compute_pearson

_WORD_PATTERN = re.compile(r"\w+")
_MAX_SUBJECTS, _UNMASKED_WORD_COUNT, _RESAMPLE_COUNT = 15, 25, 500


@dataclass(frozen=True)
class CaptionTable:
    """A row for each caption, with the metrics and baselines on subsets of the rows."""

    texts: list[str]
    image_indices: np.ndarray
    counts: np.ndarray
    targets: np.ndarray
    is_classification: bool
    is_train: Mask
    is_test: Mask

    def estimate_metric(self, logits: np.ndarray, subset: Mask) -> Estimate | None:
        """Evaluate `logits` on the test rows of `subset`, unless they have too few images."""
        rows = subset & self.is_test
        _, images = np.unique(self.image_indices[rows], return_inverse=True)
        if len(sizes := np.bincount(images)) < MIN_IMAGES_PER_SPLIT:
            return None
        is_complex = self.targets[rows] > 0.5
        correct = (logits[rows] > 0) == is_complex
        correct_counts, logit_sums, count_sums = (
            np.bincount(images, values) for values in (correct, logits[rows], self.counts[rows])
        )

        def compute_metric(resamples: np.ndarray) -> np.ndarray:
            if self.is_classification:
                return np.asarray(correct_counts[resamples].sum(1) / sizes[resamples].sum(1))
            return compute_pearson((logit_sums / sizes)[resamples], (count_sums / sizes)[resamples])

        resampled = bootstrap_statistic(compute_metric, len(sizes), _RESAMPLE_COUNT)
        return Estimate(
            float(compute_metric(np.arange(len(sizes))[None])[0]),
            compute_interval(resampled, interpolate=True),
            float(correct[is_complex].mean() + correct[~is_complex].mean()) / 2
            if self.is_classification and 0 < is_complex.mean() < 1
            else None,
            len(sizes),
        )

    def evaluate_bag_of_words(
        self, train_subset: Mask, test_subset: Mask, masked: bool = False
    ) -> Estimate | None:
        """Fit a linear model on TF-IDF features, with the content words `masked` or not."""
        rows = train_subset & self.is_train
        if len(set(targets := self.targets[rows])) < 2:
            return None
        features = (self._fit_tfidf(masked=True) if masked else self._tfidf)[0]
        if self.is_classification:
            model = LogisticRegression(alpha=1 / 3, class_weight="balanced", max_iter=1000)
            logits = model.fit(features[rows], targets).decision_function(features)
        else:
            logits = logit(Ridge(3).fit(features[rows], targets).predict(features).clip(0.01, 0.99))
        return self.estimate_metric(logits, test_subset)

    def check_subset(
        self, name: str, logits: np.ndarray, subset: Mask, across: bool = False
    ) -> ShortcutCheck:
        """With `across`, also fit a bag-of-words model on the rows outside `subset`."""
        return ShortcutCheck(
            name,
            self.estimate_metric(logits, subset),
            self.evaluate_bag_of_words(subset, subset),
            self.evaluate_bag_of_words(~subset, subset) if across else None,
        )

    def check_subjects(
        self, logits: np.ndarray, image_subjects: Sequence[Sequence[str]]
    ) -> list[ShortcutCheck]:
        """Check each of the most frequent subjects of the test split."""
        frequencies = Counter(
            name for image in self.image_indices[self.is_test] for name in image_subjects[image]
        )
        checks = (
            self.check_subset(
                name,
                logits,
                np.array([name in names for names in image_subjects])[self.image_indices],
                across=True,
            )
            for name, _ in frequencies.most_common(_MAX_SUBJECTS)
        )
        return [check for check in checks if check.model]

    def find_influential_words(self, logits: np.ndarray, count: int) -> tuple[list[str], list[str]]:
        """Return the words that raise and that lower `logits` most, by a linear surrogate."""
        features, words = self._tfidf
        weights = Ridge(1).fit(features[self.is_test], logits[self.is_test]).coef_
        order = weights.argsort()
        return (
            [words[index] for index in order[::-1][:count] if weights[index] > 0],
            [words[index] for index in order[:count] if weights[index] < 0],
        )

    @cached_property
    def _tfidf(self) -> tuple[Any, list[str]]:
        return self._fit_tfidf(masked=False)

    def _fit_tfidf(self, masked: bool) -> tuple[Any, list[str]]:
        """Return the sparse features [captions, terms] and the terms. Masking adds bigrams."""
        texts = list(map(create_content_masker(self.texts, "_") if masked else str, self.texts))
        vectorizer = TfidfVectorizer(
            sublinear_tf=True, token_pattern=r"\S*\w|\S", ngram_range=(1, 2 if masked else 1)
        ).fit([texts[row] for row in np.flatnonzero(self.is_train)])
        return vectorizer.transform(texts), list(vectorizer.get_feature_names_out())


def create_content_masker(texts: Sequence[str], mask_token: str) -> Callable[[str], str]:
    """The masker keeps English stop words or, in another language, the most frequent words."""
    counts = Counter(word for text in texts for word in _WORD_PATTERN.findall(text.lower()))
    is_english = sum(counts[word] for word in ENGLISH_STOP_WORDS) > 0.2 * counts.total()
    kept = ENGLISH_STOP_WORDS if is_english else dict(counts.most_common(_UNMASKED_WORD_COUNT))
    return lambda text: _WORD_PATTERN.sub(
        lambda match: match[0] if match[0].lower() in kept else mask_token, text
    )
