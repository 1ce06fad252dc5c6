"""The uniform random policy and the zero-action policy, whose returns every card records."""

from contextlib import closing
from typing import Any

import gymnasium
import numpy as np

from corl_bench import Policy, TaskSpec


def _get_action_space(task: TaskSpec) -> gymnasium.Space[Any]:
    with closing(task.make_env()) as env:
        return env.action_space


def count_actions(task: TaskSpec) -> int:
    """Return the number of discrete actions of `task`, or the dimension of its continuous action."""
    return gymnasium.spaces.flatdim(_get_action_space(task))


def make_uniform_policy(task: TaskSpec, rng: np.random.Generator) -> Policy:
    """Return a policy that samples the action space of `task` uniformly with `rng`."""
    action_count = count_actions(task)
    if isinstance(_get_action_space(task), gymnasium.spaces.Discrete):
        return lambda observations: rng.integers(action_count, size=len(observations))
    return lambda observations: rng.uniform(-1, 1, (len(observations), action_count))


def make_zero_policy(task: TaskSpec) -> Policy:
    """Return a policy that always takes action 0 in `task`: zero torque, or Atari's no-op."""
    shape = _get_action_space(task).shape or ()
    return lambda observations: np.zeros((len(observations), *shape))
