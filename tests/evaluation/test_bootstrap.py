import numpy as np
import pytest

from cutline.evaluation.bootstrap import (
    bootstrap_statistic,
    compute_interval,
    resample_scores,
    run_paired_test,
)
from cutline.evaluation.metrics.references import build_mean_statistics


def resample_means(values, seed=0, image_indices=None):
    image_indices = np.arange(len(values)) if image_indices is None else image_indices
    return resample_scores({"mean": build_mean_statistics(values)}, image_indices, 2000, seed)[
        "mean"
    ]


def test_interval_of_a_mean_matches_the_normal_approximation():
    values = np.random.default_rng(0).normal(size=900)
    margin = 1.96 * values.std() / 30
    assert compute_interval(resample_means(values)) == pytest.approx(
        values.mean() + np.array([-margin, margin]), abs=0.006
    )


def test_resamples_do_not_depend_on_the_batch_size():
    expected = np.random.default_rng(3).integers(5001, size=(250, 5001))  # three batches
    assert np.array_equal(bootstrap_statistic(lambda indices: indices, 5001, 250, 3), expected)


def test_interval_ignores_nan_and_interpolates_on_request():
    values = np.append(np.arange(500.0), np.nan)
    assert compute_interval(values) == (12, 487)
    assert compute_interval(values, interpolate=True) == pytest.approx((12.475, 486.525))


def test_rows_of_one_image_are_resampled_together():
    values = np.random.default_rng(0).normal(size=50)
    assert resample_means(values.repeat(5), image_indices=np.arange(50).repeat(5)) == pytest.approx(
        resample_means(values)
    )


def test_paired_test_detects_a_small_gain_and_is_calibrated_on_noise():
    rng = np.random.default_rng(0)

    def compute_p_value(gain):
        difficulty = 10 * rng.normal(size=100)
        scores, baseline = difficulty + rng.normal(size=100) + gain, difficulty
        return run_paired_test(
            scores.mean(), baseline.mean(), resample_means(scores), resample_means(baseline)
        ).p_value

    assert compute_p_value(0.6) < 0.01
    assert 0.01 <= np.mean([compute_p_value(0) < 0.05 for _ in range(600)]) <= 0.1
