"""Executes the runs of a sweep, in local processes or on an executor."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from corl_bench.errors import CorlError, DatasetError, RunInProgress, StorageError, UsageError
from corl_bench.results.schema import Result
from corl_bench.runs.directories import RESULT_FILE, RunFinder
from corl_bench.runs.logger_backends import validate_logger_name
from corl_bench.runs.preloading import ForkServerPool
from corl_bench.runs.run_logger import log_finished_run
from corl_bench.runs.seed_batches import group_seeds
from corl_bench.runs.spec import RunSpec
from corl_bench.sweeps.grid import Sweep
from corl_bench.sweeps.remote import RemoteJobPayload, RunJob, run_remote_job, unwrap_directory
from corl_bench.utils.files import write_atomically
from corl_bench.utils.progress import show_progress
from corl_bench.workers.supervisor import run_isolated

CompletedRuns = Iterator[tuple[RunSpec, Callable[[], Path]]]
"""Each run as it ends, with a function that returns its directory or raises its error."""


@dataclass
class SweepOutcome:
    results: list[Result] = field(default_factory=list)
    """The result of every finished run, including reused ones."""
    failures: list[tuple[str, str]] = field(default_factory=list)
    """The label and the error of each failed run."""


def find_reusable_results(plan: Sweep) -> dict[str, tuple[Path, Result]]:
    """Return the directory and result of each stored run that the sweep may reuse, by the key of its spec."""
    finder, results = RunFinder(plan.out), {}
    for spec in plan.runs:
        with suppress(StorageError, DatasetError):  # The run itself then reports the damage.
            if finished := finder.find_result(spec):
                results[spec.key] = finished
    return results


def sweep(
    source: str | os.PathLike[str] | Mapping[str, Any] | Sweep,
    *,
    out: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    logger: str | None = None,
) -> SweepOutcome:
    """Execute the runs of a sweep that have no reusable result. A failed run does not stop the others.

    Args:
        source: A sweep file, or a dict with the same keys, which may hold agent and sequence objects.
        out: The directory that holds runs. It overrides the sweep's own.
        jobs: The number of local processes, in which an interrupted run resumes. The default is one per core.
        executor: Runs the jobs in place of local processes. Its workers need no disk in common with this process.
        progress: Whether to show progress on standard error.
        logger: As in `run`. It overrides the sweep's own. With an executor, this process logs each run when it ends.

    Raises:
        UsageError: The sweep or an argument is invalid. No run has started then.
    """
    plan = source if isinstance(source, Sweep) else Sweep.read(source)
    plan = replace(
        plan, out=Path(plan.out if out is None else out).expanduser().absolute(), logger=logger or plan.logger
    )
    validate_logger_name(plan.logger)
    if jobs is not None and (jobs < 1 or executor is not None):
        raise UsageError("jobs must be at least 1, and does not go with an executor.")
    results = {}
    for key, (directory, result) in find_reusable_results(plan).items():
        log_finished_run(plan.logger, directory, result)
        results[key] = result
    pending, failures = [spec for spec in plan.runs if spec.key not in results], {}
    if results:
        print(f"Reusing {len(results)} finished runs in {plan.out}, whose inputs are unchanged.", file=sys.stderr)
    with show_progress(f"Sweep: {len(pending)} of {len(plan.runs)} runs pending", enabled=progress) as bar:
        bar.update(0, len(pending))
        job_count = jobs or os.process_cpu_count() or 1
        finished = _run_on_executor(plan, pending, executor) if executor else _run_locally(plan, pending, job_count)
        for completed_count, (spec, get_directory) in enumerate(finished, start=1):
            try:
                directory = get_directory()
                results[spec.key] = Result.load(directory / RESULT_FILE)
                log_finished_run(plan.logger, directory, results[spec.key])
            except Exception as error:  # Whatever a run or the executor raises, the other runs go on.
                failures[spec.key] = f"{type(error).__name__}: {error}"
            status = "FAILED" if spec.key in failures else "done"
            bar.print(f"  [{completed_count}/{len(pending)}] {status}: {format_run_label(spec)}")
            bar.update(completed_count, len(pending))
    return SweepOutcome(
        [results[spec.key] for spec in plan.runs if spec.key in results],
        [(format_run_label(spec), failures[spec.key]) for spec in plan.runs if spec.key in failures],
    )


def format_run_label(spec: RunSpec) -> str:
    """Return the agent, sequence, seed and budget of a run, for messages."""
    return f"{spec.title}, budget {spec.settings.budget.name}"


def _run_locally(plan: Sweep, pending: list[RunSpec], job_count: int) -> CompletedRuns:
    """Runs that another process has locked are deferred to a second pass, which waits for them."""
    stop_event, thread_pool = threading.Event(), ThreadPoolExecutor(job_count)
    with ForkServerPool() as servers:
        run_job = partial(run_isolated, stop_event=stop_event, share_server=True)
        batches = group_seeds(pending, plan.batch_seeds)
        try:
            for wait in (False, True):
                futures: dict[Future[Any], list[RunSpec]] = {}
                for specs in batches:
                    job = RunJob(specs, plan.out, plan.timeout, wait, plan.logger)
                    futures[thread_pool.submit(run_job, job, fork_server=servers.get_server(specs[0]))] = specs
                batches = []
                for future in as_completed(futures):
                    for index, spec in enumerate(futures[future]):
                        if not future.exception() and isinstance(future.result()[index], RunInProgress):
                            batches.append([spec])  # Waiting while holding another run's lock could deadlock.
                        else:
                            yield spec, partial(_get_local_directory, plan, future, index)
        finally:
            thread_pool.shutdown(wait=False, cancel_futures=True)
            stop_event.set()


def _get_local_directory(plan: Sweep, future: Future[list[str | CorlError]], index: int) -> Path:
    return plan.out / unwrap_directory(future.result()[index])


def _run_on_executor(plan: Sweep, pending: list[RunSpec], executor: Executor) -> CompletedRuns:
    finder, futures = RunFinder(plan.out), {}
    for spec in pending:
        pattern = f"seed-{spec.settings.seed}/{RESULT_FILE}"
        paths = [path for directory in finder.list_agent_directories(spec) for path in directory.glob(pattern)]
        stored_results = {path.parent.relative_to(plan.out).as_posix(): path.read_bytes() for path in paths}
        payload = RemoteJobPayload.from_job(RunJob([spec], Path(), plan.timeout), stored_results)
        futures[executor.submit(run_remote_job, payload)] = spec
    try:
        for future in as_completed(list(futures)):
            spec = futures.pop(future)
            yield spec, partial(_store_remote_result, plan, spec, future)
    finally:
        for future in futures:
            future.cancel()


def _store_remote_result(plan: Sweep, spec: RunSpec, future: Future[tuple[str, dict[str, bytes]]]) -> Path:
    remote_directory, files = future.result()
    directory = plan.out.joinpath(spec.path_prefix.parent, *Path(remote_directory).parts[-2:])
    for name, content in files.items():
        write_atomically(directory / Path(name).name, content)
    return directory
