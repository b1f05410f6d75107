"""The checks of a trained model's captions, with scikit-learn as the reference implementation."""

from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit
from sklearn.covariance import ShrunkCovariance
from sklearn.linear_model import LogisticRegression

from cutline.data.dataset import Sample
from cutline.inference.checks.column_check import ColumnCheck
from cutline.inference.checks.novelty import NoveltyDetector
from cutline.training.assessment import check_calibration

COLOR = ColumnCheck("colour", ["red", "blue", "navy blue"], is_always_stated=False)
BRAND = ColumnCheck("brand", ["lotto"], is_always_stated=True)


@pytest.mark.parametrize(
    ("check", "caption", "row", "expected"),
    [
        (COLOR, "Blue shoes", {"colour": "Red"}, True),
        (COLOR, "Blue and RED shoes", {"colour": "Red"}, False),
        (COLOR, "Shoes", {"colour": "Red"}, False),
        (COLOR, "Blue shoes", {"colour": "Navy Blue"}, False),
        (COLOR, "Red Tape shoes", {"colour": "Blue", "brand": "Red Tape"}, False),
        (COLOR, "Blue shoes", {"colour": ""}, False),
        (COLOR, "Blue shoes", {}, False),
        (BRAND, "iPanema shoes", {"brand": "Unseen"}, True),
        (BRAND, "Unseen's shoes", {"brand": "unseen"}, False),
    ],
)
def test_contradictions(check, caption, row, expected):
    assert check.is_contradicted(caption, row) is expected


def test_novelty_is_the_shrunk_mahalanobis_distance():
    rng = np.random.default_rng(0)
    train, queries = np.split(rng.normal(size=(220, 12)) @ rng.normal(size=(12, 12)), [200])
    reference = ShrunkCovariance(shrinkage=0.5).fit(train).mahalanobis(queries)
    ratios = NoveltyDetector.fit(train).compute_distances(queries) / reference
    assert ratios == pytest.approx(ratios[0])


@pytest.mark.parametrize("validation_count", [5, 300])
def test_novelty_threshold_gives_few_false_alarms(validation_count):
    rng = np.random.default_rng(0)
    train, validation, test = (rng.normal(size=(n, 32)) for n in (150, validation_count, 2000))
    detector = NoveltyDetector.fit(train)
    threshold = check_calibration._select_max_distance(detector, train, validation)
    assert 0.002 < (detector.compute_distances(test) > threshold).mean() < 0.05
    assert (detector.compute_distances(test + 2) > threshold).mean() > 0.99


def test_error_probabilities_match_logistic_regression():
    rng = np.random.default_rng(0)
    signals = rng.normal([3, -1, 0], [0.1, 5, 0], (4000, 3))
    is_wrong = rng.random(4000) < expit(10 * (signals[:, 0] - 3) + 0.2 * signals[:, 1])
    *weights, bias = check_calibration.fit_error_weights(signals, is_wrong)
    expected = LogisticRegression(alpha=1e-6).fit(signals, is_wrong).predict_proba(signals)[:, 1]
    assert expit(signals @ weights + bias) == pytest.approx(expected, abs=0.01)


def test_probe_doubts_a_value_that_the_image_does_not_show():
    names, rng = ["red", "blue", "green"] * 20, np.random.default_rng(0)
    samples = [Sample("", Path(), (f"A {name} shoe",), {"colour": name}) for name in names]
    embeddings = np.tile(np.eye(3, 8), (20, 1)) + 0.1 * rng.normal(size=(60, 8)) + 5
    check = check_calibration.create_column_check("colour", samples)
    weights = check_calibration._fit_probe(check, samples, embeddings.astype(np.float32))
    probabilities = np.exp(embeddings[0] @ weights[:-1] + weights[-1])
    supports = [
        check.compute_support(f"A {name} shoe", probabilities / probabilities.sum())
        for name in ("red", "blue", "mauve")
    ]
    assert supports[0] > -0.1
    assert max(supports[1:]) < -3
