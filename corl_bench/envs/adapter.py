"""Adapts an external env to the benchmark, and attributes its faults to it."""

import copy
import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from corl_bench.envs.observations import ObservationConverter, convert_space, is_supported
from corl_bench.errors import EnvError, UsageError
from corl_bench.utils.arrays import Array
from corl_bench.workers.env_marker import mark_env_call


@contextmanager
def wrap_env_errors(env_id: str, activity: str) -> Iterator[None]:
    """Convert an exception into an `EnvError` that names `env_id`, `activity` ("in step()") and the source line."""
    try:
        with mark_env_call(f"the env {env_id}, {activity}"):
            yield
    except EnvError:
        raise
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        location = f"{Path(frame.filename).name}, line {frame.lineno}, in {frame.name}"
        cause = f"{type(error).__name__}: {error}"
        raise EnvError(f"The env {env_id} failed {activity} ({location}): {cause}") from error


class ExternalEnv(gymnasium.Wrapper[Array, Any, Any, Any]):
    """Converts observations as a dataset's are converted. Its methods raise `EnvError` for any fault of `env`.

    Raises:
        UsageError: The spaces of `env` are not supported.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], env_id: str) -> None:
        super().__init__(env)
        with wrap_env_errors(env_id, "to state its spaces"):
            observation_space, action_space = env.observation_space, env.action_space
        if not (is_supported(observation_space) and isinstance(action_space, Box | Discrete)):
            raise UsageError(
                f"{env_id} has observations in {observation_space} and actions in {action_space}. Actions must be in "
                "a Box or Discrete, and observations in those, MultiDiscrete, MultiBinary, or a Dict or Tuple of them."
            )
        # Copies, because seeding a space that is a class attribute would change the env's fingerprint.
        self.observation_space, self.action_space = copy.deepcopy((convert_space(observation_space), action_space))
        self._env_id, self._converter = env_id, ObservationConverter(observation_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        with wrap_env_errors(self._env_id, "in reset()"):
            observation, info = self.env.reset(seed=seed, options=options)
        return self._convert_observation(observation, "reset()"), info

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        with wrap_env_errors(self._env_id, "in step()"):
            observation, reward, terminated, truncated, info = self.env.step(copy.copy(action))
            reward, terminated, truncated = float(np.asarray(reward).item()), bool(terminated), bool(truncated)
        if not math.isfinite(reward):
            raise EnvError(f"step() of the env {self._env_id} returned the reward {reward}.")
        return self._convert_observation(observation, "step()"), reward, terminated, truncated, info

    def render(self) -> Any:
        with wrap_env_errors(self._env_id, "in render()"):
            return self.env.render()

    def close(self) -> None:
        with wrap_env_errors(self._env_id, "in close()"):
            self.env.close()

    def _convert_observation(self, observation: Any, method_name: str) -> Array:
        try:
            return self._converter.convert(observation).copy()  # The env may reuse its buffer.
        except ValueError as error:
            raise EnvError(f"{method_name} of the env {self._env_id} returned {error}.") from None
