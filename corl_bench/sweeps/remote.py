"""Runs on a machine that shares no disk with this one: the agent's source goes out, and the result comes back."""

import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from corl_bench.errors import CorlError, StorageError, make_portable
from corl_bench.runs.directories import RESULT_FILE
from corl_bench.runs.preloading import ForkServerPool
from corl_bench.runs.seed_batches import execute_seed_batch
from corl_bench.runs.source_files import find_import_closure, hash_file, is_installed, iterate_package_files
from corl_bench.runs.spec import RunSpec
from corl_bench.utils.files import write_atomically
from corl_bench.workers import pickling, unpickling
from corl_bench.workers.job import ProgressCallback
from corl_bench.workers.supervisor import run_isolated


@dataclass(frozen=True)
class RunJob:
    """Executes a batch of whole runs, and returns each one's directory relative to `output_directory`, or its error."""

    specs: list[RunSpec]
    output_directory: Path
    timeout: float | None
    wait: bool = False
    logger_name: str | None = None
    activity = "running"

    def __call__(self, progress: ProgressCallback) -> list[str | CorlError]:
        options: dict[str, Any] = {"timeout": self.timeout, "wait": self.wait, "logger_name": self.logger_name}
        with ForkServerPool() as servers:
            outcomes = execute_seed_batch(self.specs, self.output_directory, servers, progress=False, **options)
        return [
            make_portable(outcome)
            if isinstance(outcome, CorlError)
            else outcome[0].relative_to(self.output_directory).as_posix()
            for outcome in outcomes
        ]


def unwrap_directory(outcome: str | CorlError) -> str:
    """Return a directory from a `RunJob`, or raise the error in its place."""
    if isinstance(outcome, CorlError):
        raise outcome
    return outcome


@dataclass(frozen=True)
class _RemoteRunJob:
    pickled_job: bytes
    """Unpickled only in the worker, which can import the source that came with it."""
    source_hashes: dict[str, str]
    output_directory: Path
    activity = "running"

    def __call__(self, progress: ProgressCallback) -> str:
        packages = {name.partition(".")[0] for name in self.source_hashes}
        paths = {name: path for package in packages for name, path in iterate_package_files(package)}
        for name, source_hash in self.source_hashes.items():
            if name not in paths or hash_file(paths[name]) != source_hash:
                raise StorageError(
                    f"The worker lacks the module {name}, or has another version. Install the same there."
                )
        job: RunJob = unpickling.loads(self.pickled_job)
        return unwrap_directory(replace(job, output_directory=self.output_directory)(progress)[0])


@dataclass(frozen=True)
class RemoteJobPayload:
    """Plain bytes, so that any executor can carry it."""

    pickled_job: bytes
    source_hashes: dict[str, str]
    packages: dict[str, dict[str, bytes]]
    """The agent's uninstalled source: top-level name -> relative path -> the file's content."""
    stored_results: dict[str, bytes]
    """Earlier results of the same run, by directory. Only the worker can tell whether their inputs are current."""

    @classmethod
    def from_job(cls, job: RunJob, stored_results: dict[str, bytes]) -> RemoteJobPayload:
        """Return the payload of a `job` of one run, with its agent's source as it is on disk now."""
        fingerprint = job.specs[0].agent.fingerprint
        closure = find_import_closure(
            fingerprint.module_state.module_names, fingerprint.source_packages, whole_packages=True
        )
        files = {name: path for name, path in closure.items() if path is not None}
        packages: dict[str, dict[str, bytes]] = defaultdict(dict)
        for name, path in files.items():
            if not is_installed(path):
                packages[name.partition(".")[0]][_get_relative_path(name, path)] = path.read_bytes()
        source_hashes = {name: hash_file(path) for name, path in files.items()}
        return cls(pickling.dumps(job), source_hashes, dict(packages), stored_results)

    def write_source(self, source_directory: Path) -> None:
        """Write the packages that this machine lacks, or has another version of, to `source_directory`."""
        for package, contents in self.packages.items():
            local_files = iterate_package_files(package)
            if {_get_relative_path(name, path): path.read_bytes() for name, path in local_files} == contents:
                continue  # The worker's own copy is the same, and has the package's data files too.
            for relative_path, content in contents.items():
                write_atomically(source_directory / relative_path, content)


def _get_relative_path(module_name: str, path: Path) -> str:
    return module_name.replace(".", "/") + ("/__init__.py" if path.stem == "__init__" else ".py")


def run_remote_job(payload: RemoteJobPayload) -> tuple[str, dict[str, bytes]]:
    """Execute the run on an executor's worker. Returns its relative directory and new files, the result last."""
    with tempfile.TemporaryDirectory(prefix="corl-bench-") as temporary_directory:
        source_directory, output_directory = Path(temporary_directory, "source"), Path(temporary_directory, "runs")
        payload.write_source(source_directory)
        for directory, content in payload.stored_results.items():
            write_atomically(output_directory / directory / RESULT_FILE, content)
        job = _RemoteRunJob(payload.pickled_job, payload.source_hashes, output_directory)
        directory = run_isolated(job, import_paths=[source_directory])
        patterns = () if directory in payload.stored_results else ("log-*", "memory-*", RESULT_FILE)
        paths = [path for pattern in patterns for path in (output_directory / directory).glob(pattern)]
        return directory, {path.name: path.read_bytes() for path in paths}
