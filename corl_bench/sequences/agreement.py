"""Detects that an external dataset was not collected in the env of its task."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from corl_bench.core.dataset import Dataset
from corl_bench.envs.adapter import ExternalEnv
from corl_bench.envs.observations import convert_space, is_supported, list_leaf_spaces
from corl_bench.utils.arrays import Array

_REPLAYED_EPISODE_COUNT, _SALT_COUNT = 5, 8
_REPLAY_TOLERANCE = 1e-2
"""Relative and absolute. It admits the differences between simulator versions in the first step of an episode."""
_BOUND_TOLERANCE, _UNBOUNDED = 1e-4, 1e30
_MAX_LISTED_VALUES = 6


def match_observation_space(stored_space: Space[Any], env_space: Space[Any]) -> Space[Any] | None:
    """Return the space by which stored observations convert to the env's, or None if their layouts differ.

    That is `env_space`, whose order of keys decides, or `stored_space` if only the env flattens its observations.
    """
    if has_same_layout(stored_space, env_space):
        return env_space
    is_composite = isinstance(stored_space, spaces.Dict | spaces.Tuple) and is_supported(stored_space)
    if is_composite and isinstance(env_space, spaces.Box):
        flat_space, expected = convert_space(stored_space), convert_space(env_space)
        if (flat_space.shape, flat_space.dtype) == (expected.shape, expected.dtype):
            return stored_space
    return None


def has_same_layout(first_space: Space[Any], second_space: Space[Any]) -> bool:
    """Return whether two spaces are equal, except for the bounds and the precision of a Box and the order of keys."""

    def describe_leaves(space: Space[Any]) -> dict[object, object]:
        return {
            path: (leaf.shape, leaf.low.dtype.kind == "f") if isinstance(leaf, spaces.Box) else leaf
            for path, leaf in list_leaf_spaces(space).items()
        }

    return describe_leaves(first_space) == describe_leaves(second_space)


def have_conflicting_bounds(first_space: Space[Any], second_space: Space[Any]) -> bool:
    """Return whether two spaces of one layout state different finite bounds for an element."""
    second_leaves = list_leaf_spaces(second_space)
    for path, first in list_leaf_spaces(first_space).items():
        if isinstance(first, spaces.Box) and isinstance(second := second_leaves.get(path), spaces.Box):
            bounds = np.array([[first.low, first.high], [second.low, second.high]], dtype=np.float64)
            first_bounds, second_bounds = bounds[:, (abs(bounds) < _UNBOUNDED).all(axis=0)]
            if not np.allclose(first_bounds, second_bounds, _BOUND_TOLERANCE, _BOUND_TOLERANCE):
                return True
    return False


def find_value_outside(values: Array, space: Space[Any]) -> float | None:
    """Return an element of the rows `values` that is outside the bounds of `space`, if that is a Box."""
    if isinstance(space, spaces.Box):
        for extremes in map(np.asarray, (values.min(axis=0), values.max(axis=0))):
            is_outside = ~np.isclose(extremes, extremes.clip(space.low, space.high), _BOUND_TOLERANCE, _BOUND_TOLERANCE)
            if is_outside.any():
                return float(extremes[is_outside][0])
    return None


def read_reset_seeds(dataset: Any) -> dict[int, int]:
    """Return episode index -> reset seed, for the first episodes of a `MinariDataset` that a seed alone started."""
    seeds = {}
    with suppress(ValueError):  # Older writers stored a missing seed as text.
        indices = range(min(len(dataset), _REPLAYED_EPISODE_COUNT))
        for index, metadata in enumerate(dataset.storage.get_episode_metadata(indices)):
            if metadata.get("seed") is not None and not metadata.get("options"):
                seeds[index] = int(metadata["seed"])
    return seeds


def replay_first_steps(env: ExternalEnv, data: Dataset, seeds: dict[int, int]) -> tuple[bool, str | None]:
    """Replay the first step of the episodes in `seeds`.

    An episode is inconclusive if it starts in another state, as when the collector set the state, or if the step
    depends on randomness that the seed did not determine during collection.

    Returns:
        Whether most conclusive episodes agree with `env`; and if most disagree, a description of one.
    """
    agreement_count, differences = 0, []
    for index, seed in seeds.items():
        batch = data[int(data.episode_bounds[index, 0])]
        replays = _replay_with_each_salt(env, seed, batch.actions)
        start, observation, reward = replay = next(replays)
        if not _is_close(start, batch.observations):
            continue
        if _is_close(observation, batch.next_observations) and _is_close(reward, batch.rewards):
            agreement_count += 1
        elif all(all(map(_is_close, replay, other_replay, strict=True)) for other_replay in replays):
            name, stored, actual = "reward", batch.rewards, np.asarray(reward)
            if _is_close(reward, batch.rewards):
                name, stored, actual = "next observation", batch.next_observations, observation
            differences.append(
                f"the first step of episode {index} has the {name} {_format_values(stored, actual)} in the data, "
                f"and {_format_values(actual, stored)} in the env"
            )
    return agreement_count > len(differences), differences[0] if len(differences) > agreement_count else None


def _replay_with_each_salt(env: ExternalEnv, seed: int, action: Array) -> Iterator[tuple[Array, Array, float]]:
    for salt in range(_SALT_COUNT):
        env.set_wrapper_attr("reseeding_salt", salt)
        yield env.reset(seed=seed)[0], *env.step(action.astype(env.action_space.dtype))[:2]


def _is_close(actual: Any, expected: Any) -> bool:
    return np.allclose(actual, expected, _REPLAY_TOLERANCE, _REPLAY_TOLERANCE)


def _format_values(values: Any, other_values: Any) -> str:
    """Format the first elements of `values` that differ from `other_values`, with their indices."""
    if not np.ndim(values):
        return f"{values:.4g}"
    indices = np.flatnonzero(~np.isclose(values, other_values, _REPLAY_TOLERANCE / 2, _REPLAY_TOLERANCE / 2))
    return ", ".join(f"[{index}]={np.ravel(values)[index]:.4g}" for index in indices[:_MAX_LISTED_VALUES])
