import numpy as np
import pytest

from cutline.classification.calibration import (
    choose_min_confidence,
    fit_component_weights,
)
from cutline.classification.ensemble import compute_softmax


def test_calibration_recovers_the_true_weights():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(4000, 3, 2))
    labels = (logits @ [2.0, 0.0] + rng.gumbel(size=(4000, 3))).argmax(1)
    weights = fit_component_weights(logits, labels, np.ones(4000, bool), [10, 1])
    assert weights == pytest.approx([2, 0], abs=0.15)


def test_few_correct_examples_do_not_give_full_confidence():
    logits = np.eye(3)[:, :, None]
    weights = fit_component_weights(logits, np.arange(3), np.ones(3, bool), [10])
    assert 0.7 < compute_softmax(logits @ weights).max() < 0.96


def test_min_confidence_rejects_few_correct_predictions():
    confidences, is_clean = np.linspace(0.4, 1, 1001), np.arange(1001) > 500
    assert (confidences < choose_min_confidence(confidences, is_clean, 10)).sum() == 5
    assert choose_min_confidence(np.ones(9), np.ones(9, bool), 2) == 0.75
    assert choose_min_confidence(np.ones(0), np.ones(0, bool), 2) > 0.5
