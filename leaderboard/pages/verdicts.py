"""Turns paired differences into an estimate and a verdict. docs/reproduction.md states the rule."""

from dataclasses import dataclass
from statistics import fmean
from typing import Literal, Self

import numpy as np

from corl_bench.tables.statistics import Interval, compute_mean_interval
from leaderboard.pages.formatting import NOT_RUN, format_count, format_number
from leaderboard.pages.scores import RunKey, Scores

type Verdict = Literal["reproduced", "not reproduced", "equivalent", "undecided"]

DECIMALS = 3
EQUIVALENCE_MARGIN = 0.05


@dataclass(frozen=True)
class Estimate:
    """A mean paired difference, with the seed as the sampling unit.

    The differences of one seed may be correlated across settings, so they count as one observation.
    """

    seed_means: list[float]
    """The mean difference over all settings, for each seed that all settings have."""
    setting_count: int

    @classmethod
    def from_differences(cls, differences: Scores) -> Self:
        """Average `differences` over the settings that occur in them."""
        settings = sorted({key.setting for key in differences})
        seeds = sorted({key.seed for key in differences})
        seed_keys = ([RunKey(setting, seed) for setting in settings] for seed in seeds)
        complete_keys = (keys for keys in seed_keys if all(key in differences for key in keys))
        return cls([fmean(differences[key] for key in keys) for keys in complete_keys], len(settings))

    @property
    def interval(self) -> Interval | None:
        """The 95% t-interval over seeds, or None with fewer than three seeds."""
        return compute_mean_interval(np.array(self.seed_means))

    def evaluate_claim(self, margin: float = 0.0) -> Verdict:
        """Return the verdict on the claim that the true mean difference is above `-margin`.

        An interval inside ±`EQUIVALENCE_MARGIN` is "equivalent" for a claim of a lead, whose `margin` is 0. For a
        claim of being about as good, it is the claim itself.
        """
        if (interval := self.interval) is None:
            return "undecided"
        low, high = interval
        if margin == 0 and -EQUIVALENCE_MARGIN < low <= high < EQUIVALENCE_MARGIN:
            return "equivalent"
        return "reproduced" if low > -margin else "not reproduced" if high < -margin else "undecided"

    def format_mean(self) -> str:
        """Format the mean, with the half-width of its interval if it has one."""
        if not self.seed_means:
            return NOT_RUN
        mean, interval = fmean(self.seed_means), self.interval
        text = format_number(mean, DECIMALS, signed=True)
        return text if interval is None else f"{text} ± {format_number(interval[1] - mean, DECIMALS)}"

    def format_sample_size(self) -> str:
        """Format the numbers of settings and of seeds that the mean is taken over."""
        return f"{format_count(self.setting_count, 'setting')}, {format_count(len(self.seed_means), 'seed')}"

    def __str__(self) -> str:
        return f"{self.format_mean()} ({self.format_sample_size()})" if self.seed_means else NOT_RUN
