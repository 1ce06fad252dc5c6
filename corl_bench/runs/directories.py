"""Finds the stored run that may be returned or resumed, and allocates a directory for a new one.

A run lives in `SEQUENCE-vN/QUALITY/AGENT-HASH/seed-N`. The first half of HASH covers what was requested, and the second
half covers the inputs. Those are known only at the end, so a run is moved to its final directory when it finishes.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock

from corl_bench.data import store
from corl_bench.errors import RunInProgress, StorageError
from corl_bench.results.schema import Result, RunRecord, find_conflict
from corl_bench.runs.inputs import InputReader
from corl_bench.runs.spec import RunSpec
from corl_bench.sequences.spec import TaskSpec
from corl_bench.utils.files import acquire_lock
from corl_bench.utils.hashing import hash_json

RESULT_FILE = "result.json"
CHECKPOINT_FILE = "checkpoint"
_SUFFIX_LENGTH = 6


class StoredRun(NamedTuple):
    directory: Path
    record: RunRecord
    """A `Result` if the run is finished."""
    change: str | None
    """What has changed since it ran. None if it may be returned or resumed."""


class RunFinder:
    """Looks up stored runs below `output_directory`. It lists each directory and reads each input only once."""

    def __init__(self, output_directory: Path) -> None:
        self._output_directory, self._reader = output_directory, InputReader()
        self._index_directories = functools.cache(_index_directories)
        self._dataset_hashes: dict[str, str | None] = {}

    def list_runs(self, spec: RunSpec) -> list[StoredRun]:
        """Return the stored runs of the run's agent, settings and seed, with the best candidate for reuse first.

        Raises:
            StorageError: if one of them is damaged.
        """
        runs = []
        for agent_directory in self.list_agent_directories(spec):
            directory = agent_directory / f"seed-{spec.settings.seed}"
            if (record := _load_record(directory)) is not None:
                runs.append(StoredRun(directory, record, self._find_change(record, spec)))
        return sorted(runs, key=lambda run: (run.change is not None, not isinstance(run.record, Result)))

    def find_result(self, spec: RunSpec) -> tuple[Path, Result] | None:
        """Return the directory and result of a finished run that may be returned for `spec`, if there is one."""
        for directory, record, change in self.list_runs(spec):
            if change is None and isinstance(record, Result):
                return directory, record
        return None

    def list_agent_directories(self, spec: RunSpec) -> list[Path]:
        """Return the directories that hold runs of the run's agent and settings, for any seed and inputs."""
        prefix = self._output_directory / spec.path_prefix
        return self._index_directories(prefix.parent).get(prefix.name, [])

    def _find_change(self, record: RunRecord, spec: RunSpec) -> str | None:
        if not spec.matches(record):
            return "the agent's options or the settings"
        stored, known = record.inputs, spec.make_inputs()
        if stored.protocol != known.protocol:
            return "the benchmark's code"
        change = self._reader.find_change(stored.env, known.env)
        if change := change or self._reader.find_change(stored.agent, known.agent, record.agent.overrides):
            return change
        for task, stored_hash in zip(spec.sequence, record.dataset_sha256, strict=True):
            if self._get_dataset_hash(task) not in (None, stored_hash):
                return f"the dataset {task.dataset_id}"
        return None

    def _get_dataset_hash(self, task: TaskSpec) -> str | None:
        """None if the dataset is not built here. Its id then stands for its contents, and a build takes minutes."""
        if task.dataset_id not in self._dataset_hashes:
            self._dataset_hashes[task.dataset_id] = (
                task.prepare(progress=False) if store.is_built(task.dataset_id) else None
            )
        return self._dataset_hashes[task.dataset_id]


@contextmanager
def lock_run_directory(output_directory: Path, spec: RunSpec, *, wait: bool) -> Iterator[StoredRun | Path]:
    """Yield the stored run to return or resume, or else a directory for a new run. No other process uses either.

    Raises:
        RunInProgress: if another process holds the directory, unless `wait` is true.
        StorageError: if `output_directory` cannot be written.
    """
    with ExitStack() as stack:
        while True:
            try:
                with _lock_index(output_directory, spec):
                    runs = RunFinder(output_directory).list_runs(spec)
                    stored = runs[0] if runs and runs[0].change is None else None
                    directory = stored.directory if stored else _choose_free_directory(output_directory, spec)
                    directory.mkdir(parents=True, exist_ok=True)
                    lock_path = _make_lock_path(output_directory, spec, f"{directory.parent.name}-{directory.name}")
                    stack.enter_context(acquire_lock(lock_path, wait=False))
                    break
            except filelock.Timeout:
                if not wait:
                    raise RunInProgress(f"Run directory {directory} is locked by another process.") from None
            except OSError as error:
                raise StorageError(f"Cannot keep runs in {output_directory}: {error.strerror}.") from None
            with acquire_lock(lock_path):  # The other process may then have finished and moved the run, so look again.
                pass
        # The previous holder may have finished another task just before it was killed.
        yield stored._replace(record=_load_record(directory) or stored.record) if stored else directory


def finish_run(output_directory: Path, spec: RunSpec, directory: Path, record: RunRecord) -> tuple[Path, Result]:
    """Write the result of `record`, and move `directory` beside the other seeds that had the same inputs."""
    with _lock_index(output_directory, spec):
        suffix = hash_json([record.inputs.without_seeds().model_dump(), record.dataset_sha256])
        candidates = itertools.chain(
            filter(
                functools.partial(_has_same_inputs, record), RunFinder(output_directory).list_agent_directories(spec)
            ),
            _generate_agent_directories(output_directory, spec, suffix),
        )
        targets = (agent_directory / directory.name for agent_directory in candidates)
        target = next(path for path in targets if path == directory or not path.exists())
        record.inputs.output_paths.clear()
        result = Result(**{**dict(record), "directory_hash": target.parent.name.rpartition("-")[2]})
        target.parent.mkdir(exist_ok=True)
        directory.rename(target)
        result.save(target / RESULT_FILE)
        (target / CHECKPOINT_FILE).unlink()
        with suppress(OSError):  # It holds other seeds.
            directory.parent.rmdir()
    return target, result


def _has_same_inputs(record: RunRecord, agent_directory: Path) -> bool:
    with suppress(StorageError):
        for path in agent_directory.glob(f"seed-*/{RESULT_FILE}"):
            other = Result.load(path)
            inputs, other_inputs = record.inputs.without_seeds(), other.inputs.without_seeds()
            return (
                (record.agent, record.dataset_sha256) == (other.agent, other.dataset_sha256)
                and find_conflict(inputs.agent, other_inputs.agent) is None
                and find_conflict(inputs.env, other_inputs.env) is None
            )
    return False


def _choose_free_directory(output_directory: Path, spec: RunSpec) -> Path:
    """The same for every process that requests the same run, so that they compete for one lock."""
    suffix = hash_json(["unfinished", spec.make_inputs().model_dump()])
    candidates = _generate_agent_directories(output_directory, spec, suffix)
    directories = (candidate / f"seed-{spec.settings.seed}" for candidate in candidates)
    return next(directory for directory in directories if _load_record(directory) is None)


def _generate_agent_directories(output_directory: Path, spec: RunSpec, suffix: str) -> Iterator[Path]:
    while True:
        yield Path(f"{output_directory / spec.path_prefix}{suffix[:_SUFFIX_LENGTH]}")
        suffix = hash_json(suffix)


def _index_directories(parent: Path) -> dict[str, list[Path]]:
    index = defaultdict(list)
    for directory in sorted(parent.glob("*/")):
        index[directory.name[:-_SUFFIX_LENGTH]].append(directory)
    return index


def _load_record(directory: Path) -> RunRecord | None:
    if (directory / RESULT_FILE).exists():
        return Result.load(directory / RESULT_FILE)
    return RunRecord.load(directory / CHECKPOINT_FILE) if (directory / CHECKPOINT_FILE).exists() else None


def _make_lock_path(output_directory: Path, spec: RunSpec, name: str) -> Path:
    """Lock files are outside the run directories, which move."""
    directory = output_directory / spec.path_prefix.parent / ".locks"
    directory.mkdir(parents=True, exist_ok=True)
    return directory / f"{name}.lock"


def _lock_index(output_directory: Path, spec: RunSpec) -> AbstractContextManager[object]:
    return acquire_lock(_make_lock_path(output_directory, spec, spec.path_prefix.name))
