"""One task's logged transitions, as an agent receives them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from corl_bench.errors import DatasetError
from corl_bench.utils.arrays import Array, make_read_only


class Batch(NamedTuple):
    """Selected rows of a `Dataset`, as one array per column."""

    observations: Array
    actions: Array
    rewards: Array
    next_observations: Array
    terminations: Array
    truncations: Array


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Read-only arrays with one row per transition. An episode's rows are consecutive and in order.

    Images are held once: for Atari, both observation columns are `FrameStacks`, and for an external dataset,
    `next_observations` is `IndexedFrames`. Those are indexed by row in the same way.

    Raises:
        DatasetError: The columns differ in length, or the last row does not end an episode.
    """

    observations: Array
    actions: Array
    rewards: Array
    next_observations: Array
    terminations: Array
    """True where the episode reached a terminal state: a critic must not bootstrap."""
    truncations: Array
    """True where the episode was truncated, as by a time limit: a critic should bootstrap."""
    teacher_q: Array | None = None
    """Atari: the teacher's Q-values at `observations`."""
    teacher_weights: dict[str, Array] | None = None
    """Atari: the teacher's network."""

    def __post_init__(self) -> None:
        for name in (*Batch._fields, "teacher_q"):
            if (column := getattr(self, name)) is None:
                continue
            if len(column) != len(self):
                raise DatasetError(f"The dataset has {len(self)} rewards but {len(column)} {name}.")
            if isinstance(column, np.ndarray):
                object.__setattr__(self, name, make_read_only(column))
        if not len(self) or not (self.terminations[-1] or self.truncations[-1]):
            raise DatasetError("A dataset must end with a row that is terminated or truncated.")

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} transitions, {len(self.episode_bounds):,} episodes)"

    def __getitem__(self, rows: int | slice | Sequence[int] | Array) -> Batch:
        return Batch(*(getattr(self, name)[rows] for name in Batch._fields))

    def sample(self, size: int, rng: np.random.Generator) -> Batch:
        """Return `size` rows, drawn from `rng` uniformly with replacement."""
        return self[rng.integers(len(self), size=size)]

    @cached_property
    def episode_bounds(self) -> Array:
        """An (episodes, 2) array of each episode's first row index and exclusive stop index."""
        stop_rows = np.flatnonzero(self.terminations | self.truncations) + 1
        return make_read_only(np.column_stack([np.r_[0, stop_rows[:-1]], stop_rows]))

    @cached_property
    def episode_returns(self) -> Array:
        """Each episode's undiscounted return."""
        return make_read_only(np.add.reduceat(self.rewards.astype(np.float64), self.episode_bounds[:, 0]))
