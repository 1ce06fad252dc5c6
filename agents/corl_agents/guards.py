"""The interface of a mechanism, which limits forgetting while the backbone learns a new task."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from corl_agents.adam import Adam
from corl_agents.networks import Params
from corl_agents.policies import act_on_old_tasks
from corl_bench import Memory, Task


class Replay(NamedTuple):
    """One batch of state-action pairs, sampled from all old tasks."""

    observations: Tensor
    actions: Tensor
    task_one_hot: Tensor
    loss_scale: Tensor
    """Turns a mean over the batch into a sum over the old tasks, by default over n as in Eq. 4. 0 without a buffer."""

    def errors(self, policy: Params) -> Tensor:
        """Return each row's squared error between `policy` and the stored action (Eq. 1), weighted as in Eq. 4."""
        actions = act_on_old_tasks(policy, self.observations, self.task_one_hot)
        return self.loss_scale * (actions - self.actions).square().mean(1)


@dataclass(frozen=True)
class Start:
    """The inputs of a mechanism at the start of a task."""

    task: Task
    policy: Params
    learning_rate: float
    """The actor's initial learning rate."""
    memory: Memory
    """`Guard.memory` at the end of the previous task. It is empty in the first."""


class Guard:
    """The state of a mechanism during one task, with the hooks that the training loop calls. Here they are no-ops.

    A subclass does not inherit `traceable`: see `corl_agents.compilation.step.is_traceable`.
    """

    traceable = True

    def __init__(self, policy: Params) -> None:
        self.policy = policy
        """The parameters that are stored and evaluated."""
        self.trained = policy
        """The parameters that the backbone's actor loss updates."""
        self.optimizers: list[Adam] = []
        """The guard's own optimisers, which follow the actor's learning-rate schedule."""
        self.memory: Memory = {}
        """State for evaluation and the next task, besides the policy and the buffer."""

    def before_round(self, progress: float) -> None:
        """Called before each round, outside the compiled step. `progress` is the completed fraction of the task."""

    def penalty(self, trained: Params, replay: Replay) -> Tensor | float:
        """Return a term to add to the actor's loss, as a differentiable function of `trained`."""
        return 0.0

    def adjust(self, grads: Params, replay: Replay) -> Params:
        """Return the gradients to apply instead of the actor's `grads`."""
        return grads

    def after_step(self, observations: Tensor, actions: Tensor, replay: Replay) -> None:
        """Called after each actor update, with the batch's `observations` and the actor's `actions` for them."""

    def finish(self, observations: Tensor) -> None:
        """Update `memory` at the end of the task, given all its training `observations`."""


class Mechanism(Protocol):
    """A continual-learning method, which creates a `Guard` per task."""

    def start(self, start: Start) -> Guard:
        """Return the guard for `start.task`."""


@runtime_checkable
class SupportsRestrict(Protocol):
    """A mechanism that evaluates each task with a subset of the policy's weights."""

    def restrict(self, policy: Memory, memory: Memory, task_index: int, /) -> Memory:
        """Return the weights to evaluate on task `task_index`, given the stored `policy` and `Guard.memory`."""
