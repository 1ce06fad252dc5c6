"""Measures how often each printed 95% interval contains the true value. docs/tables.md quotes the output.

python benchmarks/coverage.py
"""

from functools import partial

import numpy as np
from scipy.stats import trim_mean

from corl_bench.tables.statistics import compute_iqm_interval, compute_mean_interval
from leaderboard.pages.scores import RunKey, Setting
from leaderboard.pages.verdicts import Estimate

SEED_COUNTS = (3, 5, 10)
TRIAL_COUNT = 4_000
POPULATION_SIZE = 1_000_000
COLLAPSE_PROBABILITY, COLLAPSE_DROP = 0.2, 10


def sample_normal(rng, shape):
    return rng.standard_normal(shape)


def sample_skewed(rng, shape):
    """Sample scores with an upper bound and an exponential lower tail."""
    return 1 - rng.exponential(size=shape)


def sample_collapse(rng, shape):
    """Sample normal scores, of which `COLLAPSE_PROBABILITY` drop by `COLLAPSE_DROP` standard deviations."""
    return rng.standard_normal(shape) - COLLAPSE_DROP * (
        (rng.random(shape) < COLLAPSE_PROBABILITY) - COLLAPSE_PROBABILITY
    )


DISTRIBUTIONS = {"Normal": sample_normal, "Skewed": sample_skewed, "Collapse": sample_collapse}
"""Each has mean 0."""


def simulate_mean(sample, rng, seed_count, trial_count):
    """Return the true mean and one interval per trial. PER, BWT and normalised PER all use this interval."""
    return 0, [compute_mean_interval(scores) for scores in sample(rng, (trial_count, seed_count))]


def simulate_iqm(sample, rng, seed_count, trial_count, *, setting_count, spacing):
    """Return the population IQM and one interval per trial, for settings whose means are `spacing` apart."""
    means, scales = spacing * np.arange(setting_count)[:, None], np.resize([1, 0.5, 1.5], (setting_count, 1))
    population_iqm = trim_mean(means + scales * sample(rng, (setting_count, POPULATION_SIZE)), 0.25, axis=None)
    trials = means + scales * sample(rng, (trial_count, setting_count, seed_count))
    return population_iqm, [compute_iqm_interval(list(strata)) for strata in trials]


def simulate_paired(sample, rng, seed_count, trial_count, *, setting_count, spacing=0, seed_correlation=0):
    """Return the true mean difference and one interval of `leaderboard/pages/verdicts.py` per trial.

    The first agent's scores follow `sample` and the second's are normal. The settings' true differences are `spacing`
    apart. `seed_correlation` is the correlation between the differences of one seed in two settings.
    """

    def sample_differences(row_count):
        shape = (trial_count, row_count, seed_count)
        return sample(rng, shape) - sample_normal(rng, shape)

    effects = spacing * np.arange(setting_count)[:, None]
    trials = effects + (1 - seed_correlation) ** 0.5 * sample_differences(setting_count)
    trials += seed_correlation**0.5 * sample_differences(1)
    keys = [RunKey(Setting(str(index), "M"), seed) for index, seed in np.ndindex(setting_count, seed_count)]
    estimates = (Estimate.from_differences(dict(zip(keys, differences.flat, strict=True))) for differences in trials)
    return effects.mean(), [estimate.interval for estimate in estimates]


SIMULATIONS = {
    "Row mean": simulate_mean,
    "IQM, 2 settings": partial(simulate_iqm, setting_count=2, spacing=1),
    "IQM, 3 settings": partial(simulate_iqm, setting_count=3, spacing=1),
    "IQM, 6 settings": partial(simulate_iqm, setting_count=6, spacing=1),
    "IQM, 3 distant settings": partial(simulate_iqm, setting_count=3, spacing=5),
    "IQM, 6 distant settings": partial(simulate_iqm, setting_count=6, spacing=5),
    "Paired, 1 setting": partial(simulate_paired, setting_count=1),
    "Paired, 6 settings": partial(simulate_paired, setting_count=6),
    "Paired, 6 unequal effects": partial(simulate_paired, setting_count=6, spacing=1),
    "Paired, 6 correlated settings": partial(simulate_paired, setting_count=6, seed_correlation=0.25),
}


def measure_coverage(simulation, distribution, seed_count, trial_count=TRIAL_COUNT):
    """Return the percentage of intervals that contain the true value, for keys of `SIMULATIONS` and `DISTRIBUTIONS`."""
    rng = np.random.default_rng(0)
    true_value, intervals = SIMULATIONS[simulation](DISTRIBUTIONS[distribution], rng, seed_count, trial_count)
    return 100 * np.mean([low <= true_value <= high for low, high in intervals])


def format_coverage(percentage):
    """Round `percentage`, and set it in bold if that is outside 92 to 98."""
    rounded = round(percentage)
    return str(rounded) if 92 <= rounded <= 98 else f"**{rounded}**"


def main():
    """Print the coverage of every simulation as a Markdown table."""
    print(f"| Interval | {' | '.join(DISTRIBUTIONS)} |\n|---|{'--:|' * len(DISTRIBUTIONS)}")
    for simulation in SIMULATIONS:
        cells = [
            " / ".join(format_coverage(measure_coverage(simulation, distribution, count)) for count in SEED_COUNTS)
            for distribution in DISTRIBUTIONS
        ]
        print(f"| {simulation} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
