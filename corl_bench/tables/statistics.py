"""Estimates and 95% confidence intervals over seeds. `benchmarks/coverage.py` measures the intervals' coverage."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from corl_bench.utils.arrays import Array

MIN_SEEDS = 3
"""Minimum seed count for a confidence interval, a significance test or a rank."""
_WEIGHT_TOLERANCE = 1e-9
"""Absorbs rounding errors in cumulative weights."""

Interval = tuple[float, float]


def _compute_margin(samples: Sequence[Array]) -> float:
    """Return the half-width of the 95% t-interval for a sum or difference of independent sample means.

    The degrees of freedom follow the Welch-Satterthwaite equation, which gives n - 1 for a single sample.
    """
    from scipy.special import stdtrit

    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    if (total_variance := variances.sum()) == 0:
        return 0.0
    degrees_of_freedom = 1 / ((variances / total_variance) ** 2 / [len(sample) - 1 for sample in samples]).sum()
    return float(stdtrit(degrees_of_freedom, 0.975) * total_variance**0.5)


def compute_mean_interval(scores: Array) -> Interval | None:
    """Return the 95% t-interval for the mean of `scores`, or None if there are fewer than `MIN_SEEDS`."""
    if len(scores) < MIN_SEEDS:
        return None
    mean, margin = float(scores.mean()), _compute_margin([scores])
    return mean - margin, mean + margin


def is_within_noise(scores: Array, other_scores: Array) -> bool:
    """Return True unless Welch's two-sided test separates the two means at 5%, with `MIN_SEEDS` scores on each side."""
    if min(len(scores), len(other_scores)) < MIN_SEEDS:
        return True
    return bool(abs(scores.mean() - other_scores.mean()) <= _compute_margin([scores, other_scores]))


class _PooledScores(NamedTuple):
    """The scores of all strata in ascending order, weighted so that every stratum has the same total weight."""

    scores: Array
    cumulative_weights: Array
    trim_fraction: float
    """One quarter, rounded down to a whole number of scores as in `scipy.stats.trim_mean`."""

    @classmethod
    def from_strata(cls, strata: Sequence[Array]) -> _PooledScores:
        seed_counts = np.array([len(stratum) for stratum in strata])
        scores, weights = np.concatenate(strata), np.repeat(1 / (seed_counts * len(strata)), seed_counts)
        order, balanced_count = scores.argsort(), len(strata) * int(seed_counts.min())
        return cls(scores[order], weights[order].cumsum(), balanced_count // 4 / balanced_count)

    def compute_trimmed_mean(self, fraction: float) -> float:
        weights = np.diff(self.cumulative_weights.clip(fraction, 1 - fraction), prepend=fraction)
        return float(weights @ self.scores / weights.sum())


def compute_iqm(strata: Sequence[Array]) -> float:
    """Return the interquartile mean (IQM) of `strata`, which holds one array of per-seed scores per setting.

    With equal seed counts this is `scipy.stats.trim_mean(strata, 0.25, axis=None)`, as in rliable (Agarwal et al.,
    2021). With unequal counts every stratum has the same weight, and the smallest count sets the trimmed fraction.
    """
    pooled = _PooledScores.from_strata(strata)
    return pooled.compute_trimmed_mean(pooled.trim_fraction)


def compute_iqm_interval(strata: Sequence[Array]) -> Interval | None:
    """Return a 95% interval for the population IQM, or None if a stratum has fewer than `MIN_SEEDS` scores.

    This is the Tukey-McLaughlin t-interval for a trimmed mean, with the winsorized variance taken within each
    stratum. Two corrections keep its coverage at few seeds. Scores are winsorized at the nearest trimmed scores
    rather than at the outermost retained ones. The interval also spans the mean trimmed by exactly one quarter,
    because rounding the trimmed fraction down biases `compute_iqm`.
    """
    if min(map(len, strata)) < MIN_SEEDS:
        return None
    pooled = _PooledScores.from_strata(strata)
    fraction = pooled.trim_fraction
    levels = [fraction - _WEIGHT_TOLERANCE, 1 - fraction + _WEIGHT_TOLERANCE]
    minimum, maximum = pooled.scores.take(pooled.cumulative_weights.searchsorted(levels), mode="clip")
    margin = _compute_margin([stratum.clip(minimum, maximum) for stratum in strata]) / len(strata) / (1 - 2 * fraction)
    estimates = pooled.compute_trimmed_mean(fraction), pooled.compute_trimmed_mean(0.25)
    return min(estimates) - margin, max(estimates) + margin


def compute_improvement_probability(strata: Sequence[Array], other_strata: Sequence[Array]) -> float:
    """Return the probability that a score in `strata` exceeds one in `other_strata`, in a random stratum.

    A tie counts half.
    """
    probabilities = []
    for scores, other_scores in zip(strata, map(np.sort, other_strata), strict=True):
        win_counts = (other_scores.searchsorted(scores, "left") + other_scores.searchsorted(scores, "right")) / 2
        probabilities.append(win_counts.mean() / len(other_scores))
    return float(np.mean(probabilities))
