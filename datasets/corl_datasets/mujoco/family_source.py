"""The sources of the datasets that a family's task-conditioned policy generates."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from corl_bench import Policy, TaskSpec
from corl_bench.data import store
from corl_bench.utils.seeds import derive_seed
from corl_bench.workers.job import ProgressCallback
from corl_datasets.cards import CARD_FILE, Card, evaluate_returns
from corl_datasets.mujoco.families import TASK_FAMILIES
from corl_datasets.mujoco.policy import GaussianPolicy
from corl_datasets.reference_policies import make_uniform_policy, make_zero_policy
from corl_datasets.rollout_source import RolloutSource, run_build_job

POLICY_FILE = "policy.safetensors"
_REFERENCE_EPISODES = 30


def load_family_policy(path: Path, task: TaskSpec, rng: np.random.Generator | None = None) -> Policy:
    """Return the task-conditioned actor in `path` as a policy for `task`. Without `rng`, it takes its mean action."""
    actor, family = GaussianPolicy.load(path, rng), TASK_FAMILIES[task.env_id].from_env_kwargs(task.env_kwargs)
    return lambda observations: family.decode_actions(actor(family.encode_observations(observations)))


class FamilySource(RolloutSource):
    """Rolls out the policy of the task's family. Sampling, it is the medium policy, and its mean action the expert."""

    algorithm, expert_key, num_envs = "Task-conditioned SAC", "expert_mean_action", 10
    mixtures: ClassVar = {"M": ("medium",), "M-R": ("medium", "random")}

    def load_policy(self, task: TaskSpec, policy_name: str, rng: np.random.Generator | None) -> Policy:
        """Load the family's policy for `task`, which samples with `rng`."""
        return load_family_policy(self.policy_directory / TASK_FAMILIES[task.env_id].name / POLICY_FILE, task, rng)

    def get_card_directory(self, task: TaskSpec) -> Path:
        """Return the directory of the card of `task`."""
        return self.policy_directory / TASK_FAMILIES[task.env_id].name / "tasks" / task.name

    def load_card(self, task: TaskSpec) -> Card:
        """Read the card of `task`, or raise `DatasetError` if it is missing or invalid."""
        return Card.load(self.get_card_directory(task))

    def write_card(self, task: TaskSpec) -> None:
        """Evaluate the reference policies on `task`, and write its card."""
        card = run_build_job(_CardJob(self, task))
        with store.wrap_write_errors(task.dataset_id):
            card.save(self.get_card_directory(task))


class CustomFamilySource(FamilySource):
    """The source of a user-defined task of a family. Its card is made on first use, and its datasets store a copy."""

    def get_card_directory(self, task: TaskSpec) -> Path:
        dataset_directory = store.get_dataset_directory(task.dataset_id)
        return dataset_directory if dataset_directory.exists() else store.get_policy_directory() / task.name

    def load_card(self, task: TaskSpec) -> Card:
        if not store.is_built(task.dataset_id) and not (self.get_card_directory(task) / CARD_FILE).exists():
            self.write_card(task)
        return super().load_card(task)

    def write_dataset(self, task: TaskSpec, directory: Path, progress: Callable[[int, int], None]) -> None:
        self.load_card(task).save(directory)
        super().write_dataset(task, directory, progress)


@dataclass(frozen=True)
class _CardJob:
    source: FamilySource
    task: TaskSpec

    @property
    def activity(self) -> str:
        return f"evaluating the reference policies of {self.task.name}"

    def __call__(self, progress: ProgressCallback) -> Card:
        task, rng = self.task, np.random.default_rng(derive_seed(self.task.name, "reference"))
        policies = {
            "random": make_uniform_policy(task, rng),
            "do_nothing": make_zero_policy(task),
            "medium": self.source.load_policy(task, "medium", rng),
            "expert_mean_action": self.source.load_policy(task, "expert", None),
        }
        returns = {name: evaluate_returns(task, policies[name], "reference", _REFERENCE_EPISODES) for name in policies}
        return Card(returns=returns)
