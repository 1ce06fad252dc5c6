"""Sequences that installed packages register in the entry-point group `corl_bench.sequences`."""

from importlib.metadata import EntryPoint, entry_points

from corl_bench.errors import CorlError, UsageError
from corl_bench.sequences.catalog import QUALITY_NAMES, is_standard_name, normalize_sequence_name, parse_quality
from corl_bench.sequences.external import EXTERNAL_QUALITY
from corl_bench.sequences.spec import TaskSequence

SEQUENCE_ENTRY_POINT_GROUP = "corl_bench.sequences"


def find_sequence_entry_points() -> dict[str, EntryPoint]:
    """Return the entry points by normalised name, without importing any. Those with a standard name are omitted."""
    return {
        normalize_sequence_name(entry_point.name): entry_point
        for entry_point in entry_points(group=SEQUENCE_ENTRY_POINT_GROUP)
        if not is_standard_name(normalize_sequence_name(entry_point.name))
    }


def load_registered_sequence(entry_point: EntryPoint, quality: str) -> TaskSequence:
    """Import the function that `entry_point` names, and return the sequence that it makes for `quality`.

    Raises:
        UsageError: `quality` is unknown, the function cannot be imported or raises, or it does not return a
            `TaskSequence` with the entry point's name. A `CorlError` that the function raises propagates.
    """
    # A result on external datasets records EXTERNAL_QUALITY, whichever quality was requested.
    quality = "M" if quality == EXTERNAL_QUALITY else parse_quality(quality, list(QUALITY_NAMES))
    description = f"The sequence entry point {entry_point.name} = {entry_point.value}"
    try:
        sequence = entry_point.load()(quality)
    except CorlError:
        raise
    except Exception as error:
        raise UsageError(f"{description} raised {error!r}.") from error
    if not isinstance(sequence, TaskSequence) or sequence.name != entry_point.name:
        raise UsageError(f"{description} must return a TaskSequence named {entry_point.name!r}, not {sequence!r:.100}.")
    return sequence
