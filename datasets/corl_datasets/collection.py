"""Rolls a policy out into complete episodes."""

from collections.abc import Iterator
from contextlib import closing
from itertools import count

import numpy as np

from corl_bench import Policy, TaskSpec
from corl_bench.data.episodes import Episode
from corl_bench.envs.rollout import run_episodes
from corl_bench.utils.arrays import Array
from corl_bench.utils.seeds import derive_seed


def generate_episodes(task: TaskSpec, policy: Policy, seed_label: str, num_envs: int) -> Iterator[Episode]:
    """Yield episodes of `policy` on `task` indefinitely, `num_envs` at a time. Each `seed_label` has its own seeds."""
    with closing(task.make_vector_env(num_envs)) as env:
        for first_index in count(step=num_envs):
            seeds = [derive_seed(seed_label, first_index + i) for i in range(num_envs)]
            states: list[Array] = []
            steps: list[tuple[Array, ...]] = []
            for step in run_episodes(env, policy, seeds, task.epsilon):
                states += [] if steps else [_extract_states(step.observations)]
                states.append(_extract_states(step.next_observations))
                steps.append((step.active, step.actions, step.rewards, step.terminated))
            active, actions, rewards, terminated = (np.stack(column, axis=1) for column in zip(*steps, strict=True))
            for i, length in enumerate(active.sum(1)):
                trajectory = np.array([state[i] for state in states[: length + 1]])
                is_terminal = bool(terminated[i, length - 1])
                yield Episode(seeds[i], trajectory, actions[i, :length].copy(), rewards[i, :length].copy(), is_terminal)


def _extract_states(observations: Array) -> Array:
    """Return the newest frame of each frame stack, or vector observations unchanged."""
    return observations[:, -1].copy() if observations.ndim == 4 else observations


def limit_rows(episodes: Iterator[Episode], row_count: int) -> Iterator[Episode]:
    """Yield from `episodes` until they total exactly `row_count` transitions, truncating the last episode."""
    while row_count > 0:
        episode = next(episodes)
        if len(episode.rewards) > row_count:
            seed, states, actions, rewards, *_ = episode
            episode = Episode(seed, states[: row_count + 1], actions[:row_count], rewards[:row_count], terminated=False)
        row_count -= len(episode.rewards)
        yield episode
