"""The protocol of one run: learn each task in turn, and after each, evaluate on the tasks so far."""

import platform
import sys
from collections.abc import Callable, Generator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from corl_bench.results.schema import Result, RunRecord, TaskResult
from corl_bench.runs.directories import CHECKPOINT_FILE, RunFinder, StoredRun, finish_run, lock_run_directory
from corl_bench.runs.inputs import InputRecorder
from corl_bench.runs.jobs import EvaluateJob, EvaluateOutcome, LearnJob, LearnOutcome, MemoryFile, get_memory_path
from corl_bench.runs.provenance import update_provenance
from corl_bench.runs.run_logger import RunLogger, log_finished_run, open_run_logger
from corl_bench.runs.spec import RunSpec
from corl_bench.sequences.preparation import prepare_datasets
from corl_bench.utils.formatting import format_bytes

type Execution[Value] = Generator[LearnJob | EvaluateJob, tuple[Any, float], Value]
"""Yields each job, and receives its outcome and its seconds, or has its error thrown in."""


def execute_run(
    spec: RunSpec,
    output_directory: Path,
    print_progress: Callable[[str], None],
    *,
    progress: bool,
    wait: bool,
    logger_name: str | None,
) -> Execution[tuple[Path, Result]]:
    """Reuse, resume or start the run, and return its directory and result.

    If another process holds the same run, `wait` says whether to wait for it or raise `RunInProgress`.
    """
    finder = RunFinder(output_directory)
    if finished := finder.find_result(spec):  # This needs no lock, so also works on a read-only directory.
        return _reuse_run(*finished, logger_name)
    with lock_run_directory(output_directory, spec, wait=wait) as stored:
        if isinstance(stored, StoredRun) and isinstance(stored.record, Result):
            return _reuse_run(stored.directory, stored.record, logger_name)
        directory = stored if isinstance(stored, Path) else stored.directory
        spec.validate_agent()  # Before any dataset is built, which can take minutes.
        dataset_hashes = prepare_datasets(spec.sequence, progress=progress)
        if isinstance(stored, StoredRun) and stored.record.dataset_sha256 == dataset_hashes:
            record = stored.record
            announce(f"Resuming the run in {stored.directory} after task {len(record.stages)}.")
        elif isinstance(stored, StoredRun):  # The datasets were not built when the run was looked up.
            return (
                yield from execute_run(
                    spec, output_directory, print_progress, progress=progress, wait=wait, logger_name=logger_name
                )
            )
        else:
            for previous in finder.list_runs(spec)[:1]:
                announce(f"Starting a new run: {previous.change} changed since the run in {previous.directory}.")
            record = _make_empty_record(spec, dataset_hashes)
        with open_run_logger(logger_name, directory, record) as logger:
            record = yield from _learn_remaining_tasks(spec, directory, record, print_progress, logger)
        return finish_run(output_directory, spec, directory, record)


def announce(message: str) -> None:
    """Print `message` on standard error, whether or not progress is shown."""
    print(message, file=sys.stderr)


def _reuse_run(directory: Path, result: Result, logger_name: str | None) -> tuple[Path, Result]:
    announce(f"Reusing the finished run in {directory}, whose inputs are unchanged.")
    log_finished_run(logger_name, directory, result)
    return directory, result


def _make_empty_record(spec: RunSpec, dataset_hashes: list[str]) -> RunRecord:
    return RunRecord(
        agent=spec.agent.fingerprint.record.model_copy(deep=True),
        sequence=spec.sequence_record,
        settings=spec.settings,
        task_order=spec.task_order if spec.sequence.shuffled else None,
        dataset_sha256=dataset_hashes,
        versions={},
        platform=f"{platform.system()} {platform.machine()}",
        inputs=spec.make_inputs(),
        stages=[],
    )


def _learn_remaining_tasks(
    spec: RunSpec, directory: Path, record: RunRecord, print_progress: Callable[[str], None], logger: RunLogger | None
) -> Execution[RunRecord]:
    steps, task_count, recorder = spec.settings.steps, len(spec.sequence), InputRecorder(record, spec.agent.fingerprint)
    learned: LearnOutcome
    evaluated: EvaluateOutcome
    for index in range(len(record.stages), task_count):
        previous_path = get_memory_path(directory, index - 1)
        previous_memory = MemoryFile(previous_path, record.stages[-1].memory_sha256) if index else None
        with logger.follow_metrics(index) if logger else nullcontext():
            learned, learning_seconds = yield LearnJob(spec, directory, index, previous_memory)
        recorder.add_usage(learned.usage)
        if (learned.max_reported_step or 0) > steps:
            announce(
                f"Warning: the agent reported step {learned.max_reported_step:,} in task {index + 1}, but task.steps "
                f"allows {steps:,}. The result will fail `corl-bench validate`."
            )
        evaluated, evaluation_seconds = yield EvaluateJob(spec, index, learned.memory, learned.snapshots)
        recorder.add_usage(evaluated.usage)
        task_result = TaskResult(
            memory_bytes=learned.memory_bytes,
            memory_sha256=learned.memory.sha256,
            episode_returns=evaluated.episode_returns,
            curve=evaluated.curve,
            learn_seconds=round(learned.seconds, 2),
            seconds=round(learning_seconds + evaluation_seconds, 2),
            max_reported_step=learned.max_reported_step,
        )
        record.stages.append(task_result)
        provenance = update_provenance(record, learned.computation_reports, learned.seed_batch_size)
        record = record.model_copy(update={"provenance": provenance})
        record.save(directory / CHECKPOINT_FILE)
        for obsolete_path in [*directory.glob("snapshot-*"), *directory.glob(".*.tmp"), previous_path]:
            obsolete_path.unlink(missing_ok=True)
        if logger:
            logger.log_scores(record, index)
        mean_returns = " ".join(f"{np.mean(returns):.0f}" for returns in evaluated.episode_returns if returns)
        print_progress(
            f"task {index + 1}/{task_count}: returns {mean_returns}; memory {format_bytes(learned.memory_bytes)}"
        )
    return record
