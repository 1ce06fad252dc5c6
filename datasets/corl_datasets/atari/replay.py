"""The teacher's replay buffer: one ring buffer of single frames per env."""

import numpy as np

from corl_bench.core.frames import STACK_SIZE, FrameStacks
from corl_bench.utils.arrays import Array


class FrameReplay:
    """Stores the last `capacity` steps of each of `num_envs` envs."""

    def __init__(self, num_envs: int, capacity: int) -> None:
        self.capacity, self.step_count = capacity, 0
        self.frames = np.zeros((num_envs, capacity, 84, 84), np.uint8)
        self.history = np.zeros((num_envs, capacity), np.int8)
        self.actions = np.zeros((num_envs, capacity), np.int64)
        self.rewards = np.zeros((num_envs, capacity), np.float32)
        self.dones = np.zeros((num_envs, capacity), bool)

    def add_step(self, stacks: Array, episode_steps: Array, actions: Array, rewards: Array, dones: Array) -> None:
        """Append one step. Each argument has one entry per env; `episode_steps` counts its episode's earlier steps."""
        index = self.step_count % self.capacity
        self.frames[:, index], self.history[:, index] = stacks[:, -1], np.minimum(episode_steps, STACK_SIZE - 1)
        self.actions[:, index], self.rewards[:, index], self.dones[:, index] = actions, rewards, dones
        self.step_count += 1

    def sample_trajectories(
        self, count: int, length: int, rng: np.random.Generator
    ) -> tuple[FrameStacks, Array, Array, Array]:
        """Sample `count` trajectories of `length` consecutive steps uniformly.

        Returns:
            The `length + 1` states of each trajectory, concatenated, and the actions, rewards and done flags, each of
            shape (count, length).
        """
        oldest_step = self.step_count - self.capacity + STACK_SIZE if self.step_count > self.capacity else 0
        first_steps = rng.integers(oldest_step, self.step_count - length, size=(count, 1))
        env_indices = rng.integers(len(self.frames), size=(count, 1))
        # Each trajectory is copied with the frames that precede it, since the ring buffer may wrap around in between.
        indices = (first_steps + np.arange(1 - STACK_SIZE, length + 1)) % self.capacity
        newest_frames = np.arange(indices.size).reshape(indices.shape)[:, STACK_SIZE - 1 :].ravel()
        history = self.history[env_indices, indices[:, STACK_SIZE - 1 :]].ravel()
        stacks = FrameStacks(self.frames[env_indices, indices].reshape(-1, 84, 84), newest_frames, history)
        steps = env_indices, indices[:, STACK_SIZE - 1 : -1]
        return stacks, self.actions[steps], self.rewards[steps], self.dones[steps]

    def get_columns(self) -> dict[str, Array]:
        """Return every array except the frames, not copied, by its key in the trainer state."""
        return {"history": self.history, "actions": self.actions, "rewards": self.rewards, "ends": self.dones}
