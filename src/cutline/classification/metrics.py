"""Classification metrics, in which "unsure" counts as an error."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cutline.classification.classifier import ClassPrediction
from cutline.evaluation.statistics import Proportion

_CALIBRATION_BINS, _COVERAGE_POINTS = 10, 40


@dataclass(frozen=True)
class ClassificationMetrics:
    """A classifier's metrics on one set of images."""

    accuracy: Proportion
    """The fraction of correct predictions. "Unsure" counts as an error."""
    recall: dict[str, Proportion]
    """The recall of each class."""
    unsure: int
    """The number of "unsure" predictions."""
    calibration_error: float
    """The expected calibration error, over ten confidence bins."""
    confusion: dict[str, dict[str, int]]
    """Counts by true class, and then by predicted label."""
    coverage: list[tuple[float, float]]
    """(coverage, accuracy) points, rejecting predictions by lowest agreement, then confidence."""


def compute_classification_metrics(
    labels: Sequence[str],
    predictions: Sequence[ClassPrediction],
    image_indices: np.ndarray | None = None,
) -> ClassificationMetrics:
    """Examples with equal `image_indices` count as one image in the confidence intervals."""
    expected, count, classes = np.array(labels), len(labels), sorted(set(labels))
    predicted, top_classes, confidences, agreements = (
        np.array([getattr(prediction, name) for prediction in predictions])
        for name in ("label", "top_class", "confidence", "agreement")
    )
    is_correct, is_top_correct = expected == predicted, expected == top_classes
    images = np.arange(count) if image_indices is None else image_indices
    bins = (confidences * _CALIBRATION_BINS).astype(int).clip(max=_CALIBRATION_BINS - 1)
    cumulative_correct = is_top_correct[np.lexsort((-confidences, -agreements))].cumsum()
    cutoffs = np.unique(np.linspace(count / 10, count, _COVERAGE_POINTS).clip(1).astype(int))
    masks = {name: expected == name for name in classes}
    return ClassificationMetrics(
        Proportion.from_outcomes(is_correct, len(set(images))),
        {
            name: Proportion.from_outcomes(is_correct[mask], len(set(images[mask])))
            for name, mask in masks.items()
        },
        int((predicted != top_classes).sum()),
        float(np.abs(np.bincount(bins, is_top_correct - confidences)).sum() / count),
        {name: dict(Counter(predicted[mask].tolist())) for name, mask in masks.items()},
        [(float(end / count), float(cumulative_correct[end - 1] / end)) for end in cutoffs],
    )
