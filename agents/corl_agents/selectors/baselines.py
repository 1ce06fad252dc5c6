"""The OER paper's baseline selectors (Section 6.1). Each returns at most `capacity` row indices of `learned.data`."""

import numpy as np
import torch
from pydantic import PositiveFloat
from pydantic.dataclasses import dataclass
from torch import Tensor

from corl_agents.learned import LearnedTask, map_in_chunks
from corl_agents.options import STRICT
from corl_agents.transitions import Transitions, select_top_episode_rows
from corl_bench.utils.arrays import Array

_COVERAGE_SAMPLE_ROWS = 2_048


def select_randomly(learned: LearnedTask, capacity: int) -> Array:
    """Return rows sampled uniformly without replacement."""
    return learned.rng.permutation(len(learned.data))[:capacity]


def select_by_return(learned: LearnedTask, capacity: int) -> Array:
    """Return the rows of the episodes with the highest returns (the paper's "Reward")."""
    return select_top_episode_rows(learned.data, learned.data.episode_returns, capacity)


def select_by_surprise(learned: LearnedTask, capacity: int) -> Array:
    """Return the rows of the episodes with the largest mean squared TD error."""
    errors = map_in_chunks(lambda *columns: learned.compute_td_errors(Transitions(*columns)), *learned.transitions)
    return _select_by_mean_score(learned, errors.square(), capacity)


def select_by_match(learned: LearnedTask, capacity: int) -> Array:
    """Return the rows of the episodes whose actions are nearest the learned policy's."""
    transitions = learned.transitions
    errors = (map_in_chunks(learned.policy, transitions.observations) - transitions.actions).square().sum(1)
    return _select_by_mean_score(learned, -errors, capacity)


def select_by_model(learned: LearnedTask, capacity: int) -> Array:
    """Return the rows of the episodes that the dynamics model predicts best."""
    (observations, actions, _, next_observations, _), model = learned.transitions, learned.dynamics
    predicted = map_in_chunks(lambda *pair: model.predict(*pair).mean(0), observations, actions)
    return _select_by_mean_score(learned, -(predicted - next_observations).square().sum(1), capacity)


def _select_by_mean_score(learned: LearnedTask, row_scores: Tensor, capacity: int) -> Array:
    starts, stops = learned.data.episode_bounds.T
    episode_scores = np.add.reduceat(row_scores.double().cpu().numpy(), starts) / (stops - starts)
    return select_top_episode_rows(learned.data, episode_scores, capacity)


@dataclass(frozen=True, config=STRICT)
class Coverage:
    """Selects the states with the fewest neighbours in a sample of 2,048, so its time is linear in the rows."""

    radius: PositiveFloat | None = None
    """The neighbourhood radius, in standardised units. None is the median distance between two states."""

    def __call__(self, learned: LearnedTask, capacity: int) -> Array:
        states = learned.transitions.observations
        sample = states[select_randomly(learned, _COVERAGE_SAMPLE_ROWS).tolist()]
        radius = self.radius or float(torch.pdist(sample).median())

        def measure_density(chunk: Tensor) -> Tensor:
            distances = torch.cdist(chunk, sample)
            return torch.stack([(distances < radius).sum(1), -distances.mean(1)], dim=1)

        neighbor_counts, negative_distances = map_in_chunks(measure_density, states).cpu().numpy().T
        return np.lexsort((negative_distances, neighbor_counts))[:capacity]  # Ties go to the larger mean distance.
