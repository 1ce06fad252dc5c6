"""The env on which a task-conditioned policy is trained."""

from typing import Any

import gymnasium
import numpy as np

from corl_bench.utils.arrays import Array
from corl_datasets.mujoco.families import TaskFamily


class FamilyEnv(gymnasium.Env[Array, Array]):
    """Each episode is a new random task of `family`. Observations and actions are those of the family's policy."""

    def __init__(self, family: type[TaskFamily]) -> None:
        self.family = family
        observation, _ = self.reset(seed=0)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, observation.shape, np.float32)
        self.action_space = self._env.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        env_kwargs = self.family.sample_env_kwargs(self.np_random)
        self._task = self.family(env_kwargs)
        self._env = gymnasium.make(self.family.env_id, disable_env_checker=True, **env_kwargs)
        observation, info = self._env.reset(seed=int(self.np_random.integers(2**62)))
        return self._task.encode_observations(observation[None])[0], info

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self._env.step(self._task.decode_actions(action[None])[0])
        return self._task.encode_observations(observation[None])[0], float(reward), terminated, truncated, info
