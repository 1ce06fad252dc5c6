"""Renders the report's page and saves its figures."""

import base64
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from corl_bench.report.figures import Plotter, encode_figure
from corl_bench.report.series import select_curve_results, select_full_matrix_results
from corl_bench.report.styles import assign_styles, select_plotted_rows
from corl_bench.tables.aggregation import aggregate_tables
from corl_bench.tables.cells import build_comparison_grid, build_grid, build_legend
from corl_bench.tables.ranking import Table
from corl_bench.tables.selection import Selection
from corl_bench.utils.files import write_atomically
from corl_bench.utils.formatting import slugify


def write_page(selection: Selection, output_directory: Path, width: float) -> Path:
    """Write the page of `selection` and its figures, `width` inches wide, to `output_directory`. Return its path."""

    def save_figure(figure: Figure, name: str, caption: str) -> dict[str, str]:
        contents = {extension: encode_figure(figure, extension) for extension in ("png", "pdf")}
        for extension, content in contents.items():
            write_atomically(output_directory / "figures" / f"{name}.{extension}", content)
        return {"png": base64.b64encode(contents["png"]).decode(), "caption": caption, "name": name}

    tables = selection.tables
    plotted_tables = [select_plotted_rows(table, selection.requested_keys) for table in tables]
    plotter = Plotter(assign_styles(row for table in plotted_tables for row in table.rows), width)
    overview = []
    if nonempty_tables := [table for table in plotted_tables if table.rows]:
        caption = "Normalised PER against peak memory. The grey line is the Pareto frontier."
        overview.append(save_figure(plotter.plot_pareto_frontier(nonempty_tables), "frontier", caption))
    sections = []
    for number, (table, plotted_table) in enumerate(zip(tables, plotted_tables, strict=True), start=1):
        prefix = f"{number}-{slugify(f'{table.setting_name} {table.key.budget.name}')}"
        figures = _plot_table(plotter, plotted_table) if plotted_table.rows else []
        saved_figures = [save_figure(figure, f"{prefix}-{name}", caption) for name, figure, caption in figures]
        sections.append({"grid": build_grid(table), "figures": saved_figures})
    comparisons = aggregate_tables(tables)
    sections += [{"grid": build_comparison_grid(comparison), "figures": []} for comparison in comparisons]
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("page.html")
    page = template.render(overview=overview, sections=sections, legend=build_legend(tables, comparisons), width=width)
    write_atomically(output_directory / "index.html", page.encode())
    return output_directory / "index.html"


def _plot_table(plotter: Plotter, table: Table) -> list[tuple[str, Figure, str]]:
    """Return the name, figure and caption of each figure of `table`."""

    def describe_seeds(seed_counts: dict[str, int]) -> str:
        counts = ", ".join(f"{agent} {count}" for agent, count in seed_counts.items())
        return f"Bands span the seeds. Seed counts: {counts}."

    figures = []
    full_matrix_counts = {row.agent: len(select_full_matrix_results(row)) for row in table.rows}
    if len(table.tasks) > 1 and any(full_matrix_counts.values()):
        caption = f"Mean normalised score on the tasks learned so far. {describe_seeds(full_matrix_counts)}"
        figures.append(("progress", plotter.plot_progress([table]), caption))
    curve_counts = {row.agent: len(select_curve_results(row)) for row in table.rows}
    caption = f"Normalised score on each task, which is learned in the shaded span. {describe_seeds(curve_counts)}"
    figures.append(("curves", plotter.plot_learning_curves(table), caption))
    figures.append(("matrices", plotter.plot_return_matrices(table), "Normalised score on each task, after each task."))
    return figures
