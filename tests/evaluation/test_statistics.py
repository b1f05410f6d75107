import numpy as np
import pytest
from scipy import stats

from cutline.evaluation.statistics import (
    compute_krippendorff_alpha,
    compute_pearson,
    compute_spearman,
    compute_wilson_interval,
)


def test_krippendorff_alpha_matches_the_published_example():
    # Krippendorff (2011), "Computing Krippendorff's Alpha-Reliability", with missing data.
    units = [[1, 1, 1], [2, 2, 3, 2], [3] * 4, [3] * 4, [2] * 4, [1, 2, 3, 4], [4] * 4]
    units += [[1, 1, 2, 1], [2] * 4, [5] * 3, [1, 1], [3]]
    assert compute_krippendorff_alpha(units) == pytest.approx(0.849, abs=5e-4)
    assert compute_krippendorff_alpha([[1], [2]]) is None


def test_wilson_interval_matches_scipy():
    for wins in (0, 3, 10):
        expected = stats.binomtest(wins, 10).proportion_ci(method="wilson")
        assert compute_wilson_interval(wins / 10, 10) == pytest.approx(tuple(expected), abs=1e-6)


def test_correlations_match_scipy_and_are_zero_for_a_constant():
    x, y = np.random.default_rng(0).integers(5, size=(2, 3, 40))  # with ties
    assert compute_pearson(x, y) == pytest.approx(stats.pearsonr(x, y, axis=-1).statistic)
    assert compute_spearman(x[0], y[0]) == pytest.approx(stats.spearmanr(x[0], y[0]).statistic)
    assert compute_pearson(x[0], np.ones(40)) == compute_spearman(x[0], np.ones(40)) == 0
