"""Task sequences: which envs, which datasets, and the standard settings of a run."""

import pkgutil
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import gymnasium
from gymnasium.vector import VectorEnv

from corl_bench.core.agent import Track
from corl_bench.core.budget import UNLIMITED, Budget
from corl_bench.core.dataset import Dataset
from corl_bench.core.reference_returns import ReferenceReturns
from corl_bench.data.store import EnvDefinition
from corl_bench.envs import ROBOT_IDS
from corl_bench.envs.factory import EnvFactory
from corl_bench.envs.no_autoreset import NoAutoresetVectorEnv
from corl_bench.errors import unknown_name
from corl_bench.utils.seeds import derive_seed


class DatasetSource(Protocol):
    """Provides the dataset and the reference returns of a task. Its methods raise `DatasetError` on invalid data."""

    is_exportable: bool
    """Whether its datasets have the manifest that `corl-bench datasets export` requires."""

    def get_reference_returns(self, task: TaskSpec) -> ReferenceReturns:
        """Return the returns against which scores on `task` are normalised."""

    def prepare_dataset(self, task: TaskSpec, *, rebuild: bool, progress: bool) -> str:
        """Implement `TaskSpec.prepare`."""

    def load_dataset(self, task: TaskSpec) -> Dataset:
        """Implement `TaskSpec.load_dataset`."""

    def make_sample_dataset(self, task: TaskSpec) -> Dataset:
        """Implement `TaskSpec.make_sample_dataset`."""

    def verify_dataset(self, task: TaskSpec, directory: Path, /) -> None:
        """Raise `DatasetError` unless the dataset in `directory` is what this source would produce."""


@dataclass(frozen=True)
class TaskSpec:
    """The env and the dataset of a task. An agent receives a `Task` instead."""

    name: str
    quality: str
    env_id: str
    env_kwargs: dict[str, Any]
    dataset_id: str
    source_path: str = ""
    """`module:attribute` of a factory that makes the `DatasetSource` from `source_options`."""
    source_options: dict[str, Any] = field(default_factory=dict)
    epsilon: float = 0.0
    """The probability that evaluation replaces a discrete action by a random one."""
    env_factory: EnvFactory | None = None
    """Makes the env of an external dataset, in place of `env_id` and `env_kwargs`."""
    source_instance: DatasetSource | None = None
    """A source that has state, used instead of `source_path`."""

    @property
    def source(self) -> DatasetSource:
        """The source of the task's dataset."""
        source: DatasetSource = self.source_instance or pkgutil.resolve_name(self.source_path)(**self.source_options)
        return source

    @property
    def env_definition(self) -> EnvDefinition:
        """The env id and keyword arguments, which a built dataset's manifest must match."""
        return self.env_id, self.env_kwargs

    @property
    def references(self) -> ReferenceReturns:
        """The returns against which scores are normalised."""
        return self.source.get_reference_returns(self)

    def make_env(self, **options: Any) -> gymnasium.Env[Any, Any]:
        """Return a new env for the task. `options` go to `gymnasium.make` and override `env_kwargs`."""
        if self.env_factory is not None:
            return self.env_factory.make_env(**options)
        return gymnasium.make(self.env_id, **{**self.env_kwargs, **options})

    def make_vector_env(self, num_envs: int) -> VectorEnv[Any, Any, Any]:
        """Return a vector env of `num_envs` sub-envs that do not reset automatically."""
        if self.env_factory is None and self.env_id in ROBOT_IDS:
            return gymnasium.make_vec(self.env_id, num_envs, autoreset_mode="Disabled", **self.env_kwargs)
        return NoAutoresetVectorEnv([self.make_env() for _ in range(num_envs)])

    def load_dataset(self) -> Dataset:
        """Return the dataset, building it first if it does not exist. Raises `DatasetError` if it is invalid."""
        return self.source.load_dataset(self)

    def prepare(self, *, rebuild: bool = False, progress: bool = True) -> str:
        """Build the dataset if it does not exist, verify it, and return the hash of its contents.

        Args:
            rebuild: Whether to build it even if it exists. An external dataset is never built.
            progress: Whether to show a progress bar during a build.

        Raises:
            DatasetError: The dataset is invalid, or cannot be built.
        """
        return self.source.prepare_dataset(self, rebuild=rebuild, progress=progress)

    def make_sample_dataset(self) -> Dataset:
        """Return a dataset with the task's shapes and dtypes, without building the real one."""
        return self.source.make_sample_dataset(self)


@dataclass(frozen=True)
class TaskSequence:
    """The tasks of a sequence at one dataset quality, in order, and the standard settings of a run on them."""

    name: str
    version: int
    quality: str
    tasks: tuple[TaskSpec, ...]
    steps: int
    """The standard number of gradient updates per task."""
    episodes: int
    """The standard number of episodes per evaluation."""
    tiers: tuple[Budget, ...]
    """The named budgets, smallest first."""
    standard_tier: str
    normalized: bool = False
    """Whether returns are normalised before PER and BWT, as they must be if the tasks have different reward scales."""
    track: Track = "paper"
    shuffled: bool = False
    """Whether each run seed has its own task order."""

    def __len__(self) -> int:
        return len(self.tasks)

    def __iter__(self) -> Iterator[TaskSpec]:
        return iter(self.tasks)

    def __getitem__(self, index: int) -> TaskSpec:
        return self.tasks[index]

    def __repr__(self) -> str:
        return f"TaskSequence({self.name}-v{self.version}, {self.quality}, {len(self)} tasks)"

    def get_task_order(self, seed: int) -> list[int]:
        """Return the indices of the tasks in the order in which a run with `seed` learns them."""
        indices = list(range(len(self)))
        return sorted(indices, key=lambda index: derive_seed(seed, "task order", index)) if self.shuffled else indices

    def budget(self, budget: Budget | str | int | None = None) -> Budget:
        """Resolve a budget argument to a `Budget`.

        Args:
            budget: A tier's name, `"BASE+PER_TASK"` in bytes, a `Budget`, or None for the standard tier.

        Raises:
            UsageError: No tier has that name.
        """
        if isinstance(budget, Budget):
            return budget
        name = self.standard_tier if budget is None else str(budget).strip()
        if sizes := re.fullmatch(r"(\d+)\+(\d+)", name):
            return Budget(int(sizes[1]), int(sizes[2]))
        tiers = [*self.tiers, UNLIMITED]
        for tier in tiers:
            if tier.name.lower() == name.lower():
                return tier
        raise unknown_name("budget", budget, [tier.name for tier in tiers])
