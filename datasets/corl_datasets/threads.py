"""Limits the training of behaviour policies to one thread."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits

_LIMITS_LOCK = threading.Lock()  # Thread limits are process-wide, so one caller must not restore them during another.


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Limit NumPy's BLAS, and PyTorch if it is imported, to one thread within the context.

    A multithreaded matrix product rounds differently, and the simulation amplifies that into different episodes.
    """
    with _LIMITS_LOCK, threadpool_limits(1, "blas"), ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield
