"""Small envs and a Minari collector for the tests of external datasets."""

import gymnasium
import minari
import numpy as np
from gymnasium.spaces import Box
from minari.data_collector import EpisodeBuffer

from corl_bench import custom_sequence


class Line(gymnasium.Env):
    """Moves along a line, with float64 observations. Subclasses replace `draw_start`."""

    observation_space, action_space = Box(-9, 9, (1,), np.float64), Box(-1, 1, (1,), np.float32)
    metadata = {"render_modes": ["human"]}  # noqa: RUF012

    def __init__(self, speed=1.0, goal=0.0, render_mode=None):
        self.speed, self.goal, self.render_mode = speed, goal, render_mode

    def draw_start(self):
        return self.np_random.uniform(-1, 1)

    def get_observation(self):
        return np.array([self.position])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.draw_start()
        return self.get_observation(), {}

    def step(self, action):
        self.position += self.speed * float(action[0])
        return self.get_observation(), -abs(self.position - self.goal), False, False, {}


def collect_dataset(env, dataset_id="external/line-v0", *, store_seeds=True):
    """Write three random episodes of `env` with plain Minari, and return the task's keys."""
    buffers = []
    env.action_space.seed(0)
    for seed in range(3):
        observations, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):
            action = env.action_space.sample()
            observation, *outcome, _ = env.step(action)
            observations.append(observation)
            steps.append((action, *outcome))
        batch = gymnasium.vector.utils.create_empty_array(env.observation_space, len(observations))
        batch = gymnasium.vector.utils.concatenate(env.observation_space, observations, batch)
        columns = zip(["actions", "rewards", "terminations", "truncations"], zip(*steps, strict=True), strict=True)
        arrays = {name: np.array(column) for name, column in columns}
        buffers.append(EpisodeBuffer(seed=seed if store_seeds else None, observations=batch, **arrays))
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    is_storable = env.spec is not None and isinstance(env.spec.entry_point, str)
    minari.create_dataset_from_buffers(dataset_id, buffers, env if is_storable else None, jpeg_encoding=False, **spaces)
    return {"dataset": dataset_id, "random": -100, "expert": 100}


def make_external_task(keys, **overrides):
    return custom_sequence("external", [keys | overrides])[0]
