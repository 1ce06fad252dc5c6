"""Task families: a distribution of one robot's tasks, and the input through which one policy serves them all."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import numpy as np

from corl_bench.envs.robots import AntMotor
from corl_bench.utils.arrays import Array

EnvKwargs = dict[str, Any]


class TaskFamily(ABC):
    """An instance converts between the env of the task that `env_kwargs` defines and the family's policy."""

    name: ClassVar[str]
    """The name of its policy. A subclass may adapt the policy of its base class to another env."""
    env_id: ClassVar[str]
    update_count: ClassVar[int]
    """The SAC updates that its shipped policy was trained for."""

    @abstractmethod
    def __init__(self, env_kwargs: EnvKwargs) -> None: ...

    @classmethod
    def from_env_kwargs(cls, env_kwargs: EnvKwargs) -> Self:
        """Return the instance for an env's keyword arguments, which may include its time limit."""
        return cls({name: value for name, value in env_kwargs.items() if name != "max_episode_steps"})

    @staticmethod
    @abstractmethod
    def sample_env_kwargs(rng: np.random.Generator) -> EnvKwargs:
        """Return the env's keyword arguments for a random task."""

    @abstractmethod
    def encode_observations(self, observations: Array) -> Array:
        """Return the policy's float32 input for each row of `observations`."""

    def decode_actions(self, actions: Array) -> Array:
        """Return the env's action for each row of the policy's `actions`."""
        return actions


class AntDirFamily(TaskFamily):
    """The policy sees the direction in the torso's frame.

    The ant is symmetric under quarter turns, so its legs are renumbered to put the direction within 45 degrees of
    the initial heading. One gait then serves all four quadrants.
    """

    name, env_id, update_count = "ant-dir", "corl_bench/AntDir-v0", 250_000

    _JOINT_SIGNS: ClassVar = np.array([1, 1, 1, -1, 1, -1, 1, 1], np.float32)
    """Hip and ankle of each leg, anticlockwise. The model reverses the axes of two ankles."""

    def __init__(self, env_kwargs: EnvKwargs) -> None:
        direction = env_kwargs.get("direction", 0.0)
        self.quarter_turns = round(direction / (math.pi / 2)) % 4
        self.world_axes = np.array([[math.cos(direction), math.sin(direction), 0], [0, 0, 1]], np.float32)
        self.turn = np.linalg.matrix_power(np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]], np.float32), self.quarter_turns)

    @staticmethod
    def sample_env_kwargs(rng: np.random.Generator) -> EnvKwargs:
        return {"direction": rng.uniform(0, 2 * math.pi)}

    def encode_observations(self, observations: Array) -> Array:
        row_count = len(observations)
        world_axes = np.broadcast_to(self.world_axes, (row_count, 2, 3))
        world_vectors = np.concatenate([world_axes, observations[:, None, 13:16]], axis=1)
        torso_vectors = world_vectors @ _compute_rotation_matrices(observations[:, 1:5])
        vectors = np.concatenate([torso_vectors, observations[:, None, 16:19]], axis=1) @ self.turn
        joints = np.stack([observations[:, 5:13], observations[:, 19:]], axis=1) * self._JOINT_SIGNS
        joints = np.roll(joints, -2 * self.quarter_turns, axis=2)
        return np.hstack([observations[:, :1], vectors.reshape(row_count, -1), joints.reshape(row_count, -1)])

    def decode_actions(self, actions: Array) -> Array:
        torques = np.roll(actions, 2 * self.quarter_turns, axis=1) * self._JOINT_SIGNS
        return np.roll(torques, 2, axis=1)  # The actuators start at the last leg.


def _compute_rotation_matrices(quaternions: Array) -> Array:
    w, x, y, z = (quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)).T
    zero = np.zeros_like(w)
    skew = np.array([[zero, -z, y], [z, zero, -x], [-y, x, zero]]).transpose(2, 0, 1)
    return np.asarray(np.eye(3, dtype=np.float32) + 2 * (w[:, None, None] * skew + skew @ skew))


class AntMotorFamily(AntDirFamily):
    """The policy runs in direction 0, and each of its actions is divided by the motor's gear factor."""

    env_id = "corl_bench/AntMotor-v0"

    def __init__(self, env_kwargs: EnvKwargs) -> None:
        super().__init__({})
        self.gear = np.array(AntMotor(**env_kwargs).gear, np.float32)

    def decode_actions(self, actions: Array) -> Array:
        return np.asarray(super().decode_actions(actions) / self.gear)


TASK_FAMILIES: dict[str, type[TaskFamily]] = {family.env_id: family for family in (AntDirFamily, AntMotorFamily)}
"""By env id."""
