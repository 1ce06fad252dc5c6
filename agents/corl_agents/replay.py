"""Batch samplers for the current task's transitions and for the data replayed from old tasks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from corl_agents.guards import Replay
from corl_agents.policies import get_space_sizes
from corl_agents.transitions import pack_columns, sample_rows
from corl_bench import Memory, Task


class TransitionSampler(NamedTuple):
    """Samples one task's transitions for the backbone's losses. Each sampler has a learner of its own."""

    rows: Tensor
    batch_size: int
    old_task_index: int | None = None
    """The task whose head these transitions train. None is the current task."""
    loss_weight: float = 1.0
    unfiltered_rows: Tensor | None = None
    """The whole dataset, if `rows` holds only its top episodes."""

    def sample_batches(self, rng: torch.Generator, block_shape: tuple[int, ...] = ()) -> Tensor:
        """Return two concatenated batches. The critics are trained on both, and the actor on the second."""
        if self.unfiltered_rows is None:
            return sample_rows(self.rows, 2 * self.batch_size, rng, block_shape)
        # Without low-return episodes, the critics do not learn the cost of a fall, nor the actor how to recover.
        unfiltered_sample = sample_rows(self.unfiltered_rows, self.batch_size + self.batch_size // 4, rng, block_shape)
        top_sample = sample_rows(self.rows, self.batch_size - self.batch_size // 4, rng, block_shape)
        return torch.cat([unfiltered_sample, top_sample], dim=-2)


class ReplayData(NamedTuple):
    """The old tasks' data, in the form in which it is replayed."""

    pairs: Memory
    """Task index -> `observations` and `actions` for the mechanism to replay."""
    transition_samplers: Sequence[TransitionSampler] = ()
    is_augmented: bool = False
    """Whether the observations in `pairs` already have noise."""


class ReplaySampler:
    """Samples `ReplayData.pairs` in batches of one fixed shape, even if there are no pairs.

    With `equal_task_weights`, each old task's loss weighs as much as the current task's, instead of Eq. 4's 1 / n.
    """

    def __init__(self, pairs: Memory, task: Task, *, equal_task_weights: bool = False) -> None:
        self.one_hot_rows = torch.eye(max(task.num_tasks - 1, 1), device=task.device)
        self.column_sizes = [*get_space_sizes(task), len(self.one_hot_rows)]
        blocks = [
            pack_columns(buffer["observations"], buffer["actions"], np.full(len(buffer["actions"]), task_index))
            for task_index, buffer in pairs.items()
        ]
        self.rows = (torch.cat(blocks) if blocks else torch.zeros(1, sum(self.column_sizes[:2]) + 1)).to(task.device)
        loss_scale = task.index / (1 if equal_task_weights else task.index + 1)
        self.loss_scale = torch.tensor(loss_scale if blocks else 0.0, device=task.device)

    def sample_batch(self, batch_size: int, rng: torch.Generator, block_shape: tuple[int, ...] = ()) -> Tensor:
        """Return `batch_size` rows of (observation, action, one-hot task index)."""
        rows = sample_rows(self.rows, batch_size, rng, block_shape)
        # One-hot encoding every stored row would take memory quadratic in the number of tasks.
        return torch.cat([rows[..., :-1], torch.embedding(self.one_hot_rows, rows[..., -1].long())], dim=-1)

    def unpack_batch(self, rows: Tensor) -> Replay:
        """Split the output of `sample_batch` into its columns."""
        observations, actions, task_one_hot = torch.split(rows, self.column_sizes, dim=1)
        return Replay(observations, actions, task_one_hot, self.loss_scale)
