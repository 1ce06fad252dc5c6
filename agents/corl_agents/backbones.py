"""The offline RL algorithm that learns a single task."""

from typing import Annotated, Protocol, Self, runtime_checkable

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.func import grad_and_value, vjp

from corl_agents.adam import Adam
from corl_agents.networks import Params, clone, compute_features, init_mlp, polyak, q_values
from corl_agents.options import STRICT
from corl_agents.policies import act
from corl_agents.transitions import Transitions


class Learner(Protocol):
    """The state of a backbone during one task. It owns its critics; the training loop owns the actor.

    Its class may declare `traceable = True`: see `corl_agents.compilation.step.is_traceable`.
    """

    def update_critic(self, batch: Transitions, noise: Tensor) -> Tensor:
        """Update the critics on `batch` and return their loss. `noise` is standard normal, shaped like the actions."""

    def actor_loss(self, actions: Tensor, batch: Transitions) -> Tensor:
        """Return the loss of the actor's `actions` at `batch.observations`."""

    def end_round(self, actor: Params) -> None:
        """Update any target networks. Called after each update of `actor`, which follows two critic updates."""


@runtime_checkable
class SupportsTDErrors(Protocol):
    """A learner that the `surprise` selector can use."""

    def td_errors(self, batch: Transitions) -> Tensor:
        """Return the temporal-difference error of each transition in `batch`."""


@runtime_checkable
class SupportsFeatures(Protocol):
    """A learner that MBES can use with `distance="q-feature"`."""

    def features(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Return a critic's embedding of each observation-action pair, as (batch, feature)."""


class Backbone(Protocol):
    """An offline RL algorithm, which creates a `Learner` per task."""

    def start(self, actor: Params, sizes: tuple[int, ...], rng: torch.Generator) -> Learner:
        """Return a learner for one task.

        Args:
            actor: The actor's initial parameters.
            sizes: (observation size, action size, *hidden widths).
            rng: The generator to initialise the critics from.
        """


@dataclass(frozen=True, config=STRICT)
class BehaviorCloning:
    """Regression on the actions of the best episodes. It has no critic, so it is its own learner."""

    traceable = True

    def start(self, actor: Params, sizes: tuple[int, ...], rng: torch.Generator) -> Self:
        return self

    def update_critic(self, batch: Transitions, noise: Tensor) -> Tensor:
        return noise.new_zeros(())

    def actor_loss(self, actions: Tensor, batch: Transitions) -> Tensor:
        return (actions - batch.actions).square().mean()

    def end_round(self, actor: Params) -> None:
        pass


@dataclass(frozen=True, config=STRICT)
class TD3BC:
    """TD3+BC (Fujimoto and Gu, 2021)."""

    alpha: NonNegativeFloat | None = None
    """The weight of the Q-value term relative to the cloning term. None is 2.5, or 2 with `stable`."""
    critic_rate: PositiveFloat = 1e-3
    discount: Annotated[float, Field(ge=0, le=1)] = 0.99
    polyak_rate: Annotated[float, Field(gt=0, le=1)] = 0.005
    target_noise: NonNegativeFloat = 0.2
    target_noise_clip: NonNegativeFloat = 0.5
    stable: bool = False
    """Enables `max_shift`, and LayerNorm in the critics, which bounds their values out of distribution."""
    max_shift: NonNegativeFloat = 0.65
    """Limit on the action shift due to the Q-value, relative to the actor's distance from the logged actions (RMS)."""

    def start(self, actor: Params, sizes: tuple[int, ...], rng: torch.Generator) -> TD3BCLearner:
        observation_size, action_size, *hidden = sizes
        return TD3BCLearner(self, actor, init_mlp((observation_size + action_size, *hidden, 1), rng, members=2))


class TD3BCLearner:
    """The twin critics and target networks of TD3+BC. It is a `Learner` with TD errors and features."""

    traceable = True

    def __init__(self, config: TD3BC, actor: Params, critics: Params) -> None:
        self.config = config
        self.alpha = (2.0 if config.stable else 2.5) if config.alpha is None else config.alpha
        self.target_actor = clone(actor)
        self.critics, self.target_critics = critics, clone(critics)
        self.optimizer = Adam(critics, config.critic_rate)

    def _compute_td_target(self, batch: Transitions, noise: Tensor) -> Tensor:
        config = self.config
        smoothing = (config.target_noise * noise).clamp(-config.target_noise_clip, config.target_noise_clip)
        next_actions = (act(self.target_actor, batch.next_observations) + smoothing).clamp(-1, 1)
        next_value = q_values(self.target_critics, batch.next_observations, next_actions, config.stable).amin(0)
        return batch.rewards + config.discount * (1 - batch.terminations) * next_value

    def update_critic(self, batch: Transitions, noise: Tensor) -> Tensor:
        td_target = self._compute_td_target(batch, noise)

        def compute_loss(critics: Params) -> Tensor:
            values = q_values(critics, batch.observations, batch.actions, self.config.stable)
            return (values - td_target).square().mean(1).sum()

        grads, loss = grad_and_value(compute_loss)(self.critics)
        self.optimizer.step(grads)
        return torch.as_tensor(loss)

    def actor_loss(self, actions: Tensor, batch: Transitions) -> Tensor:
        def compute_values(actions: Tensor) -> Tensor:
            return q_values(self._get_first_critic(), batch.observations, actions, self.config.stable)

        if not self.config.stable:
            value = compute_values(actions)
            return -self._compute_value_weight(value) * value.mean() + (actions - batch.actions).square().mean()
        # The same gradient, with a limit on `shift`: the optimal action's offset from the logged one.
        value, vjp_fn = vjp(compute_values, actions.detach())[:2]
        (gradient,) = vjp_fn(torch.ones_like(value))
        shift: Tensor = self._compute_value_weight(value) * gradient * actions.shape[1] / 2
        cloning = (actions - batch.actions).square().mean()
        shift_scale: Tensor = self.config.max_shift * (cloning.detach() / (shift.square().mean() + 1e-12)).sqrt()
        return cloning - 2 * shift_scale.clamp(max=1) * (shift * actions).mean()

    def _compute_value_weight(self, value: Tensor) -> Tensor:
        return self.alpha / (value.abs().mean().detach() + 1e-8)

    def end_round(self, actor: Params) -> None:
        polyak(self.target_actor, actor, self.config.polyak_rate)
        polyak(self.target_critics, self.critics, self.config.polyak_rate)

    def td_errors(self, batch: Transitions) -> Tensor:
        values = q_values(self._get_first_critic(), batch.observations, batch.actions, self.config.stable)[0]
        return self._compute_td_target(batch, torch.zeros_like(batch.actions)) - values

    def features(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Return the first critic's last hidden layer."""
        inputs = torch.cat([observations, actions], dim=-1)
        return compute_features(self._get_first_critic(), inputs, self.config.stable)[0]

    def _get_first_critic(self) -> Params:
        return {name: tensor[:1] for name, tensor in self.critics.items()}
