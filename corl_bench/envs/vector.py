"""The robots as Gymnasium vector envs, on `mujoco.batch`."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from corl_bench.envs import HORIZON
from corl_bench.envs.rendering import Camera
from corl_bench.envs.robots import ROBOT_CLASSES, Robot
from corl_bench.envs.simulation import Simulation
from corl_bench.errors import UsageError

Array = NDArray[Any]


class RobotVectorEnv(VectorEnv[Array, Array, Array]):
    """Equivalent to a `SyncVectorEnv` of the single env.

    In addition, with autoreset disabled, a finished sub-env is skipped, with zero reward, until `reset` restarts it.
    The `reset_mask` option of `reset` selects sub-envs.
    """

    robot_class: ClassVar[type[Robot]]

    def __init__(
        self,
        num_envs: int = 1,
        max_episode_steps: int = HORIZON,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        **robot_kwargs: Any,
    ) -> None:
        self.simulation = Simulation(self.robot_class(**robot_kwargs), num_envs)
        self.num_envs = num_envs
        self.max_episode_steps = max_episode_steps
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.render_mode = render_mode
        self.metadata = {
            "autoreset_mode": self.autoreset_mode,
            "render_modes": ["rgb_array"],
            "render_fps": round(1 / self.simulation.dt),
        }
        self.single_observation_space = self.simulation.observation_space
        self.single_action_space = self.simulation.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._camera = Camera(self.simulation, render_mode)
        self._rngs = [seeding.np_random()[0] for _ in range(num_envs)]
        self._elapsed_steps = np.zeros(num_envs, dtype=np.int64)
        self._finished = np.zeros(num_envs, dtype=bool)
        self._was_reset = False

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, dtype=bool))
        if seed is not None:
            seeds = range(seed, seed + self.num_envs) if isinstance(seed, int) else seed
            if len(seeds) != self.num_envs:
                raise UsageError(f"Expected {self.num_envs} seeds, got {len(seeds)}.")
            for index, env_seed in enumerate(seeds):
                if mask[index] and env_seed is not None:
                    self._rngs[index] = seeding.np_random(env_seed)[0]
        self._reset_sub_envs(mask)
        self._was_reset = True
        return self.simulation.get_observations(), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        if not self._was_reset:
            raise ResetNeeded("Call reset() before step().")
        was_finished = self._finished.copy()
        active_indices = np.flatnonzero(~was_finished)
        rewards, terminated = np.zeros(self.num_envs), np.zeros(self.num_envs, dtype=bool)
        rewards[active_indices], terminated[active_indices] = self.simulation.step(actions, active_indices)
        self._elapsed_steps[active_indices] += 1
        truncated = ~was_finished & (self._elapsed_steps >= self.max_episode_steps)
        self._finished |= terminated | truncated

        info: dict[str, Any] = {}
        if self.autoreset_mode is AutoresetMode.NEXT_STEP:
            self._reset_sub_envs(was_finished)
        elif self.autoreset_mode is AutoresetMode.SAME_STEP and self._finished.any():
            final_observations = self.simulation.get_observations()
            for index in np.flatnonzero(self._finished):
                info = self._add_info(info, {"final_obs": final_observations[index], "final_info": {}}, int(index))
            self._reset_sub_envs(self._finished)
        return self.simulation.get_observations(), rewards, terminated, truncated, info

    def _reset_sub_envs(self, mask: NDArray[np.bool_]) -> None:
        env_indices = np.flatnonzero(mask)
        if len(env_indices):
            self.simulation.reset(env_indices, self._rngs)
            self._elapsed_steps[env_indices] = 0
            self._finished[env_indices] = False

    def render(self) -> Any:
        return tuple(self._camera.render_frame(index) for index in range(self.num_envs)) if self.render_mode else None

    def close_extras(self, **kwargs: Any) -> None:
        self._camera.close()


# Defines `AntDirVectorEnv` and so on. The metadata of built datasets stores these entry points.
for _name, _robot_class in ROBOT_CLASSES.items():
    globals()[f"{_name}VectorEnv"] = type(f"{_name}VectorEnv", (RobotVectorEnv,), {"robot_class": _robot_class})
