"""The checks that a submission to the leaderboard must pass (leaderboard/RULES.md)."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache

from corl_bench.core.budget import UNLIMITED
from corl_bench.errors import UsageError
from corl_bench.results.loading import ResultSource, load_results
from corl_bench.results.schema import FIRST_TUNING_SEED, Result
from corl_bench.runs.spec import make_sequence_record
from corl_bench.sequences.catalog import SEQUENCE_DEFINITIONS
from corl_bench.sequences.factory import make_sequence
from corl_bench.tables.ranking import TableKey
from corl_bench.tables.shipped import get_reference_directory
from corl_bench.tables.variants import cluster_results, find_configuration_conflict, find_variants, get_conditions

_Groups = dict[tuple[TableKey, str], list[Result]]
"""Results, keyed by table and agent label."""


def validate_results(source: ResultSource) -> tuple[int, list[str]]:
    """Check results against the submission rules. The seeds of a shipped row that they extend count as present.

    Args:
        source: Results, result files, or directories that contain them.

    Returns:
        The number of readable results, and one message per rule violation or unreadable file.

    Raises:
        UsageError: A path does not exist.
    """
    with warnings.catch_warnings(record=True) as load_warnings:
        warnings.simplefilter("always")
        results = load_results(source)
    problems = [str(warning.message) for warning in load_warnings]
    load_shipped_groups = cache(lambda: _group_results(load_results(get_reference_directory())))
    for (key, agent), group in _group_results(results).items():
        result_problems = (problem for result in group for problem in _find_result_problems(result))
        unique_problems = dict.fromkeys([*result_problems, *_find_row_problems(group, load_shipped_groups)])
        row_name = f"{agent} on {key.sequence} {key.quality}{key.task_labels_suffix}"
        problems += [f"{row_name}: {problem}" for problem in unique_problems]
    return len(results), problems if results or problems else ["No result.json found."]


def _find_result_problems(result: Result) -> Iterator[str]:
    sequence, settings = result.sequence, result.settings
    try:
        standard = make_sequence(sequence.name, sequence.quality) if sequence.name in SEQUENCE_DEFINITIONS else None
    except UsageError:
        standard = None
    if standard is None or make_sequence_record(standard) != sequence:
        yield "the sequence is not the current version of a standard one."
        return
    if TableKey.from_result(result).is_dev:
        yield f"{sequence.name} is for tuning. Submit results of {sequence.name.removesuffix('-dev')}."
    if result.task_order != (standard.get_task_order(settings.seed) if standard.shuffled else None):
        yield f"seed {settings.seed} does not have its standard task order."
    for name in ("steps", "episodes"):
        if getattr(settings, name) != getattr(standard, name):
            yield f"{name} is {getattr(settings, name):,}, and the standard is {getattr(standard, name):,}."
    if settings.budget not in (*standard.tiers, UNLIMITED):
        yield f"the budget {settings.budget.name} is not a named tier."
    if not settings.isolate:
        yield "it ran with isolate=False."
    if (step := max(stage.max_reported_step or 0 for stage in result.stages)) > settings.steps:
        yield f"seed {settings.seed} reported step {step:,}, and {settings.steps:,} steps are allowed."
    if settings.seed >= FIRST_TUNING_SEED:
        yield f"seed {settings.seed} is a tuning seed. Submit only seeds below {FIRST_TUNING_SEED}."


def _group_results(results: list[Result]) -> _Groups:
    groups: _Groups = defaultdict(list)
    for result in results:
        groups[TableKey.from_result(result), result.agent.label].append(result)
    return groups


def _find_row_problems(group: list[Result], load_shipped_groups: Callable[[], _Groups]) -> Iterator[str]:
    group = [result for result in group if result.settings.seed < FIRST_TUNING_SEED]
    if not group:
        return
    if len(find_variants(group)) > 1 or find_configuration_conflict(group):
        yield "its results come from different configurations or versions of the agent."
    if len(cluster_results(group, get_conditions)) > 1:
        yield "its results come from different datasets or major versions of MuJoCo."
    seeds = sorted(result.settings.seed for result in group)
    if missing_seeds := set(range(seeds[-1])).difference(seeds):
        missing_seeds -= {
            result.settings.seed
            for result in load_shipped_groups()[TableKey.from_result(group[0]), group[0].agent.label]
            if len(find_variants([group[0], result])) == len(cluster_results([group[0], result], get_conditions)) == 1
        }
    if missing_seeds or len(set(seeds)) < len(seeds):
        yield f"the seeds must be 0, 1, 2 and so on, with no duplicate or gap; they are {seeds}."
