"""Trains SAC online on one task, saving a checkpoint of the actor every `CHECKPOINT_INTERVAL` updates."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import safetensors.torch
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from corl_agents.compilation.step import CompiledStep, should_compile
from corl_bench.errors import StorageError
from corl_bench.utils.files import write_atomically
from corl_datasets.curves import Curve, compute_mean_return
from corl_datasets.mujoco.families import TASK_FAMILIES
from corl_datasets.mujoco.family_env import FamilyEnv
from corl_datasets.mujoco.policy import GaussianPolicy
from corl_datasets.mujoco.sac import SAC

MAX_UPDATES = 200_000
CHECKPOINT_INTERVAL = 1_000
SEGMENT_UPDATES = 10_000
"""Updates between saves of the trainer state. Each segment reseeds, so a resumed run equals an uninterrupted one."""
PLATEAU_WINDOW, PLATEAU_THRESHOLD = 25_000, 0.015
_NUM_ENVS, _UPDATES_PER_STEP, _BATCH_SIZE, _WARM_UP_STEPS = 16, 8, 256, 400


def has_plateaued(curve: Curve, update_count: int) -> bool:
    """Return whether `curve` has stopped improving after `update_count` updates.

    It has when the mean return of the last `PLATEAU_WINDOW` updates exceeds that of the previous window by less than
    `PLATEAU_THRESHOLD` of the total improvement over the random warm-up episodes.
    """
    if update_count < 3 * PLATEAU_WINDOW:
        return False
    latest = compute_mean_return(curve, update_count - PLATEAU_WINDOW, update_count + 1)
    previous = compute_mean_return(curve, update_count - 2 * PLATEAU_WINDOW, update_count - PLATEAU_WINDOW)
    return latest - previous < PLATEAU_THRESHOLD * (latest - compute_mean_return(curve, 0, 1))


class SacTrainer:
    """A resumable SAC training run.

    Args:
        env_id: The Gymnasium id of the env.
        env_kwargs: Keyword arguments of the env. None trains one policy on all tasks of the env's family.
        directory: The directory for the checkpoints and the trainer state. An existing state is resumed.
        seed: Seeds the networks, the envs and the sampling.

    Raises:
        StorageError: `directory` contains a run with a different env or seed.
    """

    def __init__(self, env_id: str, env_kwargs: dict[str, Any] | None, directory: Path, seed: int) -> None:
        self.directory, self.seed, self._state_path = directory, seed, directory / "trainer.safetensors"
        self.identity = json.dumps([env_id, env_kwargs, seed])
        self.stops_at_plateau = env_kwargs is not None  # Across tasks, the returns vary too much to detect one.
        self.env: VectorEnv[Any, Any, Any]
        if env_kwargs is None:
            family = TASK_FAMILIES[env_id]
            self.env = SyncVectorEnv([partial(FamilyEnv, family)] * _NUM_ENVS, autoreset_mode=AutoresetMode.DISABLED)
        else:
            self.env = gymnasium.make_vec(env_id, _NUM_ENVS, autoreset_mode=AutoresetMode.DISABLED, **env_kwargs)
        self.action_size = gymnasium.spaces.flatdim(self.env.single_action_space)
        observation_size = gymnasium.spaces.flatdim(self.env.single_observation_space)
        self.sac = SAC(observation_size, self.action_size, torch.Generator().manual_seed(seed))
        self.replay = torch.zeros(0, sum(self.sac.column_sizes))
        self.row_count = self.update_count = 0
        self.curve: Curve = []
        if self._state_path.exists():
            self._load_state()

    def get_checkpoint_path(self, update_count: int) -> Path:
        """Return the path of the actor that was saved after `update_count` updates."""
        return self.directory / f"actor-{update_count:07d}.safetensors"

    def train(self, max_updates: int = MAX_UPDATES, progress: Callable[[int], None] = lambda count: None) -> None:
        """Train until the curve plateaus or `max_updates` is reached. Checkpoints call `progress(update_count)`."""
        capacity = (_WARM_UP_STEPS + max_updates // _UPDATES_PER_STEP + 1) * _NUM_ENVS
        padding = torch.zeros(max(capacity - len(self.replay), 0), self.replay.shape[1])
        self.replay = torch.cat([self.replay, padding])
        while self.update_count < max_updates:
            if self.stops_at_plateau and has_plateaued(self.curve, self.update_count):
                return
            # One per segment: its first call rounds differently, and must occur at the same update after a resume.
            train_step = CompiledStep(self.sac.train_step, compile=should_compile(None, max_updates), traceable=True)
            self._train_segment(train_step, min(self.update_count + SEGMENT_UPDATES, max_updates), progress)
            self._save_state()

    def _train_segment(self, train_step: CompiledStep, last_update: int, progress: Callable[[int], None]) -> None:
        rng = np.random.default_rng([self.seed, self.update_count])
        noise_rng = torch.Generator().manual_seed(int(rng.integers(2**62)))
        # The arrays share the actor's storage, so the policy reflects every update.
        policy = GaussianPolicy({name: value.numpy() for name, value in self.sac.actor.params.items()}, rng)
        observations, _ = self.env.reset(seed=int(rng.integers(2**62)))
        replay, returns, batch_count = self.replay.numpy(), np.zeros(_NUM_ENVS), _UPDATES_PER_STEP // 2
        while self.update_count < last_update:
            is_warm_up = self.row_count < _WARM_UP_STEPS * _NUM_ENVS
            actions = rng.uniform(-1, 1, (_NUM_ENVS, self.action_size)) if is_warm_up else policy(observations)
            next_observations, rewards, terminated, truncated, _ = self.env.step(actions)
            transitions = np.column_stack([observations, actions, rewards, next_observations, terminated])
            replay[self.row_count : self.row_count + _NUM_ENVS] = transitions
            self.row_count += _NUM_ENVS
            observations, returns, done = next_observations, returns + rewards, terminated | truncated
            if done.any():
                self.curve += [(self.update_count, float(value)) for value in returns[done]]
                returns[done] = 0
                observations, _ = self.env.reset(options={"reset_mask": done})
            if is_warm_up:
                continue
            rows = torch.randint(self.row_count, (batch_count, 2, _BATCH_SIZE), generator=noise_rng)
            noise = torch.randn(batch_count, 3, _BATCH_SIZE, self.action_size, generator=noise_rng)
            for batch in zip(rows, noise, strict=True):
                train_step(self.replay, *batch)
            self.update_count += _UPDATES_PER_STEP
            if self.update_count % CHECKPOINT_INTERVAL == 0:
                actor_bytes = safetensors.torch.save(self.sac.actor.params)
                write_atomically(self.get_checkpoint_path(self.update_count), actor_bytes)
                progress(self.update_count)

    def _save_state(self) -> None:
        tensors = {**self.sac.state_dict(), "replay": self.replay[: self.row_count]}
        metadata = {"identity": self.identity, "updates": str(self.update_count), "curve": json.dumps(self.curve)}
        write_atomically(self._state_path, safetensors.torch.save(tensors, metadata))

    def _load_state(self) -> None:
        with safetensors.safe_open(self._state_path, "pt") as file:
            metadata = file.metadata()
            if metadata["identity"] != self.identity:
                raise StorageError(f"{self.directory} contains a run of another task or seed. Use another directory.")
            for name, tensor in self.sac.state_dict().items():
                tensor.copy_(file.get_tensor(name))
            self.replay = file.get_tensor("replay")
        self.row_count, self.update_count = len(self.replay), int(metadata["updates"])
        self.curve = [(step, episode_return) for step, episode_return in json.loads(metadata["curve"])]
