"""Model-based experience selection (Section 4.1 of the OER paper)."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat
from pydantic.dataclasses import dataclass
from torch import Tensor

from corl_agents.learned import LearnedTask, map_in_chunks
from corl_agents.options import STRICT
from corl_bench.utils.arrays import Array

_MAX_PARALLEL_ROLLOUTS = 16


@dataclass(frozen=True, config=STRICT)
class MBES:
    """Selects the logged states nearest to the learned policy's rollouts in a dynamics model."""

    variance_gate: NonNegativeFloat = 2.0
    """A prediction is used if its ensemble variance is below this multiple of the variance at the logged action."""
    distance: Literal["state", "q-feature"] = "state"
    """The space in which distance is measured: standardised states, or the critic's last hidden layer (footnote 2)."""

    def __call__(self, learned: LearnedTask, capacity: int) -> Array:
        data, embed = learned.data, self._make_embedding(learned)
        capacity = min(capacity, len(data))
        neighbors = _NearestNeighborIndex(map_in_chunks(embed, learned.transitions.observations))
        start_rows = iter(np.r_[learned.rng.permutation(data.episode_bounds[:, 0]), learned.rng.permutation(len(data))])
        horizon = int(np.diff(data.episode_bounds).max())

        def take_start_row() -> int:
            """Take the first row of an episode, or any row once all of those are taken."""
            return neighbors.take(next(row for row in start_rows if neighbors.is_available(row)))

        # Several rollouts advance together, since one pass over the data then serves them all.
        rollout_count = min(max(capacity // horizon, 1), _MAX_PARALLEL_ROLLOUTS, capacity)
        rollouts = [[take_start_row()] for _ in range(rollout_count)]
        finished_rollouts: list[list[int]] = []
        while neighbors.taken_count < capacity:
            next_states = self._predict_next_states(learned, [rollout[-1] for rollout in rollouts])
            distances = neighbors.compute_distances(embed(next_states))
            for i, rollout in enumerate(rollouts[: capacity - neighbors.taken_count]):
                if data.terminations[rollout[-1]] or len(rollout) == horizon:
                    finished_rollouts.append(rollout)
                    rollouts[i] = [take_start_row()]
                else:
                    rollout.append(neighbors.take_nearest(distances[i]))  # Eq. 3
        return np.array([row for rollout in finished_rollouts + rollouts for row in rollout], dtype=np.intp)

    def _predict_next_states(self, learned: LearnedTask, rows: list[int]) -> Tensor:
        logged = learned.transitions
        states = logged.observations[rows]
        predicted = learned.dynamics.predict(states, learned.policy(states))
        at_logged_action = learned.dynamics.predict(states, logged.actions[rows])
        is_reliable = predicted.var(0).sum(-1) < self.variance_gate * at_logged_action.var(0).sum(-1)
        return torch.where(is_reliable[:, None], predicted.mean(0), logged.next_observations[rows])

    def _make_embedding(self, learned: LearnedTask) -> Callable[[Tensor], Tensor]:
        if self.distance == "state":
            return lambda states: states
        return lambda states: learned.compute_critic_features(states, learned.policy(states))


class _NearestNeighborIndex:
    """Nearest-neighbour search in which a row can be taken once."""

    def __init__(self, points: Tensor) -> None:
        self.taken_count = 0
        self._columns = points.T.contiguous()
        self._squared_norms = points.square().sum(1)
        self._is_taken = np.zeros(len(points), dtype=bool)

    def is_available(self, row: int) -> bool:
        return not self._is_taken[row]

    def take(self, row: int) -> int:
        self._is_taken[row] = True
        self._squared_norms[row] = torch.inf
        self.taken_count += 1
        return int(row)

    def compute_distances(self, queries: Tensor) -> Array:
        """Return the squared distances minus each query's squared norm, which does not affect their order."""
        return torch.addmm(self._squared_norms, queries, self._columns, alpha=-2).cpu().numpy()

    def take_nearest(self, distances: Array) -> int:
        if not self.is_available(int(distances.argmin())):  # Another rollout took it in this step.
            distances[self._is_taken] = np.inf
        return self.take(int(distances.argmin()))
