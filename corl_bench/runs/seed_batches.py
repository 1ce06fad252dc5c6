"""Executes the jobs of one run, or of several seeds' runs in step, so that the agent can learn them together."""

import os
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from corl_bench.errors import CorlError
from corl_bench.results.schema import Result
from corl_bench.runs.execution import announce, execute_run
from corl_bench.runs.jobs import EvaluateJob, LearnBatchJob, LearnJob
from corl_bench.runs.preloading import ForkServerPool
from corl_bench.runs.spec import RunSpec
from corl_bench.utils.progress import ProgressBar, show_progress
from corl_bench.workers.job import Job
from corl_bench.workers.supervisor import run_isolated

MAX_SEED_BATCH_SIZE = 32

RunOutcome = tuple[Path, Result] | CorlError
"""The directory and the result of a run, or the error that ended it."""
_Reply = tuple[Any, float] | CorlError


def group_seeds(specs: Iterable[RunSpec], batch_seeds: bool | None) -> list[list[RunSpec]]:
    """Return `specs` in batches, each of which differs only in the seed. `batch_seeds` is as in `run_seeds`."""
    groups: dict[object, list[RunSpec]] = {}
    for index, spec in enumerate(specs):
        is_requested = spec.settings.device.startswith("cuda") if batch_seeds is None else batch_seeds
        groups.setdefault(spec.replace_seed(0).key if is_requested and spec.agent.can_batch else index, []).append(spec)
    return [list(batch) for group in groups.values() for batch in batched(group, MAX_SEED_BATCH_SIZE, strict=False)]


def execute_seed_batch(
    specs: Sequence[RunSpec],
    output_directory: Path,
    servers: ForkServerPool,
    *,
    timeout: float | None,
    progress: bool,
    wait: bool = False,
    logger_name: str | None = None,
) -> list[RunOutcome]:
    """Return the outcome of `execute_run` for each of `specs`. A run that fails does not stop the others."""
    outcomes: dict[int, RunOutcome] = {}
    jobs: dict[int, LearnJob | EvaluateJob] = {}
    with ExitStack() as stack:

        def print_progress(spec: RunSpec, message: str) -> None:
            bar.print(f"  seed {spec.settings.seed}, {message}" if len(specs) > 1 else f"  {message}")

        def advance_run(index: int, reply: _Reply | None) -> None:
            execution = executions[index]
            try:
                jobs[index] = execution.throw(reply) if isinstance(reply, CorlError) else execution.send(reply)  # type: ignore[arg-type]
            except StopIteration as stop:
                outcomes[index] = stop.value
            except CorlError as error:
                outcomes[index] = error

        execute = partial(execute_run, progress=progress, wait=wait, logger_name=logger_name)
        executions = [
            stack.enter_context(closing(execute(spec, output_directory, partial(print_progress, spec))))
            for spec in specs
        ]
        for index in range(len(specs)):
            advance_run(index, None)
        if jobs:  # Only now, so that the bar follows those of the datasets.
            title = ", ".join([specs[0].title, *(str(spec.settings.seed) for spec in specs[1:])])
            bar = stack.enter_context(show_progress(title, enabled=progress))
            executor = _JobExecutor(specs[0], servers, timeout, bar)
        while jobs:
            # Seeds that resume at an earlier task go first, until they have caught up.
            first_position = min(map(_get_position, jobs.values()))
            indices = sorted(index for index, job in jobs.items() if _get_position(job) == first_position)
            for index, reply in zip(indices, executor.run_jobs([jobs.pop(index) for index in indices]), strict=True):
                advance_run(index, reply)
    return [outcomes[index] for index in range(len(specs))]


def _get_position(job: LearnJob | EvaluateJob) -> tuple[int, bool]:
    return job.task_index, isinstance(job, EvaluateJob)


class _JobExecutor:
    """Runs the jobs that several seeds have at the same point of their runs."""

    def __init__(self, spec: RunSpec, servers: ForkServerPool, timeout: float | None, bar: ProgressBar) -> None:
        self._spec, self._server, self._timeout, self._bar = spec, servers.get_server(spec), timeout, bar
        self._can_batch = True

    def run_jobs(self, jobs: list[Any]) -> list[_Reply]:
        """Return each job's outcome and its share of the seconds, or its error."""
        if len(jobs) > 1 and isinstance(jobs[0], LearnJob) and self._can_batch:
            return self._learn_together(jobs)
        if len(jobs) == 1 or isinstance(jobs[0], LearnJob) or not self._spec.settings.isolate:
            return [self._run_job(job, job.task_index) for job in jobs]
        stop_event = threading.Event()
        with ThreadPoolExecutor(os.process_cpu_count()) as threads:
            try:
                return list(threads.map(lambda job: self._run_job(job, job.task_index, stop_event=stop_event), jobs))
            finally:
                stop_event.set()

    def _learn_together(self, jobs: list[LearnJob]) -> list[_Reply]:
        reply = self._run_job(LearnBatchJob(jobs), jobs[0].task_index, seed_count=len(jobs))
        if not isinstance(reply, CorlError):
            return [(outcome, reply[1] / len(jobs)) for outcome in reply[0]]
        announce(f"Learning {len(jobs)} seeds together failed, so each learns this task by itself.\n{reply}")
        replies = [self._run_job(job, job.task_index) for job in jobs]
        self._can_batch = any(isinstance(reply, CorlError) for reply in replies)  # Otherwise no seed was the cause.
        return replies

    def _run_job(
        self, job: Job[Any], task_index: int, seed_count: int = 1, stop_event: threading.Event | None = None
    ) -> _Reply:
        steps, start_time = self._spec.settings.steps, time.perf_counter()

        def show_step(step: int) -> None:
            self._bar.update(task_index * steps + step, len(self._spec.sequence) * steps)

        try:
            if self._spec.settings.isolate:
                timeout = self._timeout and self._timeout * seed_count
                outcome = run_isolated(job, show_step, timeout, stop_event=stop_event, fork_server=self._server)
            else:
                outcome = job(show_step)
        except CorlError as error:
            return error
        return outcome, time.perf_counter() - start_time
