"""Groups results into rows."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from corl_bench.results.metrics import METRICS, Metric
from corl_bench.results.schema import Result
from corl_bench.sequences.catalog import ALE_GAME_IDS
from corl_bench.tables.forward_transfer import ForwardTransfer
from corl_bench.tables.statistics import MIN_SEEDS, Interval, compute_mean_interval
from corl_bench.tables.variants import (
    Variant,
    cluster_results,
    disambiguate_labels,
    find_configuration_conflict,
    find_variants,
    get_conditions,
)
from corl_bench.utils.arrays import Array


class RowRole(Flag):
    """The special purposes that a row has in a table, which follow from the role that its agent declares."""

    NONE = 0
    UPPER_REFERENCE = auto()
    """Stores every dataset, every teacher, or a network of any size per task. It is never ranked, and is listed in
    the table of every budget."""
    TRANSFER_BASELINE = auto()
    """Learns each task from scratch. Forward transfer is measured against it."""


def is_atari(result: Result) -> bool:
    """Return whether `result` is of a sequence of the standard Atari games."""
    return result.sequence.tasks[0].name in ALE_GAME_IDS


def _is_unlimited_independent(result: Result) -> bool:
    """Return whether `result` is the long track's network-per-task reference, which also runs within the budget."""
    is_unlimited = result.settings.budget.is_unlimited
    return is_unlimited and result.sequence.track == "long" and result.agent.role == "independent"


def _get_row_role(result: Result) -> RowRole:
    """Return the role of `result`'s row. An agent whose label lists non-default options is never the baseline."""
    agent = result.agent
    is_independent = agent.role == "independent"
    role = RowRole.TRANSFER_BASELINE if is_independent and not agent.label.endswith("]") else RowRole.NONE
    if agent.role == "joint" or (is_independent and is_atari(result)) or _is_unlimited_independent(result):
        role |= RowRole.UPPER_REFERENCE
    return role


@dataclass
class Row:
    """One agent in one table. `group_rows` sets the first four fields; `build_tables` sets the comparison fields."""

    agent: str
    """The displayed label."""
    key: str
    """Identifies the agent across tables."""
    results: list[Result]
    """One result per seed."""
    follows_protocol: bool
    """False if the runs' settings, such as `isolate=False`, exclude the row from ranking at any seed count."""

    rank: int | None = None
    lead_is_noise: bool | None = None
    """Whether the lead over the next rank is not significant. None if the row has no rank."""
    has_other_data: bool = False
    """Whether the dataset hashes differ from the most common ones in the table."""
    forward_transfer: ForwardTransfer | None = None

    role: RowRole = field(init=False)
    scores: dict[str, Array] = field(init=False)
    """The value for each seed, keyed by `Metric.name`."""
    memory_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.role = _get_row_role(self.results[0])
        self.scores = {metric.name: np.array(list(map(metric.get_value, self.results))) for metric in METRICS}
        self.memory_bytes = max(result.memory_bytes for result in self.results)

    @property
    def recorded_label(self) -> str:
        """The agent's label in its results, without the qualifiers, disambiguation or renaming in `agent`."""
        return self.results[0].agent.label

    @property
    def is_rankable(self) -> bool:
        """Whether the row has a rank, or would have one with `MIN_SEEDS` seeds."""
        return self.follows_protocol and RowRole.UPPER_REFERENCE not in self.role

    @property
    def is_provisional(self) -> bool:
        """Whether the row lacks a rank only because it has fewer than `MIN_SEEDS` seeds."""
        return self.is_rankable and len(self.results) < MIN_SEEDS

    def compute_mean(self, metric_name: str) -> float:
        """Return the mean over seeds of the metric named `metric_name`."""
        return float(self.scores[metric_name].mean())

    def compute_interval(self, metric: Metric) -> Interval | None:
        """Return the 95% interval for the mean of `metric`, or None if it has none or there are too few seeds."""
        return compute_mean_interval(self.scores[metric.name]) if metric.has_interval else None


def group_rows[TableKey](results_by_table: Mapping[TableKey, Sequence[Result]]) -> dict[TableKey, list[Row]]:
    """Decide which results form one row, and each row's key and label.

    Args:
        results_by_table: The results of every table. Labels depend on the other tables' agents.

    Returns:
        The unranked rows of every table, each with one result per seed.
    """
    table_keys = {id(result): key for key, results in results_by_table.items() for result in results}
    results_by_steps = defaultdict(list)
    for result in chain.from_iterable(results_by_table.values()):
        results_by_steps[result.settings.steps].append(result)
    majority_conditions = {key: find_majority_conditions(results) for key, results in results_by_table.items()}
    rows: dict[TableKey, list[Row]] = {table_key: [] for table_key in results_by_table}
    # Tables with different step counts are never aggregated, so a label need only be unique per step count.
    for results in results_by_steps.values():
        disambiguate_labels(variants := find_variants(results))
        for variant in variants:
            variant_results = defaultdict(list)
            for result in variant.results:
                variant_results[table_keys[id(result)]].append(result)
            for table_key, table_results in variant_results.items():
                rows[table_key] += _make_rows(variant, table_results, majority_conditions[table_key])
    return rows


def find_majority_conditions(results: Iterable[Result]) -> dict[str, Any]:
    """Return the most common dataset hashes and MuJoCo major version of `results`. The newest result breaks a tie."""
    signatures = [get_conditions(result) for result in sorted(results, key=_get_finish_time, reverse=True)]
    counters = {name: Counter(item[name] for item in signatures if name in item) for name in ("datasets", "mujoco")}
    return {name: counter.most_common(1)[0][0] for name, counter in counters.items() if counter}


def _make_rows(variant: Variant, results: list[Result], majority_conditions: dict[str, Any]) -> Iterator[Row]:
    """Yield one row per set of conditions in `results`, which are the results of `variant` in one table."""
    clusters = cluster_results(sorted(results, key=_get_finish_time, reverse=True), get_conditions)
    qualifiers = []
    for cluster in clusters:
        mujoco, datasets = cluster.signature.get("mujoco"), cluster.signature["datasets"]
        differences = {
            "unlimited": _is_unlimited_independent(cluster.results[0]),
            f"MuJoCo {mujoco}": mujoco not in (None, majority_conditions.get("mujoco")),
            "other data": len(clusters) > 1 and datasets != majority_conditions["datasets"],
        }
        qualifiers.append(tuple(text for text, applies in differences.items() if applies))
    for index, (cluster, own_qualifiers) in enumerate(zip(clusters, qualifiers, strict=True)):
        row_results = _select_one_result_per_seed(variant.label, cluster.results)
        label = variant.label + "".join(f" ({text})" for text in (*variant.qualifiers, *own_qualifiers))
        if variant.needs_hash or qualifiers.count(own_qualifiers) > 1:
            label += f" #{row_results[0].directory_hash}"
        if key := find_configuration_conflict(row_results):
            warnings.warn(f"The seeds of {label} share a version, but read different values of {key}.", stacklevel=1)
        row_key = f"{variant.key} {own_qualifiers} {qualifiers[:index].count(own_qualifiers)}"
        yield Row(label, row_key, row_results, follows_protocol=not variant.qualifiers)


def _select_one_result_per_seed(label: str, newest_first: list[Result]) -> list[Result]:
    """Return the newest result of each seed. Of duplicates with equal scores, take the one with most evaluations."""
    selected: dict[int, Result] = {}
    for result in newest_first:
        seed = result.settings.seed
        newest = selected.setdefault(seed, result)
        if newest.stages[-1].episode_returns == result.stages[-1].episode_returns:
            selected[seed] = max(newest, result, key=attrgetter("settings.full_matrix", "settings.curves"))
        elif result.provenance.finished_at is not None:
            warnings.warn(f"{label} has runs of seed {seed} with different scores. Using the newest.", stacklevel=1)
    return [selected[seed] for seed in sorted(selected)]


def _get_finish_time(result: Result) -> float:
    return result.provenance.finished_at.timestamp() if result.provenance.finished_at else 0.0
