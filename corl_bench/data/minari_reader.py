"""Reads Minari datasets without running any code that their metadata names."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from corl_bench.errors import CorlError, DatasetError


@contextmanager
def wrap_read_errors(directory: Path) -> Iterator[None]:
    """Convert the errors that Minari raises for an invalid dataset in `directory` into a `DatasetError`."""
    try:
        yield
    except CorlError:
        raise
    except Exception as error:  # Minari, h5py, Arrow and Pillow each have their own.
        raise DatasetError(
            f"The Minari dataset in {directory} cannot be read: {type(error).__name__}: {error}"
        ) from error


def read_metadata(directory: Path) -> dict[str, Any]:
    """Return the Minari metadata of the dataset in `directory`. Raises `DatasetError` if it is unreadable."""
    with wrap_read_errors(directory):
        return dict(json.loads((directory / "data" / "metadata.json").read_bytes()))


def open_minari_dataset(directory: Path) -> Any:
    """Return the `MinariDataset` in `directory`. Raises `DatasetError` if it is unreadable or omits its spaces."""
    import minari

    # Minari would find a missing space by calling the entry point that the metadata names.
    if not {"observation_space", "action_space"} <= read_metadata(directory).keys():
        raise DatasetError(
            f"The metadata in {directory} does not state its spaces, so opening it would run its env's code."
        )
    with wrap_read_errors(directory):
        return minari.MinariDataset(directory / "data")
