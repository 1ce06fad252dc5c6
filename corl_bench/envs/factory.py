"""Makes an external env in any process, however this process registered it."""

import importlib
import importlib.util
import re
import sys
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec

from corl_bench.envs.adapter import ExternalEnv, wrap_env_errors
from corl_bench.envs.reseeding import ReseededEnv

_ENV_PACKAGES = ("ale_py", "gymnasium_robotics", "minigrid", "metaworld", "shimmy")
"""Packages that register envs when they are imported. The list is fixed, so that no dataset can choose an import."""

WrapperCall = tuple[Callable[..., gymnasium.Env[Any, Any]], dict[str, Any]]
"""A wrapper class and its keyword arguments."""


def find_registered_spec(env_id: str) -> EnvSpec | None:
    """Return the registration of `env_id`, importing the installed packages of `_ENV_PACKAGES` until one has it.

    Raises:
        EnvError: Importing such a package failed.
    """
    for package in _ENV_PACKAGES:
        if _get_latest_spec(env_id) is None and importlib.util.find_spec(package):
            with wrap_env_errors(env_id, f"to be found, because importing {package} failed"):
                importlib.import_module(package)
    return _get_latest_spec(env_id)


def remove_version(env_id: str) -> str:
    """Return `env_id` without its `-vN` suffix, if it has one."""
    return re.sub(r"-v\d+$", "", env_id)


def _get_latest_spec(env_id: str) -> EnvSpec | None:
    """Return the registration of `env_id`, or if that has no version, of its highest version."""
    specs = [spec for spec in gymnasium.registry.values() if env_id in (spec.id, remove_version(spec.id))]
    return max(specs, key=lambda spec: spec.version or 0, default=None)


def load_entry_point(entry_point: Any) -> Any:
    """Return the object that `module:attribute` names, in a form that a worker can unpickle. A callable is accepted."""
    creator = registration.load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    package = (getattr(creator, "__module__", None) or "__main__").partition(".")[0]
    is_in_memory = package != "__main__" and package in sys.modules
    if is_in_memory and not any(finder.find_spec(package, None) for finder in sys.meta_path):
        cloudpickle.register_pickle_by_value(sys.modules[package])  # It was loaded from a path, or made at run time.
    return creator


@dataclass(frozen=True)
class EnvFactory:
    """The code and the arguments of an env. Unlike an id, it needs no registration in the process that uses it."""

    spec: EnvSpec
    """Its entry point is a callable, and it has no additional wrappers."""
    wrappers: tuple[WrapperCall, ...] = ()
    inner_specs: tuple[EnvSpec, ...] = ()
    """The registrations that the entry point itself passes to `gymnasium.make`."""

    @classmethod
    def from_spec(cls, spec: EnvSpec) -> tuple[EnvFactory, list[str]]:
        """Make the env of `spec` once, and return its factory and the names of its wrappers.

        Raises:
            EnvError: The env cannot be made.
        """
        with wrap_env_errors(spec.id, "to be made"):
            base_spec = replace(_load_spec(spec), additional_wrappers=(), vector_entry_point=None)
            with _record_lookups() as inner_specs, closing(gymnasium.make(base_spec)) as env:
                inner_wrappers = env.spec.additional_wrappers if env.spec else ()
            outer_wrappers = spec.additional_wrappers[len(inner_wrappers) :]  # As in `gymnasium.make`.
            calls = tuple((load_entry_point(wrapper.entry_point), wrapper.kwargs or {}) for wrapper in outer_wrappers)
            factory = cls(base_spec, calls, tuple(map(_load_spec, inner_specs)))
        return factory, [wrapper.name for wrapper in (*inner_wrappers, *outer_wrappers)]

    def make_env(self, **options: Any) -> ExternalEnv:
        """Return a new env. `options` go to `gymnasium.make`. Raises `EnvError` if the env cannot be made."""
        for inner_spec in self.inner_specs:
            gymnasium.registry.setdefault(inner_spec.id, inner_spec)
        with wrap_env_errors(self.spec.id, "to be made"):
            # `ExternalEnv` checks every step, and accepts the dtypes that Gymnasium's checker warns about.
            env = gymnasium.make(self.spec, **{"disable_env_checker": True, **options})
            for wrapper_class, kwargs in self.wrappers:
                env = wrapper_class(env, **kwargs)
        return ExternalEnv(ReseededEnv(env), self.spec.id)


def _load_spec(spec: EnvSpec) -> EnvSpec:
    return replace(spec, entry_point=load_entry_point(spec.entry_point))


@contextmanager
def _record_lookups() -> Iterator[list[EnvSpec]]:
    """Yield a list that receives each registration that `gymnasium.make` looks up by id."""
    registry, specs = registration.registry, list[EnvSpec]()

    class RecordingRegistry(UserDict[str, EnvSpec]):
        def get(self, env_id: str, default: Any = None) -> Any:
            specs.extend([registry[env_id]] if env_id in registry else [])
            return registry.get(env_id, default)

    recording_registry = RecordingRegistry()
    recording_registry.data = registry
    vars(registration)["registry"] = recording_registry
    try:
        yield specs
    finally:
        registration.registry = registry
