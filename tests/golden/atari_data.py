"""Synthetic Atari datasets for the golden tests. `FrameStacks` is the one undocumented name that those tests need."""

import math

import numpy as np

from corl_agents.atari.dueling import shapes
from corl_bench import Dataset
from corl_bench.core.frames import FrameStacks

ACTION_COUNT = 4
_EPISODE_COUNT, _EPISODE_LENGTH = 4, 12


def make_teacher_weights(rng):
    weights = {}
    for name, shape in sorted(shapes(ACTION_COUNT).items()):
        scale = 0.1 if len(shape) == 1 else 1 / math.sqrt(math.prod(shape[1:]))
        weights[name] = (scale * rng.standard_normal(shape) + (name == "norm.weight")).astype(np.float32)
    weights["head.weight"] *= 0.1  # Advantages of the size of the default temperature, so the softmax is not saturated.
    return weights


def make_atari_dataset(seed):
    """The frames are uniform noise. It is incompressible, so the number that fit a budget is the same for any zstd."""
    rng = np.random.default_rng(seed)
    rows = np.arange(_EPISODE_COUNT * _EPISODE_LENGTH)
    episodes, steps = np.divmod(rows, _EPISODE_LENGTH)
    frames = rng.integers(256, size=(len(rows) + _EPISODE_COUNT, 84, 84), dtype=np.uint8)
    is_last = steps == _EPISODE_LENGTH - 1
    return Dataset(
        observations=FrameStacks(frames, rows + episodes, np.minimum(steps, 3).astype(np.int8)),
        actions=rng.integers(ACTION_COUNT, size=len(rows)),
        rewards=rng.choice(np.float32([-3, 0, 5]), len(rows)),
        next_observations=FrameStacks(frames, rows + episodes + 1, np.minimum(steps + 1, 3).astype(np.int8)),
        terminations=is_last & (episodes % 2 == 0),
        truncations=is_last & (episodes % 2 == 1),
        teacher_q=rng.normal(1, 0.1, (len(rows), ACTION_COUNT)).astype(np.float32),
        teacher_weights=make_teacher_weights(rng),
    )
