import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from corl_bench import (
    ReplayBuffer,
    UsageError,
    memory_bytes,
)
from corl_bench.core.memory import dumps, loads


def test_replay_buffer_with_keys_above_the_allowance_fits_its_capacity():
    buffer = ReplayBuffer(100_000)
    for task in range(40):
        buffer.add(task, {"column" * 30: np.zeros(10_000, np.uint8)})
    assert buffer.nbytes < 99_000 < memory_bytes(buffer.to_memory()) <= 100_000


@given(st.integers(0, 600), st.lists(st.integers(0, 40), min_size=1, max_size=5))
def test_replay_buffer_with_several_tasks_shares_its_capacity_equally(capacity, lengths):
    memory = None
    for task, length in enumerate(lengths):
        buffer = ReplayBuffer.from_memory(memory, capacity)
        buffer.add(task, {"x": np.zeros((length, 2), np.float32), "row": np.arange(length, dtype=np.int32)})
        memory = loads(dumps(buffer.to_memory()))
        assert memory_bytes(memory) == buffer.nbytes <= capacity
    for task, length in enumerate(lengths):
        assert memory[task]["row"].tolist() == list(range(min(length, capacity // len(lengths) // 12)))


def test_sample_with_unequal_task_sizes_draws_tasks_equally_with_aligned_columns():
    buffer, rng = ReplayBuffer(10**6), np.random.default_rng(0)
    buffer.add(0, {"x": np.arange(100), "y": -np.arange(100)}, rows=[7, 9])
    buffer.add(3, {"x": torch.arange(100, 1000), "y": -torch.arange(100, 1000)})
    batch = buffer.sample(2000, rng)
    np.testing.assert_array_equal(batch["x"], -batch["y"])
    assert set(batch["x"][batch["task"] == 0]) == {7, 9}
    assert (batch["task"] == 3).mean() == pytest.approx(0.5, abs=0.05)
    with pytest.raises(UsageError, match="columns"):
        buffer.add(4, {"x": np.arange(3)})


def test_add_reservoir_over_capacity_stores_a_uniform_sample():
    buffer = ReplayBuffer(8 * 1000)
    buffer.add_reservoir(0, {"row": np.arange(100_000)}, np.random.default_rng(0))
    rows = buffer.tasks[0]["row"]
    assert len(set(rows)) == 1000
    assert np.histogram(rows, 4, (0, 100_000))[0].min() > 200
