"""Renders tables as JSON or CSV, with one record per row."""

import csv
import io
import json
from typing import Any

from corl_bench.results.metrics import Display, select_metrics
from corl_bench.tables.ranking import Table, TableKey
from corl_bench.tables.rows import Row


def describe_table_key(key: TableKey) -> dict[str, Any]:
    """Return the columns that say which table a record belongs to."""
    return {
        "sequence": key.sequence,
        "sequence_version": key.version,
        "quality": key.quality,
        "budget": key.budget.name,
        "steps": key.steps,
        "episodes": key.episodes,
        "track": key.track,
        "task_labels": key.task_labels,
    }


def _build_record(table: Table, row: Row) -> dict[str, Any]:
    transfer, metrics = row.forward_transfer, select_metrics(Display.RECORDS)
    intervals = {metric.name: row.compute_interval(metric) or (None, None) for metric in metrics if metric.has_interval}
    return {
        "rank": row.rank,
        "agent": row.agent,
        **describe_table_key(table.key),
        "seeds": len(row.results),
        **{metric.name: row.compute_mean(metric.name) for metric in metrics},
        **{f"{name}_{end}": bounds[i] for name, bounds in intervals.items() for i, end in enumerate(("low", "high"))},
        "forward_transfer": None if transfer is None else transfer.value,
        "memory_bytes": row.memory_bytes,
        "lead_is_noise": row.lead_is_noise,
        "has_other_data": row.has_other_data,
        **{f"{policy.replace('-', '_')}_per": values["per"] for policy, values in table.reference_scores.items()},
        "provisional": row.is_provisional,
        "forward_transfer_seeds": None if transfer is None else transfer.seed_count,
        "forward_transfer_points": None if transfer is None else transfer.point_count,
    }


def render_json(tables: list[Table]) -> str:
    """Return a JSON array with one object per row of `tables`."""
    return json.dumps([_build_record(table, row) for table in tables for row in table.rows], indent=2)


def render_csv(tables: list[Table]) -> str:
    """Return a CSV header and one line per row of `tables`."""
    return format_csv([_build_record(table, row) for table in tables for row in table.rows])


def format_csv(records: list[dict[str, Any]]) -> str:
    """Return a CSV header with every key of `records`, and one line per record. A missing value is empty."""
    columns, output = list(dict.fromkeys(column for record in records for column in record)), io.StringIO()
    lines: list[list[Any]] = [columns, *([record.get(column) for column in columns] for record in records)]
    csv.writer(output, lineterminator="\n").writerows(map(_escape_csv_formula, line) for line in lines)
    return output.getvalue().rstrip("\n")


def _escape_csv_formula(value: object) -> object:
    """Prefix a quote to a string that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@") else value
