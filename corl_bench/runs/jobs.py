"""The two jobs of each task: learning it, and evaluating the memory that results."""

import hashlib
import itertools
import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from corl_bench.core import memory as memory_format
from corl_bench.core.agent import Policy
from corl_bench.core.computation import pop_computation_reports
from corl_bench.core.memory import Memory
from corl_bench.errors import AgentError, StorageError
from corl_bench.results.schema import EpisodeReturns, Snapshot
from corl_bench.runs.audit_hooks import forward_audit_events
from corl_bench.runs.error_hints import explain_agent_errors
from corl_bench.runs.seeding import GlobalSeeder, derive_episode_seeds, seed_global_generators
from corl_bench.runs.spec import RunSpec
from corl_bench.runs.tracking import EVENT_HANDLERS, InputTracker, Usage
from corl_bench.sequences.evaluation import collect_episode_returns
from corl_bench.sequences.spec import TaskSpec
from corl_bench.utils.files import write_atomically
from corl_bench.workers.job import ProgressCallback

CURVE_EPISODE_COUNT = 10
_PROGRESS_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class MemoryFile:
    """A saved memory, and the checksum that it must have."""

    path: Path
    sha256: str

    @classmethod
    def write(cls, path: Path, memory: Memory) -> MemoryFile:
        """Save `memory` at `path`."""
        content = memory_format.dumps(memory)
        write_atomically(path, content)
        return cls(path, hashlib.sha256(content).hexdigest())

    def read(self) -> Memory:
        """Return the memory. Raises `StorageError` if the file is missing or has another checksum."""
        content = self.path.read_bytes() if self.path.exists() else b""
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise StorageError(
                f"{self.path} is missing or damaged. Restore it, or delete its directory to restart the run."
            )
        return memory_format.loads(content)


def get_memory_path(run_directory: Path, task_index: int, step: int | None = None) -> Path:
    """Return the path of the memory after a task, or of its snapshot at `step`."""
    name = f"memory-{task_index + 1}" if step is None else f"snapshot-{task_index + 1}-{step}"
    return run_directory / f"{name}.safetensors"


def get_log_path(run_directory: Path, task_index: int) -> Path:
    """Return the path of the metrics that the agent reported in a task, one JSON object per line."""
    return run_directory / f"log-{task_index + 1}.jsonl"


@dataclass(frozen=True)
class LearnOutcome:
    usage: Usage
    memory: MemoryFile
    memory_bytes: int
    seconds: float
    snapshots: dict[int, MemoryFile]
    """By step."""
    max_reported_step: int | None
    computation_reports: list[tuple[str, bool]]
    seed_batch_size: int


@dataclass(frozen=True)
class LearnJob:
    """Calls `learn` for one task, and saves the memory in `run_directory`."""

    spec: RunSpec
    run_directory: Path
    task_index: int
    previous_memory: MemoryFile | None

    @property
    def activity(self) -> str:
        return f"learning task {self.task_index + 1} of {self.spec.sequence.name}"

    def __call__(self, progress: ProgressCallback) -> LearnOutcome:
        return _learn_task([self], progress, self.activity)[0]


@dataclass(frozen=True)
class LearnBatchJob:
    """Does the work of `jobs`, which differ only in their run's seed, with one call of `learn_batch`."""

    jobs: Sequence[LearnJob]

    @property
    def activity(self) -> str:
        return f"{self.jobs[0].activity} for {len(self.jobs)} seeds"

    def __call__(self, progress: ProgressCallback) -> list[LearnOutcome]:
        return _learn_task(self.jobs, progress, self.activity)


def _learn_task(jobs: Sequence[LearnJob], progress: ProgressCallback, activity: str) -> list[LearnOutcome]:
    spec, index = jobs[0].spec, jobs[0].task_index
    memories = [job.previous_memory.read() if job.previous_memory else {} for job in jobs]
    task_numbers = [job.spec.task_order[index] for job in jobs]
    datasets = {number: spec.sequence[number].load_dataset() for number in dict.fromkeys(task_numbers)}
    pop_computation_reports()
    with ExitStack() as stack:
        handlers = [stack.enter_context(closing(_ReportHandler(job, progress))) for job in jobs]
        seeder, tracker = stack.enter_context(_track_job(spec, [spec.sequence[number] for number in datasets]))
        stack.enter_context(explain_agent_errors(activity))
        agent: Any = spec.load_agent()
        tasks = [job.spec.make_task(index, "learn", handler) for job, handler in zip(jobs, handlers, strict=True)]
        data = [datasets[number] for number in task_numbers]
        seeder.seed_generators(tasks[0].seed)
        start_time = time.perf_counter()
        if len(jobs) == 1:
            memories = [agent.learn(tasks[0], data[0], memories[0])]
        else:
            memories = agent.learn_batch(tasks, data, memories)
        seconds = time.perf_counter() - start_time
        if not isinstance(memories, Sequence) or len(memories) != len(jobs):
            raise AgentError(f"learn_batch() must return a list of {len(jobs)} memories, not {memories!r:.100}.")
        byte_counts = [spec.enforce_budget(memory, index) for memory in memories]
    usage, computation_reports = _collect_usage(spec, tracker), pop_computation_reports()
    return [
        LearnOutcome(
            usage=usage,
            memory=MemoryFile.write(get_memory_path(job.run_directory, index), memory),
            memory_bytes=byte_count,
            seconds=seconds / len(jobs),
            snapshots=handler.snapshots,
            max_reported_step=handler.max_step,
            computation_reports=computation_reports,
            seed_batch_size=len(jobs),
        )
        for job, handler, memory, byte_count in zip(jobs, handlers, memories, byte_counts, strict=True)
    ]


class _ReportHandler:
    """Receives `Task.report`. It is cheap enough to be called at every step."""

    def __init__(self, job: LearnJob, progress: ProgressCallback) -> None:
        self.snapshots: dict[int, MemoryFile] = {}
        self.max_step: int | None = None
        self._job, self._progress = job, progress
        self._log_file = get_log_path(job.run_directory, job.task_index).open("w", encoding="utf-8")
        self._last_progress_time, self._last_curve_point = 0.0, 0

    def __call__(self, step: int, memory: Memory | None, metrics: dict[str, float]) -> None:
        settings, self.max_step = self._job.spec.settings, max(step, self.max_step or 0)
        if metrics:
            values = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
            print(json.dumps({"step": step, **values}), file=self._log_file)
        if time.monotonic() - self._last_progress_time > _PROGRESS_INTERVAL_SECONDS:
            self._last_progress_time = time.monotonic()
            self._log_file.flush()
            self._progress(min(max(step, 0), settings.steps))
        curve_point = step * settings.curves // settings.steps
        if memory is not None and curve_point > self._last_curve_point and step < settings.steps:
            self._last_curve_point = curve_point
            memory_format.memory_bytes(memory)  # Raises for a value that cannot be saved.
            path = get_memory_path(self._job.run_directory, self._job.task_index, step)
            self.snapshots[step] = MemoryFile.write(path, memory)

    def close(self) -> None:
        self._log_file.close()


@dataclass(frozen=True)
class EvaluateOutcome:
    usage: Usage
    episode_returns: EpisodeReturns
    curve: list[Snapshot]


@dataclass(frozen=True)
class EvaluateJob:
    """Scores `memory`, and each of its `snapshots`, on the tasks up to `task_index` that the settings select."""

    spec: RunSpec
    task_index: int
    memory: MemoryFile
    snapshots: dict[int, MemoryFile] = field(default_factory=dict)

    @property
    def activity(self) -> str:
        return f"being evaluated after task {self.task_index + 1} of {self.spec.sequence.name}"

    def __call__(self, progress: ProgressCallback) -> EvaluateOutcome:
        episode_count, is_final = self.spec.settings.episodes, self.task_index == len(self.spec.sequence) - 1
        curve_episode_count = min(episode_count, CURVE_EPISODE_COUNT)
        task = self.spec.get_task_spec(self.task_index)
        with _track_job(self.spec, [task]) as (seeder, tracker), explain_agent_errors(self.activity):
            # The score is measured first, so that evaluating the snapshots cannot affect it.
            episode_returns = self._evaluate_memory(seeder, self.memory, episode_count, is_final=is_final)
            curve = [
                Snapshot(step=step, episode_returns=self._evaluate_memory(seeder, snapshot, curve_episode_count))
                for step, snapshot in self.snapshots.items()
            ]
        return EvaluateOutcome(_collect_usage(self.spec, tracker), episode_returns, curve)

    def _evaluate_memory(
        self, seeder: GlobalSeeder, memory: MemoryFile, episode_count: int, *, is_final: bool = False
    ) -> EpisodeReturns:
        returns_by_task: EpisodeReturns = [[] for _ in range(self.task_index + 1)]
        for index in self.spec.settings.list_evaluated_tasks(self.task_index, is_final=is_final):
            seeds = derive_episode_seeds(self.spec.settings.seed, index, episode_count)
            make_policy = partial(self._make_policy, seeder, memory, index, itertools.count())
            returns_by_task[index] = collect_episode_returns(self.spec.get_task_spec(index), make_policy, seeds)
        return returns_by_task

    def _make_policy(
        self, seeder: GlobalSeeder, memory: MemoryFile, index: int, batch_indices: Iterator[int]
    ) -> Policy:
        agent, task = self.spec.load_agent(), self.spec.make_task(index, f"policy {next(batch_indices)}")
        seeder.seed_generators(task.seed)
        policy = agent.policy(task, memory.read())
        if not callable(policy):
            raise AgentError(f"policy() must return a function of a batch of observations, not {policy!r:.100}.")
        return policy


@contextmanager
def _track_job(spec: RunSpec, tasks: Sequence[TaskSpec]) -> Iterator[tuple[GlobalSeeder, InputTracker]]:
    """Seed the global generators, and record what the envs of `tasks` and then the agent read."""
    tracker = InputTracker(spec.agent.fingerprint.source_packages)
    preloaded_packages = {name.partition(".")[0] for name in spec.agent.preload_modules}
    if spec.settings.isolate:  # Unpickling the job has imported the code of an env that was registered by class.
        tracker.add_loaded_modules(excluded_packages=preloaded_packages)
    with (
        forward_audit_events(EVENT_HANDLERS, tracker.handle_event),
        seed_global_generators(spec.settings.seed) as seeder,
    ):
        for task in reversed(tasks):
            with closing(task.make_env()) as env:
                env_module_name = type(env.unwrapped).__module__
        tracker.start_agent(env_module_name)
        if spec.settings.isolate and preloaded_packages:
            tracker.add_loaded_modules()
        tracker.add_native_files(spec.agent.fingerprint.strings)
        yield seeder, tracker


def _collect_usage(spec: RunSpec, tracker: InputTracker) -> Usage:
    module_state = spec.agent.fingerprint.module_state
    if not spec.settings.isolate:  # The agent's modules were imported earlier, among unrelated ones.
        tracker.add_preloaded_modules(module_state.module_names)
    return tracker.collect_usage(import_hashes=module_state.apply())
