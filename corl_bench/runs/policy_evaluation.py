"""Evaluates a policy as a run does, for users who keep their own training loop."""

import itertools
from numbers import Integral

from corl_bench.core.agent import Policy
from corl_bench.errors import UsageError
from corl_bench.runs.seeding import (
    derive_episode_seeds,
    derive_task_seed,
    preserve_global_generators,
    seed_global_generators,
)
from corl_bench.runs.spec import resolve_settings
from corl_bench.sequences.evaluation import collect_episode_returns
from corl_bench.sequences.spec import TaskSequence


def evaluate_policy(
    policy: Policy, sequence: TaskSequence, index: int, seed: int = 0, *, episodes: int | None = None
) -> list[float]:
    """Return the episode returns that `run(agent, sequence, seed=seed)` measures for `policy` on task `index`.

    The global generators of `random`, NumPy and PyTorch are seeded as in a run, and are restored afterwards.

    Args:
        policy: A function from a batch of observations to a batch of actions, as an agent's `policy` returns.
        sequence: From `make_sequence` or `custom_sequence`.
        index: The position in the order of learning, as `Task.index`: the task is
            `sequence[sequence.get_task_order(seed)[index]]`.
        seed: The run's seed.
        episodes: The number of episodes. None means the sequence's standard value.

    Raises:
        UsageError: An argument is invalid.
        AgentError: `policy` returned invalid actions.
    """
    settings = resolve_settings(sequence, seed=seed, episodes=episodes)
    if not callable(policy):
        raise UsageError(f"policy must be a function of a batch of observations, not {policy!r:.100}.")
    if not isinstance(index, Integral) or not 0 <= index < len(sequence):
        raise UsageError(f"index must be an integer from 0 to {len(sequence) - 1}, not {index!r:.100}.")
    index, seed, batch_indices = int(index), settings.seed, itertools.count()
    task = sequence[sequence.get_task_order(seed)[index]]
    episode_seeds = derive_episode_seeds(seed, index, settings.episodes)
    with preserve_global_generators(), seed_global_generators(seed) as seeder:

        def start_batch() -> Policy:
            seeder.seed_generators(derive_task_seed(seed, index, f"policy {next(batch_indices)}"))
            return policy

        return collect_episode_returns(task, start_batch, episode_seeds)
