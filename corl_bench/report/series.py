"""Computes the values that figures plot. All are normalised, so seeds with different task orders can be averaged."""

from statistics import fmean

import numpy as np

from corl_bench.results.schema import Result
from corl_bench.tables.forward_transfer import select_results_with_curves
from corl_bench.tables.rows import Row
from corl_bench.utils.arrays import Array


def select_full_matrix_results(row: Row) -> list[Result]:
    """Return the results of `row` that were evaluated on every task so far after each task."""
    return [result for result in row.results if result.settings.full_matrix]


def select_curve_results(row: Row) -> list[Result]:
    """Return the results of `row` with most evaluations: those with learning curves, then with the full matrix."""
    results = select_results_with_curves(row.results) or row.results
    return [result for result in results if result.settings.full_matrix] or results


def compute_progress(row: Row) -> Array:
    """Return the mean score on the tasks so far, with shape (seed with the full matrix, number of tasks learned)."""
    return np.array([np.nanmean(result.normalized_returns, axis=1) for result in select_full_matrix_results(row)])


def compute_mean_matrix(row: Row) -> Array:
    """Return the return matrix averaged over the seeds that have all of it, or over all seeds if none has."""
    results = select_full_matrix_results(row) or row.results
    return np.asarray(np.mean([result.normalized_returns for result in results], axis=0))


def compute_curves(row: Row, task_index: int) -> tuple[Array, Array]:
    """Return the learning curves of `select_curve_results(row)` on the task that was learned at `task_index`.

    Returns:
        The steps since the start of the run that all those seeds have, and the scores with shape (seed, step). The
        score is NaN at a task boundary where the task was not evaluated.
    """
    curves = [_get_curve_points(result, task_index) for result in select_curve_results(row)]
    steps = sorted(set.intersection(*map(set, curves)))
    return np.array(steps), np.array([[points[step] for step in steps] for points in curves])


def _get_curve_points(result: Result, task_index: int) -> dict[int, float]:
    steps, references = result.settings.steps, result.ordered_tasks[task_index].references
    returns: dict[int, float] = {}
    for index, stage in enumerate(result.stages[task_index:], start=task_index):
        for snapshot in stage.curve:
            if episode_returns := snapshot.episode_returns[task_index]:
                returns[index * steps + snapshot.step] = fmean(episode_returns)
        returns[(index + 1) * steps] = float(result.returns[index, task_index])
    return {step: references.normalize(value) for step, value in returns.items()}
