"""Adds the results that ship with the package to a user's results."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from corl_bench.core.budget import UNLIMITED, Budget
from corl_bench.errors import UsageError
from corl_bench.results.loading import ResultSource, load_results
from corl_bench.results.schema import Result
from corl_bench.sequences.factory import make_sequence


def get_reference_directory() -> Path:
    """Return the directory of shipped results: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    packaged = package / "reference_results"
    return packaged if packaged.is_dir() else package.parent / "leaderboard" / "results"


def collect_results(source: ResultSource, *, reference: bool = False) -> tuple[list[Result], list[Result]]:
    """Load the results that a table or report shows.

    Args:
        source: Results, result files, or directories that contain them.
        reference: Also load the shipped results for the same sequences, or all of them if `source` has none.

    Returns:
        The results of `source`, and the shipped ones.

    Raises:
        UsageError: A path does not exist, or there is no valid result.
    """
    results = load_results(source)
    shipped = load_results(get_reference_directory()) if reference else []
    if not results and not shipped:
        paths = ", ".join(map(str, source if isinstance(source, list | tuple) else [source]))
        raise UsageError(f"No valid result.json found in {paths or 'the given paths'}.")
    return results, list(_select_comparable_results(shipped, results)) if results else shipped


def _select_comparable_results(shipped: list[Result], results: list[Result]) -> Iterator[Result]:
    """Yield the `shipped` results for the settings of `results`, at their budgets, the standard one or unlimited."""
    budgets: dict[tuple[str, str, bool], set[Budget]] = defaultdict(set)
    for result in results:
        budgets[result.sequence.name, result.sequence.quality, result.settings.task_labels].add(result.settings.budget)
    for result in shipped:
        name, budget = result.sequence.name, result.settings.budget
        used_budgets = budgets.get((name, result.sequence.quality, result.settings.task_labels))
        if used_budgets and (budget in (*used_budgets, UNLIMITED) or budget == get_standard_budget(name)):
            yield result


@cache
def get_standard_budget(sequence_name: str) -> Budget:
    """Return the budget that a run of the sequence has by default."""
    return make_sequence(sequence_name).budget()
