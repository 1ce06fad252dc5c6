"""Sends a run's metrics and scores to a logger, from the process that supervises the agent's workers.

All of it is read from the run's files and record, so a resumed, reused or remote run is logged in full too.
"""

import json
import math
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

from corl_bench.results.schema import EpisodeReturns, Result, RunRecord
from corl_bench.runs.jobs import get_log_path
from corl_bench.runs.logger_backends import BACKENDS, ScalarWriter
from corl_bench.utils.files import write_atomically

_POLL_INTERVAL_SECONDS = 1.0
_FINAL_SCORES = ("per", "bwt", "learned", "normalized_per", "normalized_bwt")


class RunLogger:
    """Logs one run. Its steps count on across tasks: task `index` starts at `index * steps`."""

    def __init__(self, write_scalars: ScalarWriter, run_directory: Path, record: RunRecord) -> None:
        self._write_scalars, self._run_directory, self._steps = write_scalars, run_directory, record.settings.steps
        self._log_offsets: Counter[int] = Counter()
        names = [task.name for task in record.sequence.tasks]
        tags = [name if names.count(name) == 1 else f"{name} (task {index + 1})" for index, name in enumerate(names)]
        self._task_tags = [tags[index] for index in record.task_order or range(len(tags))]

    @contextmanager
    def follow_metrics(self, task_index: int) -> Iterator[None]:
        """Within this context, log what the agent reports for task `task_index` as it arrives."""
        get_log_path(self._run_directory, task_index).unlink(missing_ok=True)  # It is from an interrupted attempt.
        stop_event = threading.Event()

        def poll_log() -> None:
            while not stop_event.wait(_POLL_INTERVAL_SECONDS):
                self.log_metrics(task_index)
            self.log_metrics(task_index)

        with ThreadPoolExecutor(1) as thread:
            polling = thread.submit(poll_log)
            try:
                yield
            finally:
                stop_event.set()
        polling.result()

    def log_metrics(self, task_index: int) -> None:
        """Log the complete lines that the log file of task `task_index` has gained since the previous call."""
        path = get_log_path(self._run_directory, task_index)
        if not path.exists():
            return
        with path.open("rb") as file:
            file.seek(self._log_offsets[task_index])
            while (line := file.readline()).endswith(b"\n"):
                self._log_offsets[task_index] += len(line)
                metrics = json.loads(line)
                step = task_index * self._steps + metrics.pop("step")
                scalars = {f"train/{name}": math.nan if value is None else value for name, value in metrics.items()}
                self._write_scalars(step, scalars)

    def log_scores(self, record: RunRecord, task_index: int) -> None:
        """Log the evaluations of task `task_index`, and after the last task the run's scores."""
        stage, start_step = record.stages[task_index], task_index * self._steps
        for snapshot in stage.curve:
            self._write_scalars(start_step + snapshot.step, self._average_returns("curve", snapshot.episode_returns))
        scalars = {**self._average_returns("return", stage.episode_returns), "memory_bytes": stage.memory_bytes}
        if task_index == len(self._task_tags) - 1:
            result = Result(**dict(record))
            scalars |= {f"score/{name}": getattr(result, name) for name in _FINAL_SCORES}
        self._write_scalars(start_step + self._steps, scalars)

    def _average_returns(self, prefix: str, episode_returns: EpisodeReturns) -> dict[str, float]:
        cells = zip(self._task_tags, episode_returns, strict=False)
        return {f"{prefix}/{tag}": fmean(returns) for tag, returns in cells if returns}


@contextmanager
def open_run_logger(name: str | None, run_directory: Path, record: RunRecord) -> Iterator[RunLogger | None]:
    """Yield the logger called `name`, which has been sent the finished tasks of `record`, or None without a name.

    If the block succeeds, the run is marked as logged.
    """
    if name is None:
        yield None
        return
    with BACKENDS[name](run_directory, record) as write_scalars:
        logger = RunLogger(write_scalars, run_directory, record)
        for task_index in range(len(record.stages)):
            logger.log_metrics(task_index)
            logger.log_scores(record, task_index)
        yield logger
    write_atomically(_get_marker_path(name, run_directory), b"")


def log_finished_run(name: str | None, run_directory: Path, result: Result) -> None:
    """Send a finished run to the logger called `name`, unless that is None or already has the run."""
    if name is not None and not _get_marker_path(name, run_directory).exists():
        with open_run_logger(name, run_directory, result):
            pass


def _get_marker_path(name: str, run_directory: Path) -> Path:
    return run_directory / f"logged-to-{name}"
