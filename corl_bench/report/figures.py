"""The report's figures. They are drawn at their printed size, and number tasks from 0, as `task.index` does."""

import io
import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from corl_bench.report.series import compute_curves, compute_mean_matrix, compute_progress
from corl_bench.report.styles import Style
from corl_bench.tables.ranking import Table
from corl_bench.tables.rows import Row
from corl_bench.utils.arrays import Array
from corl_bench.utils.formatting import format_bytes, replace_control_characters

_RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # A dollar sign in an agent's name must not start math mode.
    "text.usetex": False,
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.titlepad": 3,
    "figure.titlesize": 8,
    "figure.labelsize": 8,
    "lines.linewidth": 0.9,
    "lines.markersize": 3,
    "savefig.dpi": 220,
    "savefig.bbox": "standard",
    "pdf.fonttype": 42,
    "axes.linewidth": 0.6,
    "axes.ymargin": 0.08,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_CHARACTERS_PER_INCH = 17
_LINE_HEIGHT = 0.135
"""In inches, as are all lengths here."""
_MAX_PANEL_HEIGHT = 2.0
_MAX_CURVE_PANELS = 6
_MAX_ANNOTATED_TASKS = 5
_BEHAVIOUR_LINE: dict[str, Any] = {"color": "0.3", "linestyle": ":", "linewidth": 0.9}


@matplotlib.rc_context(_RC_PARAMS)
def encode_figure(figure: Figure, extension: str) -> bytes:
    """Return `figure` as the contents of a "png" or "pdf" file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=extension, metadata={"CreationDate": None} if extension == "pdf" else None)
    figure.set_layout_engine("none")  # Keeps the computed layout for the next format.
    return buffer.getvalue()


def _wrap_text(text: str, width: float) -> str:
    return textwrap.fill(replace_control_characters(text), int(width * _CHARACTERS_PER_INCH), max_lines=4)


def _plot_seeds(axes: Any, x: Array, scores: Array, style: Style, marker_indices: Iterable[int]) -> None:
    """Plot the mean of `scores`, which has shape (seed, len(x)), and a band from its minimum to its maximum."""
    axes.plot(x, scores.mean(0), markevery=list(marker_indices), **style._asdict())
    axes.fill_between(x, scores.min(0), scores.max(0), color=style.color, alpha=0.15, linewidth=0)


def _plot_behaviour_score(axes: Any, table: Table) -> None:
    axes.axhline(table.reference_scores["behaviour"]["normalized_per"], **_BEHAVIOUR_LINE)


def _make_task_locator() -> MaxNLocator:
    return MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)


def _format_task_title(table: Table, task_index: int) -> str:
    """Return the task's index, and its name if every seed learned the same task at that index."""
    names = {result.ordered_tasks[task_index].name for row in table.rows for result in row.results}
    return f"Task {task_index}: {names.pop()}" if len(names) == 1 else f"Task {task_index}"


@dataclass(frozen=True)
class Plotter:
    """Draws figures that share one style per agent."""

    styles: Mapping[str, Style]
    """Keyed by `Row.agent`."""
    width: float

    @matplotlib.rc_context(_RC_PARAMS)
    def plot_progress(self, tables: list[Table]) -> Figure:
        """Plot the mean score on the tasks so far against the number of tasks learned, with one panel per table."""
        figure, panels = self._make_panels([table.setting_name for table in tables], aspect=0.7, min_width=2.1)
        plotted_rows = []
        for axes, table in zip(panels, tables, strict=True):
            task_count = len(table.tasks)
            for row in table.rows:
                if len(scores := compute_progress(row)):
                    marker_indices = range(task_count - 1, -1, -math.ceil(task_count / 7))
                    _plot_seeds(axes, np.arange(1, task_count + 1), scores, self.styles[row.agent], marker_indices)
                    plotted_rows.append(row)
            _plot_behaviour_score(axes, table)
            axes.xaxis.set_major_locator(_make_task_locator())
        self._add_labels(panels, "Number of tasks learned", "Mean normalised score so far")
        self._add_legend(figure, plotted_rows)
        return figure

    @matplotlib.rc_context(_RC_PARAMS)
    def plot_learning_curves(self, table: Table) -> Figure:
        """Plot one panel per task, as in the OER paper's Fig. 4. Of many tasks, evenly spaced ones are shown."""
        task_count, step_count = len(table.tasks), table.key.steps
        indices = np.linspace(0, task_count - 1, min(task_count, _MAX_CURVE_PANELS)).round().astype(int).tolist()
        titles = [_format_task_title(table, index) for index in indices]
        figure, panels = self._make_panels(titles, aspect=0.8, title=table.setting_name)
        for axes, index in zip(panels, indices, strict=True):
            # Task i is learned from i - 0.5 to i + 0.5, so that its tick is in the middle.
            axes.axvspan(index - 0.5, index + 0.5, color="0.92", linewidth=0)
            for row in table.rows:
                steps, scores = compute_curves(row, index)
                boundaries = np.flatnonzero((steps % step_count == 0) & ~np.isnan(scores[0])).tolist()
                marker_indices = [*boundaries[: -1 : math.ceil(len(boundaries) / 5)], boundaries[-1]]
                _plot_seeds(axes, steps / step_count - 0.5, scores, self.styles[row.agent], marker_indices)
            references = [result.ordered_tasks[index].references for row in table.rows for result in row.results]
            axes.axhline(np.mean([returns.normalize(returns.behaviour) for returns in references]), **_BEHAVIOUR_LINE)
            axes.set_xlim(-0.5, task_count - 0.5 + min(task_count * 0.03, 0.4))
            axes.xaxis.set_major_locator(_make_task_locator())
        self._add_labels(panels, "Task being learned", "Normalised score")
        self._add_legend(figure, table.rows)
        return figure

    @matplotlib.rc_context(_RC_PARAMS)
    def plot_return_matrices(self, table: Table) -> Figure:
        """Plot the matrix of normalised returns of each row of `table`, averaged over seeds."""
        figure, panels = self._make_panels([row.agent for row in table.rows], aspect=0.95, title=table.setting_name)
        for axes, row in zip(panels, table.rows, strict=True):
            matrix = compute_mean_matrix(row)
            image = axes.imshow(matrix, vmin=0, vmax=1, cmap="viridis", aspect="auto", interpolation="none")
            for i, j in np.argwhere(~np.isnan(matrix)) if len(matrix) <= _MAX_ANNOTATED_TASKS else []:
                color = "black" if matrix[i, j] > 0.6 else "white"
                axes.text(j, i, f"{matrix[i, j]:z.2f}", ha="center", va="center", color=color, fontsize=6)
            axes.xaxis.set_major_locator(_make_task_locator())
            axes.yaxis.set_major_locator(_make_task_locator())
        self._add_labels(panels, "On task", "After task")
        figure.set_figheight(figure.get_figheight() + 0.5)
        figure.colorbar(image, ax=panels, location="bottom", aspect=35, pad=0.02, label="Normalised score")
        return figure

    @matplotlib.rc_context(_RC_PARAMS)
    def plot_pareto_frontier(self, tables: list[Table]) -> Figure:
        """Plot normalised PER against peak memory. Tables that differ only in their budget share a panel."""
        groups: dict[tuple[object, ...], list[Table]] = defaultdict(list)
        for table in tables:
            groups[table.key.without_budget].append(table)
        first_tables = [group[0] for group in groups.values()]
        name_counts = Counter(table.setting_name for table in first_tables)
        titles = [
            table.setting_name
            + f", {table.key.steps:,} steps, {table.key.episodes} episodes" * (name_counts[table.setting_name] > 1)
            for table in first_tables
        ]
        figure, panels = self._make_panels(titles, aspect=0.8)
        for axes, group in zip(panels, groups.values(), strict=True):
            rows = sorted((row for table in group for row in table.rows), key=lambda row: row.memory_bytes)
            sizes = [max(row.memory_bytes, 1) for row in rows]
            scores = [row.compute_mean("normalized_per") for row in rows]
            axes.step(sizes, np.maximum.accumulate(scores), where="post", color="0.75", zorder=1)
            _plot_behaviour_score(axes, group[0])
            for row, size, score in zip(rows, sizes, scores, strict=True):
                axes.plot(size, score, markersize=4.5, **self.styles[row.agent]._asdict())
            axes.set_xscale("log", base=2)
            axes.set_xlim(sizes[0] / 2, sizes[-1] * 2)
            axes.xaxis.get_major_locator().set_params(numticks=3)
            axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_bytes(size)))
            axes.xaxis.set_minor_locator(NullLocator())
        self._add_labels(panels, "Peak memory", "Normalised PER")
        self._add_legend(figure, [row for table in tables for row in table.rows])
        return figure

    def _make_panels(
        self, titles: list[str], aspect: float, title: str = "", min_width: float = 1.45
    ) -> tuple[Figure, list[Any]]:
        """Return a figure with one panel per entry of `titles`. The panels share their y axis.

        `aspect` is a panel's height over its width, and `min_width` limits the number of columns.
        """
        row_count = math.ceil(len(titles) / max(int(self.width / min_width), 1))
        column_count = math.ceil(len(titles) / row_count)
        panel_width = self.width / column_count
        titles = [_wrap_text(text, panel_width - 0.25) for text in titles]
        extra_line_count = max(text.count("\n") for text in titles)
        panel_height = min(panel_width * aspect, _MAX_PANEL_HEIGHT) + extra_line_count * _LINE_HEIGHT
        figure = Figure((self.width, panel_height * row_count + 0.2 + 0.2 * bool(title)), layout="constrained")
        if title:
            figure.suptitle(_wrap_text(title, self.width * 0.85))
        grid, panels = figure.add_gridspec(row_count, column_count), list[Any]()
        for index, text in enumerate(titles):
            panels.append(figure.add_subplot(grid[index], title=text, sharey=panels[0] if panels else None))
        return figure, panels

    @staticmethod
    def _add_labels(panels: list[Any], x_label: str, y_label: str) -> None:
        """Label the x axis of the last panel in each column, and the y axis of the first panel in each row."""
        column_count = panels[0].get_gridspec().ncols
        for axes in panels[-column_count:]:
            axes.set_xlabel(x_label)
        for index, axes in enumerate(panels):
            if index % column_count == 0:
                axes.set_ylabel(textwrap.fill(y_label, 18) if len(panels) > 1 else y_label)
            else:
                axes.tick_params(labelleft=False)

    def _add_legend(self, figure: Figure, rows: Iterable[Row]) -> None:
        """Add a legend of `rows` and the behaviour policy below the panels, and make the figure taller for it."""
        handles = {row.agent: Line2D([], [], markersize=4, **self.styles[row.agent]._asdict()) for row in rows}
        handles["(behaviour)"] = Line2D([], [], **_BEHAVIOUR_LINE)
        labels = [_wrap_text(label, self.width - 0.6) for label in handles]
        entry_width = max(map(len, labels)) / _CHARACTERS_PER_INCH + 0.35
        column_count = max(int(self.width / entry_width), 1)
        line_count = math.ceil(sum(label.count("\n") + 1 for label in labels) / column_count)
        figure.set_figheight(figure.get_figheight() + line_count * _LINE_HEIGHT + 0.1)
        spacing = {"columnspacing": 1, "handlelength": 1.6, "handletextpad": 0.5, "labelspacing": 0.3}
        options: dict[str, Any] = {"loc": "outside lower center", "ncols": column_count, "frameon": False, **spacing}
        figure.legend(list(handles.values()), labels, **options)
