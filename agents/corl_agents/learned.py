"""The interface of a selector, which chooses the rows to store once a task is learned."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from corl_agents.backbones import Learner, SupportsFeatures, SupportsTDErrors
from corl_agents.dynamics import DynamicsEnsemble
from corl_agents.networks import Params
from corl_agents.policies import act
from corl_agents.transitions import Transitions
from corl_bench import Dataset, Task, UsageError
from corl_bench.utils.arrays import Array


@dataclass
class LearnedTask:
    """The data and the trained networks of a task. Its methods take standardised observations."""

    task: Task
    data: Dataset
    transitions: Transitions
    """The rows of `data` as tensors, standardised as the networks expect them."""
    policy_params: Params
    learner: Learner
    fit_dynamics: Callable[[], DynamicsEnsemble]
    rng: np.random.Generator

    def policy(self, observations: Tensor) -> Tensor:
        """Return the learned policy's actions, in [-1, 1]."""
        return act(self.policy_params, observations)

    def compute_td_errors(self, batch: Transitions) -> Tensor:
        """Return the TD error of each transition, or raise `UsageError` if the learner has no `td_errors`."""
        if not isinstance(self.learner, SupportsTDErrors):
            raise self._make_missing_method_error("td_errors")
        return self.learner.td_errors(batch)

    def compute_critic_features(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Return the critic's embedding of each pair, or raise `UsageError` if the learner has no `features`."""
        if not isinstance(self.learner, SupportsFeatures):
            raise self._make_missing_method_error("features")
        return self.learner.features(observations, actions)

    @cached_property
    def dynamics(self) -> DynamicsEnsemble:
        """The task's dynamics model. It is trained on first access, since most selectors do not need it."""
        return self.fit_dynamics()

    def _make_missing_method_error(self, method_name: str) -> UsageError:
        return UsageError(f"This selector needs {type(self.learner).__name__} to have the method {method_name}().")


Selector = Callable[[LearnedTask, int], Array]
"""(learned task, capacity) -> at most `capacity` row indices, the most important first."""


def map_in_chunks(function: Callable[..., Tensor], *columns: Tensor) -> Tensor:
    """Return `function(*columns)`, computed on 4,096 rows at a time so that its activations stay small."""
    chunks = zip(*(torch.split(column, 4096) for column in columns), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks])
