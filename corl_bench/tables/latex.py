"""Renders tables in LaTeX, as in the OER paper's Table 1: qualities and methods in rows, sequences in columns."""

from collections import defaultdict
from itertools import batched
from typing import NamedTuple

from corl_bench.results.metrics import Display, Metric, select_metrics
from corl_bench.tables.ranking import Table, format_protocol
from corl_bench.tables.rows import Row
from corl_bench.tables.statistics import MIN_SEEDS, is_within_noise
from corl_bench.utils.formatting import replace_control_characters

_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "#$%&_{}"},
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
_SEQUENCES_PER_FLOAT = 3
_TRAILING_HEADERS = ("KiB", "$n$")
_MIN_INTEGER_RANGE = 100
"""Returns have no decimals if the expert's PER exceeds the random policy's by this much."""


class _LineKey(NamedTuple):
    """Matches a row or a reference policy across sequences."""

    section: int
    """0 for ranked and provisional rows, 1 for rows that are never ranked, and 2 for reference policies."""
    key: str


class _Entry(NamedTuple):
    label: str
    cells: list[str]


def render_latex(tables: list[Table]) -> str:
    """Return booktabs floats. Each has up to three sequences with the same comparison group and episode count."""
    groups: dict[tuple[object, ...], dict[str, list[Table]]] = defaultdict(lambda: defaultdict(list))
    for table in tables:
        groups[table.key.comparison_group, table.key.episodes][table.name].append(table)
    floats = [
        _render_float([table for name in names for table in tables_by_name[name]], list(names))
        for tables_by_name in groups.values()
        for names in batched(tables_by_name, _SEQUENCES_PER_FLOAT, strict=False)
    ]
    return "\n\n".join(
        [r"% Needs \usepackage{booktabs}. With \usepackage{graphicx}, a wide table shrinks to fit.", *floats]
    )


def _escape_latex(text: str) -> str:
    from pylatexenc.latexencode import unicode_to_latex

    escaped_text = replace_control_characters(text).translate(_ESCAPES)
    return str(unicode_to_latex(escaped_text, non_ascii_only=True, unknown_char_warning=False))


def _join_cells(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _render_float(tables: list[Table], sequence_names: list[str]) -> str:
    arrows, metrics = {True: r"$\uparrow$", False: r"$\downarrow$"}, select_metrics(Display.LATEX)
    headers = [f"{_escape_latex(metric.heading)} {arrows[metric.higher_is_better]}" for metric in metrics]
    headers += _TRAILING_HEADERS
    width = len(headers)
    lines = [
        r"\begin{table*}[t]",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}\setlength{\belowcaptionskip}{4pt}",
        r"\providecommand{\resizebox}[3]{#3}",
        rf"\caption{{{_render_caption(tables)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{@{{}}ll{'r' * width * len(sequence_names)}@{{}}}}",
        r"\toprule",
        _join_cells(["", "", *(rf"\multicolumn{{{width}}}{{c}}{{{_escape_latex(name)}}}" for name in sequence_names)]),
        "".join(rf"\cmidrule(lr){{{3 + width * i}-{2 + width * (i + 1)}}}" for i in range(len(sequence_names))),
        _join_cells(["Data", "Method", *headers * len(sequence_names)]),
    ]
    tables_by_quality: dict[str, dict[str, Table]] = defaultdict(dict)
    for table in tables:
        tables_by_quality[table.key.quality][table.name] = table
    for quality, by_name in tables_by_quality.items():
        lines += [r"\midrule", *_render_quality_block(quality, [by_name.get(name) for name in sequence_names], width)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table*}"])


def _render_quality_block(quality: str, tables: list[Table | None], columns_per_table: int) -> list[str]:
    """Return the lines of one quality: ranked and provisional rows first, then the others in italics."""
    table_entries = [_build_entries(table) if table else {} for table in tables]
    labels = {key: entry.label for entries in table_entries for key, entry in entries.items()}
    missing_entry, lines = _Entry("", ["--"] * columns_per_table), []
    for index, key in enumerate(sorted(labels, key=lambda key: key.section)):
        label = rf"\textit{{{labels[key]}}}" if key.section else labels[key]
        cells = [cell for entries in table_entries for cell in entries.get(key, missing_entry).cells]
        lines.append(_join_cells(["" if index else _escape_latex(quality), label, *cells]))
    return lines


def _build_entries(table: Table) -> dict[_LineKey, _Entry]:
    entries, metrics = {}, select_metrics(Display.LATEX)
    best_keys = {metric.name: _find_best_row_keys(table, metric) for metric in metrics}
    for row in table.rows:
        cells = [_format_metric(table, row, metric, is_bold=row.key in best_keys[metric.name]) for metric in metrics]
        cells += [f"{row.memory_bytes / 1024:.0f}", str(len(row.results))]
        entries[_LineKey(0 if row.is_rankable else 1, row.key)] = _Entry(_escape_latex(row.agent), cells)
    for policy, values in table.reference_scores.items():
        cells = [
            f"${values[metric.name]:z.{_get_decimals(table, metric)}f}$" if metric.name in values else ""
            for metric in metrics
        ]
        entries[_LineKey(2, policy)] = _Entry(f"({policy})", cells + [""] * len(_TRAILING_HEADERS))
    return entries


def _get_decimals(table: Table, metric: Metric) -> int:
    score_range = table.reference_scores["expert"]["per"] - table.reference_scores["random"]["per"]
    return 0 if metric.decimals is None and score_range >= _MIN_INTEGER_RANGE else table.get_decimals(metric)


def _find_best_row_keys(table: Table, metric: Metric) -> set[str]:
    """Return the keys of the ranked rows whose `metric` is not significantly worse than the best ranked row's."""
    rows = [row for row in table.rows if row.rank is not None]
    if not rows:
        return set()
    best_row = (max if metric.higher_is_better else min)(rows, key=lambda row: row.compute_mean(metric.name))
    return {row.key for row in rows if is_within_noise(row.scores[metric.name], best_row.scores[metric.name])}


def _format_metric(table: Table, row: Row, metric: Metric, *, is_bold: bool) -> str:
    """Return one cell. The row's marks go on PER, which decides the rank."""
    spec, mean = f"z.{_get_decimals(table, metric)}f", row.compute_mean(metric.name)
    # Without a group, TeX sets a minus sign after a mark as a binary operator.
    text = rf"\mathbf{{{mean:{spec}}}}" if is_bold else f"{{{mean:{spec}}}}"
    if (interval := row.compute_interval(metric)) is not None:
        text += rf"{{\scriptstyle\,\pm{interval[1] - mean:{spec}}}}"
    marks = r"{\ast}" * row.is_provisional + r"{\dagger}" * row.has_other_data if metric.name == "per" else ""
    return f"${marks}{text}$"


def _render_caption(tables: list[Table]) -> str:
    key, rows = tables[0].key, [row for table in tables for row in table.rows]
    protocol = f"{key.budget.name}{key.task_labels_suffix}, {format_protocol(key.steps, key.episodes)}"
    notes = {
        "Long track.": key.track == "long",
        f"Memory budget {_escape_latex(protocol)}.": True,
        **{_escape_latex(f"{metric.heading}: {metric.description}"): True for metric in select_metrics(Display.LATEX)},
        "KiB: peak memory. $n$: number of seeds.": True,
        "Atari scores are normalised from random (0) to the teacher (1).": any(table.is_normalized for table in tables),
        r"$\pm$: 95\% $t$-interval.": any(len(row.results) >= MIN_SEEDS for row in rows),
        r"Bold: not significantly worse than the best ranked row (Welch's test, 5\%).": any(row.rank for row in rows),
        "Rows in italics are not ranked.": True,
        rf"$\ast$: provisional; a rank needs {MIN_SEEDS} seeds.": any(row.is_provisional for row in rows),
        r"$\dagger$: the row's dataset hashes differ from the other rows'.": any(row.has_other_data for row in rows),
    }
    return " ".join(note for note, applies in notes.items() if applies)
