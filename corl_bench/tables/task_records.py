"""The long form of the results: one record per run and task."""

import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from corl_bench.results.loading import ResultSource
from corl_bench.results.metrics import Display, select_metrics
from corl_bench.results.schema import Result
from corl_bench.tables.ranking import Table, TableKey
from corl_bench.tables.records import describe_table_key, format_csv
from corl_bench.tables.selection import AgentNames, load_selection
from corl_bench.tables.variants import flatten_agent_options
from corl_bench.utils.formatting import get_base_name

if TYPE_CHECKING:
    import pandas


def make_dataframe(
    results: ResultSource,
    *,
    reference: bool = False,
    agents: AgentNames | None = None,
    labels: Mapping[str, str] | None = None,
) -> pandas.DataFrame:
    """Return one row per run and task, with a column per agent option. docs/tables.md lists the columns.

    Args:
        results: Results, result files, or directories that contain them.
        reference: Also include the shipped results for the same sequences and qualities.
        agents: The agents to include, as for `leaderboard`.
        labels: New labels, keyed by the current ones, as for `leaderboard`.

    Raises:
        UsageError: A path does not exist, there is no valid result, or `agents` or `labels` is invalid.
    """
    import pandas  # Deferred, so that `import corl_bench` does not import it.

    tables = load_selection(results, reference=reference, agents=agents, labels=labels).tables
    return pandas.DataFrame(_build_task_records(tables))


def render_long_csv(tables: list[Table]) -> str:
    """Return a CSV header and one line per run and task of `tables`."""
    return format_csv(_build_task_records(tables))


def _build_task_records(tables: list[Table]) -> list[dict[str, Any]]:
    # An upper reference's results are in the table of every budget.
    runs = {id(result): (row.agent, result) for table in tables for row in table.rows for result in row.results}
    return [record for label, result in runs.values() for record in _describe_run(label, result)]


def _describe_run(label: str, result: Result) -> Iterator[dict[str, Any]]:
    run_columns = {
        "agent": label,
        "agent_name": get_base_name(result.agent.name),
        "agent_version": result.agent.version,
        **describe_table_key(TableKey.from_result(result)),
        "seed": result.settings.seed,
    }
    metrics = {metric.name: metric.get_value(result) for metric in select_metrics(Display.RECORDS)}
    options = {
        name: json.dumps(value, ensure_ascii=False) if isinstance(value, list | tuple | dict) else value
        for name, value in sorted(flatten_agent_options(result.agent).items())
    }
    normalized_returns = result.normalized_returns
    for index, (task, stage) in enumerate(zip(result.ordered_tasks, result.stages, strict=True)):
        record = {
            **run_columns,
            "task_index": index,
            "task": task.name,
            "learned_return": float(result.returns[index, index]),
            "final_return": float(result.returns[-1, index]),
            "normalized_learned_return": float(normalized_returns[index, index]),
            "normalized_final_return": float(normalized_returns[-1, index]),
            "task_memory_bytes": stage.memory_bytes,
            "task_seconds": stage.seconds,
            **metrics,
            "memory_bytes": result.memory_bytes,
        }
        yield record | {f"option.{name}" if name in record else name: value for name, value in options.items()}
