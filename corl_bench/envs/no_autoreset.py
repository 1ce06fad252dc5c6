"""A vector env over arbitrary single envs, for running one episode in each."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from corl_bench.utils.arrays import Array


class NoAutoresetVectorEnv(VectorEnv[Array, Array, Array]):
    """Skips finished sub-envs, where Gymnasium's vector envs would start another episode or raise."""

    def __init__(self, envs: Sequence[gymnasium.Env[Any, Any]]) -> None:
        self.envs, self.num_envs = envs, len(envs)
        self.single_observation_space, self.single_action_space = envs[0].observation_space, envs[0].action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """Reset every sub-env. `seed` has one entry per sub-env."""
        seeded_envs = zip(self.envs, seed, strict=True)
        self._observations = np.stack([env.reset(seed=env_seed)[0] for env, env_seed in seeded_envs])
        self._finished = np.zeros(self.num_envs, dtype=bool)
        return self._observations.copy(), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        rewards, (terminated, truncated) = np.zeros(self.num_envs), np.zeros((2, self.num_envs), dtype=bool)
        for i in np.flatnonzero(~self._finished).tolist():
            self._observations[i], rewards[i], terminated[i], truncated[i], _ = self.envs[i].step(actions[i])
        self._finished |= terminated | truncated
        return self._observations.copy(), rewards, terminated, truncated, {}

    def close_extras(self, **kwargs: Any) -> None:
        for env in self.envs:
            env.close()
