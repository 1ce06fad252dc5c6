"""The sources of the M, M-R and E datasets of the MuJoCo tasks."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

import numpy as np

from corl_bench import DatasetError, Policy, TaskSpec
from corl_bench.data import store
from corl_bench.utils.files import acquire_lock
from corl_datasets.cards import CARD_FILE, Card
from corl_datasets.mujoco.policy import GaussianPolicy
from corl_datasets.rollout_source import RolloutSource
from corl_datasets.threads import limit_to_one_thread


class SacSource(RolloutSource):
    """Rolls out SAC actors, which sample their actions."""

    algorithm, expert_key, num_envs = "SAC", "expert_mean_action", 100
    mixtures: ClassVar = {"M": ("medium",), "M-R": ("medium", "random"), "E": ("expert",)}

    def load_policy(self, task: TaskSpec, policy_name: str, rng: np.random.Generator) -> Policy:
        """Load the `medium` or `expert` actor of `task`, which samples with `rng`."""
        return GaussianPolicy.load(self.policy_directory / task.name / f"{policy_name}.safetensors", rng)


class CustomSacSource(SacSource):
    """The source of a user-defined task. The first build trains its policies, and each dataset stores their card.

    Args:
        updates: Maximum number of SAC updates.
        rows: Number of transitions per dataset.
    """

    def __init__(self, updates: int, rows: int) -> None:
        super().__init__(store.get_policy_directory(), rows)
        self.max_updates = updates

    def load_card(self, task: TaskSpec) -> Card:
        """Read the card in the dataset of `task`, or else its policy directory, or else raise `DatasetError`."""
        for directory in (store.get_dataset_directory(task.dataset_id), self.policy_directory / task.name):
            if (directory / CARD_FILE).exists():
                return Card.load(directory)
        raise DatasetError(
            f"The task {task.name} has no data yet. Train its policies and build its dataset with "
            "`corl-bench datasets build FILE.toml`, or with `task.prepare()` for each task of the sequence."
        )

    def write_dataset(self, task: TaskSpec, directory: Path, progress: Callable[[int, int], None]) -> None:
        """Train the policies of `task` unless they exist, then build as `RolloutSource.write_dataset` does."""
        self.policy_directory.mkdir(parents=True, exist_ok=True)
        with acquire_lock(self.policy_directory / f"{task.name}.lock"):  # All qualities share one training run.
            if not (self.policy_directory / task.name / CARD_FILE).exists():
                self._train_policies(task, progress)
        Card.load(self.policy_directory / task.name).save(directory)
        super().write_dataset(task, directory, progress)

    def _train_policies(self, task: TaskSpec, progress: Callable[[int, int], None]) -> None:
        from corl_datasets.mujoco.checkpoint_selection import export_best_checkpoints
        from corl_datasets.mujoco.training import SacTrainer

        with limit_to_one_thread():
            trainer = SacTrainer(task.env_id, task.env_kwargs, self.policy_directory / "training" / task.name, seed=0)
            trainer.train(self.max_updates, lambda update_count: progress(update_count, self.max_updates))
            export_best_checkpoints(task, trainer, self.policy_directory / task.name)
        shutil.rmtree(trainer.directory)
