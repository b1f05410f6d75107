"""Calibration of probabilities and of the threshold for "unsure", and its cross-validation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from cutline.classification.classifier import Classifier, ClassPrediction, decode_probabilities
from cutline.classification.ensemble import compute_softmax, count_votes
from cutline.classification.inputs import LabeledSet
from cutline.classification.metrics import ClassificationMetrics, compute_classification_metrics

_PRIOR_WEIGHTS = {"head": 10.0, "spots": 1.0, "colours": 0.7, "marks": 0.7, "mlp": 1.0}
_PRIOR_LOG_STD = 1.5
_MAX_REJECTED_FRACTION = 0.005
_MAX_THRESHOLD = 0.75
_CHANCE_ACCURACY_MARGIN = 1.1
_FOLD_COUNT = 5


def choose_min_confidence(
    correct_confidences: np.ndarray, is_clean: np.ndarray, class_count: int
) -> float:
    """Return the confidence below which a prediction is "unsure".

    It is the highest that rejects at most `_MAX_REJECTED_FRACTION` of the correct held-out
    predictions, both on clean images and with their augmented views. It is always above chance.
    """
    quantiles = [
        float(np.quantile(confidences, _MAX_REJECTED_FRACTION, method="lower"))
        for confidences in (correct_confidences, correct_confidences[is_clean])
        if len(confidences)
    ]
    return max(
        _CHANCE_ACCURACY_MARGIN / class_count, min(min(quantiles, default=0), _MAX_THRESHOLD)
    )


def fit_component_weights(
    logits: np.ndarray, labels: np.ndarray, is_clean: np.ndarray, prior_weights: Sequence[float]
) -> np.ndarray:
    """Fit a weight for each component of held-out `logits` [examples, classes, components].

    A log-normal prior keeps the weights near `prior_weights` when there are few examples, and the
    targets are smoothed as in Platt scaling. All augmented views weigh as much as the clean images.
    """
    from scipy.optimize import minimize

    clean_count, class_count, prior = int(is_clean.sum()), logits.shape[1], np.log(prior_weights)
    if not clean_count:
        return np.array(prior_weights, np.float32)
    smoothing = 1 / (len(labels) + 2)
    targets = np.eye(class_count)[labels] * (1 - smoothing) + smoothing / class_count
    row_weights = np.where(is_clean, 1, clean_count / max(1, len(labels) - clean_count))[:, None]

    def compute_loss_and_gradient(log_weights: np.ndarray) -> tuple[float, np.ndarray]:
        weights, z_scores = np.exp(log_weights), (log_weights - prior) / _PRIOR_LOG_STD
        probabilities = compute_softmax(logits @ weights)
        cross_entropy = -(row_weights * targets * np.log(probabilities + 1e-300)).sum()
        gradient = np.tensordot(row_weights * (probabilities - targets), logits, 2) * weights
        return cross_entropy + z_scores @ z_scores / 2, gradient + z_scores / _PRIOR_LOG_STD

    bounds = [(mean - 6, mean + 3) for mean in prior]
    solution = minimize(compute_loss_and_gradient, prior, jac=True, bounds=bounds)
    return np.array(np.exp(solution.x), np.float32)


def calibrate_components(
    logits: Mapping[str, np.ndarray],
    validation: LabeledSet,
    fit_rows: np.ndarray | slice = np.s_[:],
) -> tuple[np.ndarray, np.ndarray]:
    """Return weights fitted on `fit_rows` of `validation`, and probabilities for all its rows."""
    stacked = np.stack(list(logits.values()), -1)  # [examples, classes, components]
    weights = fit_component_weights(
        stacked[fit_rows],
        validation.labels[fit_rows],
        validation.is_clean[fit_rows],
        [_PRIOR_WEIGHTS[name] for name in logits],
    )
    return weights, compute_softmax(stacked @ weights)


def fit_min_confidence(
    classifier: Classifier, probabilities: np.ndarray, validation: LabeledSet
) -> Classifier:
    """Set the threshold from `probabilities` [members, validation examples, classes]."""
    votes = count_votes(probabilities)
    is_correct = votes.labels == validation.labels
    threshold = choose_min_confidence(
        votes.confidences[is_correct], validation.is_clean[is_correct], len(classifier.classes)
    )
    return replace(classifier, min_confidence=threshold)


def cross_validate(
    classifier: Classifier, logits: Mapping[str, np.ndarray], validation: LabeledSet
) -> tuple[ClassificationMetrics | None, ClassificationMetrics | None]:
    """Return out-of-fold metrics on the validation images, and on their augmented views.

    `logits` are those of components fitted on the train split. The calibration and
    `min_confidence` are fitted on the other folds. An image and its views are in one fold.
    """
    folds = np.unique(validation.image_indices, return_inverse=True)[1] % _FOLD_COUNT
    predictions: dict[int, ClassPrediction] = {}
    for fold in np.unique(folds):
        fit_rows, held_out_rows = folds != fold, np.flatnonzero(folds == fold)
        probabilities = calibrate_components(logits, validation, fit_rows)[1][None]
        if classifier.min_confidence:
            classifier = fit_min_confidence(
                classifier, probabilities[:, fit_rows], validation[fit_rows]
            )
        fold_predictions = decode_probabilities(classifier, probabilities[:, held_out_rows])
        predictions.update(zip(held_out_rows.tolist(), fold_predictions, strict=True))

    def evaluate_rows(mask: np.ndarray) -> ClassificationMetrics | None:
        if not mask.any():
            return None
        return compute_classification_metrics(
            [classifier.classes[label] for label in validation.labels[mask]],
            [predictions[row] for row in np.flatnonzero(mask).tolist()],
            validation.image_indices[mask],
        )

    return evaluate_rows(validation.is_clean), evaluate_rows(~validation.is_clean)
