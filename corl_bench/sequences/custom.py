"""Custom sequences: the robots with other parameters, or any local Minari datasets."""

import json
import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Annotated, Any

import gymnasium
from pydantic import Field, NonNegativeInt, PositiveInt

from corl_bench.core.agent import Track
from corl_bench.envs import ROBOT_IDS
from corl_bench.errors import UsageError, unknown_name
from corl_bench.sequences import catalog
from corl_bench.sequences.external import EXTERNAL_QUALITY, ExternalDatasetSource, make_external_task
from corl_bench.sequences.spec import TaskSequence, TaskSpec
from corl_bench.utils.config import ConfigModel, prefix_usage_errors, read_toml
from corl_bench.utils.hashing import hash_json

MAX_TASKS = 200
_DEFAULT_DEFINITIONS = {
    "paper": catalog.SEQUENCE_DEFINITIONS["ant-dir"],
    "long": catalog.SEQUENCE_DEFINITIONS["ant-dir-long"],
}
_STANDARD_ROW_COUNT = 200_000


class _TaskConfig(ConfigModel):
    env: str | None = None
    kwargs: dict[str, Any] = Field(default_factory=dict)
    dataset: str | None = None
    random: float | None = None
    expert: float | None = None
    wrappers: list[str] | None = None
    strict: bool = True


class _SequenceConfig(ConfigModel):
    name: Annotated[str, Field(min_length=1)]
    tasks: Annotated[list[_TaskConfig], Field(min_length=1, max_length=MAX_TASKS)]
    version: NonNegativeInt = 0
    track: Track = "paper"
    family_policy: bool | None = None
    steps: PositiveInt | None = None
    episodes: PositiveInt | None = None
    normalized: bool = False
    rows: Annotated[int, Field(ge=2)] | None = None
    sac_updates: Annotated[int, Field(ge=10_000)] = 200_000


def read_sequence(path: Path, quality: str) -> TaskSequence:
    """Return the sequence that the TOML file `path` defines, as `custom_sequence` does for the same keys."""
    table = read_toml(path)
    with prefix_usage_errors(path):
        config = _SequenceConfig.parse({"name": path.stem, **table})
        if any(":" in (task.env or "") or task.wrappers for task in config.tasks):
            # The module may be beside the file or in the working directory. Workers inherit `sys.path`.
            sys.path.extend(sorted({str(path.resolve().parent), str(Path.cwd())} - {*sys.path}))
        return _build_custom_sequence(config, quality)


def custom_sequence(name: str, tasks: Sequence[Mapping[str, Any]], quality: str = "M", **settings: Any) -> TaskSequence:
    """Return a custom sequence. The keys are those of a sequence file; see docs/tasks.md.

    Args:
        name: The name in results and tables. It must not be a standard sequence's.
        tasks: One mapping per task, with either `env` and `kwargs` or a Minari `dataset`.
        quality: The quality of generated datasets: "M", "M-R" or "E".
        **settings: `version`, `track`, `steps`, `episodes`, `normalized`, `rows`, `family_policy` and `sac_updates`.

    Raises:
        UsageError: A key or value is invalid, or the tasks have different spaces.
        DatasetError: The metadata of a Minari dataset cannot be read.
        EnvError: The env of a Minari dataset fails, or is not reproducible.
    """
    config = _SequenceConfig.parse({"name": name, "tasks": [dict(task) for task in tasks], **settings})
    return _build_custom_sequence(config, quality)


def _build_custom_sequence(config: _SequenceConfig, quality: str) -> TaskSequence:
    if catalog.is_standard_name(config.name):
        raise UsageError(f"name: {config.name!r} is a standard sequence. Choose another name.")
    default_sequence = catalog.build_sequence(_DEFAULT_DEFINITIONS[config.track], quality)
    tasks, spaces = [], []
    for index, task in enumerate(config.tasks):
        with prefix_usage_errors(f"tasks[{index}]"):
            tasks.append(_build_task(task, config, default_sequence.quality))
            spaces.append(_get_spaces(tasks[-1]))
            if spaces[-1] != spaces[0]:
                raise UsageError(
                    f"Its observation and action spaces are {spaces[-1]}, but the first task's are {spaces[0]}. "
                    "All tasks of a sequence must share their spaces."
                )
    growing_tiers = catalog.make_vector_tiers(*(math.prod(space.shape or ()) for space in spaces[0]))
    return replace(
        default_sequence,
        name=config.name,
        version=config.version,
        quality=EXTERNAL_QUALITY if all(task.dataset for task in config.tasks) else default_sequence.quality,
        tasks=tuple(tasks),
        steps=config.steps or default_sequence.steps,
        episodes=config.episodes or default_sequence.episodes,
        tiers=growing_tiers if config.track == "paper" else default_sequence.tiers,
        normalized=config.normalized,
    )


def _build_task(task: _TaskConfig, config: _SequenceConfig, quality: str) -> TaskSpec:
    if task.dataset is not None:
        source = ExternalDatasetSource(task.random, task.expert, _normalize_time_limit(task.kwargs), task.strict)
        return make_external_task(task.dataset, task.env, task.wrappers, source)
    if task.env is None:
        raise UsageError("A task needs either `env` and `kwargs`, to generate data for, or a Minari `dataset`.")
    if dataset_keys := sorted(task.model_dump(exclude={"env", "kwargs"}, exclude_defaults=True)):
        raise UsageError(f"`{dataset_keys[0]}` applies only to a task with a Minari `dataset`.")
    if task.env not in ROBOT_IDS:
        raise UsageError(f"{unknown_name('robot env', task.env, ROBOT_IDS)} Other envs need a `dataset`.")
    return _build_robot_task(task.env, _normalize_kwargs(task.kwargs), config, quality)


def _build_robot_task(env_id: str, kwargs: dict[str, Any], config: _SequenceConfig, quality: str) -> TaskSpec:
    default_definition = _DEFAULT_DEFINITIONS[config.track]
    row_count = config.rows or _count_rows(default_definition, quality)
    uses_family_policy = config.track == "long" if config.family_policy is None else config.family_policy
    for definition in catalog.SEQUENCE_DEFINITIONS.values():
        if (definition.track == "long", _count_rows(definition, quality)) == (uses_family_policy, row_count):
            for index, standard_task in enumerate(definition.tasks):
                if (standard_task.env_id, standard_task.env_kwargs) == (env_id, kwargs):
                    return catalog.build_sequence(definition, quality)[index]  # A standard task has its card.
    if uses_family_policy:
        _require_family_policy(env_id, quality)
        source, source_options, policy_key = "family_source:CustomFamilySource", {}, default_definition.version
    else:
        source, source_options = "source:CustomSacSource", {"updates": config.sac_updates}
        policy_key = config.sac_updates
    name = f"{ROBOT_IDS[env_id]}-{hash_json([env_id, kwargs, policy_key])[:10]}"
    definition = replace(default_definition, tasks=(catalog.TaskDefinition(name, env_id, kwargs),))
    (spec,) = catalog.build_sequence(definition, quality)
    return replace(
        spec,
        dataset_id=spec.dataset_id.replace(f"/{name}/", f"/{name}/{row_count}-"),
        source_path=f"corl_datasets.mujoco.{source}",
        source_options={**source_options, "rows": row_count},
    )


def _count_rows(definition: catalog.SequenceDefinition, quality: str) -> int:
    return definition.row_counts.get(quality, _STANDARD_ROW_COUNT)


def _require_family_policy(env_id: str, quality: str) -> None:
    definitions = catalog.SEQUENCE_DEFINITIONS.values()
    env_ids = sorted({definition.tasks[0].env_id for definition in definitions if definition.track == "long"})
    if env_id not in env_ids:
        raise UsageError(
            f"Only {' and '.join(env_ids)} have a task-conditioned policy. Set family_policy = false to train a "
            f"policy per task of {env_id}."
        )
    catalog.parse_quality(quality, _DEFAULT_DEFINITIONS["long"].qualities)


def _normalize_kwargs(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Convert numbers to float, so that 1 and 1.0 give one dataset id, and `max_episode_steps` to int."""
    try:
        normalized: dict[str, Any] = json.loads(json.dumps(kwargs), parse_int=float)
    except TypeError as error:
        raise UsageError(f"kwargs must be numbers and lists of numbers: {error}.") from None
    return _normalize_time_limit(normalized)


def _normalize_time_limit(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return `kwargs` with `max_episode_steps` as an int. Raises `UsageError` unless it is a positive integer."""
    if (step_limit := kwargs.get("max_episode_steps")) is None:
        return dict(kwargs)
    if isinstance(step_limit, bool) or not (
        isinstance(step_limit, Real) and step_limit % 1 == 0 and float(step_limit) > 0
    ):
        raise UsageError(f"max_episode_steps must be a positive integer, not {step_limit!r}.")
    return {**kwargs, "max_episode_steps": math.floor(step_limit)}


def _get_spaces(task: TaskSpec) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
    try:
        with closing(task.make_env()) as env:
            return env.observation_space, env.action_space
    except UsageError:
        raise
    except (TypeError, ValueError, gymnasium.error.Error) as error:
        raise UsageError(f"{task.env_id} does not take these kwargs: {error}") from None
