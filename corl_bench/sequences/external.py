"""Tasks on external Minari datasets. Each is validated when read, and no code that its metadata names is run."""

import hashlib
import math
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from corl_bench.core.dataset import Batch, Dataset
from corl_bench.core.reference_returns import ReferenceReturns
from corl_bench.data import store
from corl_bench.data.external_transitions import has_images, read_transitions
from corl_bench.data.minari_reader import open_minari_dataset, read_metadata, wrap_read_errors
from corl_bench.data.stored_env import StoredEnv, read_stored_envs
from corl_bench.envs.adapter import ExternalEnv
from corl_bench.envs.factory import remove_version
from corl_bench.envs.reseeding import is_reproducible
from corl_bench.errors import DatasetError, EnvError, UsageError, unknown_name
from corl_bench.sequences import agreement
from corl_bench.sequences.evaluation import collect_episode_returns
from corl_bench.sequences.external_env import equals_stored_value, get_time_limit, has_same_creator, make_env_factory
from corl_bench.sequences.spec import TaskSpec
from corl_bench.utils.arrays import Array
from corl_bench.utils.hashing import hash_json

EXTERNAL_QUALITY = "given"
_REFERENCE_EPISODE_COUNT = 20
_ROWS_PER_HASH_UPDATE = 256


@dataclass
class ExternalDatasetSource:
    """The `DatasetSource` of a local Minari dataset that another tool wrote. The returns override the default ones."""

    random_return: float | None = None
    expert_return: float | None = None
    user_kwargs: dict[str, Any] = field(default_factory=dict)
    """The env arguments that the user wrote, by which the env may differ from the one that collected the data."""
    strict: bool = True
    """Whether to refuse data whose values, and not only its layout, disagree with the env."""
    is_exportable = False
    _reference_returns: ReferenceReturns | None = field(default=None, compare=False, repr=False)

    def make_sample_dataset(self, task: TaskSpec) -> Dataset:
        return self.load_dataset(task)

    def verify_dataset(self, task: TaskSpec, directory: Path, /) -> None:
        self.load_dataset(task)

    def prepare_dataset(self, task: TaskSpec, *, rebuild: bool, progress: bool) -> str:
        hasher, data = hashlib.sha256(), self.load_dataset(task)
        for column in (getattr(data, name) for name in Batch._fields):
            for start in range(0, len(data), _ROWS_PER_HASH_UPDATE):
                hasher.update(np.ascontiguousarray(column[start : start + _ROWS_PER_HASH_UPDATE]).data)
        return hasher.hexdigest()

    def load_dataset(self, task: TaskSpec) -> Dataset:
        assert task.env_factory is not None
        directory = store.get_dataset_directory(task.dataset_id)
        dataset = open_minari_dataset(directory)
        with closing(task.env_factory.make_env()) as env, wrap_read_errors(directory):
            space = agreement.match_observation_space(dataset.observation_space, env.env.observation_space)
            if space is None or not agreement.has_same_layout(dataset.action_space, env.action_space):
                raise DatasetError(
                    f"{task.dataset_id} has observations in {dataset.observation_space} and actions in "
                    f"{dataset.action_space}, but {task.env_id} has {env.env.observation_space} and "
                    f"{env.action_space}. They must match."
                )
            data = read_transitions(task.dataset_id, dataset, space, env.action_space)
            if self.strict and (difference := self._find_difference(task, env, dataset, data)):
                raise DatasetError(
                    f"{task.dataset_id} disagrees with {task.env_id}: {difference}. Set the task's `env`, `kwargs` or "
                    "`wrappers` to those that collected the data. If the difference is intended, set strict = false."
                )
        return data

    def _find_difference(self, task: TaskSpec, env: ExternalEnv, dataset: Any, data: Dataset) -> str | None:
        """Describe the first sign that the `MinariDataset` `dataset`, read as `data`, is not from `env`."""
        for name, stored_space, env_space in (
            ("action", dataset.action_space, env.action_space),
            ("observation", dataset.observation_space, env.env.observation_space),
        ):
            if agreement.have_conflicting_bounds(stored_space, env_space):
                return f"the {name} space is {stored_space} in the data, and {env_space} in the env"
        if (action := agreement.find_value_outside(data.actions, env.action_space)) is not None:
            return f"the data has the action value {action:.4g}, and the env's action space is {env.action_space}"
        collection_env, evaluation_env = read_stored_envs(store.get_dataset_directory(task.dataset_id))
        if collection_env and (collection_env != evaluation_env or self._overrides_arguments(task, collection_env)):
            return None  # The env is meant to differ from the one that collected the data.
        time_limit, length = get_time_limit(env), int(np.diff(data.episode_bounds).max())
        if time_limit is not None and length > time_limit and "max_episode_steps" not in self.user_kwargs:
            return f"the data has an episode of {length} steps, and the env's max_episode_steps is {time_limit}"
        is_lossy = dataset.storage.jpeg_encoding and has_images(env.observation_space)
        seeds = {} if is_lossy else agreement.read_reset_seeds(dataset)
        is_confirmed, difference = agreement.replay_first_steps(env, data, seeds)
        if is_confirmed or difference:
            return difference
        if collection_env and not _is_same_env(task, env, collection_env):
            return f"the data was collected in {collection_env.id!r}, and no episode could be replayed in the env"
        if (value := agreement.find_value_outside(data.observations, env.observation_space)) is not None:
            return f"the data has the observation value {value:.4g}, and the env's space is {env.observation_space}"
        return None

    def _overrides_arguments(self, task: TaskSpec, stored: StoredEnv) -> bool:
        assert task.env_factory is not None
        keys = self.user_kwargs.keys() - {"max_episode_steps", "render_mode"}
        return has_same_creator(task.env_factory.spec, stored) and not all(
            key in stored.kwargs and equals_stored_value(self.user_kwargs[key], stored.kwargs[key]) for key in keys
        )

    def get_reference_returns(self, task: TaskSpec) -> ReferenceReturns:
        """Return the overridden returns, else the dataset's reference scores, else measured returns. They are cached.

        Raises:
            UsageError: The expert return is not above the random return.
        """
        if self._reference_returns is not None:
            return self._reference_returns
        returns = self.load_dataset(task).episode_returns
        metadata = read_metadata(store.get_dataset_directory(task.dataset_id))
        with closing(task.make_env()) as env:
            space = env.action_space
            # Only an ALE game has no `TimeLimit`. Doing nothing is deterministic there, and may last 27,000 steps.
            idle_episode_count = _REFERENCE_EPISODE_COUNT if get_time_limit(env) else 1
        space.seed(0)

        def measure_mean_return(
            select_action: Callable[[], Any], episode_count: int = _REFERENCE_EPISODE_COUNT
        ) -> float:
            def policy(observations: Array) -> Array:
                return np.array([select_action() for _ in observations])

            episode_returns = collect_episode_returns(task, lambda: policy, range(episode_count))
            return round(float(np.mean(episode_returns)), 2)

        def read_score(key: str) -> Any:
            score = metadata.get(key)
            if score is not None and not (isinstance(score, int | float) and math.isfinite(score)):
                raise DatasetError(f"{task.dataset_id} has the {key} {score!r}. Set the task's `random` and `expert`.")
            return score

        random_return = self.random_return if self.random_return is not None else read_score("ref_min_score")
        expert_return = self.expert_return if self.expert_return is not None else read_score("ref_max_score")
        references = ReferenceReturns(
            random=measure_mean_return(space.sample) if random_return is None else float(random_return),
            do_nothing=measure_mean_return(
                lambda: np.full(space.shape or (), getattr(space, "start", 0)), idle_episode_count
            ),
            behaviour=round(float(returns.mean()), 2),
            expert=round(float(returns.max()), 2) if expert_return is None else float(expert_return),
        )
        if references.expert <= references.random:
            raise UsageError(
                f"For {task.dataset_id} the expert return ({references.expert}) is not above the random return "
                f"({references.random}). Set the task's `random` and `expert` returns."
            )
        self._reference_returns = references
        return references


def _is_same_env(task: TaskSpec, env: ExternalEnv, stored: StoredEnv) -> bool:
    """Return whether `env` has the id, the entry point or the class of `stored`, in any version."""
    assert task.env_factory is not None
    return (
        has_same_creator(task.env_factory.spec, stored)
        or remove_version(task.env_id) == remove_version(stored.id)
        or type(env.unwrapped).__name__ == stored.entry_point.rpartition(":")[2]
    )


def make_external_task(
    dataset_id: str, env_id: str | None, wrapper_paths: list[str] | None, source: ExternalDatasetSource
) -> TaskSpec:
    """Return the task of a local Minari dataset.

    Args:
        dataset_id: The dataset's Minari id.
        env_id: The env to evaluate in, or None for the one that the dataset's metadata names.
        wrapper_paths: The env's wrappers as `module:Class`, or None for those in the metadata.
        source: The task's other settings.

    Raises:
        UsageError: The dataset or the env does not exist, or the env is not supported.
        EnvError: The env fails, or is not reproducible.
        DatasetError: The metadata cannot be read.
    """
    directory, kwargs = store.get_dataset_directory(dataset_id), source.user_kwargs
    if not (directory / "data").is_dir():
        root = store.get_root_directory()
        local_ids = [path.parent.relative_to(root).as_posix() for path in sorted(root.glob("**/data"))]
        raise unknown_name(f"dataset in {root}:", dataset_id, local_ids)
    _, stored = read_stored_envs(directory)
    factory = make_env_factory(stored, env_id, kwargs, wrapper_paths)
    if not is_reproducible(factory.make_env):
        fault = f"The env {factory.spec.id} gives different episodes for the same reset(seed=) and actions"
        if source.strict:
            raise EnvError(
                f"{fault}, so BWT would measure noise. Call super().reset(seed=seed), draw from self.np_random in "
                "reset() and step() only, and keep no state between episodes. To accept the noise, set strict = false."
            )
        warnings.warn(f"{fault}, so scores include noise and a run cannot be repeated.", stacklevel=2)
    if env_id is None and stored is not None:
        env_id, kwargs = stored.id, {**stored.kwargs, "max_episode_steps": stored.max_episode_steps, **kwargs}
    settings = sorted(kwargs.items()) + ([] if wrapper_paths is None else [("wrappers", wrapper_paths)])
    name = f"{dataset_id} in {env_id} {hash_json(repr(settings))[:8]}"
    return TaskSpec(
        name,
        EXTERNAL_QUALITY,
        factory.spec.id,
        factory.spec.kwargs,
        dataset_id,
        env_factory=factory,
        source_instance=source,
    )
