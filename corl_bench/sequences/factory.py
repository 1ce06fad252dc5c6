"""Makes a sequence from a standard name, a registered name or a file."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from corl_bench.errors import UsageError, unknown_name
from corl_bench.sequences.catalog import SEQUENCE_DEFINITIONS, build_sequence, normalize_sequence_name
from corl_bench.sequences.custom import read_sequence
from corl_bench.sequences.entry_points import find_sequence_entry_points, load_registered_sequence
from corl_bench.sequences.spec import TaskSequence


def make_sequence(name: str | os.PathLike[str], quality: str = "M", order: Sequence[int] | None = None) -> TaskSequence:
    """Return a task sequence. Its datasets are built when they are first read.

    Args:
        name: A standard sequence's name, a name in the entry-point group `corl_bench.sequences`, or the path of a
            `.toml` sequence file.
        quality: The dataset quality: "M", "M-R" or "E".
        order: Distinct task indices, from 0. They are appended to the sequence's name, so that its results are
            not ranked with those of the default order. On the long track, the order then applies to every seed.

    Raises:
        UsageError: `name`, `quality` or `order` is invalid, or the file or entry point does not define a sequence.
        DatasetError: The metadata of a Minari dataset that the sequence names cannot be read.
        EnvError: The env of such a dataset fails, or is not reproducible.
    """
    normalized_name = normalize_sequence_name(str(name))
    if is_sequence_file(name):
        sequence = read_sequence(Path(name).expanduser(), quality)
    elif normalized_name in SEQUENCE_DEFINITIONS:
        sequence = build_sequence(SEQUENCE_DEFINITIONS[normalized_name], quality)
    elif normalized_name in (entry_points := find_sequence_entry_points()):
        sequence = load_registered_sequence(entry_points[normalized_name], quality)
    else:
        raise unknown_name("sequence", name, [*SEQUENCE_DEFINITIONS, *entry_points])
    return sequence if order is None else _reorder_tasks(sequence, list(order))


def is_sequence_file(name: str | os.PathLike[str]) -> bool:
    """Return whether `make_sequence` treats `name` as the path of a sequence file."""
    return str(name).lower().endswith(".toml")


def is_custom_sequence(name: str) -> bool:
    """Return whether `name` is the path of a sequence file, or a name that an installed package registers."""
    return is_sequence_file(name) or normalize_sequence_name(name) in find_sequence_entry_points()


def _reorder_tasks(sequence: TaskSequence, order: list[int]) -> TaskSequence:
    default_order = list(range(len(sequence)))
    if not order or len(set(order)) < len(order) or not set(order) <= set(default_order):
        raise UsageError(f"The order must list different tasks from 0 to {default_order[-1]}, not {order}.")
    if order == default_order and not sequence.shuffled:
        return sequence
    name = f"{sequence.name}[{','.join(str(int(index)) for index in order)}]"
    return replace(sequence, name=name, tasks=tuple(sequence[int(index)] for index in order), shuffled=False)
