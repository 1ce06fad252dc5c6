"""Tells the parent of a worker that crashed or hung whether it was in a call to an env, through a mapped file."""

import mmap
import os
import struct
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LAYOUT = struct.Struct("d255p")
"""The call's start time and its description, which is empty between calls."""
_buffer: bytearray | mmap.mmap = bytearray(_LAYOUT.size)


class EnvMarker:
    """The parent's side. The worker passes `path` to `attach_marker`."""

    def __init__(self) -> None:
        self._descriptor, self.path = tempfile.mkstemp(prefix="corl-bench-")
        os.ftruncate(self._descriptor, _LAYOUT.size)

    def read_call(self) -> tuple[str, float]:
        """Return the description of the env call in progress, or "", and the seconds since it started."""
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        start_time, description = _LAYOUT.unpack(os.read(self._descriptor, _LAYOUT.size))
        return description.decode(errors="replace"), time.time() - start_time

    def close(self) -> None:
        """Delete the file."""
        os.close(self._descriptor)
        Path(self.path).unlink(missing_ok=True)


def attach_marker(path: str) -> None:
    """Make `mark_env_call` in this process write to the `EnvMarker` at `path`."""
    global _buffer
    with Path(path).open("r+b") as file:
        _buffer = mmap.mmap(file.fileno(), _LAYOUT.size)
    with suppress(PermissionError):  # Windows cannot delete an open file.
        Path(path).unlink()  # A parent that is killed then leaves no file.


@contextmanager
def mark_env_call(description: str) -> Iterator[None]:
    """Record that this process is in the env call `description` for the duration of the context."""
    _LAYOUT.pack_into(_buffer, 0, time.time(), description.encode(errors="replace"))
    try:
        yield
    finally:
        _LAYOUT.pack_into(_buffer, 0, 0.0, b"")
