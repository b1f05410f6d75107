"""The percentile bootstrap: confidence intervals and paired tests by resampling images."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cutline.evaluation.metrics.hash_index import Floats, Ints
from cutline.evaluation.metrics.references import Statistics, compute_scores

_MAX_INDICES_PER_BATCH = 500_000


@dataclass(frozen=True)
class Difference:
    """The paired bootstrap test of one metric between two systems."""

    other: float
    """The other system's score."""
    difference: float
    """This system's score minus the other system's."""
    interval: tuple[float, float]
    """The 95% confidence interval of the difference."""
    p_value: float
    """The two-sided p-value of the difference."""


def bootstrap_statistic(
    statistic: Callable[[Ints], Floats], unit_count: int, resample_count: int, seed: int = 0
) -> Floats:
    """Evaluate `statistic` on `resample_count` resamples, with replacement, of `unit_count` units.

    `statistic` maps unit indices [batch, unit_count] to values [batch, ...]. The same `seed` and
    `unit_count` give the same resamples.
    """
    rng, batch_size = np.random.default_rng(seed), _MAX_INDICES_PER_BATCH // unit_count + 1
    batches = (
        rng.integers(unit_count, size=(min(batch_size, resample_count - start), unit_count))
        for start in range(0, resample_count, batch_size)
    )
    return np.concatenate(list(map(statistic, batches)))


def compute_interval(resampled: Floats, *, interpolate: bool = False) -> tuple[float, float]:
    """The 2.5th and 97.5th percentiles of the finite values in `resampled`.

    They are order statistics, as in sacreBLEU, or with `interpolate` linear between two of them.
    """
    ordered = np.sort(resampled[np.isfinite(resampled)])
    tail = len(ordered) // 40
    low, high = np.percentile(ordered, [2.5, 97.5]) if interpolate else ordered[[tail, -1 - tail]]
    return float(low), float(high)


def compute_corpus_scores(
    statistics: Statistics, rows: Ints | slice = slice(None)
) -> dict[str, float]:
    """The corpus-level scores of `rows`. A metric that is undefined for them is omitted."""
    scores = compute_scores({name: values[rows].sum(0) for name, values in statistics.items()})
    return {name: float(value) for name, value in scores.items() if np.isfinite(value)}


def resample_scores(
    statistics: Statistics, image_indices: Ints, resample_count: int, seed: int
) -> dict[str, Floats]:
    """Each metric's corpus score on each resample. Rows of one image are resampled together."""
    image_count = int(image_indices.max()) + 1
    rows = np.hstack(list(statistics.values()))
    image_totals = np.zeros((image_count, rows.shape[1]))
    np.add.at(image_totals, image_indices, rows)

    def sum_statistics(indices: Ints) -> Floats:
        indices += np.arange(len(indices))[:, None] * image_count
        multiplicities = np.bincount(indices.ravel(), minlength=indices.size)
        return multiplicities.reshape(-1, image_count) @ image_totals

    totals = bootstrap_statistic(sum_statistics, image_count, resample_count, seed)
    column_ends = np.cumsum([values.shape[1] for values in statistics.values()])
    return compute_scores(dict(zip(statistics, np.hsplit(totals, column_ends[:-1]), strict=True)))


def run_paired_test(
    score: float, other_score: float, resampled: Floats, other_resampled: Floats
) -> Difference:
    """Test `score - other_score`. Both systems must have been resampled with the same seed."""
    differences, observed = resampled - other_resampled, score - other_score
    is_extreme = np.abs(differences - np.nanmean(differences)) >= abs(observed) - 1e-12
    p_value = float(is_extreme.sum() + 1) / (len(differences) + 1)
    return Difference(other_score, observed, compute_interval(differences), p_value)
