"""Renders tables for the terminal and as Markdown."""

import re
from collections.abc import Callable

from corl_bench.tables.aggregation import aggregate_tables
from corl_bench.tables.cells import Grid, build_comparison_grid, build_grid, build_legend
from corl_bench.tables.ranking import Table
from corl_bench.utils.formatting import replace_control_characters


def render_terminal(tables: list[Table]) -> str:
    """Return `tables`, their aggregate comparisons and the legend as plain text."""
    grids, legend = _build_grids(tables)
    escape = replace_control_characters
    sections = [f"{escape(grid.title)}\n\n{_tabulate_grid(grid, 'simple', escape)}" for grid in grids]
    return "\n\n".join([*sections, "\n".join(legend)])


def render_markdown(tables: list[Table]) -> str:
    """Return `tables`, their aggregate comparisons and the legend as Markdown."""
    grids, legend = _build_grids(tables)
    sections = [f"### {escape_markdown(grid.title)}\n\n{render_markdown_grid(grid)}" for grid in grids]
    return "\n\n".join([*sections, render_markdown_legend(legend)])


def render_markdown_grid(grid: Grid) -> str:
    """Return the cells of `grid`, without its title, as a Markdown table."""
    return _tabulate_grid(grid, "pipe", escape_markdown)


def render_markdown_legend(legend: list[str]) -> str:
    """Return the entries of `legend` as a Markdown list."""
    return "\n".join(f"- {escape_markdown(entry)}" for entry in legend)


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with the characters that start inline markup escaped."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", replace_control_characters(text))


def _build_grids(tables: list[Table]) -> tuple[list[Grid], list[str]]:
    """Return the grids of `tables` and of their aggregate comparisons, and the legend."""
    comparisons = aggregate_tables(tables)
    return [*map(build_grid, tables), *map(build_comparison_grid, comparisons)], build_legend(tables, comparisons)


def _tabulate_grid(grid: Grid, style: str, escape: Callable[[str], str]) -> str:
    from tabulate import tabulate

    cells = [[rank.text, escape(agent.text), *(cell.text for cell in rest)] for rank, agent, *rest in grid.rows]
    alignments = ["left" if header == "Agent" else "right" for header in grid.headers]
    return tabulate(cells, grid.headers, style, colalign=alignments, disable_numparse=True)
