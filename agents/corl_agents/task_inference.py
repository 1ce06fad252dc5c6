"""Infers which learned task an episode belongs to, from its rewards and state changes."""

import numpy as np
import torch
from torch import Tensor

from corl_agents.policies import act_with_embeddings, get_action_scale, standardize
from corl_agents.quantization import dequantize_params, halve_precision
from corl_agents.transitions import Transitions
from corl_bench import Memory, Task
from corl_bench.utils.arrays import Array

_RIDGE = 1.0
_MIN_SCALE = 0.01
_DYNAMICS_WEIGHT = 0.1
"""Errors in the next state's components are correlated, so they count for less than their number."""


def _make_features(observations: Tensor, actions: Tensor, next_observations: Tensor) -> tuple[Tensor, Tensor]:
    """Return the inputs of the reward model and of the dynamics model."""
    ones, effort = torch.ones_like(actions[:, :1]), actions.square().sum(1, keepdim=True)
    reward_features = torch.cat([(observations + next_observations) / 2, effort, ones], dim=1)
    return reward_features, torch.cat([observations, actions, ones], dim=1)


def _fit_ridge(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights of a ridge regression, and the mean absolute residual of each target."""
    gram = features.T @ features + _RIDGE * torch.eye(features.shape[1], device=features.device)
    weights = torch.linalg.solve(gram, features.T @ targets)
    return weights, (features @ weights - targets).abs().mean(0) + _MIN_SCALE


def fit_task_model(data: Transitions) -> Memory:
    """Return linear models of the reward and of the next state in `data`, with their residual scales, in float16."""
    reward_features, dynamics_features = _make_features(data.observations, data.actions, data.next_observations)
    tensors = (
        *_fit_ridge(reward_features, data.rewards[:, None]),
        *_fit_ridge(dynamics_features, data.next_observations),
    )
    names = "reward_weights", "reward_scale", "dynamics_weights", "dynamics_scale"
    return halve_precision(dict(zip(names, tensors, strict=True)), torch.float16)


class InferringPolicy:
    """Acts with the posterior mean of the task embeddings, which each step of an episode updates.

    Args:
        stored_policy: A network with one embedding per task.
        task_models: The output of `fit_task_model` for each task.
        normalizer: The `mean` and `std` of the observations that all tasks share.
        task: The source of the action space.
    """

    def __init__(self, stored_policy: Memory, task_models: list[Memory], normalizer: Memory, task: Task) -> None:
        self._policy = {name: torch.tensor(array) for name, array in stored_policy.items()}
        models = [dequantize_params(model) for model in task_models]
        self._models = {name: torch.tensor(np.stack([model[name] for model in models])) for name in models[0]}
        self._normalizer, self._action_scale = normalizer, get_action_scale(task)
        self._log_likelihoods = torch.zeros(1, len(models))
        self._previous_step: tuple[Tensor, Tensor] | None = None
        self._rewards = torch.zeros(0)

    def __call__(self, raw_observations: Array) -> Array:
        observations = standardize(raw_observations, self._normalizer)
        if self._previous_step is not None:
            reward_features, dynamics_features = _make_features(*self._previous_step, observations)
            reward_term = self._compute_log_likelihoods("reward", reward_features, self._rewards[:, None])
            dynamics_term = self._compute_log_likelihoods("dynamics", dynamics_features, observations)
            self._log_likelihoods = self._log_likelihoods + reward_term + _DYNAMICS_WEIGHT * dynamics_term
        embeddings = self._log_likelihoods.softmax(1) @ self._policy["embedding"]
        actions = act_with_embeddings(self._policy, observations, embeddings.expand(len(observations), -1))
        self._previous_step = observations, actions
        center, half_width = self._action_scale
        return np.asarray(center + half_width * actions.numpy())

    def observe(self, rewards: Array, done: Array) -> None:
        """Record the rewards of the last actions."""
        self._rewards = torch.as_tensor(rewards, dtype=torch.float32)

    def _compute_log_likelihoods(self, model_name: str, features: Tensor, targets: Tensor) -> Tensor:
        """Return (episode, task) log-likelihoods of `targets` under Laplace noise, up to a constant."""
        scales = self._models[f"{model_name}_scale"][:, None]
        errors = (features @ self._models[f"{model_name}_weights"] - targets).abs()
        return -(errors / scales + scales.log()).sum(2).T
