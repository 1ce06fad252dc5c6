"""A small Decision Transformer (Chen et al., 2021) for each task.

Its policy keeps a history of each episode, and subtracts each reward from the return-to-go in `observe`.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn


class Transformer(nn.Module):
    """One token per step: the return-to-go, the state and the previous action."""

    def __init__(self, task, width, context):
        super().__init__()
        (state_size,), (action_size,) = task.observation_space.shape, task.action_space.shape
        self.embed, self.head = nn.Linear(1 + state_size + action_size, width), nn.Linear(width, action_size)
        self.positions = nn.Parameter(torch.zeros(context, width))
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, tokens):
        length = tokens.shape[1]
        x = self.embed(torch.as_tensor(tokens, dtype=torch.float32)) + self.positions[:length]
        return self.head(self.blocks(x, nn.Transformer.generate_square_subsequent_mask(length))).tanh()


@dataclass
class DecisionTransformer:
    width: int = 40
    context: int = 8

    def learn(self, task, data, memory):
        starts, stops = np.repeat(data.episode_bounds, np.diff(data.episode_bounds)[:, 0], axis=0).T
        cumulative_rewards = np.r_[0, np.cumsum(data.rewards, dtype=np.float64)]
        previous_actions = np.roll(data.actions, 1, axis=0) * (np.arange(len(data)) > starts)[:, None]
        returns_to_go = cumulative_rewards[stops] - cumulative_rewards[:-1]
        tokens = np.column_stack([returns_to_go, data.observations, previous_actions])
        mean, std = tokens.mean(0), tokens.std(0) + 1e-3

        net, rng = Transformer(task, self.width, self.context), np.random.default_rng(task.seed)
        optimizer = torch.optim.Adam(net.parameters(), 1e-3)
        for step in range(1, task.steps + 1):
            first_rows = rng.integers(len(data), size=(64, 1))
            rows = first_rows + np.arange(self.context)
            is_valid, rows = rows < stops[first_rows], np.minimum(rows, len(data) - 1)  # Mask rows past the episode.
            errors = net((tokens[rows] - mean) / std) - torch.tensor(data.actions[rows])
            optimizer.zero_grad()
            errors[torch.tensor(is_valid)].square().mean().backward()
            optimizer.step()
            task.report(step)
        target_return = float(np.quantile(data.episode_returns, 0.95))
        return {**memory, task.index: {"net": net.state_dict(), "mean": mean, "std": std, "wanted": target_return}}

    def policy(self, task, memory):
        saved, net = memory[task.index], Transformer(task, self.width, self.context)
        net.load_state_dict({name: torch.tensor(array) for name, array in saved["net"].items()})
        return ReturnConditionedPolicy(net, saved, self.context)


class ReturnConditionedPolicy:
    """A new instance is created for each batch of episodes, whose rows keep their order."""

    def __init__(self, net, saved, context):
        self.net, self.saved, self.history = net, saved, deque(maxlen=context)

    @torch.no_grad()
    def __call__(self, observations):
        if not self.history:
            self.returns_to_go = np.full(len(observations), self.saved["wanted"])
            self.actions = np.zeros((len(observations), self.net.head.out_features))
        token = np.column_stack([self.returns_to_go, observations, self.actions])
        self.history.append((token - self.saved["mean"]) / self.saved["std"])
        self.actions = self.net(np.stack(self.history, axis=1))[:, -1].numpy()
        return self.actions

    def observe(self, rewards, done):
        self.returns_to_go -= rewards
