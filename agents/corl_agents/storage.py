"""The formats in which an agent stores a task's selected rows and replays them in later tasks."""

import warnings
from functools import partial
from typing import Annotated, Literal, Protocol

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from pydantic.dataclasses import dataclass

from corl_agents.learned import LearnedTask, map_in_chunks
from corl_agents.networks import Params
from corl_agents.options import STRICT
from corl_agents.policies import act, get_space_sizes, select_head
from corl_agents.replay import ReplayData, TransitionSampler
from corl_agents.transitions import Transitions, pack_columns
from corl_bench import Memory, Task
from corl_bench.core.budget import count_transition_bytes

_PAPER_BUFFER_ROWS = 1_000
_KMEANS_ROWS, _KMEANS_ITERATIONS = 10_000, 20
_NOISY_SAMPLES_PER_TASK, _MAX_NOISY_SAMPLES = 30_000, 120_000


class Storage(Protocol):
    """A format for the buffer of one task."""

    def get_capacity(self, task: Task) -> int:
        """Return the maximum number of rows that the selector may pass to `store_rows`."""

    def store_rows(self, learned: LearnedTask, rows: list[int]) -> Memory:
        """Return the task's buffer, given the selected row indices of `learned.data`."""

    def load_replay_data(self, buffers: Memory, task: Task, policy: Params, batch_size: int) -> ReplayData:
        """Return the data to replay during `task`.

        Args:
            buffers: Old task index -> the output of `store_rows`.
            task: The task about to be learned.
            policy: The policy at the start of `task`.
            batch_size: The batch size for `task` itself.
        """


@dataclass(frozen=True, config=STRICT)
class _RowLimitedStorage:
    buffer_rows: NonNegativeInt | None = None
    """Rows stored per task. None is the number of whole transitions that fit in the budget: 1,000 under "1k"."""

    def get_capacity(self, task: Task) -> int:
        if self.buffer_rows is not None:
            return self.buffer_rows
        if task.budget.is_unlimited:
            return _PAPER_BUFFER_ROWS
        return task.budget.per_task // count_transition_bytes(*get_space_sizes(task))


@dataclass(frozen=True, config=STRICT)
class StateActionStorage(_RowLimitedStorage):
    """Stores state-action pairs for the mechanism to replay."""

    stored_actions: Literal["policy", "logged"] = "policy"
    """Whether a state is stored with the learned policy's action or the dataset's."""

    def store_rows(self, learned: LearnedTask, rows: list[int]) -> Memory:
        observations, logged_actions = learned.transitions.observations[rows], learned.transitions.actions[rows]
        actions = learned.policy(observations) if self.stored_actions == "policy" else logged_actions
        return {"observations": observations, "actions": actions}

    def load_replay_data(self, buffers: Memory, task: Task, policy: Params, batch_size: int) -> ReplayData:
        return ReplayData(buffers)


@dataclass(frozen=True, config=STRICT)
class CentroidStorage:
    """Stores k-means centroids of the states, and replays noisy copies of them, labelled by the incoming policy."""

    states: Annotated[int, Field(gt=0, le=2_000)] = 50
    """Number of k-means centroids stored per task, as float16."""
    noise: NonNegativeFloat = 0.8
    """Each copy's Gaussian noise has a standard deviation from U(noise / 2, noise), in standardised units."""

    def get_capacity(self, task: Task) -> int:
        return _KMEANS_ROWS

    def store_rows(self, learned: LearnedTask, rows: list[int]) -> Memory:
        from scipy.cluster.vq import kmeans2

        states = learned.transitions.observations[rows].cpu().numpy()
        with warnings.catch_warnings(action="ignore"):  # The centroid of an empty cluster keeps its value.
            centroids, _ = kmeans2(states, states[: self.states], _KMEANS_ITERATIONS, minit="matrix")
        return {"observations": centroids.astype(np.float16)}

    def load_replay_data(self, buffers: Memory, task: Task, policy: Params, batch_size: int) -> ReplayData:
        rng, pairs = np.random.default_rng([task.seed, 1]), {}
        sample_count = min(_NOISY_SAMPLES_PER_TASK, _MAX_NOISY_SAMPLES // len(buffers))
        for old_task_index, buffer in buffers.items():
            centroids = rng.choice(buffer["observations"], sample_count)
            noise_scales = rng.uniform(self.noise / 2, self.noise, (sample_count, 1))
            states = (centroids + noise_scales * rng.standard_normal(centroids.shape)).astype(np.float32)
            actions = map_in_chunks(
                partial(act, select_head(policy, old_task_index)), torch.tensor(states, device=task.device)
            )
            pairs[old_task_index] = {"observations": states, "actions": actions.cpu().numpy()}
        return ReplayData(pairs, is_augmented=True)


@dataclass(frozen=True, config=STRICT)
class DatasetPairStorage:
    """Stores every state that the backbone trained on, with its logged action, for the mechanism to replay."""

    def get_capacity(self, task: Task) -> int:
        return 2**62

    def store_rows(self, learned: LearnedTask, rows: list[int]) -> Memory:
        return StateActionStorage(stored_actions="logged").store_rows(learned, rows)

    def load_replay_data(self, buffers: Memory, task: Task, policy: Params, batch_size: int) -> ReplayData:
        return ReplayData(buffers)


class _WholeTransitionMixin:
    def store_rows(self, learned: LearnedTask, rows: list[int]) -> Memory:
        columns = {name: column[rows] for name, column in learned.transitions._asdict().items()}
        return {**columns, "terminations": columns["terminations"].bool()}


def _load_transitions(buffers: Memory, device: str, batch_size: int, loss_weight: float) -> ReplayData:
    rows = {index: pack_columns(*(buffer[name] for name in Transitions._fields)) for index, buffer in buffers.items()}
    return ReplayData({}, [TransitionSampler(rows[index].to(device), batch_size, index, loss_weight) for index in rows])


@dataclass(frozen=True, config=STRICT)
class TransitionStorage(_RowLimitedStorage, _WholeTransitionMixin):
    """Stores transitions for the backbone's own losses. The old tasks share half a batch."""

    replay_weight: NonNegativeFloat = 1.0
    """Each old task's actor loss is weighted by this over the number of tasks so far, as in Eq. 4."""

    def load_replay_data(self, buffers: Memory, task: Task, policy: Params, batch_size: int) -> ReplayData:
        rows_per_task = max(batch_size // 2 // max(len(buffers), 1), 1)
        return _load_transitions(buffers, task.device, rows_per_task, self.replay_weight / (task.index + 1))


@dataclass(frozen=True, config=STRICT)
class DatasetStorage(_WholeTransitionMixin):
    """Stores every transition. Each old task has a full batch and the same loss weight as the current one."""

    def get_capacity(self, task: Task) -> int:
        return 2**62

    def load_replay_data(self, buffers: Memory, task: Task, policy: Params, batch_size: int) -> ReplayData:
        return _load_transitions(buffers, task.device, batch_size, 1.0)
