"""Evaluates a policy on one task."""

from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np

from corl_bench.core.agent import Policy
from corl_bench.envs.rollout import run_episodes
from corl_bench.sequences.spec import TaskSpec

EPISODES_PER_BATCH = 100


def collect_episode_returns(task: TaskSpec, make_policy: Callable[[], Policy], seeds: Sequence[int]) -> list[float]:
    """Return the undiscounted return of one episode of `task` per seed.

    Args:
        task: The task to evaluate on.
        make_policy: Called once per batch of `EPISODES_PER_BATCH` episodes.
        seeds: The reset seeds.

    Raises:
        AgentError: The policy returned invalid actions.
        EnvError: The env failed, or its simulation diverged.
    """
    returns: list[float] = []
    for start in range(0, len(seeds), EPISODES_PER_BATCH):
        batch_seeds = seeds[start : start + EPISODES_PER_BATCH]
        batch_returns = np.zeros(len(batch_seeds))
        with closing(task.make_vector_env(len(batch_seeds))) as env:
            for step in run_episodes(env, make_policy(), batch_seeds, task.epsilon):
                batch_returns += step.rewards
        returns += batch_returns.tolist()
    return returns
