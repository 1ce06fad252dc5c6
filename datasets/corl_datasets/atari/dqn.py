"""The teachers' update: a dueling DQN that regresses on lambda-returns.

Returns are computed for a cache of replayed trajectories, at one forward pass per sample, and the network is then
trained on that cache (Daley and Amato, 2019). The forward pass also gives each sample's TD error, so the samples for
the backward passes are prioritised by it (Lahire et al., 2022).
"""

import numpy as np
from torch import Tensor
from torch.func import grad
from torch.nn import functional

from corl_agents.adam import Adam
from corl_agents.atari.dueling import compute_q_values
from corl_agents.atari.motion import MotionBasis
from corl_agents.compilation.precision import get_matmul_dtype
from corl_agents.networks import Params, clone, polyak
from corl_bench.utils.arrays import Array

DISCOUNT, LAMBDA = 0.99, 0.85
ACTION_GAP_WEIGHT = 0.5
"""Advantage learning (Bellemare et al., 2016) lowers the target of an action by this fraction of its regret."""
_LEARNING_RATE, _DECAY_STEPS = 5e-4, 250_000
_TARGET_POLYAK_RATE, _AVERAGE_POLYAK_RATE = 0.3, 0.025
"""Per cache. The target network acts and bootstraps the returns; the slower average is evaluated and exported."""
MOTION_BASIS = MotionBasis()


def compute_lambda_targets(q: Array, actions: Array, rewards: Array, dones: Array) -> Array:
    """Return Peng's Q(lambda) targets with advantage learning, of shape (N, T), for N trajectories of T steps.

    Args:
        q: The Q-values of each trajectory's states, of shape (N, T + 1, action_count).
        actions: Action indices, of shape (N, T).
        rewards: Of shape (N, T).
        dones: Whether the return stops bootstrapping after the step, of shape (N, T).
    """
    values = q.max(-1)
    returns, next_return = np.empty_like(rewards), values[:, -1]
    for t in reversed(range(rewards.shape[1])):
        bootstrap = LAMBDA * next_return + (1 - LAMBDA) * values[:, t + 1]
        next_return = returns[:, t] = rewards[:, t] + DISCOUNT * np.where(dones[:, t], 0, bootstrap)
    regrets = values[:, :-1] - np.take_along_axis(q[:, :-1], actions[..., None], axis=-1)[..., 0]
    return np.asarray(returns - ACTION_GAP_WEIGHT * regrets)


def sample_prioritized_rows(td_errors: Array, sample_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Sample `sample_count` indices into `td_errors`, with a probability that increases with the absolute error.

    Returns:
        The indices, and the importance weights that keep the mean gradient unbiased.
    """
    priorities = np.minimum(np.abs(td_errors), 1).astype(np.float64)  # The Huber loss clips the gradient at 1.
    priorities += 0.25 * priorities.mean() + 1e-9  # The errors become stale as the network is updated.
    cdf = priorities.cumsum()
    rows = rng.permutation(cdf.searchsorted((np.arange(sample_count) + rng.random()) * cdf[-1] / sample_count))
    return rows, (priorities.mean() / priorities[rows]).astype(np.float32)


class DQN:
    """The online network `params`, in the motion basis, with its optimiser and two moving averages."""

    def __init__(self, params: Params) -> None:
        self.params, self.target, self.average = params, clone(params), clone(params)
        self.optimizer = Adam(params, _LEARNING_RATE, epsilon=2e-5)
        self.dtype = get_matmul_dtype()

    def train_step(self, pixels: Tensor, one_hot_actions: Tensor, targets: Tensor, weights: Tensor) -> tuple[()]:
        """Apply one Adam step on the Huber loss between the actions' Q-values and `targets`, weighted by `weights`."""

        def compute_loss(params: Params) -> Tensor:
            predictions = (compute_q_values(MOTION_BASIS.to_network(params), pixels) * one_hot_actions).sum(1)
            return (weights * functional.huber_loss(predictions, targets, reduction="none")).mean()

        self.optimizer.step(grad(compute_loss)(self.params))
        return ()

    def update_averages_and_rate(self, step_count: int) -> None:
        """Update both moving averages, and set the learning rate for `step_count` agent steps.

        The rate decays with the inverse square root of `step_count`, so the run length need not be fixed in advance.
        """
        polyak(self.target, self.params, _TARGET_POLYAK_RATE)
        polyak(self.average, self.params, _AVERAGE_POLYAK_RATE)
        self.optimizer.learning_rate.fill_(_LEARNING_RATE / (1 + step_count / _DECAY_STEPS) ** 0.5)

    def state_dict(self) -> Params:
        """Return every parameter and optimiser tensor, not copied, under a unique key."""
        groups = {"target": self.target, "average": self.average}
        averages = {f"{group}.{name}": tensor for group, params in groups.items() for name, tensor in params.items()}
        return {**self.optimizer.state_dict(), **averages, "rate": self.optimizer.learning_rate}
