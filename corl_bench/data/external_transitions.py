"""Reads and validates the transitions of a Minari dataset that another tool wrote."""

import math
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from corl_bench.core.dataset import Dataset
from corl_bench.core.frames import IndexedFrames
from corl_bench.envs.observations import ObservationConverter, convert_space, convert_values
from corl_bench.errors import DatasetError
from corl_bench.utils.arrays import Array

_MIN_IMAGE_SIZE = 32 * 32
_REWARD_SPACE, _FLAG_SPACE = Box(-np.inf, np.inf, ()), Box(0, 1, (), np.uint8)


def has_images(space: Space[Any]) -> bool:
    """Return whether the observations of the array space `space` are images, or as large as one."""
    shape = space.shape or ()
    return math.prod(shape) >= _MIN_IMAGE_SIZE or (len(shape) > 1 and space.dtype == np.uint8)


def read_transitions(dataset_id: str, dataset: Any, observation_space: Space[Any], action_space: Space[Any]) -> Dataset:
    """Return the transitions of the `MinariDataset` `dataset`, with its observations converted for an agent.

    Raises:
        DatasetError: An episode does not fit the spaces or is incomplete, or the metadata has another step count.
    """
    space, converter = convert_space(observation_space), ObservationConverter(observation_space)
    row_count, expected_count, columns = 0, dataset.total_steps, []
    # Row i is the observation of transition i. The final observation of each episode follows those.
    states = np.empty((expected_count + len(dataset), *(space.shape or ())), space.dtype)
    for index, episode in enumerate(dataset.iterate_episodes()):
        try:
            observations, *episode_columns = _convert_episode(episode, converter, action_space)
        except ValueError as error:
            raise DatasetError(f"Episode {episode.id} of {dataset_id} has {error}.") from None
        start_row, row_count = row_count, row_count + len(observations) - 1
        if row_count <= expected_count:
            states[start_row:row_count], states[expected_count + index] = observations[:-1], observations[-1]
        columns.append(episode_columns)
    if not row_count or row_count != expected_count:
        raise DatasetError(f"{dataset_id} has {row_count} steps; its metadata says {expected_count}. Is it truncated?")
    actions, rewards, terminations, truncations = (np.concatenate(column) for column in zip(*columns, strict=True))
    next_indices = np.arange(1, row_count + 1)
    next_indices[terminations | truncations] = np.arange(row_count, len(states))
    next_observations: Any = IndexedFrames(states, next_indices) if has_images(space) else states[next_indices]
    return Dataset(states[:row_count], actions, rewards, next_observations, terminations, truncations)


def _convert_episode(episode: Any, converter: ObservationConverter, action_space: Space[Any]) -> tuple[Array, ...]:
    step_count = len(episode.rewards)
    observations = converter.convert(episode.observations, (step_count + 1,))
    actions = convert_values("actions", episode.actions, action_space, (step_count,))
    rewards = convert_values("rewards", episode.rewards, _REWARD_SPACE, (step_count,))
    terminations = convert_values("terminations", episode.terminations, _FLAG_SPACE, (step_count,)).astype(bool)
    truncations = convert_values("truncations", episode.truncations, _FLAG_SPACE, (step_count,)).astype(bool)
    end_indices = np.flatnonzero(terminations | truncations).tolist()
    if end_indices != [step_count - 1]:
        raise ValueError(f"end flags at steps {end_indices[:5]}, but must end only at its last step ({step_count - 1})")
    return observations, actions, rewards, terminations, truncations & ~terminations
