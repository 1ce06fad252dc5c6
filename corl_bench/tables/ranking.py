"""Groups results into tables and ranks their rows. Only runs with the same `TableKey` are compared."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from corl_bench.core.agent import Track
from corl_bench.core.budget import Budget
from corl_bench.results.metrics import Metric
from corl_bench.results.schema import Result, TaskRecord
from corl_bench.tables.forward_transfer import TransferBaseline, select_results_with_curves
from corl_bench.tables.rows import Row, RowRole, find_majority_conditions, group_rows
from corl_bench.tables.statistics import is_within_noise
from corl_bench.utils.formatting import get_base_name
from corl_bench.utils.hashing import hash_json


class TableKey(NamedTuple):
    """The sequence and settings that the ranked rows of one table share."""

    sequence: str
    version: int
    quality: str
    steps: int
    episodes: int
    sequence_hash: str
    """Distinguishes sequences that have the same name and version but different tasks."""
    track: Track
    task_labels: bool
    budget: Budget

    @classmethod
    def from_result(cls, result: Result) -> TableKey:
        """Return the key of the table that `result` belongs to."""
        sequence, settings = result.sequence, result.settings
        fields = sequence.name, sequence.version, sequence.quality, settings.steps, settings.episodes
        sequence_hash = hash_json(sequence.model_dump_json())
        return cls(*fields, sequence_hash, sequence.track, settings.task_labels, settings.budget)

    @property
    def is_dev(self) -> bool:
        """Whether the sequence is a `-dev` one, whose tasks are for tuning."""
        return get_base_name(self.sequence).endswith("-dev")

    @property
    def comparison_group(self) -> tuple[object, ...]:
        """The fields that tables must share to be in one aggregate or one LaTeX float."""
        return self.track, self.is_dev, self.task_labels, self.budget.name, self.steps

    @property
    def task_labels_suffix(self) -> str:
        """The text that a title appends to its settings."""
        return "" if self.task_labels else ", no task labels"

    @property
    def without_budget(self) -> tuple[object, ...]:
        """The fields that tables share if they differ only in their budget."""
        return self[:-1]


def format_protocol(step_count: int, episode_count: int | str) -> str:
    """Return the step count and episode count as they appear in titles and captions."""
    return f"{step_count:,} steps per task, {episode_count} episodes per evaluation"


@dataclass(frozen=True)
class Table:
    key: TableKey
    rows: list[Row]
    """The ranked and provisional rows in descending order of PER, then the rows that are never ranked."""
    name: str
    """The sequence's name and version, with a hash if another table has the same ones for different tasks."""

    @property
    def setting_name(self) -> str:
        return f"{self.name} {self.key.quality}{self.key.task_labels_suffix}"

    @property
    def title(self) -> str:
        key = self.key
        return f"{self.setting_name}: budget {key.budget.name}, {format_protocol(key.steps, key.episodes)}"

    @property
    def tasks(self) -> list[TaskRecord]:
        return self.rows[0].results[0].sequence.tasks

    @property
    def is_normalized(self) -> bool:
        return self.rows[0].results[0].sequence.normalized

    @cached_property
    def reference_scores(self) -> dict[str, dict[str, float]]:
        """The "per" and "normalized_per" of each reference policy, keyed by its displayed name."""
        scores, references = {}, [task.references for task in self.tasks]
        for policy in ("expert", "behaviour", "do_nothing", "random"):
            normalized_per = float(np.mean([returns.normalize(getattr(returns, policy)) for returns in references]))
            raw_per = float(np.mean([getattr(returns, policy) for returns in references]))
            per = normalized_per if self.is_normalized else raw_per
            scores[policy.replace("_", "-")] = {"per": per, "normalized_per": normalized_per}
        return scores

    def get_decimals(self, metric: Metric) -> int:
        """Return the number of decimals that this table shows for `metric`."""
        return (2 if self.is_normalized else 1) if metric.decimals is None else metric.decimals


def build_tables(results: Iterable[Result]) -> list[Table]:
    """Return one table per `TableKey` of `results`, with its rows ordered, ranked and compared."""
    results_by_key: dict[TableKey, list[Result]] = defaultdict(list)
    for result in results:
        results_by_key[TableKey.from_result(result)].append(result)
    rows_by_key = group_rows(results_by_key)

    # Tables that differ only in their budget share their upper references.
    upper_references: dict[tuple[object, ...], dict[str, Row]] = defaultdict(dict)
    for key, rows in rows_by_key.items():
        upper_references[key.without_budget] |= {row.key: row for row in rows if RowRole.UPPER_REFERENCE in row.role}

    # The first three fields of a key are the sequence's name, version and quality.
    hash_counts = Counter(fields for fields, _ in {(key[:3], key.sequence_hash) for key in rows_by_key})
    tables = []
    for key in sorted(rows_by_key, key=_get_table_order):
        # An upper reference run under this budget takes precedence. Copies keep the comparison fields per table.
        own_rows = {row.key: row for row in rows_by_key[key]}
        rows = [copy(row) for row in (upper_references[key.without_budget] | own_rows).values()]
        rows.sort(key=lambda row: (not row.is_rankable, -row.compute_mean("per"), row.agent))
        _assign_ranks(rows)
        _flag_other_data(rows)
        _assign_forward_transfer(rows)
        suffix = f" #{key.sequence_hash[:6]}" if hash_counts[key[:3]] > 1 else ""
        tables.append(Table(key, rows, f"{key.sequence}-v{key.version}{suffix}"))
    return _remove_redundant_tables(tables)


def filter_rows(tables: Iterable[Table], predicate: Callable[[Row], bool]) -> list[Table]:
    """Return `tables` with only the rows that satisfy `predicate`, ranked among themselves.

    Forward transfer keeps its baseline, even if that row is removed.
    """
    filtered_tables = [replace(table, rows=[copy(row) for row in table.rows if predicate(row)]) for table in tables]
    for table in filtered_tables:
        _assign_ranks(table.rows)
    return _remove_redundant_tables([table for table in filtered_tables if table.rows])


def _get_table_order(key: TableKey) -> tuple[object, ...]:
    group = key.track != "paper", key.is_dev, not key.task_labels
    return group, key.without_budget, key.budget.get_limit_bytes(1), key.budget.name


def _remove_redundant_tables(tables: list[Table]) -> list[Table]:
    """Remove each table that has only upper references, if the table of another budget lists them."""

    def has_other_rows(table: Table) -> bool:
        return any(RowRole.UPPER_REFERENCE not in row.role for row in table.rows)

    listed_keys = {table.key.without_budget for table in tables if has_other_rows(table)}
    listed_result_ids: set[int] = set()
    remaining_tables = []
    for table in tables:
        result_ids = {id(row.results[0]) for row in table.rows}
        if has_other_rows(table) or (table.key.without_budget not in listed_keys and result_ids - listed_result_ids):
            remaining_tables.append(table)
            listed_result_ids |= result_ids
    return remaining_tables


def _assign_ranks(sorted_rows: list[Row]) -> None:
    ranked_rows = [row for row in sorted_rows if row.is_rankable and not row.is_provisional]
    for rank, row in enumerate(ranked_rows, start=1):
        row.rank, row.lead_is_noise = rank, False
    for row, next_row in pairwise(ranked_rows):
        row.lead_is_noise = is_within_noise(row.scores["per"], next_row.scores["per"])


def _flag_other_data(rows: list[Row]) -> None:
    majority_hashes = find_majority_conditions(result for row in rows for result in row.results)["datasets"]
    for row in rows:
        row.has_other_data = any(tuple(result.dataset_sha256) != majority_hashes for result in row.results)


def _assign_forward_transfer(rows: list[Row]) -> None:
    """Measure all `rows` against one baseline: preferably one that follows the protocol, then by seed count."""

    def get_priority(row: Row) -> tuple[bool, int, int, str]:
        return row.follows_protocol, len(select_results_with_curves(row.results)), len(row.results), row.key

    candidates = [
        row for row in rows if RowRole.TRANSFER_BASELINE in row.role and select_results_with_curves(row.results)
    ]
    if candidates:
        baseline = TransferBaseline(max(candidates, key=get_priority).results)
        for row in rows:
            row.forward_transfer = baseline.compute_transfer(row.results)
