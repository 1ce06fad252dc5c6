"""Loads the tables that a user asks for: chooses rows by agent name, and renames them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import replace
from typing import NamedTuple

from corl_bench.errors import UsageError, unknown_name
from corl_bench.results.loading import ResultSource
from corl_bench.tables.ranking import Table, build_tables, filter_rows
from corl_bench.tables.rows import Row
from corl_bench.tables.shipped import collect_results
from corl_bench.utils.formatting import get_base_name, replace_control_characters, split_outside_brackets

AgentNames = str | Iterable[str]
"""Agent names, or one string of them separated by commas."""


class Selection(NamedTuple):
    tables: list[Table]
    requested_keys: set[str]
    """The `Row.key` of the rows that `agents` names or, without it, of the user's own rows."""


def load_selection(
    source: ResultSource,
    *,
    reference: bool = False,
    agents: AgentNames | None = None,
    labels: Mapping[str, str] | None = None,
) -> Selection:
    """Return the tables of `source`. The arguments and errors are those of `corl_bench.leaderboard`."""
    user_results, shipped_results = collect_results(source, reference=reference)
    tables = build_tables([*user_results, *shipped_results])
    user_labels = {result.agent.label for result in user_results}
    rows = [row for table in tables for row in table.rows]
    requested_keys = {row.key for row in rows if row.recorded_label in user_labels}
    if agents is not None:
        requested_keys = _find_row_keys(rows, agents, user_row_keys=requested_keys)
        tables = filter_rows(tables, lambda row: row.key in requested_keys)
    return Selection(_rename_rows(tables, labels) if labels else tables, requested_keys)


def _remove_whitespace(name: str) -> str:
    return "".join(name.split())


def _find_row_keys(rows: list[Row], agents: AgentNames, user_row_keys: set[str]) -> set[str]:
    """Return the keys of the `rows` that `agents` names. A name without options takes only the user's variants."""
    names = split_outside_brackets(agents, ",") if isinstance(agents, str) else agents
    keys_by_name: dict[str, set[str]] = {}
    for row in rows:
        row_names = [row.agent, row.recorded_label, f"{row.recorded_label}[]"]
        if row.key in user_row_keys:
            row_names.append(get_base_name(row.recorded_label))
        for name in row_names:
            keys_by_name.setdefault(_remove_whitespace(name), set()).add(row.key)
    keys: set[str] = set()
    for name in filter(None, map(str.strip, names)):
        if _remove_whitespace(name) not in keys_by_name:
            raise unknown_name("agent", name, sorted({row.agent for row in rows}))
        keys |= keys_by_name[_remove_whitespace(name)]
    if not keys:
        raise UsageError("agents must name at least one agent.")
    return keys


def _list_label_prefixes(row: Row) -> list[str]:
    """Return the parts of `row`'s label that can be replaced, longest first."""
    prefixes = [row.agent, row.recorded_label, get_base_name(row.recorded_label)]
    return [prefix for prefix in prefixes if row.agent.startswith(prefix)]


def _rename_rows(tables: list[Table], labels: Mapping[str, str]) -> list[Table]:
    """Return `tables` with the longest prefix of each row's label that is in `labels` replaced."""
    rows = [row for table in tables for row in table.rows]
    known_prefixes = {_remove_whitespace(prefix) for row in rows for prefix in _list_label_prefixes(row)}
    replacements = {}
    for old_label, new_label in labels.items():
        if _remove_whitespace(old_label) not in known_prefixes:
            raise unknown_name("label", old_label, sorted({row.agent for row in rows}))
        if not isinstance(new_label, str) or not new_label.strip():
            raise UsageError(f"The new label of {old_label!r} must be a non-empty string, not {new_label!r}.")
        replacements[_remove_whitespace(old_label)] = replace_control_characters(new_label).strip()

    def rename_row(row: Row) -> Row:
        for prefix in _list_label_prefixes(row):
            if (replacement := replacements.get(_remove_whitespace(prefix))) is not None:
                renamed_row = copy(row)
                renamed_row.agent = replacement + row.agent.removeprefix(prefix)
                return renamed_row
        return row

    tables = [replace(table, rows=list(map(rename_row, table.rows))) for table in tables]
    for table in tables:
        ((label, row_count),) = Counter(row.agent for row in table.rows).most_common(1)
        if row_count > 1:
            raise UsageError(f"{row_count} rows of {table.setting_name} would have the label {label!r}.")
    return tables
