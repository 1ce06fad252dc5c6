"""Chooses the env of an external dataset: the stored one, overridden only by what the user wrote.

The metadata selects among registered envs and Gymnasium's own wrappers. No other code that it names is run.
"""

import importlib
import json
from collections import Counter
from contextlib import closing
from dataclasses import replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from corl_bench.data.stored_env import StoredEnv, StoredWrapper
from corl_bench.envs.adapter import wrap_env_errors
from corl_bench.envs.factory import EnvFactory, WrapperCall, find_registered_spec, load_entry_point, remove_version
from corl_bench.errors import UsageError, unknown_name
from corl_bench.workers import pickling

_IGNORED_WRAPPERS = ("Autoreset", "HumanRendering", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection")
"""Gymnasium's wrappers that do not change an episode."""
_STATEFUL_WRAPPERS = ("NormalizeObservation", "NormalizeReward")
"""Gymnasium's wrappers whose running statistics a dataset does not store."""
_ALE_TIME_LIMIT = "max_num_frames_per_episode"


def make_env_factory(
    stored: StoredEnv | None, env_id: str | None, kwargs: dict[str, Any], wrapper_paths: list[str] | None
) -> EnvFactory:
    """Return the factory of a task's env.

    Args:
        stored: The env in the dataset's metadata, if any.
        env_id: The user's `env`, as `Id` or `module:Id`, or None for the stored one.
        kwargs: The user's keyword arguments.
        wrapper_paths: The user's wrappers as `module:Class`, or None for the stored ones.

    Raises:
        UsageError: The env or a wrapper is unknown, cannot be pickled, or conflicts with the stored one; or the env
            has no time limit.
        EnvError: The env cannot be made.
    """
    spec = _find_stored_spec(stored) if env_id is None else _find_named_spec(env_id, stored)
    if stored is None or not has_same_creator(spec, stored):  # Its arguments and wrappers are for other code.
        time_limit = stored.max_episode_steps if stored else None
        stored = StoredEnv(id=spec.id, entry_point="", max_episode_steps=time_limit)
    factory, wrapper_names = EnvFactory.from_spec(_merge_arguments(spec, stored, kwargs))
    wrappers = _load_wrappers(_remove_wrappers(stored.additional_wrappers, wrapper_names), wrapper_paths, spec.id)
    factory = replace(factory, wrappers=(*factory.wrappers, *wrappers))
    with closing(factory.make_env()) as env:
        if get_time_limit(env) is None and not factory.spec.kwargs.get(_ALE_TIME_LIMIT):
            raise UsageError(
                f"{spec.id} has no time limit, so an episode might never end. Add max_episode_steps to kwargs."
            )
    try:
        pickling.dumps(factory)
    except Exception as error:
        raise UsageError(
            f"The env {spec.id} cannot be pickled for a worker process ({error}). Define it in an importable module, "
            "or create that object in its constructor."
        ) from None
    return factory


def get_time_limit(env: gymnasium.Env[Any, Any]) -> int | None:
    """Return the smallest limit of the `TimeLimit` wrappers of `env`."""
    if not isinstance(env, gymnasium.Wrapper):
        return None
    limits = [
        get_time_limit(env.env),
        env._max_episode_steps if isinstance(env, gymnasium.wrappers.TimeLimit) else None,
    ]
    return min(filter(None, limits), default=None)


def has_same_creator(spec: EnvSpec, stored: StoredEnv) -> bool:
    """Return whether both entry points have the same name. The module may differ, as for another env version."""
    entry_point = spec.entry_point
    name = entry_point.rpartition(":")[2] if isinstance(entry_point, str) else getattr(entry_point, "__name__", None)
    return name == stored.entry_point.rpartition(":")[2]


def equals_stored_value(value: Any, stored_value: Any) -> bool:
    """Return whether `value` would be stored as the JSON value `stored_value`."""
    try:
        return bool(json.loads(json.dumps(value)) == stored_value)
    except TypeError, ValueError:
        return False


def _find_stored_spec(stored: StoredEnv | None) -> EnvSpec:
    if stored is None:
        raise UsageError("The dataset's metadata names no env. Set the task's `env`.")
    spec = find_registered_spec(stored.id)
    if spec is None or not has_same_creator(spec, stored):
        raise UsageError(
            f"The dataset's env ({stored.id!r}, from {stored.entry_point!r}) is not registered here with that entry "
            f"point. Code that a dataset names is never run implicitly. {_suggest_import(stored.id, stored)}"
        )
    return spec


def _find_named_spec(name: str, stored: StoredEnv | None) -> EnvSpec:
    module_name, _, env_id = name.strip().rpartition(":")
    if module_name:
        with wrap_env_errors(env_id, f"to be found, because importing {module_name} failed"):
            importlib.import_module(module_name)
    if spec := find_registered_spec(env_id):
        return spec
    suggestion = str(unknown_name("env", env_id, gymnasium.registry)).partition(" Known: ")[0]
    raise UsageError(f"{suggestion} {_suggest_import(env_id, stored)}")


def _suggest_import(env_id: str, stored: StoredEnv | None) -> str:
    package = stored.entry_point.partition(":")[0].partition(".")[0] if stored and stored.id == env_id else ""
    package = package if package.isidentifier() and package != "__main__" else "your_module"
    return f"To import the module that registers it, install that and set env = {json.dumps(f'{package}:{env_id}')}."


def _merge_arguments(spec: EnvSpec, stored: StoredEnv, user_kwargs: dict[str, Any]) -> EnvSpec:
    """Return `spec` with the stored arguments over its own, and `user_kwargs` over both."""
    kwargs, is_same_id = dict(spec.kwargs), remove_version(spec.id) == remove_version(stored.id)
    for key, stored_value in stored.kwargs.items():
        if key == "render_mode" or key in user_kwargs:
            continue
        if key not in kwargs or is_same_id:
            is_equal = key in kwargs and equals_stored_value(kwargs[key], stored_value)
            kwargs[key] = kwargs[key] if is_equal else stored_value  # JSON has no tuples or integer keys.
        elif not equals_stored_value(kwargs[key], stored_value):
            raise UsageError(
                f"The dataset was collected in {stored.id} with {key}={stored_value!r:.80}, but {spec.id} has "
                f"{key}={kwargs[key]!r:.80}. Omit `env`, or choose the value in `kwargs`."
            )
    kwargs |= user_kwargs
    if any(wrapper.name == "AddRenderObservation" for wrapper in stored.additional_wrappers):
        kwargs["render_mode"] = "rgb_array"
    elif kwargs.get("render_mode") not in (None, "rgb_array", "depth_array"):  # These render only on request.
        kwargs["render_mode"] = None
    time_limit = kwargs.pop("max_episode_steps", stored.max_episode_steps or spec.max_episode_steps)
    return replace(spec, kwargs=kwargs, max_episode_steps=time_limit)


def _remove_wrappers(wrappers: list[StoredWrapper], names: list[str]) -> list[StoredWrapper]:
    """Return `wrappers` without one wrapper for each entry of `names`."""
    remaining_wrappers, name_counts = [], Counter(names)
    for wrapper in wrappers:
        name_counts[wrapper.name] -= 1
        if name_counts[wrapper.name] < 0:
            remaining_wrappers.append(wrapper)
    return remaining_wrappers


def _load_wrappers(stored: list[StoredWrapper], wrapper_paths: list[str] | None, env_id: str) -> list[WrapperCall]:
    if wrapper_paths is None:
        stored = [wrapper for wrapper in stored if not (_is_builtin(wrapper) and wrapper.name in _IGNORED_WRAPPERS)]
        for wrapper in stored:
            if not _is_builtin(wrapper) or wrapper.name in _STATEFUL_WRAPPERS or wrapper.kwargs is None:
                raise UsageError(
                    f"The dataset was collected with the wrapper {wrapper.entry_point!r}, which {env_id} lacks here, "
                    "and which is not one of Gymnasium's stateless wrappers. Code that a dataset names is never run "
                    f"implicitly. Set wrappers = {json.dumps([each.entry_point for each in stored])} to apply them, "
                    "and omit those that do not change an episode."
                )
        wrapper_paths = [f"gymnasium.wrappers:{wrapper.name}" for wrapper in stored]
    calls, unused = [], list(stored)
    for path in wrapper_paths:
        with wrap_env_errors(env_id, f"to load the wrapper {path}"):
            wrapper_class = load_entry_point(path)
        indices = [index for index, wrapper in enumerate(unused) if wrapper.name == path.rpartition(":")[2]]
        kwargs = (unused.pop(indices[0]).kwargs if indices else None) or {}
        # Wrappers require shapes to be tuples, which JSON stores as lists.
        calls.append(
            (wrapper_class, {key: tuple(item) if type(item) is list else item for key, item in kwargs.items()})
        )
    return calls


def _is_builtin(wrapper: StoredWrapper) -> bool:
    return wrapper.entry_point.startswith("gymnasium.wrappers.") and isinstance(
        vars(gymnasium.wrappers).get(wrapper.name), type
    )
