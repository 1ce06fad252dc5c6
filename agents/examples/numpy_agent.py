"""The smallest useful agent: ridge regression on the actions of the best episodes, with no framework."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Ridge:
    penalty: float = 1.0
    best_share: float = 0.25

    def learn(self, task, data, memory):
        threshold = np.quantile(data.episode_returns, 1 - self.best_share)
        is_top_episode = np.repeat(data.episode_returns >= threshold, np.diff(data.episode_bounds)[:, 0])
        inputs = append_bias(data.observations[is_top_episode])
        gram = inputs.T @ inputs + self.penalty * np.eye(inputs.shape[1])
        return {**memory, task.index: np.linalg.solve(gram, inputs.T @ data.actions[is_top_episode])}

    def policy(self, task, memory):
        return lambda observations: append_bias(observations) @ memory[task.index]


def append_bias(observations):
    return np.column_stack([observations, np.ones(len(observations))])
