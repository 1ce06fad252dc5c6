"""The report: one self-contained HTML page of tables and figures."""

import os
from collections.abc import Mapping
from pathlib import Path

from corl_bench.errors import UsageError
from corl_bench.results.loading import ResultSource
from corl_bench.tables.selection import AgentNames, load_selection

COLUMN_WIDTH = 3.25
"""The width of one column of a two-column paper, in inches."""
_MIN_WIDTH, _MAX_WIDTH = 2.5, 20


def write_report(
    path_or_results: ResultSource,
    out: str | os.PathLike[str],
    *,
    reference: bool = False,
    agents: AgentNames | None = None,
    labels: Mapping[str, str] | None = None,
    width: float = COLUMN_WIDTH,
) -> Path:
    """Write `out/index.html`, and each of its figures as PNG and PDF in `out/figures`.

    Args:
        path_or_results: Results, result files, or directories that contain them.
        out: The output directory, which is created if it does not exist.
        reference: Also include the shipped results for the same sequences and qualities.
        agents: The agents to include, as for `leaderboard`. By default, the tables have every agent, and the figures
            have those of `path_or_results` and at most five shipped baselines.
        labels: New labels, keyed by the current ones, as for `leaderboard`.
        width: The width of the figures, in inches. The font size does not depend on it.

    Returns:
        The path of `index.html`.

    Raises:
        UsageError: A path does not exist, there is no valid result, or `agents`, `labels` or `width` is invalid.
    """
    from corl_bench.report.page import write_page  # Deferred, so that `import corl_bench` does not import matplotlib.

    if not _MIN_WIDTH <= width <= _MAX_WIDTH:
        raise UsageError(f"width must be from {_MIN_WIDTH} to {_MAX_WIDTH} inches, not {width}.")
    selection = load_selection(path_or_results, reference=reference, agents=agents, labels=labels)
    return write_page(selection, Path(out).expanduser(), width)
