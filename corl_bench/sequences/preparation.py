"""Builds the datasets of several tasks in parallel."""

import os
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock

from corl_bench.data import store
from corl_bench.envs import ROBOT_IDS
from corl_bench.errors import AgentError
from corl_bench.sequences.generated import GeneratedDatasetSource
from corl_bench.sequences.spec import TaskSpec
from corl_bench.utils.progress import show_progress
from corl_bench.workers.job import ProgressCallback
from corl_bench.workers.supervisor import make_build_error, run_isolated

_UNITS_PER_DATASET = 1_000
_PIXEL_BUILD_BYTES = 4 * 2**30
_PARALLEL_BUILD_LOCK_FILE = ".corl_bench_build.lock"


def prepare_datasets(tasks: Iterable[TaskSpec], *, rebuild: bool = False, progress: bool = True) -> list[str]:
    """Return the result of `TaskSpec.prepare` for each task, building the datasets on all cores.

    Raises:
        DatasetError: A dataset is invalid, or cannot be built. Those that were completed are kept.
    """
    tasks = list(tasks)
    pending_tasks = {
        task.dataset_id: task
        for task in tasks
        if (rebuild or not store.is_built(task.dataset_id)) and isinstance(task.source, GeneratedDatasetSource)
    }
    if pending_tasks:
        _build_datasets(list(pending_tasks.values()), rebuild, progress)
    return [task.prepare(progress=progress) for task in tasks]


def count_builders(tasks: Sequence[TaskSpec], core_count: int, memory_bytes: int) -> int:
    """Return how many of the datasets of `tasks` to build concurrently."""
    # If the datasets do not divide among the cores, one more builder keeps them busy in the last round.
    builder_count = min(len(tasks), core_count + bool(len(tasks) % core_count))
    if any(task.env_id not in ROBOT_IDS for task in tasks):
        builder_count = min(builder_count, memory_bytes // _PIXEL_BUILD_BYTES)
    return max(builder_count, 1)


@contextmanager
def _reserve_builders(tasks: Sequence[TaskSpec]) -> Iterator[int]:
    """Yield the number of builders. Of concurrent callers, such as the runs of a sweep, only one gets several."""
    memory_bytes = 0 if sys.platform == "win32" else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with ExitStack() as stack:
        builder_count = 1
        with suppress(OSError):  # The lock is held, or the root is not writable, which the build reports.
            stack.enter_context(FileLock(store.get_root_directory() / _PARALLEL_BUILD_LOCK_FILE, blocking=False))
            builder_count = count_builders(tasks, os.process_cpu_count() or 1, memory_bytes)
        yield builder_count


def _build_datasets(tasks: list[TaskSpec], rebuild: bool, progress: bool) -> None:
    """Run one `_BuildJob` in this process and the others in workers: training a policy is not thread-safe."""
    description = f"Building {tasks[0].dataset_id}" + (f" and {len(tasks) - 1} more" if len(tasks) > 1 else "")
    with (
        _reserve_builders(tasks) as builder_count,
        tempfile.TemporaryDirectory(prefix="corl-bench-") as claim_directory,
        show_progress(description, enabled=progress) as bar,
        ThreadPoolExecutor(builder_count) as executor,
    ):
        job, stop_event = _BuildJob(tasks, Path(claim_directory), rebuild), threading.Event()
        units_by_builder = [0] * builder_count

        def update_progress(builder_index: int, unit_count: int) -> None:
            units_by_builder[builder_index] = unit_count
            bar.update(sum(units_by_builder), len(tasks) * _UNITS_PER_DATASET)

        try:
            futures = [
                executor.submit(run_isolated, job, partial(update_progress, index), stop_event=stop_event)
                for index in range(1, builder_count)
            ]
            job(partial(update_progress, 0))
            for future in futures:
                future.result()
        except AgentError as error:
            raise make_build_error(error) from None
        finally:
            stop_event.set()


@dataclass(frozen=True)
class _BuildJob:
    """Builds each dataset of `tasks` that no other builder has claimed by creating a file in `claim_directory`."""

    tasks: list[TaskSpec]
    claim_directory: Path
    rebuild: bool
    activity = "building datasets"

    def __call__(self, progress: ProgressCallback) -> None:
        built_count = 0

        def report_progress(completed: int, total: int) -> None:
            progress(int(_UNITS_PER_DATASET * (built_count + completed / total)))

        for index, task in enumerate(self.tasks):
            try:
                (self.claim_directory / str(index)).touch(exist_ok=False)
            except FileExistsError:
                continue
            source = task.source
            assert isinstance(source, GeneratedDatasetSource)
            source.build_dataset(task, report_progress, rebuild=self.rebuild)
            store.get_dataset_hash(task.dataset_id, task.env_definition)  # Slow for pixels, and cached.
            report_progress(1, 1)
            built_count += 1
