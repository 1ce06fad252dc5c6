"""Limits on the size of an agent's memory."""

import sys
from dataclasses import dataclass

from corl_bench.core.memory import Memory, measure_memory
from corl_bench.errors import BudgetExceeded, UsageError
from corl_bench.utils.formatting import format_bytes

_UNLIMITED_BYTES = sys.maxsize


@dataclass(frozen=True)
class Budget:
    """A memory limit: after n tasks, memory may cost `base + n * per_task` bytes.

    Raises:
        UsageError: `base` or `per_task` is not a non-negative integer.
    """

    base: int
    per_task: int
    name: str = ""
    """The tier's name in tables. It defaults to `BASE+PER_TASK`."""

    def __post_init__(self) -> None:
        for field_name, size in (("base", self.base), ("per_task", self.per_task)):
            if not isinstance(size, int) or size < 0:
                raise UsageError(f"A budget's {field_name} must be a non-negative integer, in bytes, not {size!r}.")
        if not self.name:
            object.__setattr__(self, "name", f"{self.base}+{self.per_task}")

    @property
    def is_unlimited(self) -> bool:
        return self.base >= _UNLIMITED_BYTES

    def get_limit_bytes(self, task_count: int) -> int:
        """Return the maximum cost of memory after `task_count` tasks."""
        return min(self.base + task_count * self.per_task, _UNLIMITED_BYTES)


UNLIMITED = Budget(_UNLIMITED_BYTES, 0, "unlimited")


def count_transition_bytes(observation_size: int, action_size: int) -> int:
    """Return the size of float32 s, a, r and s' plus one done byte: the unit of the tiers for vector observations."""
    return 4 * (2 * observation_size + action_size + 1) + 1


def enforce_budget(budget: Budget, memory: Memory, *, task_count: int, sequence_name: str, tiers: list[Budget]) -> int:
    """Return the cost of `memory` in bytes, if `budget` allows it.

    Args:
        budget: The run's budget.
        memory: What `learn` returned.
        task_count: The number of tasks learned, which sets the limit and the allowances for keys and structure.
        sequence_name: The sequence's name, for the error message.
        tiers: The sequence's named budgets, smallest first. The error message suggests the first that fits.

    Raises:
        BudgetExceeded: The cost is above the limit.
        AgentError: `memory` has an entry that cannot be stored.
    """
    charges = measure_memory(memory).count_charges(task_count)
    total_bytes, limit_bytes = charges.total(), budget.get_limit_bytes(task_count)
    if total_bytes <= limit_bytes:
        return total_bytes
    largest_entries = ", ".join(f"{path} {format_bytes(size)}" for path, size in charges.most_common(3))
    sufficient_tier = next(tier for tier in [*tiers, UNLIMITED] if tier.get_limit_bytes(task_count) >= total_bytes)
    raise BudgetExceeded(
        f"after task {task_count} of {sequence_name}, memory is {format_bytes(total_bytes)} ({total_bytes:,} bytes); "
        f'budget "{budget.name}" allows {format_bytes(limit_bytes)} ({limit_bytes:,} bytes).\n'
        f'Largest: {largest_entries}. Store less, or pass budget="{sufficient_tier.name}" or a Budget(base, per_task).'
    )
