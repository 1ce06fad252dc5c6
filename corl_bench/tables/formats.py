"""The output formats of the leaderboard."""

from collections.abc import Callable, Mapping

from corl_bench.errors import unknown_name
from corl_bench.results.loading import ResultSource
from corl_bench.tables.latex import render_latex
from corl_bench.tables.ranking import Table
from corl_bench.tables.records import render_csv, render_json
from corl_bench.tables.selection import AgentNames, load_selection
from corl_bench.tables.task_records import render_long_csv
from corl_bench.tables.text import render_markdown, render_terminal

FORMATS: dict[str, Callable[[list[Table]], str]] = {
    "terminal": render_terminal,
    "markdown": render_markdown,
    "latex": render_latex,
    "csv": render_csv,
    "long-csv": render_long_csv,
    "json": render_json,
}


def leaderboard(
    path_or_results: ResultSource,
    format: str = "terminal",
    *,
    reference: bool = False,
    agents: AgentNames | None = None,
    labels: Mapping[str, str] | None = None,
) -> str:
    """Render one table per sequence, quality, budget, step count and episode count, with rows averaged over seeds.

    Args:
        path_or_results: Results, result files, or directories that contain them.
        format: "terminal", "markdown", "latex", "csv", "json", or "long-csv" for one line per run and task.
        reference: Also include the shipped results for the same sequences and qualities.
        agents: The agents to include, which are ranked among themselves. "Mine" takes every "Mine[...]" in
            `path_or_results`, and "Mine[]" only the default options. A shipped variant needs its whole label.
        labels: New labels, keyed by the current ones. `{"Mine": "Ours"}` also turns "Mine[a=1]" into "Ours[a=1]".

    Returns:
        The tables as text in `format`.

    Raises:
        UsageError: `format`, an agent or a label is unknown, two rows of a table would have one label, a path does
            not exist, or there is no valid result.
    """
    render = FORMATS.get(format.strip().lower())
    if render is None:
        raise unknown_name("format", format, FORMATS)
    return render(load_selection(path_or_results, reference=reference, agents=agents, labels=labels).tables)
