"""The figures in `leaderboard/`."""

from collections.abc import Iterator

from corl_bench.report.figures import Plotter, encode_figure
from corl_bench.report.series import select_full_matrix_results
from corl_bench.report.styles import HEADLINE_AGENTS, assign_styles
from corl_bench.tables.ranking import filter_rows
from leaderboard.pages.queries import build_shipped_tables, get_setting, select_long_tables
from leaderboard.pages.scores import MIXED_SETTINGS

_FRONTIER_AGENTS = (*HEADLINE_AGENTS["paper"], "er", "packnet", "separate", "si")
"""Variants and other pairings of a selector and a mechanism are left out, because their markers would overlap."""
_WIDTH = 6.5


def render_figures() -> Iterator[tuple[str, bytes]]:
    """Yield the file name and PNG contents of each figure. The long track's needs a result with the full matrix."""
    frontier_tables = filter_rows(
        (table for table in build_shipped_tables() if table.key.task_labels),
        lambda row: row.agent in _FRONTIER_AGENTS and get_setting(row.results[0]) in MIXED_SETTINGS,
    )
    long_tables = filter_rows(
        select_long_tables(), lambda row: row.agent in HEADLINE_AGENTS["long"] and bool(select_full_matrix_results(row))
    )
    plotter = Plotter(assign_styles(row for table in frontier_tables + long_tables for row in table.rows), _WIDTH)
    yield "frontier.png", encode_figure(plotter.plot_pareto_frontier(frontier_tables), "png")
    if long_tables:
        yield "long-track.png", encode_figure(plotter.plot_progress(long_tables), "png")
