"""Atomic file writes, locks and checksums. Every function raises `OSError` on an I/O failure."""

import errno
import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO

import filelock

LEASE_SECONDS = 30.0
_NO_FLOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary binary file that replaces `path` if the block succeeds. Parent directories are created."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path`, so that a crash leaves either the previous file or the complete new one."""
    with open_atomically(path) as file:
        file.write(content)


def acquire_lock(path: Path, *, wait: bool = True) -> AbstractContextManager[object]:
    """Lock `path` between processes, and return a context manager that releases it. A killed holder blocks nobody.

    On a file system without `flock`, the lock is a lease that its holder renews. Only after `LEASE_SECONDS` without a
    renewal is a holder on another host known to be dead, so the call waits that long even if `wait` is false.

    Raises:
        filelock.Timeout: Another process holds the lock, and `wait` is false.
    """
    try:
        return filelock.FileLock(path, fallback_to_soft=False).acquire(blocking=wait)
    except OSError as error:
        if error.errno not in _NO_FLOCK_ERRNOS:
            raise
    lease = filelock.SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS)
    return lease.acquire(timeout=-1 if wait else 1.5 * LEASE_SECONDS)


def compute_file_sha256(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
