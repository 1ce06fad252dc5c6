"""The source of the M and M-R datasets of the Atari games."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from corl_bench import DatasetError, Policy, TaskSpec
from corl_bench.data.episodes import Episodes
from corl_bench.utils.arrays import Array
from corl_bench.utils.formatting import format_bytes
from corl_datasets.reference_policies import count_actions
from corl_datasets.rollout_source import RolloutSource

TEACHER_FILE = "teacher.safetensors"
_DISK_BYTES_PER_ROW = 1_500


class TeacherSource(RolloutSource):
    """Rolls out a DQN teacher with the same epsilon as evaluation. PyTorch is imported only to build a dataset."""

    algorithm, expert_key, num_envs = "Dueling DQN", "teacher", 4
    mixtures: ClassVar = {"M": ("teacher",), "M-R": ("teacher", "random")}

    def _load_weights(self, task: TaskSpec) -> dict[str, Array]:
        from corl_datasets.atari.teacher import load_weights

        return load_weights(self.policy_directory / task.name / TEACHER_FILE, count_actions(task))

    def load_policy(self, task: TaskSpec, policy_name: str, rng: np.random.Generator) -> Policy:
        """Load the greedy teacher of `task`, or raise `DatasetError` if its weights are invalid."""
        from corl_datasets.atari.teacher import TeacherPolicy

        return TeacherPolicy(self._load_weights(task))

    def add_teacher_outputs(self, task: TaskSpec, episodes: Episodes) -> Episodes:
        """Return `episodes` with the weights of the teacher of `task`, and its Q-values for every state."""
        from corl_agents.atari.dueling import load_network, predict_q_values

        weights = self._load_weights(task)
        q_values = [predict_q_values(load_network(weights), episode.observations) for episode in episodes]
        return replace(episodes, teacher_q=np.concatenate(q_values), teacher_weights=weights)

    def write_dataset(self, task: TaskSpec, directory: Path, progress: Callable[[int, int], None]) -> None:
        """Build the dataset as `RolloutSource.write_dataset` does, or raise `DatasetError` if the disk is too full."""
        required_bytes, free_bytes = self.row_count * _DISK_BYTES_PER_ROW, shutil.disk_usage(directory).free
        if free_bytes < required_bytes:
            raise DatasetError(
                f"Building {task.dataset_id} needs up to {format_bytes(required_bytes)}, but {directory.parent} has "
                f"{format_bytes(free_bytes)} free. Set MINARI_DATASETS_PATH to another directory."
            )
        super().write_dataset(task, directory, progress)
