"""Batched MuJoCo physics for the single and the vector env."""

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np
from gymnasium.spaces import Box
from mujoco import batch as mujoco_batch
from numpy.typing import ArrayLike, NDArray

from corl_bench.envs.robots import Floats, Robot
from corl_bench.errors import SimulationError, UsageError

Indices = NDArray[np.intp]


class Simulation:
    """`num_envs` independent instances of `robot`, stepped together on one thread."""

    def __init__(self, robot: Robot, num_envs: int) -> None:
        self.robot = robot
        self.model = robot.make_model()
        self.batch = mujoco_batch.Batch(self.model, num_envs, nthread=1)
        self.qpos, self.qvel, self._ctrl = (self.batch.bind(name) for name in ("qpos", "qvel", "ctrl"))
        self.dt: float = self.model.opt.timestep * robot.frame_skip
        self.observation_space = Box(-np.inf, np.inf, self.get_observations().shape[1:], np.float32)
        self.action_space = Box(-1.0, 1.0, (self.model.nu,), np.float32)

    def __reduce__(self) -> tuple[Any, ...]:
        """A `Batch` cannot be pickled, but its state rows determine all later steps."""
        return type(self), (self.robot, self.batch.nsim), self.batch.state.copy()

    def __setstate__(self, state: Floats) -> None:
        self.batch.state[:] = state

    def get_observations(self) -> NDArray[np.float32]:
        """Return the current observation of every sub-env."""
        return self.robot.compute_observations(self.qpos, self.qvel).astype(np.float32)

    def reset(self, env_indices: Indices, rngs: Sequence[np.random.Generator]) -> None:
        """Start new episodes in the sub-envs `env_indices` (sorted). `rngs` has one generator per sub-env."""
        self.batch.reset(env_indices, stage=mujoco.mjtStage.mjSTAGE_NONE)
        for index in env_indices:
            position_noise, velocity_noise = self.robot.sample_reset_noise(rngs[index], self.model.nq, self.model.nv)
            self.qpos[index] += position_noise
            self.qvel[index] += velocity_noise

    def step(self, actions: ArrayLike, env_indices: Indices) -> tuple[Floats, NDArray[np.bool_]]:
        """Advance the selected sub-envs by one step.

        Args:
            actions: One row per sub-env, selected or not. They are rounded to float32, as datasets store them, and
                clipped before both the physics and the control cost.
            env_indices: The sorted indices of the sub-envs to advance.

        Returns:
            The rewards and the terminations of the selected sub-envs.

        Raises:
            UsageError: `actions` has the wrong shape or is not finite.
            SimulationError: The simulation diverged.
        """
        actions = np.asarray(actions, dtype=np.float32)
        if actions.shape != self._ctrl.shape:
            raise UsageError(f"Expected actions of shape {self._ctrl.shape}, got {actions.shape}.")
        actions = actions[env_indices]
        if not np.isfinite(actions).all():
            raise UsageError("An action is NaN or infinite.")
        self._ctrl[env_indices] = control = actions.clip(-1.0, 1.0).astype(np.float64)
        previous_qpos = self.qpos[env_indices]
        try:
            self.batch.step(env_indices, nstep=self.robot.frame_skip)
        except mujoco_batch.SimulationError as error:
            raise SimulationError(f"The simulation of {self.robot} failed: {error}") from None
        self._require_stable(env_indices)
        next_qpos = self.qpos[env_indices]
        rewards = self.robot.compute_rewards((next_qpos - previous_qpos) / self.dt, np.square(control).sum(axis=1))
        return rewards, self.robot.compute_terminations(next_qpos)

    def _require_stable(self, env_indices: Indices) -> None:
        # After a divergence MuJoCo resets the state and continues; only its warning counters record that.
        warning_counts = self.batch.warning[env_indices, :, 1]
        if warning_counts.any():
            cause = mujoco.mjtWarning(int(warning_counts.any(axis=0).argmax())).name
            raise SimulationError(
                f"The simulation of {self.robot} became unstable (MuJoCo reported {cause}), "
                "so the episode has no return."
            )
