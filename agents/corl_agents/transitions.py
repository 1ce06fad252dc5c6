"""A dataset as tensors, with observations standardised and actions scaled to [-1, 1]."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from corl_agents.policies import get_action_scale, get_space_sizes
from corl_bench import Dataset, Memory, Task
from corl_bench.utils.arrays import Array


class Transitions(NamedTuple):
    """A batch of transitions, with one tensor per column."""

    observations: Tensor
    actions: Tensor
    rewards: Tensor
    next_observations: Tensor
    terminations: Tensor


class TransitionTensors:
    """A dataset as one matrix with a row per transition, so that sampling a batch is one gather.

    Observations are standardised by the `mean` and `std` in `normalizer`, which default to those of `data`.
    """

    def __init__(self, task: Task, data: Dataset, normalizer: Memory | None = None) -> None:
        observation_size, action_size = get_space_sizes(task)
        self.column_sizes = (observation_size, action_size, 1, observation_size, 1)
        self.normalizer: Memory = normalizer or {
            "mean": data.observations.mean(0, dtype=np.float64).astype(np.float32),
            "std": data.observations.std(0, dtype=np.float64).astype(np.float32) + 1e-3,
        }
        self._task = task
        self.rows = self.pack_dataset(data)
        self.transitions = unpack_transitions(self.rows, self.column_sizes)

    def pack_dataset(self, data: Dataset) -> Tensor:
        """Return any `data` of this task as a matrix with the layout and scaling of `rows`."""
        mean, std = self.normalizer["mean"], self.normalizer["std"]
        center, half_width = get_action_scale(self._task)
        observations, next_observations = (data.observations - mean) / std, (data.next_observations - mean) / std
        columns = observations, (data.actions - center) / half_width, data.rewards, next_observations, data.terminations
        return pack_columns(*columns).to(self._task.device)


def pack_columns(*columns: Array) -> Tensor:
    """Concatenate `columns` of equal length into one float32 matrix."""
    return torch.from_numpy(np.hstack([column.reshape(len(column), -1) for column in columns], dtype=np.float32))


def unpack_transitions(rows: Tensor, column_sizes: tuple[int, ...]) -> Transitions:
    """Split the last axis of `rows` into views whose widths are `column_sizes`."""
    observations, actions, rewards, next_observations, terminations = torch.split(rows, list(column_sizes), dim=-1)
    return Transitions(observations, actions, rewards[..., 0], next_observations, terminations[..., 0])


def sample_rows(rows: Tensor, row_count: int, rng: torch.Generator, block_shape: tuple[int, ...] = ()) -> Tensor:
    """Return `row_count` of `rows`, sampled uniformly with replacement, with the leading axes `block_shape`."""
    indices = torch.randint(len(rows), (math.prod(block_shape) * row_count,), generator=rng, device=rng.device)
    sample = rows.index_select(0, indices)
    return sample.view(*block_shape, row_count, *rows.shape[1:]) if block_shape else sample


def select_top_episode_rows(data: Dataset, episode_scores: Array, row_limit: int) -> Array:
    """Return the row indices of the highest-scoring episodes, best first, truncated to `row_limit`."""
    bounds = data.episode_bounds[np.argsort(-episode_scores, kind="stable")]
    episode_count = np.searchsorted(np.cumsum(bounds[:, 1] - bounds[:, 0]), row_limit) + 1
    return np.concatenate([np.arange(start, stop) for start, stop in bounds[:episode_count]])[:row_limit]


def filter_top_episodes(data: Dataset, row_fraction: float, return_margin: float | None = None) -> Dataset:
    """Return the episodes with the highest returns, truncated to `row_fraction` of the rows of `data`.

    With `return_margin`, an episode is also excluded if its return is below the best by more than that fraction.
    """
    returns, row_limit = data.episode_returns, max(round(row_fraction * len(data)), 1)
    if return_margin is not None:
        is_included = returns >= returns.max() - return_margin * abs(returns.max())
        row_limit = min(row_limit, int(np.diff(data.episode_bounds[is_included]).sum()))
    batch = data[select_top_episode_rows(data, returns, row_limit)]
    batch.truncations[-1] = not batch.terminations[-1]
    return Dataset(*batch)
