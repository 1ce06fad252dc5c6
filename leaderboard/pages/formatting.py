"""Formats numbers, scores and Markdown tables."""

from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from corl_bench.tables.statistics import compute_mean_interval
from leaderboard.pages.scores import Scores, Setting, select_settings

NOT_RUN = "not run"


def format_number(value: float, decimals: int = 0, *, signed: bool = False) -> str:
    """Format `value` with thousands separators and a Unicode minus sign. `signed` also shows a plus sign."""
    return f"{value:{'+' if signed else ''}z,.{decimals}f}".replace("-", "\N{MINUS SIGN}")


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, which is pluralised unless `count` is 1."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_setting(setting: Setting) -> str:
    """Return the column heading of a MuJoCo `setting`, such as "Ant M-R"."""
    return f"{setting.sequence.partition('-')[0].capitalize()} {setting.quality}"


def format_mean(scores: Scores, setting: Setting, decimals: int = 0) -> str:
    """Format the mean of `scores` over the seeds of `setting`, or return `NOT_RUN` if it has none."""
    seed_scores = select_settings(scores, [setting]).values()
    return format_number(fmean(seed_scores), decimals) if seed_scores else NOT_RUN


def format_mean_interval(scores: Scores, setting: Setting, decimals: int = 0) -> str:
    """Return `format_mean`'s text, with the half-width of the 95% interval if there are enough seeds."""
    text = format_mean(scores, setting, decimals)
    interval = compute_mean_interval(np.array(list(select_settings(scores, [setting]).values())))
    return text if interval is None else f"{text} ± {format_number((interval[1] - interval[0]) / 2, decimals)}"


def format_mean_with_paper(scores: Scores, setting: Setting, paper_score: float) -> str:
    """Format the mean of `scores` in `setting`, followed by `paper_score` in parentheses."""
    return f"{format_mean(scores, setting)} ({format_number(paper_score)})"


def format_seed_range(samples: Iterable[Scores], settings: Sequence[Setting]) -> str:
    """Format the number of seeds that `samples` have per setting, as a range if the numbers differ."""
    counts = {len(select_settings(scores, [setting])) for scores in samples for setting in settings}
    return str(min(counts)) if len(counts) == 1 else f"{min(counts)} to {max(counts)}"


def format_mean_cells(scores: Scores, settings: Sequence[Setting], decimals: int = 0) -> list[str]:
    """Return one cell with the mean of `scores` per setting, and a last cell with the seed count."""
    return [*(format_mean(scores, setting, decimals) for setting in settings), format_seed_range([scores], settings)]


def render_table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int = 1) -> str:
    """Render a Markdown table whose first `text_column_count` columns are left-aligned.

    Cells are not padded, so a changed figure changes one line.
    """
    alignments = ["---"] * text_column_count + ["--:"] * (len(headers) - text_column_count)
    return "\n".join(f"| {' | '.join(row)} |" for row in [headers, alignments, *rows])
