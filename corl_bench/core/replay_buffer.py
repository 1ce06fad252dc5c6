"""A replay buffer whose capacity is in bytes, and that is stored in `Memory`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from corl_bench.core.memory import Memory, measure_memory
from corl_bench.errors import UsageError
from corl_bench.utils.arrays import Array, to_numpy


class ReplayBuffer:
    """Rows of named arrays, with an equal share of `capacity_bytes` per stored task.

    When a share shrinks, a task keeps its first rows, so add rows in order of importance.

    Raises:
        UsageError: `capacity_bytes` is negative.
    """

    def __init__(self, capacity_bytes: int) -> None:
        if capacity_bytes < 0:
            raise UsageError(f"A replay buffer's capacity cannot be negative ({capacity_bytes} bytes).")
        self.capacity_bytes = capacity_bytes
        self.tasks: dict[int, dict[str, Array]] = {}
        """Task index -> column name -> rows."""

    @classmethod
    def from_memory(cls, memory: Memory | None, capacity_bytes: int) -> ReplayBuffer:
        """Return the buffer that `to_memory` saved, truncated to `capacity_bytes`. It is empty if `memory` is None."""
        buffer = cls(capacity_bytes)
        buffer.tasks = {task: dict(columns) for task, columns in (memory or {}).items()}
        buffer._truncate_to_capacity()
        return buffer

    def to_memory(self) -> Memory:
        """Return the rows as memory. It costs at most `capacity_bytes`, unless the keys alone exceed that."""
        return {task: dict(columns) for task, columns in self.tasks.items()}

    @property
    def nbytes(self) -> int:
        """The total size of the stored rows in bytes."""
        return sum(column.nbytes for columns in self.tasks.values() for column in columns.values())

    def __len__(self) -> int:
        return sum(_count_rows(columns) for columns in self.tasks.values())

    def add(self, task: int, columns: Mapping[str, Any], rows: ArrayLike | None = None) -> None:
        """Replace the stored rows of a task, keeping as many as fit in its share of the capacity.

        Args:
            task: The task's index.
            columns: Column name -> array with one row per item.
            rows: The indices or boolean mask of the rows to store. The default is all.

        Raises:
            UsageError: The columns differ in length, one is named "task", or their names, row shapes or dtypes
                differ from another task's.
        """
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) != 1 or "task" in columns:
            raise UsageError(f"Expected columns of one length, none of them named 'task'; got {lengths}.")
        layout = _get_column_layout(columns)
        for other_task, other_columns in self.tasks.items():
            if other_task != task and (other_layout := _get_column_layout(other_columns)) != layout:
                raise UsageError(f"Task {task} has columns {layout}, but task {other_task} has {other_layout}.")
        row_indices = np.arange(_count_rows(columns)) if rows is None else np.asarray(rows)
        row_indices = np.flatnonzero(row_indices) if row_indices.dtype == bool else row_indices.astype(np.intp)
        row_indices = row_indices[: _count_fitting_rows(columns, self.capacity_bytes // len({*self.tasks, task}))]
        self.tasks[task] = {name: to_numpy(column[row_indices]) for name, column in columns.items()}
        self._truncate_to_capacity()

    def add_reservoir(self, task: int, columns: Mapping[str, Any], rng: np.random.Generator) -> None:
        """Call `add` with the rows in a random order from `rng`, so the sample stays uniform as the share shrinks."""
        self.add(task, columns, rng.permutation(_count_rows(columns)))

    def sample(self, size: int, rng: np.random.Generator) -> dict[str, Array]:
        """Draw `size` rows from `rng` with replacement, with every task equally likely.

        Returns:
            Column name -> rows, and the column "task" with each row's task index.

        Raises:
            UsageError: The buffer is empty.
        """
        nonempty_tasks = [task for task, columns in self.tasks.items() if _count_rows(columns)]
        if not nonempty_tasks:
            raise UsageError("Cannot sample from an empty replay buffer.")
        sampled_tasks = rng.choice(nonempty_tasks, size)
        batch = {
            name: np.empty((size, *shape), dtype)
            for name, (shape, dtype) in _get_column_layout(self.tasks[nonempty_tasks[0]]).items()
        }
        for task in nonempty_tasks:
            batch_indices = np.flatnonzero(sampled_tasks == task)
            rows = rng.integers(_count_rows(self.tasks[task]), size=len(batch_indices))
            for name, column in self.tasks[task].items():
                batch[name][batch_indices] = column[rows]
        return {**batch, "task": sampled_tasks}

    def _truncate_to_capacity(self) -> None:
        # Zero unless there are so many tasks or columns that their keys exceed one task's allowance.
        overhead_bytes = measure_memory(self.tasks).count_overhead(task_count=1).total()
        for task, columns in self.tasks.items():
            row_limit = _count_fitting_rows(columns, max(self.capacity_bytes - overhead_bytes, 0) // len(self.tasks))
            self.tasks[task] = {name: column[:row_limit] for name, column in columns.items()}


def _count_fitting_rows(columns: Mapping[str, Any], limit_bytes: int) -> int:
    row_bytes = sum(int(np.prod(shape)) * dtype.itemsize for shape, dtype in _get_column_layout(columns).values())
    return limit_bytes // max(row_bytes, 1)


def _count_rows(columns: Mapping[str, Any]) -> int:
    return len(next(iter(columns.values()), ()))


def _get_column_layout(columns: Mapping[str, Any]) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
    empty_columns = {name: to_numpy(column[:0]) for name, column in columns.items()}
    return {name: (array.shape[1:], array.dtype) for name, array in empty_columns.items()}
