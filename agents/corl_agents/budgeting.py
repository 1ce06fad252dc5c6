"""Sizes buffers and networks to fit a budget, with an equal share for every task."""

from bisect import bisect_left

import numpy as np
import torch

from corl_agents.policies import create_network, get_space_sizes
from corl_agents.quantization import Bits, quantize_params
from corl_bench import Memory, Task, memory_bytes


def shrink_buffers(memory: Memory, task: Task) -> Memory:
    """Return `memory` with each buffer in `memory["replay"]` cut to the largest row limit that fits the budget."""
    buffers = memory["replay"]

    def truncate_buffers(row_limit: int) -> Memory:
        kept = buffers.items() if row_limit else ()
        replay = {index: {name: column[:row_limit] for name, column in buffer.items()} for index, buffer in kept}
        return {**memory, "replay": replay}

    def exceeds_budget(row_limit: int) -> bool:
        return memory_bytes(truncate_buffers(row_limit), task.index + 1) > task.budget_bytes

    max_rows = max((len(column) for buffer in buffers.values() for column in buffer.values()), default=0)
    if not exceeds_budget(max_rows):
        return memory
    return truncate_buffers(bisect_left(range(1, max_rows), True, key=exceeds_budget))


def select_hidden_sizes(
    task: Task, max_sizes: tuple[int, ...], bits: Bits, embedding_size: int = 0
) -> tuple[int, ...] | None:
    """Return `max_sizes` under the largest width limit at which one network per task fits the budget, or None."""
    # The limit grows no faster than the number of tasks, so the last task's limit is the tightest.
    limit_bytes = task.budget.get_limit_bytes(task.num_tasks)
    normalizer = np.zeros((2, get_space_sizes(task)[0]), np.float32)

    def limit_sizes(width: int) -> tuple[int, ...]:
        return tuple(min(size, width) for size in max_sizes)

    def exceeds_budget(width: int) -> bool:
        network = quantize_params(create_network(task, limit_sizes(width), embedding_size, torch.Generator()), bits)
        return memory_bytes({"policy": network, "normalizer": normalizer}) * task.num_tasks > limit_bytes

    width = bisect_left(range(1, max(max_sizes) + 1), True, key=exceeds_budget)
    return limit_sizes(width) if width else None
