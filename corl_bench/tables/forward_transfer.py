"""Forward transfer, as defined in Continual World."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from corl_bench.results.schema import Result
from corl_bench.utils.arrays import Array

_MAX_BASELINE_AREA = 0.95
"""Tasks with a larger baseline area are excluded, because the denominator `1 - area` is near zero."""


class ForwardTransfer(NamedTuple):
    """One row's forward transfer, and the amount of data behind it."""

    value: float
    seed_count: int
    point_count: int
    """Number of curve points per task that the row and the baseline have in common."""
    is_downsampled: bool
    """Whether `point_count` is less than the row's own number of curve points."""


def select_results_with_curves(results: Iterable[Result]) -> list[Result]:
    """Return the `results` that have a learning curve for every task."""
    return [result for result in results if result.settings.curves and all(stage.curve for stage in result.stages)]


class TransferBaseline:
    """The runs that forward transfer is measured against. At least one of `results` must have curves."""

    def __init__(self, results: Iterable[Result]) -> None:
        self._results = {result.settings.seed: result for result in select_results_with_curves(results)}
        self._point_count = math.gcd(*map(_count_points, self._results.values()))
        self._areas: dict[tuple[tuple[int, ...] | None, int], Array] = {}

    def compute_transfer(self, results: Iterable[Result]) -> ForwardTransfer | None:
        """Return the mean over tasks of (AUC - baseline AUC) / (1 - baseline AUC).

        Both areas use the seeds and the curve points that `results` and the baseline have in common, so a run
        compared with itself gives 0. If they have no seed in common, all seeds of both are used.

        Returns:
            None if `results` have no curves, or if the baseline's area exceeds `_MAX_BASELINE_AREA` on every task.
        """
        results = select_results_with_curves(results)
        if not results:
            return None
        common_seeds = tuple(result.settings.seed for result in results if result.settings.seed in self._results)
        if common_seeds:
            results = [result for result in results if result.settings.seed in self._results]
        own_point_counts = [_count_points(result) for result in results]
        point_count = math.gcd(self._point_count, *own_point_counts)
        baseline_areas = self._get_areas(common_seeds or None, point_count)
        if not (included := baseline_areas <= _MAX_BASELINE_AREA).any():
            return None
        gains = _compute_areas(results, point_count) - baseline_areas
        value = float((gains[included] / (1 - baseline_areas[included])).mean())
        seed_count = min(len(results), len(self._results))
        return ForwardTransfer(value, seed_count, point_count, point_count < max(own_point_counts))

    def _get_areas(self, seeds: tuple[int, ...] | None, point_count: int) -> Array:
        """Return the baseline's cached areas over `seeds`, or over all seeds if `seeds` is None."""
        if (seeds, point_count) not in self._areas:
            results = [self._results[seed] for seed in seeds or self._results]
            self._areas[seeds, point_count] = _compute_areas(results, point_count)
        return self._areas[seeds, point_count]


def _count_points(result: Result) -> int:
    return min(result.settings.curves, result.settings.steps)


def _compute_areas(results: Sequence[Result], point_count: int) -> Array:
    """Return each task's area under the learning curve, averaged over `results`, in the order of `sequence.tasks`."""
    areas = np.empty((len(results), len(results[0].stages)))
    for run_areas, result in zip(areas, results, strict=True):
        indices = range(len(result.stages))
        run_areas[result.task_order or list(indices)] = [_compute_area(result, index, point_count) for index in indices]
    return np.asarray(areas.mean(axis=0))


def _compute_area(result: Result, task_index: int, point_count: int) -> float:
    """Return the mean normalised score, clipped to [0, 1], at `point_count` evenly spaced steps of one task.

    Each step takes the first evaluation at or after it. That is the snapshot that the run would have taken with
    `curves=point_count`, provided that `point_count` divides its own number of curve points.
    """
    stage, references = result.stages[task_index], result.ordered_tasks[task_index].references
    evaluations = [*(snapshot.episode_returns for snapshot in stage.curve), stage.episode_returns]
    returns = [math.fsum(cells[task_index]) / len(cells[task_index]) for cells in evaluations]
    scores = [min(max(references.normalize(value), 0.0), 1.0) for value in returns]
    steps = (point * result.settings.steps / point_count for point in range(1, point_count + 1))
    return math.fsum(scores[bisect_left(stage.curve, step, key=attrgetter("step"))] for step in steps) / point_count
