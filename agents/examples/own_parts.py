"""A custom selector, mechanism and backbone in the reference agents' training loop."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.func import grad_and_value

from corl_agents import Continual
from corl_agents.adam import Adam
from corl_agents.guards import Guard
from corl_agents.mechanisms import DualCloning
from corl_agents.networks import clone, init_mlp, mlp, polyak, q_values


def select_by_reward(learned, capacity):
    """A selector returns row indices, the most important first."""
    return np.argsort(-learned.data.rewards)[:capacity]


@dataclass
class AbsoluteCloning:
    """A mechanism starts a `Guard` for each task. The fields of a dataclass become the agent's options."""

    replay_weight: float = 1.0

    def start(self, start):
        return AbsoluteGuard(start.policy, self.replay_weight)


class AbsoluteGuard(Guard):
    def __init__(self, policy, weight):
        super().__init__(policy)
        self.weight = weight

    def penalty(self, trained, replay):
        return self.weight * (replay.errors(trained) + 1e-6).sqrt().mean()


@dataclass
class IQL:
    """Implicit Q-learning (Kostrikov et al., 2022). A backbone starts a learner for each task."""

    expectile: float = 0.7
    beta: float = 3.0

    def start(self, actor, sizes, rng):
        return IQLLearner(self, sizes, rng)


class IQLLearner:
    def __init__(self, config, sizes, rng):
        state_size, action_size, *hidden = sizes
        self.config = config
        self.critics = Adam(init_mlp((state_size + action_size, *hidden, 1), rng, members=2), 1e-3)
        self.value = Adam(init_mlp((state_size, *hidden, 1), rng), 1e-3)
        self.targets = clone(self.critics.params)

    def compute_advantages(self, value, batch):
        action_values = q_values(self.targets, batch.observations, batch.actions).amin(0)
        return action_values - mlp(value, batch.observations)[0, :, 0]

    def update_critic(self, batch, noise):
        def compute_value_loss(value):
            advantages = self.compute_advantages(value, batch)
            weights = torch.where(advantages > 0, self.config.expectile, 1 - self.config.expectile)
            return (weights * advantages**2).mean()

        def compute_critic_loss(critics):
            next_values = (1 - batch.terminations) * mlp(self.value.params, batch.next_observations)[0, :, 0]
            action_values = q_values(critics, batch.observations, batch.actions)
            return (action_values - batch.rewards - 0.99 * next_values).square().mean()

        for optimizer, compute_loss in ((self.value, compute_value_loss), (self.critics, compute_critic_loss)):
            grads, loss = grad_and_value(compute_loss)(optimizer.params)
            optimizer.step(grads)
        return loss

    def actor_loss(self, actions, batch):
        weights = (self.config.beta * self.compute_advantages(self.value.params, batch)).exp().clamp(max=100)
        return (weights * (actions - batch.actions).square().mean(1)).mean()

    def end_round(self, actor):
        polyak(self.targets, self.critics.params, 0.01)


def own_selector(**options):
    return Continual(DualCloning(), select_by_reward, name="high-reward+dbc", **options)


def all_three(**options):
    return Continual(AbsoluteCloning(), select_by_reward, IQL(), name="iql+absolute", **options)
