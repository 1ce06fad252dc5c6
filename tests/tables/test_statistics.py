import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import stats

from corl_bench.tables.statistics import (
    compute_improvement_probability,
    compute_iqm,
    compute_iqm_interval,
    compute_mean_interval,
    is_within_noise,
)

ROOT = Path(__file__).parents[2]
SCORE_VALUES = st.integers(-50, 50)
SAMPLES = st.lists(SCORE_VALUES, min_size=3, max_size=8).map(np.array)
VARYING_SAMPLES = SAMPLES.filter(lambda sample: sample.std() > 0)


@given(arrays(int, array_shapes(min_dims=2, max_dims=2, max_side=7), elements=SCORE_VALUES, fill=st.nothing()))
def test_iqm_with_equal_seed_counts_equals_trim_mean(scores):
    assert compute_iqm(list(scores)) == pytest.approx(stats.trim_mean(scores, 0.25, axis=None), abs=1e-9)


def test_iqm_with_unequal_seed_counts_weights_settings_equally():
    scores = np.random.default_rng(0).random((3, 3))
    strata = [scores[0], np.tile(scores[1], 4), np.tile(scores[2], 2)]
    assert compute_iqm(strata) == pytest.approx(stats.trim_mean(scores, 0.25, axis=None))
    assert compute_iqm([np.zeros(1), np.ones(9)]) == pytest.approx(0.5)


def test_iqm_interval_matches_manual_calculation():
    # Two scores are trimmed at each end, so scores are winsorized to [2, 8]: [2, 2, 3, 5] and [4, 6, 8, 8].
    variances = np.array([2, 11 / 3]) / 4
    degrees_of_freedom = 3 * variances.sum() ** 2 / (variances**2).sum()
    margin = stats.t.ppf(0.975, degrees_of_freedom) * variances.sum() ** 0.5
    interval = compute_iqm_interval([np.array([-90, 2, 3, 5]), np.array([4, 6, 8, 70])])
    assert interval == pytest.approx((4.5 - margin, 4.5 + margin))


@given(st.lists(SAMPLES, min_size=2, max_size=6))
def test_iqm_interval_with_any_seed_counts_contains_iqm(strata):
    low, high = compute_iqm_interval(strata)
    assert low <= compute_iqm(strata) <= high


@given(VARYING_SAMPLES)
def test_mean_interval_equals_scipy_t_interval(sample):
    assert compute_mean_interval(sample) == pytest.approx(tuple(stats.ttest_1samp(sample, 0).confidence_interval()))


@given(VARYING_SAMPLES, VARYING_SAMPLES)
def test_is_within_noise_agrees_with_scipy_welch_test(sample, other_sample):
    p_value = stats.ttest_ind(sample, other_sample, equal_var=False).pvalue
    assert is_within_noise(sample, other_sample) == (p_value >= 0.05)


@given(SAMPLES, SAMPLES)
def test_probability_of_improvement_equals_mann_whitney_statistic(sample, other_sample):
    expected = stats.mannwhitneyu(sample, other_sample, method="asymptotic").statistic / len(sample) / len(other_sample)
    assert compute_improvement_probability([sample], [other_sample]) == pytest.approx(expected)


def test_statistics_with_two_seeds_give_no_interval_and_no_significance():
    two_seeds, three_seeds = np.array([100, 100.1]), np.array([0, 0.1, 0.2])
    assert compute_mean_interval(two_seeds) is None
    assert compute_iqm_interval([three_seeds, two_seeds]) is None
    assert is_within_noise(two_seeds, three_seeds)


@pytest.mark.parametrize(
    ("simulation", "distribution", "seed_count"),
    [
        ("Row mean", "Normal", 3),
        ("Row mean", "Normal", 5),
        ("IQM, 3 settings", "Normal", 5),
        ("IQM, 6 settings", "Normal", 3),
        ("IQM, 6 settings", "Skewed", 5),
        ("IQM, 6 settings", "Collapse", 10),
        ("Paired, 6 correlated settings", "Normal", 3),
    ],
)
def test_interval_coverage_in_simulation_is_92_to_98_percent(simulation, distribution, seed_count):
    measure_coverage = runpy.run_path(str(ROOT / "benchmarks" / "coverage.py"))["measure_coverage"]
    assert 92 <= measure_coverage(simulation, distribution, seed_count, trial_count=1_000) <= 98
