"""Chooses the agents that figures show, and gives each one colour and marker."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from corl_bench.tables.ranking import Table
from corl_bench.tables.rows import Row, is_atari

HEADLINE_AGENTS = {
    "paper": ("anchor", "compact-bc", "oer", "finetune", "multitask"),
    "atari": ("q-distill", "finetune", "offline-dqn", "separate"),
    "long": ("anchor-shared", "compact-bc", "er", "finetune", "multitask"),
}
"""The shipped agents that figures show by default."""
_MAX_REQUESTED_ROWS = 12

# Okabe and Ito's palette without yellow, and three of Tol's muted one. Both suit colour-blind readers.
_COLORS = {
    "vermilion": "#d55e00",
    "purple": "#cc79a7",
    "blue": "#0072b2",
    "green": "#009e73",
    "sky blue": "#56b4e9",
    "orange": "#e69f00",
    "black": "#000000",
    "wine": "#882255",
    "indigo": "#332288",
    "olive": "#999933",
}
_MARKERS = "oDs^vPX<>p*"
"""One more than there are colours, so that an agent with a repeated colour has another marker."""
_PREFERRED_COLORS = {
    "multitask": "black",
    "finetune": "orange",
    "compact-bc": "green",
    "anchor": "blue",
    "oer": "sky blue",
    "anchor-shared": "blue",
    "er": "sky blue",
    "q-distill": "blue",
}
"""Keeps the headline agents' colours equal across reports. Of two agents with one colour, the first gets it."""


class Style(NamedTuple):
    color: str
    marker: str
    linestyle: str


def select_plotted_rows(table: Table, requested_keys: Collection[str]) -> Table:
    """Return `table` with its headline agents, and its first `_MAX_REQUESTED_ROWS` rows in `requested_keys`."""
    headline_agents = HEADLINE_AGENTS["atari" if is_atari(table.rows[0].results[0]) else table.key.track]
    keys = [row.key for row in table.rows if row.key in requested_keys][:_MAX_REQUESTED_ROWS]
    return replace(table, rows=[row for row in table.rows if row.key in keys or row.recorded_label in headline_agents])


def assign_styles(rows: Iterable[Row]) -> dict[str, Style]:
    """Return a distinct style for each displayed label in `rows`."""
    recorded_labels = dict(sorted((row.agent, row.recorded_label) for row in rows))
    labels_by_index: dict[int, str] = {}
    for agent, color in _PREFERRED_COLORS.items():
        for label in (label for label, recorded_label in recorded_labels.items() if recorded_label == agent):
            labels_by_index.setdefault(list(_COLORS).index(color), label)
    other_labels = [label for label in recorded_labels if label not in labels_by_index.values()]
    free_indices = (index for index in count() if index not in labels_by_index)
    labels_by_index |= dict(zip(free_indices, other_labels, strict=False))
    return {label: _make_style(index) for index, label in labels_by_index.items()}


def _make_style(index: int) -> Style:
    cycle, color_index = divmod(index, len(_COLORS))
    return Style(list(_COLORS.values())[color_index], _MARKERS[index % len(_MARKERS)], ("-", "--", "-.")[cycle % 3])
