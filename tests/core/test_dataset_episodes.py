import numpy as np
import pytest

from corl_bench import Dataset, DatasetError

COLUMN = np.arange(5.0)
END_FLAGS = np.array([0, 1, 0, 0, 0], bool), np.array([0, 0, 0, 0, 1], bool)


def test_dataset_with_two_episodes_gives_expected_bounds_returns_and_samples():
    data = Dataset(COLUMN, COLUMN, COLUMN, COLUMN + 1, *END_FLAGS)
    assert data.episode_bounds.tolist() == [[0, 2], [2, 5]]
    assert data.episode_returns.tolist() == [1, 9]
    batch = data.sample(20, np.random.default_rng(0))
    np.testing.assert_array_equal(batch.next_observations, batch.actions + 1)
    with pytest.raises(ValueError, match="read-only"):
        data.rewards[0] = 1


def test_dataset_with_unequal_column_lengths_raises():
    with pytest.raises(DatasetError, match="4 actions"):
        Dataset(COLUMN, COLUMN[1:], COLUMN, COLUMN, *END_FLAGS)
