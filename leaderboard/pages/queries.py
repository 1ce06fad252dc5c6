"""Selects shipped results by agent, options and budget."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from operator import attrgetter
from pathlib import Path

import corl_agents
from corl_bench.results.loading import load_results
from corl_bench.results.schema import AgentRecord, Result, find_conflict
from corl_bench.runs.options import make_agent_record
from corl_bench.tables.ranking import Table, build_tables
from corl_bench.tables.shipped import get_standard_budget
from leaderboard.pages.scores import RunKey, Scores, Setting

LEADERBOARD_DIRECTORY = Path(__file__).parents[1]
DEFAULT_BUDGETS = ("1k", "32MiB", "unlimited")
"""The standard MuJoCo and Atari tiers, and the tier of the agents that keep every dataset."""

type Metric = str | Callable[[Result], float]
"""The name of an attribute of `Result`, or a function of the result."""


def specify_agent(name: str, **options: object) -> AgentRecord:
    """Return the record that a run of `corl_agents.make(name, **options)` stores.

    Raises:
        UsageError: if `name` or an option is unknown, or a value is invalid.
    """
    return make_agent_record(corl_agents.make(name, **options), {})


@cache
def load_shipped_results(directory: str) -> list[Result]:
    """Load the results in `directory`, which is relative to `LEADERBOARD_DIRECTORY`."""
    return load_results(LEADERBOARD_DIRECTORY / directory)


@cache
def _group_by_label(directory: str) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for result in load_shipped_results(directory):
        groups[result.agent.label].append(result)
    return groups


@cache
def build_shipped_tables() -> list[Table]:
    """Return the tables of the results in `LEADERBOARD_DIRECTORY / "results"`."""
    return build_tables(load_shipped_results("results"))


def has_standard_budget(table: Table) -> bool:
    """Return whether the budget of `table` is the standard one of its sequence."""
    return table.key.budget == get_standard_budget(table.key.sequence)


def select_long_tables(*, task_labels: bool = True) -> list[Table]:
    """Return the long track's shipped tables at the standard budget, with or without task labels."""
    tables = (table for table in build_shipped_tables() if table.key.track == "long")
    return [table for table in tables if table.key.task_labels == task_labels and has_standard_budget(table)]


def select_results(agent: AgentRecord | str, budget: str | None = None, directory: str = "results") -> list[Result]:
    """Return the results on the papers' track, with task labels, that have the name, version and options of `agent`.

    Args:
        agent: a record from `specify_agent`, or the name of a reference agent with default options.
        budget: the name of a budget tier. None selects any of `DEFAULT_BUDGETS`.
        directory: the directory to search, relative to `LEADERBOARD_DIRECTORY`.
    """
    expected = specify_agent(agent) if isinstance(agent, str) else agent
    return [
        result
        for result in _group_by_label(directory).get(expected.label, [])
        if result.agent.version == expected.version
        and result.sequence.track == "paper"
        and result.settings.task_labels
        and find_conflict(result.agent.options, expected.options) is None
        and result.settings.budget.name in (DEFAULT_BUDGETS if budget is None else [budget])
    ]


def get_setting(result: Result) -> Setting:
    """Return the sequence name and quality of `result`."""
    return Setting(result.sequence.name, result.sequence.quality)


def compute_scores(results: Iterable[Result], metric: Metric) -> Scores:
    """Return `metric` for each of `results`, which are of one agent and budget."""
    compute_metric = attrgetter(metric) if isinstance(metric, str) else metric
    return {RunKey(get_setting(result), result.settings.seed): compute_metric(result) for result in results}


def query_scores(
    agent: AgentRecord | str, metric: Metric = "normalized_per", budget: str | None = None, directory: str = "results"
) -> Scores:
    """Return `metric` for each result that `select_results` finds for `agent`, `budget` and `directory`."""
    return compute_scores(select_results(agent, budget, directory), metric)
