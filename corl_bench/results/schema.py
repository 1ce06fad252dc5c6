"""The schema of result.json. It stores raw episode returns; every metric is computed from them."""

import json
import math
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from pydantic import AwareDatetime, Field, FiniteFloat, NonNegativeInt, PositiveInt

from corl_bench.core.agent import Track
from corl_bench.core.budget import Budget
from corl_bench.core.reference_returns import ReferenceReturns
from corl_bench.errors import StorageError, format_validation_error
from corl_bench.results.migration import migrate_result
from corl_bench.results.return_matrix import compute_bwt, compute_per
from corl_bench.utils.arrays import Array, make_read_only
from corl_bench.utils.files import write_atomically
from corl_bench.utils.formatting import format_label

FORMAT = "corl-bench/result"
FORMAT_VERSION = 2
UNKNOWN = "unknown"
VOLATILE = "volatile"
"""The recorded input for a global that differs at each import, such as a timestamp."""
FIRST_TUNING_SEED = 100
_SEED_NAME = re.compile(r"(^|[.:])((random|run)_)?seed$", re.IGNORECASE)

AgentRole = Literal["joint", "independent"]
"""A "joint" agent keeps every dataset. An "independent" one learns each task from scratch."""

EpisodeReturns = list[list[FiniteFloat]]
"""For each task learned so far, the return of each episode. A task that was not evaluated has none."""


class Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class AgentRecord(Record):
    name: Annotated[str, Field(min_length=1)]
    """Includes the options that differ from their defaults: `LoraIQL[rank=2]`."""
    version: NonNegativeInt | None = None
    role: AgentRole | None = None
    class_path: str = ""
    options: dict[str, Any] = Field(default_factory=dict)
    """JSON values, without seeds and credentials."""
    overrides: dict[str, Any] = Field(default_factory=dict)
    """The module globals and class attributes that had other values than an import gives them, by import path."""

    @property
    def label(self) -> str:
        """The name, followed by the overrides."""
        return format_label(self.name, {path.rpartition(".")[2]: value for path, value in self.overrides.items()})


class Inputs(Record):
    """What a run used. Each key is `KIND:TARGET`, and each value is a hash or a library's version."""

    agent: dict[str, str] = Field(default_factory=dict)
    env: dict[str, str] = Field(default_factory=dict)
    protocol: str = ""
    """A hash of the benchmark's own envs and evaluation code."""
    output_paths: list[str] = Field(default_factory=list)
    """The files that the agent has written, kept while the run is unfinished. Reading one does not make it an input."""

    def without_seeds(self) -> Inputs:
        """Return the inputs that the seeds of one row share."""
        agent = {key: value for key, value in self.agent.items() if not is_seed_name(key)}
        return Inputs(agent=agent, env=self.env, protocol=self.protocol)


class Provenance(Record):
    """How a run was computed. Several values, from several tasks, are joined by a plus sign."""

    processor: str = UNKNOWN
    precision: str = UNKNOWN
    """The dtype of the matrix products, if the agent reported it."""
    execution: str = UNKNOWN
    """Either "compiled" or "eager", if the agent reported it."""
    seed_batch_size: PositiveInt = 1
    """The number of seeds that were trained together."""
    source_sha256: str = ""
    finished_at: AwareDatetime | None = None


class TaskRecord(Record):
    name: str
    dataset_id: str
    references: ReferenceReturns

    @pydantic.model_validator(mode="after")
    def _validate_references(self) -> Self:
        if self.references.expert <= self.references.random:
            raise ValueError("the expert's return must be above the random policy's")
        return self


class SequenceRecord(Record):
    name: str
    version: NonNegativeInt
    quality: str
    tasks: Annotated[list[TaskRecord], Field(min_length=1)]
    normalized: bool = False
    """Whether PER and BWT are computed from normalised returns."""
    track: Track = "paper"


class Settings(Record):
    seed: NonNegativeInt
    steps: PositiveInt
    episodes: PositiveInt
    budget: Budget
    isolate: bool
    device: str
    curves: NonNegativeInt
    """Learning-curve snapshots per task."""
    full_matrix: bool = True
    """False evaluates only the cells that PER and BWT need."""
    task_labels: bool = True

    def list_evaluated_tasks(self, task_index: int, *, is_final: bool) -> range:
        """Return the tasks on which a memory of task `task_index` is scored. `is_final` marks the run's last one."""
        return range(0 if self.full_matrix or is_final else task_index, task_index + 1)


class Snapshot(Record):
    step: NonNegativeInt
    episode_returns: EpisodeReturns


class TaskResult(Record):
    """The measurements taken while and after learning one task."""

    memory_bytes: NonNegativeInt
    memory_sha256: str
    episode_returns: EpisodeReturns
    curve: list[Snapshot]
    learn_seconds: float
    """Time spent in the agent's `learn`."""
    seconds: float
    """Total time, including process starts, loading, saving and evaluation."""
    max_reported_step: NonNegativeInt | None = None
    """The largest step passed to `Task.report`."""


class RunRecord(Record):
    """The record of a run, which may be unfinished."""

    format: Literal["corl-bench/result"] = "corl-bench/result"
    format_version: Literal[2] = 2
    agent: AgentRecord
    sequence: SequenceRecord
    settings: Settings
    task_order: list[NonNegativeInt] | None = None
    """The indices of `sequence.tasks` in the order of learning, if that depends on the seed."""
    dataset_sha256: list[str]
    """In the order of `sequence.tasks`."""
    versions: dict[str, str]
    """The versions of Python and of the distributions that the workers loaded."""
    platform: str
    inputs: Inputs = Field(default_factory=Inputs)
    provenance: Provenance = Field(default_factory=Provenance)
    directory_hash: str = ""
    """The HASH in the name of its directory, AGENT-HASH."""
    stages: list[TaskResult]

    @pydantic.model_validator(mode="after")
    def _validate_stages(self) -> Self:
        if not len(self.stages) <= len(self.sequence.tasks) == len(self.dataset_sha256):
            raise ValueError("the counts of tasks, stages and dataset hashes do not agree")
        settings, indices = self.settings, list(range(len(self.sequence.tasks)))
        if self.task_order is not None and sorted(self.task_order) != indices:
            raise ValueError("task_order should list every task once")
        for index, stage in enumerate(self.stages):
            evaluated = settings.list_evaluated_tasks(index, is_final=index == indices[-1])
            if list(map(len, stage.episode_returns)) != [0] * evaluated.start + [settings.episodes] * len(evaluated):
                raise ValueError(f"task {index + 1} should have {len(evaluated)} x {settings.episodes} returns")
            evaluated = settings.list_evaluated_tasks(index, is_final=False)
            expected_cells = [False] * evaluated.start + [True] * len(evaluated)
            if any(list(map(bool, snapshot.episode_returns)) != expected_cells for snapshot in stage.curve):
                raise ValueError(f"task {index + 1} should have learning curves of {len(evaluated)} tasks")
            if stage.memory_bytes > settings.budget.get_limit_bytes(index + 1):
                raise ValueError(f"the memory after task {index + 1} is over the budget")
        return self

    @property
    def ordered_tasks(self) -> list[TaskRecord]:
        """The tasks in the order of learning, which is that of `stages` and of both axes of the return matrix."""
        tasks = self.sequence.tasks
        return tasks if self.task_order is None else [tasks[index] for index in self.task_order]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this record to `path` as JSON, atomically."""
        write_atomically(Path(path), (self.model_dump_json() + "\n").encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read the record in the JSON file `path`.

        Raises:
            StorageError: The file is unreadable, corrupt, not a result, or of a newer format.
        """
        document = read_document(Path(path))
        if document is None:
            raise StorageError(f"{path} is not a corl-bench result.")
        return cls.from_document(document, Path(path))

    @classmethod
    def from_document(cls, document: dict[str, Any], path: Path) -> Self:
        """Validate `document`, migrating it from format 1 if necessary. `path` is used only in error messages.

        Raises:
            StorageError: `document` does not match the schema, or is of a newer format.
        """
        version = document.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise StorageError(f"{path} has format version {version}. Upgrade corl-bench to read it.")
        try:
            return cls.model_validate(migrate_result(document) if version == 1 else document)
        except (KeyError, TypeError, AttributeError) as error:
            raise StorageError(f"{path} is corrupt: it is not a result of format 1 ({error!r}).") from None
        except pydantic.ValidationError as error:
            raise StorageError(f"{path} is corrupt: {format_validation_error(error)}.") from None


class Result(RunRecord):
    """A finished run."""

    @pydantic.model_validator(mode="after")
    def _validate_finished(self) -> Self:
        if len(self.stages) < len(self.sequence.tasks):
            raise ValueError(f"only {len(self.stages)} of {len(self.sequence.tasks)} tasks are finished")
        return self

    @cached_property
    def returns(self) -> Array:
        """N x N: the mean return on task j after learning task i, and NaN where that was not evaluated."""
        matrix = np.full((len(self.stages),) * 2, np.nan)
        for i, stage in enumerate(self.stages):
            matrix[i, : i + 1] = [math.fsum(cell) / len(cell) if cell else np.nan for cell in stage.episode_returns]
        return make_read_only(matrix)

    @property
    def normalized_returns(self) -> Array:
        """`returns` with each task scaled so that the random policy scores 0 and the expert 1."""
        random = np.array([task.references.random for task in self.ordered_tasks])
        expert = np.array([task.references.expert for task in self.ordered_tasks])
        return np.asarray((self.returns - random) / (expert - random))

    @property
    def scores(self) -> Array:
        """The matrix that PER and BWT are computed from: `normalized_returns` on Atari, and `returns` elsewhere."""
        return self.normalized_returns if self.sequence.normalized else self.returns

    @property
    def learned(self) -> float:
        """The mean score on each task just after learning it."""
        return float(self.scores.diagonal().mean())

    @property
    def per(self) -> float:
        """Performance: the mean return over all tasks at the end. Higher is better."""
        return compute_per(self.scores)

    @property
    def bwt(self) -> float:
        """Forgetting: the mean drop on each earlier task since it was learned. Lower is better."""
        return compute_bwt(self.scores)

    @property
    def normalized_per(self) -> float:
        """PER of `normalized_returns`."""
        return compute_per(self.normalized_returns)

    @property
    def normalized_bwt(self) -> float:
        """BWT of `normalized_returns`."""
        return compute_bwt(self.normalized_returns)

    @property
    def memory_bytes(self) -> int:
        """The peak size of the agent's memory over all task boundaries."""
        return max(stage.memory_bytes for stage in self.stages)

    @property
    def seconds(self) -> float:
        """The wall-clock time of the whole run."""
        return sum(stage.seconds for stage in self.stages)

    def __repr__(self) -> str:
        return (
            f"Result({self.agent.label} on {self.sequence.name} {self.sequence.quality}, "
            f"seed={self.settings.seed}, per={self.per:.4g}, bwt={self.bwt:.4g}, memory_bytes={self.memory_bytes})"
        )

    __str__ = __repr__

    def __eq__(self, other: object) -> bool:  # Pydantic's would compare the cached arrays too.
        return isinstance(other, Result) and self.model_dump() == other.model_dump()


def is_seed_name(name: str) -> bool:
    """Return whether an option, a dotted variable name or an input's key names a seed, which never splits a row."""
    return bool(_SEED_NAME.search(name))


def find_conflict(first: Mapping[str, Any], second: Mapping[str, Any]) -> str | None:
    """Return a key that has different values in the two mappings, or None. A key in only one is no conflict."""
    return next((key for key, value in first.items() if second.get(key, value) != value), None)


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError(f"a key is duplicated among {list(mapping)}")
    return mapping


def read_document(path: Path) -> dict[str, Any] | None:
    """Return the JSON object in `path`, or None if the file is valid JSON but not a corl-bench result.

    Raises:
        StorageError: The file is unreadable or is not JSON.
    """
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_reject_duplicate_keys)
    except OSError as error:
        raise StorageError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise StorageError(f"{path} is corrupt: it is not JSON ({error}).") from None
    return document if isinstance(document, dict) and document.get("format") == FORMAT else None
