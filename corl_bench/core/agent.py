"""The interface between the benchmark and an agent."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, SupportsFloat, runtime_checkable

import gymnasium

from corl_bench.core.budget import Budget
from corl_bench.core.dataset import Dataset
from corl_bench.core.memory import Memory
from corl_bench.errors import AgentError
from corl_bench.utils.arrays import Array, is_tensor

Policy = Callable[[Array], Any]
"""A batch of observations -> a batch of actions, as a NumPy, torch or JAX array.

If it also has `observe(rewards, done)`, that is called after each step.
"""

Track = Literal["paper", "long"]
"""The papers' few tasks with large datasets, or many tasks with a few episodes each under a fixed budget."""

ReportCallback = Callable[[int, Memory | None, dict[str, float]], None]
"""Receives the step, memory and metrics of each `Task.report` call."""


@dataclass(frozen=True)
class Task:
    """The description of a task that an agent receives."""

    index: int | Any
    """The number of tasks that the run learns before this one. In `policy` it is None unless `task_labels` is true."""
    num_tasks: int
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    steps: int
    """The maximum number of gradient updates."""
    seed: int
    """If all of the agent's randomness derives from this seed, a run can be repeated and resumed exactly."""
    budget: Budget
    device: str = "cpu"
    report_callback: ReportCallback | None = field(default=None, repr=False, compare=False)
    """Called by `report`. An agent that wraps another can set its own with `dataclasses.replace`."""
    task_labels: bool = True
    """Whether `policy` is told which task it faces."""

    @property
    def budget_bytes(self) -> int:
        """The maximum cost in bytes of the memory that `learn` returns for this task."""
        return self.budget.get_limit_bytes(self.num_tasks if self.index is None else self.index + 1)

    def report(self, step: int, memory: Memory | None = None, **metrics: SupportsFloat) -> None:
        """Report training progress from within `learn`.

        Args:
            step: The number of gradient updates completed in this task. It sets the progress bar.
            memory: The current memory. With learning curves, it is saved at intervals and evaluated after the task.
            **metrics: Scalars to log. A tensor may have gradients.

        Raises:
            AgentError: A metric is not a scalar.
        """
        if self.report_callback is not None:
            scalars = {name: _convert_metric(name, value) for name, value in metrics.items()}
            self.report_callback(int(step), memory, scalars)


def _convert_metric(name: str, value: Any) -> float:
    try:
        return float(value.detach() if is_tensor(value) else value)
    except TypeError, ValueError, RuntimeError:
        found = f"an array of shape {tuple(value.shape)}" if hasattr(value, "shape") else f"{value!r:.60}"
        raise AgentError(f"task.report() takes scalar metrics, but {name} is {found}.") from None


@runtime_checkable
class Agent(Protocol):
    """A continual learning method. The object is only configuration: only `Memory` crosses a task boundary."""

    def learn(self, task: Task, data: Dataset, memory: Memory) -> Memory:
        """Learn `task` from `data` and return the new memory. `memory` is the previous task's, or `{}`."""

    def policy(self, task: Task, memory: Memory) -> Policy:
        """Return a new policy from `memory` for one batch of episodes of `task`, which is any task learned so far."""


def can_learn_batch(agent: object) -> bool:
    """Return whether `agent` has `learn_batch`, and does not inherit it from a class whose `learn` it overrides."""
    for namespace in (getattr(agent, "__dict__", {}), *map(vars, type(agent).__mro__)):
        if "learn_batch" in namespace or "learn" in namespace:
            return callable(namespace.get("learn_batch"))
    return False
