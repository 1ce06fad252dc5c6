"""Runs batches of episodes. Evaluation and data collection share this loop."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from corl_bench.core.agent import Policy
from corl_bench.errors import AgentError
from corl_bench.utils.arrays import Array, to_numpy


class Step(NamedTuple):
    """One step of every sub-env. Only the rows where `active` is true belong to an episode."""

    active: Array
    observations: Array
    actions: Array
    rewards: Array
    next_observations: Array
    terminated: Array


def run_episodes(
    env: VectorEnv[Any, Any, Any], policy: Policy, seeds: Sequence[int], epsilon: float = 0.0
) -> Iterator[Step]:
    """Run one episode in each sub-env, and yield each step until all have ended.

    Args:
        env: A vector env that does not reset automatically.
        policy: Selects the actions. Its `observe` method, if any, is called after each step.
        seeds: One reset seed per sub-env.
        epsilon: The probability that a discrete action is replaced by a random one.

    Raises:
        AgentError: `policy` returned invalid actions.
    """
    observations, _ = env.reset(seed=list(seeds))  # type: ignore[arg-type]
    active = np.ones(env.num_envs, dtype=bool)
    observe = getattr(policy, "observe", None)
    rngs = [np.random.default_rng([seed, 1]) for seed in seeds] if epsilon else []
    while active.any():
        actions = validate_actions(policy(observations.copy()), env.single_action_space, active)
        for env_index, rng in enumerate(rngs):
            if rng.random() < epsilon:
                actions[env_index] = rng.integers(gymnasium.spaces.flatdim(env.single_action_space))
        next_observations, rewards, terminated, truncated, _ = env.step(actions)
        rewards = np.where(active, rewards, 0.0)
        yield Step(active, observations, actions, rewards, next_observations, terminated)
        observations, active = next_observations, active & ~(terminated | truncated)
        if observe is not None:
            observe(rewards.copy(), ~active)


def validate_actions(output: object, space: gymnasium.Space[Any], active: Array) -> Array:
    """Return a policy's output as actions of the dtype of `space`, clipped to its bounds.

    Args:
        output: What the policy returned.
        space: The action space of one sub-env.
        active: Which sub-envs are in an episode. The actions of the others are ignored.

    Raises:
        AgentError: `output` is not an array of the right shape, or an action is not finite or not a valid discrete one.
    """
    expected_shape = (len(active), *(space.shape or ()))
    try:
        actions = to_numpy(output).astype(np.float64)
    except TypeError, ValueError:
        actions = None
    if actions is None or output is None:
        raise AgentError(f"The policy must return an array of shape {expected_shape}, not {output!r:.100}.")
    if actions.shape != expected_shape:
        raise AgentError(
            f"The policy returned actions of shape {actions.shape}; expected {expected_shape}, one per observation."
        )
    if not np.isfinite(actions[active]).all():
        raise AgentError("The policy returned NaN or infinite actions. Did training diverge?")
    if isinstance(space, gymnasium.spaces.Discrete):
        is_invalid = active & ~np.isin(actions, space.start + np.arange(space.n))
        if is_invalid.any():
            raise AgentError(f"The policy returned the action {actions[is_invalid][0]:g}, which is not in {space}.")
        actions[~active] = space.start
    elif isinstance(space, gymnasium.spaces.Box):
        actions[~active] = 0
        actions = actions.clip(space.low, space.high)
    return actions.astype(space.dtype)
