"""Compares agents across sequences, as Agarwal et al. (2021) recommend."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count

from corl_bench.core.agent import Track
from corl_bench.results.loading import ResultSource
from corl_bench.tables.ranking import Table, format_protocol
from corl_bench.tables.selection import AgentNames, load_selection
from corl_bench.tables.statistics import Interval, compute_improvement_probability, compute_iqm, compute_iqm_interval
from corl_bench.utils.arrays import Array

_MAX_TABLE_SETS = 16
"""Limit on the table sets compared per comparison group. Without it, the output is quadratic in the agents."""


@dataclass(frozen=True)
class AggregateScore:
    """One agent's score across settings."""

    agent: str
    iqm: float
    """The interquartile mean of normalised PER."""
    interval: Interval | None
    """The 95% interval for `iqm`. None if the agent is provisional."""
    improves_on: Mapping[str, float]
    """For each other agent, the probability that a run of this agent scores higher than a run of that one."""
    rank: int | None
    """None if the agent is provisional."""
    scores: list[Array] = field(repr=False, compare=False)
    """The normalised PER of each seed, per setting."""

    @property
    def provisional(self) -> bool:
        """Whether the agent's row is provisional in any of the settings."""
        return self.rank is None


@dataclass(frozen=True)
class AggregateComparison:
    """A comparison of agents on the settings that they have in common."""

    title: str
    agents: list[AggregateScore]
    """In descending order of IQM, including the provisional ones."""
    track: Track
    task_labels: bool
    settings: list[str]
    """The sequence, version and quality of each table."""


class _ImprovementProbabilities(Mapping[str, float]):
    """Computes each probability on access, because there are quadratically many in a comparison."""

    def __init__(self, agent: str, scores: list[Array], scores_by_agent: dict[str, list[Array]]) -> None:
        self._agent, self._scores, self._scores_by_agent = agent, scores, scores_by_agent

    def __getitem__(self, other_agent: str) -> float:
        if other_agent == self._agent:
            raise KeyError(other_agent)
        return compute_improvement_probability(self._scores, self._scores_by_agent[other_agent])

    def __iter__(self) -> Iterator[str]:
        return (agent for agent in self._scores_by_agent if agent != self._agent)

    def __len__(self) -> int:
        return len(self._scores_by_agent) - 1

    def __repr__(self) -> str:
        return repr(dict(self))


def aggregate(
    path_or_results: ResultSource,
    *,
    reference: bool = False,
    agents: AgentNames | None = None,
    labels: Mapping[str, str] | None = None,
) -> list[AggregateComparison]:
    """Compare the agents that have results on several settings (sequence, quality) at one budget and step count.

    A comparison never mixes tracks, `-dev` sequences with others, or runs with and without task labels.

    Args:
        path_or_results: Results, result files, or directories that contain them.
        reference: Also include the shipped results for the same settings, or all of them if there are no others.
        agents: The agents to include, as for `leaderboard`.
        labels: New labels, keyed by the current ones, as for `leaderboard`.

    Returns:
        One comparison per set of tables that agents have in common.

    Raises:
        UsageError: A path does not exist, there is no valid result, or `agents` or `labels` is invalid.
    """
    return aggregate_tables(load_selection(path_or_results, reference=reference, agents=agents, labels=labels).tables)


def aggregate_tables(tables: list[Table]) -> list[AggregateComparison]:
    """Return the comparisons of the ranked and provisional rows of `tables`."""
    groups: dict[tuple[object, ...], list[Table]] = defaultdict(list)
    for table in tables:
        groups[table.key.comparison_group].append(table)
    return [comparison for group in groups.values() for comparison in _aggregate_group(group)]


def _aggregate_group(tables: list[Table]) -> Iterator[AggregateComparison]:
    """Yield the comparisons within `tables`, which have the same `TableKey.comparison_group`."""
    rows = [{row.key: row for row in table.rows if row.is_rankable} for table in tables]

    def deduplicate_settings(indices: Iterable[int]) -> tuple[int, ...]:
        """Keep one table per setting: the one with the most rows, then the latest version, then the most episodes."""
        ascending = sorted(indices, key=lambda i: (len(rows[i]), tables[i].key.version, tables[i].key.episodes, -i))
        return tuple(sorted({(tables[i].key.sequence, tables[i].key.quality): i for i in ascending}.values()))

    indices_by_key: dict[str, set[int]] = defaultdict(set)
    for index, table_rows in enumerate(rows):
        for key in table_rows:
            indices_by_key[key].add(index)
    agent_sets = {key: deduplicate_settings(indices) for key, indices in indices_by_key.items()}
    agent_sets = {key: indices for key, indices in agent_sets.items() if len(indices) > 1}
    if not agent_sets:
        return
    # Each agent's own set is used besides the common one, or an ablation on few tables would narrow every comparison.
    agent_counts = Counter(agent_sets.values())
    most_common_sets = sorted(agent_counts, key=lambda indices: (-agent_counts[indices], -len(indices), indices))
    table_sets = set(most_common_sets[:_MAX_TABLE_SETS])
    table_sets.add(deduplicate_settings(set.intersection(*(indices_by_key[key] for key in agent_sets))))
    for indices in sorted(table_sets, key=lambda indices: (-len(indices), indices)):
        keys = [key for key in agent_sets if all(index in indices_by_key[key] for index in indices)]
        if len(indices) > 1 and len(keys) >= min(len(agent_sets), 2):
            labels = {key: rows[indices[0]][key].agent for key in keys}
            scores = {key: [rows[index][key].scores["normalized_per"] for index in indices] for key in keys}
            yield _make_comparison([tables[index] for index in indices], _rank_agents(labels, scores))


def _make_comparison(tables: list[Table], agents: list[AggregateScore]) -> AggregateComparison:
    key, settings = tables[0].key, [f"{table.name} {table.key.quality}" for table in tables]
    protocol = format_protocol(key.steps, " or ".join(map(str, sorted({table.key.episodes for table in tables}))))
    title = f"Across {', '.join(settings)}{key.task_labels_suffix}: budget {key.budget.name}, {protocol}"
    return AggregateComparison(title, agents, key.track, key.task_labels, settings)


def _rank_agents(labels: dict[str, str], scores: dict[str, list[Array]]) -> list[AggregateScore]:
    """Order agents by IQM, and rank those that have an interval. Both arguments are indexed by `Row.key`."""
    iqms = {key: compute_iqm(strata) for key, strata in scores.items()}
    keys = sorted(scores, key=lambda key: (-iqms[key], labels[key]))
    scores_by_agent, ranks, agents = {labels[key]: scores[key] for key in keys}, count(1), []
    for key in keys:
        interval = compute_iqm_interval(scores[key])
        improves_on = _ImprovementProbabilities(labels[key], scores[key], scores_by_agent)
        rank = None if interval is None else next(ranks)
        agents.append(AggregateScore(labels[key], iqms[key], interval, improves_on, rank, scores[key]))
    return agents
