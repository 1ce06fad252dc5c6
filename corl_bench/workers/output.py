"""Carries a worker's standard output and error to its parent's standard error, as they are written."""

import codecs
import io
import os
import sys
from contextlib import suppress
from typing import IO


def open_output_channel() -> tuple[int, int]:
    """Return descriptors to read and to write: a pseudo-terminal if standard error is a terminal, or else a pipe."""
    if sys.platform == "win32" or not (os.isatty(2) and sys.stderr.isatty()):
        return os.pipe()
    import termios
    import tty

    read_descriptor, write_descriptor = os.openpty()
    tty.setraw(write_descriptor)
    termios.tcsetwinsize(write_descriptor, termios.tcgetwinsize(2))
    return read_descriptor, write_descriptor


def redirect_output() -> None:
    """In a worker, merge standard output into standard error, and buffer both by line as a terminal does."""
    os.dup2(2, 1)
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(line_buffering=True, write_through=False)


def forward_output(output: IO[bytes]) -> None:
    """Copy `output` to standard error until it ends, without waiting for whole lines."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    with output, suppress(OSError):  # A pseudo-terminal ends with EIO.
        while chunk := os.read(output.fileno(), 1 << 16):
            sys.stderr.write(decoder.decode(chunk))
            sys.stderr.flush()
