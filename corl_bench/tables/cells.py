"""Converts tables to grids of text cells, which the terminal, Markdown and HTML formats share."""

from datetime import timedelta
from itertools import pairwise
from typing import NamedTuple

from corl_bench.results.metrics import Display, Metric, select_metrics
from corl_bench.tables.aggregation import AggregateComparison
from corl_bench.tables.forward_transfer import ForwardTransfer
from corl_bench.tables.ranking import Table
from corl_bench.tables.rows import Row
from corl_bench.tables.statistics import MIN_SEEDS, Interval, compute_improvement_probability
from corl_bench.utils.formatting import format_bytes

_PROVISIONAL_MARK = "prov."


class Cell(NamedTuple):
    text: str
    sort_value: float | None = None


class Grid(NamedTuple):
    title: str
    headers: list[str]
    rows: list[list[Cell]]
    """In each row, the first cell is the rank and the second is the agent's label."""


def _format_number(value: float | None, decimals: int, interval: Interval | None = None) -> Cell:
    if value is None:
        return Cell("")
    bounds = "" if interval is None else f" [{interval[0]:z.{decimals}f}, {interval[1]:z.{decimals}f}]"
    return Cell(f"{value:z.{decimals}f}{bounds}", value)


def _format_metric(table: Table, row: Row, metric: Metric) -> Cell:
    mean = row.compute_mean(metric.name)
    if metric.is_duration:
        return Cell(str(timedelta(seconds=round(mean))), mean)
    return _format_number(mean, table.get_decimals(metric), row.compute_interval(metric))


def _format_rank(row: Row, position: int) -> Cell:
    """Return the `#` cell, whose sort value is `position` for ranked and provisional rows."""
    marks = "≈" * bool(row.lead_is_noise) + "†" * row.has_other_data
    return Cell(f"{marks}{row.rank or _PROVISIONAL_MARK}", position) if row.is_rankable else Cell(f"{marks}-")


def _format_transfer(transfer: ForwardTransfer | None) -> Cell:
    if transfer is None:
        return Cell("")
    points = f", {transfer.point_count} pt" if transfer.is_downsampled else ""
    return Cell(f"{transfer.value:z.2f} (n={transfer.seed_count}{points})", transfer.value)


def build_grid(table: Table) -> Grid:
    """Return the cells of `table`: one row per agent, then one per reference policy."""
    scores = [metric for metric in select_metrics(Display.GRID) if not metric.is_duration]
    durations = [metric for metric in select_metrics(Display.GRID) if metric.is_duration]
    has_transfer = any(row.forward_transfer is not None for row in table.rows)
    headers = ["#", "Agent", *(f"{metric.heading} {'↑' if metric.higher_is_better else '↓'}" for metric in scores)]
    headers += [*["FT ↑"] * has_transfer, "Memory", *(metric.heading for metric in durations), "Seeds"]
    rows = [
        [
            _format_rank(row, position),
            Cell(row.agent),
            *(_format_metric(table, row, metric) for metric in scores),
            *[_format_transfer(row.forward_transfer)] * has_transfer,
            Cell(format_bytes(row.memory_bytes), row.memory_bytes),
            *(_format_metric(table, row, metric) for metric in durations),
            _format_number(len(row.results), 0),
        ]
        for position, row in enumerate(table.rows, start=1)
    ]
    for policy, values in table.reference_scores.items():
        cells = [Cell("-"), Cell(f"({policy})")]
        cells += [_format_number(values.get(metric.name), table.get_decimals(metric)) for metric in scores]
        rows.append(cells + [Cell("")] * (len(headers) - len(cells)))
    return Grid(table.title, headers, rows)


def build_comparison_grid(comparison: AggregateComparison) -> Grid:
    """Return the cells of `comparison`. Only consecutive ranks get a probability of improvement."""
    probabilities = {
        score.rank: compute_improvement_probability(score.scores, next_score.scores)
        for score, next_score in pairwise(score for score in comparison.agents if not score.provisional)
    }
    headers, rows = ["#", "Agent", "IQM of norm. PER ↑", *["P(beats the next rank)"] * bool(probabilities)], []
    for position, score in enumerate(comparison.agents, start=1):
        rank = Cell(str(score.rank or _PROVISIONAL_MARK), position)
        cells = [rank, Cell(score.agent), _format_number(score.iqm, 2, score.interval)]
        rows.append(cells + [_format_number(probabilities.get(score.rank), 2)] * bool(probabilities))
    return Grid(comparison.title, headers, rows)


def build_legend(tables: list[Table], comparisons: list[AggregateComparison]) -> list[str]:
    """Return one entry for each metric and mark that appears in the grids of `tables` and `comparisons`."""
    rows = [row for table in tables for row in table.rows]
    transfers = [row.forward_transfer for row in rows if row.forward_transfer is not None]
    entries = {
        **{f"{metric.heading}: {metric.description}": True for metric in select_metrics(Display.GRID)},
        "On Atari every score is normalised.": any(table.is_normalized for table in tables),
        "FT: forward transfer over n seeds, against a baseline that learns each task from scratch.": bool(transfers),
        "pt: curve points per task in common with the baseline.": any(item.is_downsampled for item in transfers),
        "IQM: interquartile mean over settings and seeds.": bool(comparisons),
        "[a, b]: 95% t-interval over seeds.": any(len(row.results) >= MIN_SEEDS for row in rows),
        "≈: the lead over the next rank is not significant.": any(row.lead_is_noise for row in rows),
        f"{_PROVISIONAL_MARK}: provisional; a rank needs {MIN_SEEDS} seeds.": any(row.is_provisional for row in rows),
        "Rows marked - are not ranked.": not all(row.is_rankable for row in rows),
        "†: the row's dataset hashes differ from the other rows'.": any(row.has_other_data for row in rows),
    }
    return [entry for entry, applies in entries.items() if applies]
