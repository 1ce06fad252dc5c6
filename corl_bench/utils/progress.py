"""Progress on standard error: a live bar in a terminal or notebook, and one line per minute in a log."""

import importlib.util
import logging
import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stderr
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from rich.progress import Progress

_LOG_INTERVAL_SECONDS = 60


class ProgressBar:
    """The handle that `show_progress` yields. If `display` is None, its methods do nothing."""

    def __init__(self, description: str, display: Progress | None) -> None:
        self.description = description
        self._display = display
        self._task_id = display.add_task(description, total=None) if display else None
        self._last_print_time = time.monotonic()

    def update(self, completed: float, total: float) -> None:
        """Set the progress to `completed` of `total` units."""
        if self._display is None or self._task_id is None:
            return
        self._display.update(self._task_id, description=self.description, completed=completed, total=total)
        if self._display.disable and time.monotonic() - self._last_print_time > _LOG_INTERVAL_SECONDS:
            seconds = self._display.tasks[0].time_remaining
            estimate = "estimating" if seconds is None else f"{timedelta(seconds=seconds)} left"
            self.print(f"{self.description}: {completed / total:.0%}, {estimate}")

    def print(self, line: str) -> None:
        """Print `line` to standard error, above the bar."""
        if self._display is not None:
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()
            self._last_print_time = time.monotonic()


class _SharedTerminal:
    """Standard error while `display` is live. Lines go above the bar, which is hidden while a line is unfinished.

    Another progress bar, such as tqdm's, is an unfinished line, so it has the terminal to itself.
    """

    def __init__(self, display: Progress, terminal: TextIO) -> None:
        self._display, self._terminal, self._lock = display, terminal, threading.RLock()
        self._is_finished = False

    def write(self, text: str) -> int:
        from rich.segment import Segment, Segments

        with self._lock:
            if text.endswith("\n") and self._display.live.is_started:
                self._display.console.print(Segments([Segment(text)]), end="", crop=False)
            elif text:
                self._display.stop()
                self._terminal.write(text)
                self._terminal.flush()
                if text.endswith("\n") and not self._is_finished:
                    self._display.start()
        return len(text)

    def close(self) -> None:
        """Never show the bar again. A logging handler that holds this stream can still write to it."""
        self._is_finished = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._terminal, name)


@contextmanager
def _share_terminal(display: Progress) -> Iterator[None]:
    """Show `display`, and route standard error and the terminal's log handlers through a `_SharedTerminal`."""
    streams = [stream for stream in (sys.stdout, sys.stderr) if stream.isatty()]
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    with display, closing(_SharedTerminal(display, sys.stderr)) as terminal, ExitStack() as stack:
        stack.enter_context(redirect_stderr(terminal))
        for handler in (handler for logger in loggers for handler in getattr(logger, "handlers", ())):
            if type(handler) is logging.StreamHandler and handler.stream in streams:
                stack.callback(handler.setStream, handler.setStream(terminal))
        yield


@contextmanager
def show_progress(description: str, *, enabled: bool = True) -> Iterator[ProgressBar]:
    """Yield a progress bar labelled `description`. If `enabled` is false, it prints nothing."""
    if not enabled:
        yield ProgressBar(description, None)
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = Console(file=sys.stderr)
    if console.is_jupyter and not importlib.util.find_spec("ipywidgets"):  # A live bar there needs it.
        console = Console(file=sys.stderr, force_jupyter=False, force_terminal=False)
    is_live = console.is_interactive or console.is_jupyter
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stderr=False,
        disable=not is_live,
        refresh_per_second=2,
        speed_estimate_period=math.inf,  # A sweep's updates are minutes apart, and the default window is 30 s.
    )
    bar = ProgressBar(description, display)
    if console.is_jupyter:  # The bar is a widget, apart from the cell's output.
        with display:
            yield bar
    elif is_live:
        with _share_terminal(display):
            yield bar
    else:
        bar.print(description)
        yield bar
