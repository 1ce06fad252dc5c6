"""EWC and SI: a quadratic penalty on each weight's change during a task, scaled by its importance to the old tasks.

Importances are summed over tasks and the penalty is centred on the incoming policy, so memory is one float per weight.
"""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.func import jacrev, vmap

from corl_agents.guards import Guard, Replay, Start
from corl_agents.networks import Params, clone, zeros_like
from corl_agents.options import STRICT
from corl_agents.policies import act, export_policy, get_task_keys, select_head, unpack_heads

_FISHER_SAMPLE_COUNT = 1_024


class _ElasticGuard(Guard):
    """Adds the gradient of `strength * sum(importance * (weight - initial weight)^2)`."""

    def __init__(self, start: Start, strength: float) -> None:
        super().__init__(start.policy)
        self.strength, self.task_index, self.initial = strength, start.task.index, clone(start.policy)
        self.importance = unpack_heads(start.memory, start.task) if start.memory else zeros_like(start.policy)
        for name in get_task_keys(start.policy):  # The new head's importance is zero.
            self.importance[name].zero_()

    def adjust(self, grads: Params, replay: Replay) -> Params:
        return {
            name: value + 2 * self.strength * self.importance[name] * (self.policy[name] - self.initial[name])
            for name, value in grads.items()
        }

    def _accumulate_importance(self, task_importance: Params) -> None:
        total = {name: value + task_importance.get(name, 0) for name, value in self.importance.items()}
        self.memory = export_policy(total, self.task_index)


@dataclass(frozen=True, config=STRICT)
class EWC:
    """Elastic weight consolidation (Kirkpatrick et al., 2017)."""

    strength: NonNegativeFloat = 1.0

    def start(self, start: Start) -> Guard:
        return _EWCGuard(start, self.strength)


class _EWCGuard(_ElasticGuard):
    traceable = True

    def finish(self, observations: Tensor) -> None:
        sample = observations[:: max(len(observations) // _FISHER_SAMPLE_COUNT, 1)]
        self._accumulate_importance(compute_fisher_diagonal(select_head(self.policy), sample))


def compute_fisher_diagonal(policy: Params, observations: Tensor) -> Params:
    """Return the Fisher diagonal of a unit Gaussian around the action: the mean squared Jacobian on `observations`."""
    compute_jacobians = vmap(jacrev(lambda policy, state: act(policy, state[None])[0]), in_dims=(None, 0))
    total = zeros_like(policy)
    for states in torch.split(observations, 16):
        for name, jacobian in compute_jacobians(policy, states).items():
            total[name] += jacobian.square().mean(1).sum(0) / len(observations)
    return total


@dataclass(frozen=True, config=STRICT)
class SI:
    """Synaptic intelligence (Zenke et al., 2017)."""

    strength: NonNegativeFloat = 1.0
    damping: PositiveFloat = 0.1
    """Xi, which bounds the importance of a weight whose displacement is near zero."""

    def start(self, start: Start) -> Guard:
        return _SIGuard(start, self)


class _SIGuard(_ElasticGuard):
    traceable = True

    def __init__(self, start: Start, config: SI) -> None:
        super().__init__(start, config.strength)
        self.damping = config.damping
        self.previous = clone(self.policy)
        self.task_grads, self.path_integral = zeros_like(self.policy), zeros_like(self.policy)

    def adjust(self, grads: Params, replay: Replay) -> Params:
        for name, value in grads.items():
            self.task_grads[name].copy_(value)
        return super().adjust(grads, replay)

    def after_step(self, observations: Tensor, actions: Tensor, replay: Replay) -> None:
        for name, value in self.policy.items():  # Each weight's contribution to the decrease of the task loss.
            self.path_integral[name].sub_(self.task_grads[name] * (value - self.previous[name]))
            self.previous[name].copy_(value)

    def finish(self, observations: Tensor) -> None:
        divisors = {name: (value - self.initial[name]).square() + self.damping for name, value in self.policy.items()}
        self._accumulate_importance({name: self.path_integral[name].relu() / divisors[name] for name in divisors})
