"""The Soft Actor-Critic update (Haarnoja et al., 2018), with a learned temperature."""

import math

import torch
from torch import Tensor
from torch.func import grad

from corl_agents.adam import Adam
from corl_agents.networks import Params, clone, init_mlp, mlp, polyak, q_values
from corl_agents.transitions import unpack_transitions
from corl_datasets.mujoco.policy import LOG_STD_RANGE

HIDDEN_SIZES = (128, 128)
LEARNING_RATE, DISCOUNT, INITIAL_TEMPERATURE = 1e-3, 0.99, 0.2
POLYAK_RATE = 0.01
"""Applied once per two critic updates, which equals the usual 0.005 per update."""


def sample_actions(actor: Params, observations: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return the actions of `actor`, reparameterised with standard normal `noise`, and their log-probabilities."""
    mean, log_std = mlp(actor, observations)[0].chunk(2, dim=-1)
    log_std = log_std.clamp(*LOG_STD_RANGE)
    actions = torch.tanh(mean + log_std.exp() * noise)
    log_density = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    return actions, (log_density - torch.log(1 - actions.square() + 1e-6)).sum(-1)


class SAC:
    """The actor, the twin critics and the temperature, each with its optimiser. `rng` initialises the networks."""

    def __init__(self, observation_size: int, action_size: int, rng: torch.Generator) -> None:
        self.column_sizes = (observation_size, action_size, 1, observation_size, 1)
        self.target_entropy = -action_size
        self.actor = Adam(init_mlp((observation_size, *HIDDEN_SIZES, 2 * action_size), rng), LEARNING_RATE)
        self.critics = Adam(init_mlp((observation_size + action_size, *HIDDEN_SIZES, 1), rng, members=2), LEARNING_RATE)
        self.temperature = Adam({"log": torch.tensor(math.log(INITIAL_TEMPERATURE))}, LEARNING_RATE)
        self.target_critics = clone(self.critics.params)

    def train_step(self, replay: Tensor, rows: Tensor, noise: Tensor) -> tuple[()]:
        """Apply two critic updates, then one actor and temperature update, in place.

        Args:
            replay: One row (s, a, r, s', terminated) per transition.
            rows: Row indices into `replay`, of shape (2, batch_size).
            noise: Standard normal samples of shape (3, batch_size, action_size).
        """
        temperature = self.temperature.params["log"].exp()
        for i in range(2):
            batch = unpack_transitions(replay[rows[i]], self.column_sizes)
            observations, actions, rewards, next_observations, terminated = batch
            next_actions, log_prob = sample_actions(self.actor.params, next_observations, noise[i])
            value = q_values(self.target_critics, next_observations, next_actions).amin(0) - temperature * log_prob
            td_target = rewards + DISCOUNT * (1 - terminated) * value
            self.critics.step(grad(_compute_critic_loss)(self.critics.params, observations, actions, td_target))

        compute_gradients = grad(self._compute_actor_loss, has_aux=True)
        gradients, entropy = compute_gradients(self.actor.params, observations, noise[2], temperature)
        self.actor.step(gradients)
        self.temperature.step({"log": entropy - self.target_entropy})
        polyak(self.target_critics, self.critics.params, POLYAK_RATE)
        return ()

    def _compute_actor_loss(
        self, actor: Params, observations: Tensor, noise: Tensor, temperature: Tensor
    ) -> tuple[Tensor, Tensor]:
        actions, log_prob = sample_actions(actor, observations, noise)
        value = torch.minimum(*q_values(self.critics.params, observations, actions))
        return (temperature * log_prob - value).mean(), -log_prob.mean()

    def state_dict(self) -> Params:
        """Return every parameter and optimiser tensor, not copied, under a unique key."""
        optimizers = {"actor": self.actor, "critics": self.critics, "temperature": self.temperature}
        groups = {name: optimizer.state_dict() for name, optimizer in optimizers.items()} | {
            "targets": self.target_critics
        }
        return {f"{group}.{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()}


def _compute_critic_loss(critics: Params, observations: Tensor, actions: Tensor, td_target: Tensor) -> Tensor:
    return (q_values(critics, observations, actions) - td_target).square().mean(1).sum()
