"""Proportions with confidence intervals, correlations and inter-rater agreement."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

_Z_95 = 1.959964


@dataclass(frozen=True)
class Proportion:
    """A fraction of successes, with its confidence interval."""

    value: float
    """The fraction, from 0 to 1."""
    interval: tuple[float, float]
    """The 95% Wilson interval. Duplicates of an image count as one observation."""
    count: int
    """The number of outcomes."""

    @classmethod
    def from_outcomes(cls, outcomes: NDArray[Any], independent_count: int | None = None) -> Self:
        """`independent_count` sets the interval's sample size, which is `len(outcomes)` if None."""
        value, count = float(outcomes.mean()), len(outcomes)
        return cls(value, compute_wilson_interval(value, independent_count or count), count)


def compute_wilson_interval(fraction: float, count: int) -> tuple[float, float]:
    """The 95% Wilson score interval. It holds for a small `count`, and a `fraction` of 0 or 1."""
    center = fraction + _Z_95**2 / (2 * count)
    margin = _Z_95 * math.sqrt(fraction * (1 - fraction) / count + (_Z_95 / (2 * count)) ** 2)
    scale = 1 + _Z_95**2 / count
    return max(0.0, (center - margin) / scale), min(1.0, (center + margin) / scale)


def compute_krippendorff_alpha(units: Sequence[Sequence[float]]) -> float | None:
    """Krippendorff's alpha for interval data. Each unit lists the values that its raters gave.

    1 is perfect agreement and 0 is chance agreement. None if no unit has two raters, or if all
    values are equal.
    """
    pairable_units = [unit for unit in units if len(unit) > 1]
    values = [value for unit in pairable_units for value in unit]
    if len(set(values)) < 2:
        return None
    within_variance = sum(len(unit) * np.var(unit, ddof=1) for unit in pairable_units) / len(values)
    return float(1 - within_variance / np.var(values, ddof=1))


def compute_pearson(x: NDArray[Any], y: NDArray[Any]) -> NDArray[np.float64]:
    """Pearson's r along the last axis, and 0 where `x` or `y` is constant.

    The bootstrap needs it batched, which `statistics.correlation` is not, and importing
    `scipy.stats` takes longer than measuring a small directory of images.
    """
    x, y = (values - values.mean(-1, keepdims=True) for values in (x, y))
    norms = np.sqrt((x**2).sum(-1) * (y**2).sum(-1))
    return np.asarray((x * y).sum(-1) / np.where(norms > 0, norms, 1), np.float64)


def compute_spearman(x: NDArray[Any], y: NDArray[Any]) -> float:
    """Spearman's rank correlation, and 0 if `x` or `y` is constant."""
    if not (np.ptp(x) and np.ptp(y)):
        return 0.0
    return statistics.correlation(x.tolist(), y.tolist(), method="ranked")
