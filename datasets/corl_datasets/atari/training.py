"""Trains a teacher online on one game, saving a checkpoint after every segment."""

import json
from collections.abc import Callable
from pathlib import Path

import gymnasium
import numpy as np
import safetensors.numpy
import torch

from corl_agents.atari.dueling import init_network, load_network, predict_q_values, to_pixels
from corl_agents.compilation.step import CompiledStep, should_compile
from corl_agents.networks import Params
from corl_bench import StorageError
from corl_bench.core.frames import compress_frames, decompress_frames
from corl_bench.envs.atari import ALE_SEED_LIMIT, make_ale
from corl_bench.utils.arrays import Array
from corl_bench.utils.files import write_atomically
from corl_datasets.atari.dqn import DQN, MOTION_BASIS, compute_lambda_targets, sample_prioritized_rows
from corl_datasets.atari.replay import FrameReplay
from corl_datasets.atari.teacher import save_weights
from corl_datasets.curves import Curve

SEGMENT_STEPS = 102_400
"""Steps between saves. Each segment reseeds and resets the envs, so a resumed run equals an uninterrupted one."""
NUM_ENVS, REPLAY_CAPACITY = 8, 400_000
CACHE_INTERVAL = 512
"""Agent steps between two caches of lambda-returns."""
_WARM_UP_STEPS, _FINAL_EPSILON, _BATCH_SIZE, _TRAJECTORY_LENGTH = 8_192, 0.01, 32, 16
_CACHED_SAMPLES_PER_STEP, _TRAINED_SAMPLES_PER_STEP = 4, 2


class DqnTrainer:
    """A resumable DQN training run.

    Args:
        game: The ALE name of the game.
        directory: The directory for the checkpoints and the trainer state. An existing state is resumed.
        seed: Seeds the network, the envs and the sampling.
        weights: A teacher's weights to warm-start from. Exploration then starts at its final epsilon.

    Raises:
        StorageError: `directory` contains a run with a different game or seed, or that differs in being warm-started.
    """

    def __init__(self, game: str, directory: Path, seed: int, weights: dict[str, Array] | None = None) -> None:
        self.directory, self.seed, self.is_warm_start = directory, seed, weights is not None
        self.identity = json.dumps([game, seed, self.is_warm_start])
        self.env = make_ale(game, NUM_ENVS, autoreset_mode="SameStep")
        self.action_count = gymnasium.spaces.flatdim(self.env.single_action_space)
        if weights is None:
            self.dqn = DQN(init_network(self.action_count, torch.Generator().manual_seed(seed)))
        else:
            self.dqn = DQN(MOTION_BASIS.from_network(load_network(weights)))
        self.replay = FrameReplay(NUM_ENVS, REPLAY_CAPACITY // NUM_ENVS)
        self.curve: Curve = []
        self._state_path = directory / "trainer.safetensors"
        if self._state_path.exists():
            self._load_state()

    @property
    def step_count(self) -> int:
        """The number of agent steps taken, summed over the envs."""
        return self.replay.step_count * NUM_ENVS

    def get_checkpoint_path(self, step_count: int) -> Path:
        """Return the path of the teacher that was saved after `step_count` agent steps."""
        return self.directory / f"teacher-{step_count:08d}.safetensors"

    def train(self, min_steps: int, progress: Callable[[int], None] = lambda step_count: None) -> None:
        """Train complete segments until `step_count` reaches `min_steps`. Each cache calls `progress(step_count)`."""
        while self.step_count < min_steps:
            self._train_segment(progress)
            save_weights(self.get_checkpoint_path(self.step_count), MOTION_BASIS.to_network(self.dqn.average))
            self._save_state()

    def _train_segment(self, progress: Callable[[int], None]) -> None:
        rng, last_step = np.random.default_rng([self.seed, self.step_count]), self.step_count + SEGMENT_STEPS
        is_compiled = should_compile(None, SEGMENT_STEPS // _BATCH_SIZE)
        train_step = CompiledStep(self.dqn.train_step, compile=is_compiled, traceable=True)
        stacks, info = self.env.reset(seed=rng.integers(ALE_SEED_LIMIT, size=NUM_ENVS))
        lives, episode_steps, returns = info["lives"], np.zeros(NUM_ENVS, int), np.zeros(NUM_ENVS)
        target_network = MOTION_BASIS.to_network(self.dqn.target)
        while self.step_count < last_step:
            actions = predict_q_values(target_network, stacks, self.dqn.dtype).argmax(1)
            is_random = rng.random(NUM_ENVS) < self._get_epsilon()
            actions = np.where(is_random, rng.integers(self.action_count, size=NUM_ENVS), actions)
            next_stacks, rewards, terminated, truncated, info = self.env.step(actions)
            game_over = terminated | truncated
            # For learning, a lost life ends the episode and rewards are clipped to their sign.
            dones = game_over | (info["lives"] < lives) | (last_step <= self.step_count + NUM_ENVS)
            self.replay.add_step(stacks, episode_steps, actions, np.sign(rewards), dones)
            stacks, lives, returns = next_stacks, info["lives"], returns + rewards
            self.curve += [(self.step_count, float(value)) for value in returns[game_over]]
            episode_steps, returns = np.where(game_over, 0, episode_steps + 1), np.where(game_over, 0, returns)
            if self.step_count % CACHE_INTERVAL == 0 and self.step_count >= _WARM_UP_STEPS:
                self._train_on_new_cache(train_step, target_network, rng)
                target_network = MOTION_BASIS.to_network(self.dqn.target)
                progress(self.step_count)

    def _get_epsilon(self) -> float:
        epsilon = 0 if self.is_warm_start else _WARM_UP_STEPS / (_WARM_UP_STEPS + self.step_count)
        return max(epsilon, _FINAL_EPSILON)

    def _train_on_new_cache(self, train_step: CompiledStep, target_network: Params, rng: np.random.Generator) -> None:
        trajectory_count = CACHE_INTERVAL * _CACHED_SAMPLES_PER_STEP // _TRAJECTORY_LENGTH
        stacks, actions, rewards, dones = self.replay.sample_trajectories(trajectory_count, _TRAJECTORY_LENGTH, rng)
        q = predict_q_values(target_network, stacks, self.dqn.dtype).reshape(trajectory_count, -1, self.action_count)
        targets = compute_lambda_targets(q, actions, rewards, dones).ravel()
        one_hot_actions = np.eye(self.action_count, dtype=np.float32)[actions.ravel()]
        td_errors = targets - (q[:, :-1].reshape(one_hot_actions.shape) * one_hot_actions).sum(1)
        samples = sample_prioritized_rows(td_errors, CACHE_INTERVAL * _TRAINED_SAMPLES_PER_STEP, rng)
        for rows, weights in zip(*(column.reshape(-1, _BATCH_SIZE) for column in samples), strict=True):
            columns = map(torch.from_numpy, (one_hot_actions[rows], targets[rows], weights))
            train_step(to_pixels(stacks[rows + rows // _TRAJECTORY_LENGTH], dtype=self.dqn.dtype), *columns)
        self.dqn.update_averages_and_rate(self.step_count)

    def _save_state(self) -> None:
        arrays = {name: tensor.contiguous().numpy() for name, tensor in self.dqn.state_dict().items()}
        arrays |= self.replay.get_columns()
        for i, frames in enumerate(self.replay.frames):
            compressed = compress_frames(frames[: self.replay.step_count], level=1)
            arrays |= {f"frames.{i}.{name}": array for name, array in compressed.items()}
        metadata = {"identity": self.identity, "steps": str(self.replay.step_count), "curve": json.dumps(self.curve)}
        write_atomically(self._state_path, safetensors.numpy.save(arrays, metadata))

    def _load_state(self) -> None:
        with safetensors.safe_open(self._state_path, "np") as file:
            metadata = file.metadata()
            if metadata["identity"] != self.identity:
                raise StorageError(
                    f"{self.directory} contains a run of another game, seed or initialisation. Use another directory."
                )
            for name, tensor in self.dqn.state_dict().items():
                tensor.copy_(torch.tensor(file.get_tensor(name)))
            for name, column in self.replay.get_columns().items():
                column[:] = file.get_tensor(name)
            self.replay.step_count = int(metadata["steps"])
            for i, frames in enumerate(self.replay.frames):
                compressed = {name: file.get_tensor(f"frames.{i}.{name}") for name in ("bytes", "sizes", "shape")}
                frames[: self.replay.step_count] = decompress_frames(compressed)
        self.curve = [(step, episode_return) for step, episode_return in json.loads(metadata["curve"])]
