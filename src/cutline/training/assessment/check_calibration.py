"""Fitting of a model's `CaptionChecker`: on the training images, then on held-out captions."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from cutline.data.dataset import Sample
from cutline.features.similarity import Vectors
from cutline.inference.checks.caption_checker import CaptionChecker
from cutline.inference.checks.column_check import ColumnCheck
from cutline.inference.checks.novelty import NoveltyDetector
from cutline.tokenization.facts import FactChecker, parse_cell
from cutline.training.assessment.verdict import HeldOutCaptions
from cutline.training.trainer import Trainer

_MAX_FITTED_IMAGES = 3000
_MAX_VALUES, _MIN_VALUE_COUNT, _MAX_VALUE_WORDS = 256, 3, 4
_ALWAYS_STATED_FRACTION = 0.95
_PROBE_PRIOR_VARIANCE, _PROBE_BIAS_SCALE, _MAX_ITERATIONS = 30.0, 2.0, 60
# Under 5%, as the rate on new images varies around that of a few hundred held-out ones.
_FALSE_ALARM_RATE = 0.02
_MIN_THRESHOLD_IMAGES, _MIN_CALIBRATION_IMAGES, _FOLD_COUNT = 200, 10, 5
_MISMATCH_QUANTILE = 0.9
_PRIOR_WEIGHT, _PRIOR_VARIANCE, _BIAS_PRIOR_VARIANCE = 0.3, 0.5, 16.0


def fit_caption_checker(trainer: Trainer, held_out: HeldOutCaptions) -> CaptionChecker:
    """Call it before a refit, while the model has not trained on the validation images."""
    train = trainer.train_split.select_first(_MAX_FITTED_IMAGES)
    validation = trainer.validation_split.select_first(_MAX_FITTED_IMAGES)
    columns, input_columns = trainer.data.quoted_columns, trainer.data.input_columns
    checker = CaptionChecker([create_column_check(name, train.samples) for name in columns], {})
    train_embeddings, embeddings = map(trainer.embed_images, (train, validation))
    if train_embeddings is not None and embeddings is not None:
        probes = {
            column.name: _fit_probe(column, train.samples, train_embeddings)
            for column in checker.columns
            if column.values and column.name not in input_columns
        }
        checker = replace(checker, probes=probes)
        if len(train.samples) >= _MIN_CALIBRATION_IMAGES:
            novelty = NoveltyDetector.fit(train_embeddings)
            distance = _select_max_distance(novelty, train_embeddings, embeddings)
            checker = replace(checker, novelty=novelty, max_distance=distance)
    if (count := len(held_out.captions)) < _MIN_CALIBRATION_IMAGES:
        return checker
    embeddings = None if embeddings is None else embeddings[:count]
    signals = checker.compute_signals(held_out.captions, embeddings)
    weights = fit_error_weights(signals, find_wrong_captions(checker, held_out))
    return replace(checker, error_weights=weights)


def create_column_check(name: str, samples: Sequence[Sample]) -> ColumnCheck:
    cells = [sample.columns.get(name, "") for sample in samples]
    counts = Counter(value for cell in cells for value in sorted(parse_cell(cell)))
    values = [
        " ".join(value)
        for value, count in counts.most_common(_MAX_VALUES)
        if count >= _MIN_VALUE_COUNT and len(value) <= _MAX_VALUE_WORDS
    ]
    is_stated = [
        bool(FactChecker([cell]).find_values(caption))
        for sample, cell in zip(samples, cells, strict=True)
        if cell.strip()
        for caption in sample.captions
    ]
    return ColumnCheck(name, values, sum(is_stated) > _ALWAYS_STATED_FRACTION * len(is_stated))


def find_wrong_captions(checker: CaptionChecker, held_out: HeldOutCaptions) -> NDArray[np.bool_]:
    """Mark each caption with a wrong fact, or with a score that other images' captions reach.

    A fact is not wrong if a reference contradicts the column too.
    """
    has_wrong_fact = [
        bool(
            set(checker.list_contradictions(caption, sample.columns)).difference(
                *(checker.list_contradictions(text, sample.columns) for text in sample.captions)
            )
        )
        for sample, caption in zip(held_out.samples, held_out.captions, strict=True)
    ]
    scores = held_out.compute_scores(held_out.captions)
    # With few distinct captions, another image's is often right too.
    is_different = [
        a != b for a, b in zip(held_out.captions, held_out.shifted_captions, strict=True)
    ]
    mismatched = held_out.compute_scores(held_out.shifted_captions)[is_different]
    threshold = np.quantile(mismatched, _MISMATCH_QUANTILE) if len(mismatched) else 0
    return np.asarray(np.array(has_wrong_fact) | (scores <= threshold))


def fit_error_weights(signals: Vectors, is_wrong: NDArray[np.bool_]) -> list[float]:
    """Fit a logistic regression. The prior keeps it sensible when there are few errors."""
    mean, std = signals.mean(0), signals.std(0)
    scales = np.where(std > 1e-6, 1 / np.maximum(std, 1e-6), 0)
    inputs = np.column_stack([(signals - mean) * scales, np.ones(len(signals))])
    prior_mean = np.append(np.full(len(mean), _PRIOR_WEIGHT), 0)
    prior_variance = np.append(np.full(len(mean), _PRIOR_VARIANCE), _BIAS_PRIOR_VARIANCE)

    def compute_loss(weights: NDArray[Any]) -> tuple[float, NDArray[Any]]:
        logits, deviations = inputs @ weights, weights - prior_mean
        normalizers = np.logaddexp(0, logits)
        loss = (normalizers - logits * is_wrong).sum() + deviations**2 @ (0.5 / prior_variance)
        errors = np.exp(logits - normalizers) - is_wrong
        return loss, errors @ inputs + deviations / prior_variance

    weights = _minimize(compute_loss, prior_mean, [(0, None)] * len(mean) + [(None, None)])
    slopes = weights[:-1] * scales
    return [*slopes.tolist(), float(weights[-1] - slopes @ mean)]


def _fit_probe(column: ColumnCheck, samples: Sequence[Sample], embeddings: Vectors) -> Vectors:
    """A value counts as right for an image if its row or its first caption has it."""
    targets = np.zeros((len(samples), len(column.values) + 1), np.float32)
    for target, sample in zip(targets, samples, strict=True):
        if cell := sample.columns.get(column.name, ""):
            target[column.list_stated_indices(cell) or -1] = 1
            target[column.list_stated_indices(sample.captions[0])] = 1
            target /= target.sum()
    is_labeled = targets.any(1)
    mean, targets = embeddings.mean(0), targets[is_labeled]
    scale = 1 / max(math.sqrt(embeddings.var(0).sum()), 1e-6)
    biases = np.full(len(targets), _PROBE_BIAS_SCALE, np.float32)
    inputs = np.column_stack([(embeddings[is_labeled] - mean) * scale, biases])

    def compute_loss(flat_weights: NDArray[Any]) -> tuple[float, NDArray[Any]]:
        weights = flat_weights.reshape(inputs.shape[1], -1).astype(np.float32)
        logits = inputs @ weights
        logits -= logits.max(1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(1, keepdims=True))
        loss = (weights**2).sum() / (2 * _PROBE_PRIOR_VARIANCE) - (logits * targets).sum()
        gradient = inputs.T @ (np.exp(logits) - targets) + weights / _PROBE_PRIOR_VARIANCE
        return float(loss), gradient.ravel().astype(float)

    weights = _minimize(compute_loss, np.zeros(inputs.shape[1] * targets.shape[1]))
    weights = weights.reshape(inputs.shape[1], -1)
    slopes = weights[:-1] * scale
    return np.vstack([slopes, weights[-1] * _PROBE_BIAS_SCALE - mean @ slopes]).astype(np.float32)


def _select_max_distance(novelty: NoveltyDetector, train: Vectors, validation: Vectors) -> float:
    """Too few validation images are supplemented by cross-validation on the training images."""
    distances = [novelty.compute_distances(validation)]
    for fold in range(_FOLD_COUNT):
        if sum(map(len, distances)) < _MIN_THRESHOLD_IMAGES:
            is_held_out = np.arange(len(train)) % _FOLD_COUNT == fold
            detector = NoveltyDetector.fit(train[~is_held_out])
            distances.append(detector.compute_distances(train[is_held_out]))
    return float(np.quantile(np.concatenate(distances), 1 - _FALSE_ALARM_RATE, method="weibull"))


def _minimize(
    compute_loss: Callable[[NDArray[Any]], tuple[float, NDArray[Any]]],
    initial_weights: NDArray[Any],
    bounds: Sequence[tuple[float | None, float | None]] | None = None,
) -> NDArray[Any]:
    options = {"maxiter": _MAX_ITERATIONS}
    result = minimize(
        compute_loss, initial_weights, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return np.asarray(result.x)
