"""A teacher's weight file, and the policy that collects its dataset."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from corl_agents.atari.dueling import GreedyPolicy, compute_q_values, predict_q_values, shapes, to_pixels
from corl_bench import DatasetError
from corl_bench.utils.arrays import Array
from corl_bench.utils.files import write_atomically

_TIE_TOLERANCE = 1e-4
"""Relative to the largest Q-value, or to 1 if that is smaller. Float32 kernels differ by less than 1e-6."""


class TeacherPolicy(GreedyPolicy):
    """The greedy policy, with near ties decided in float64, so that its actions do not depend on the processor."""

    def __init__(self, weights: Mapping[str, Array | Tensor]) -> None:
        super().__init__(weights)
        self._float64_params = {name: tensor.double() for name, tensor in self._params.items()}

    def __call__(self, stacks: Array) -> Array:
        """Return one action index per frame stack, which is 0 for a finished episode."""
        active_stacks = stacks[self._active_rows]
        q = predict_q_values(self._params, active_stacks).astype(np.float64)
        second_best, best = np.sort(q)[:, -2:].T
        is_near_tie = best - second_best < _TIE_TOLERANCE * np.abs(q).max(1, initial=1)
        if is_near_tie.any():
            pixels = to_pixels(active_stacks[is_near_tie], dtype=torch.float64)
            q[is_near_tie] = compute_q_values(self._float64_params, pixels).numpy()
        actions = np.zeros(len(stacks), np.int64)
        actions[self._active_rows] = q.argmax(1)
        return actions


def save_weights(path: Path, params: Mapping[str, Tensor]) -> None:
    """Write `params` to `path` atomically, as float16 safetensors."""
    arrays = {name: tensor.half().contiguous().numpy() for name, tensor in params.items()}
    write_atomically(path, safetensors.numpy.save(arrays))


def load_weights(path: Path, action_count: int) -> dict[str, Array]:
    """Read the weights at `path` of a teacher for a game with `action_count` actions.

    Raises:
        DatasetError: The file is unreadable, or a tensor is missing, unexpected, of the wrong shape or not finite.
    """
    try:
        weights = safetensors.numpy.load(path.read_bytes())
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise DatasetError(f"{path} is not a readable safetensors file: {error}.") from None
    expected_shapes = shapes(action_count)
    for name in sorted({*expected_shapes, *weights}):
        actual_shape = weights[name].shape if name in weights else "missing"
        if actual_shape != expected_shapes.get(name):
            raise DatasetError(
                f"{path} is not a teacher for a game with {action_count} actions: "
                f"{name} is {actual_shape}, and should be {expected_shapes.get(name, 'absent')}."
            )
        if not np.isfinite(weights[name]).all():
            raise DatasetError(f"{path} is not a usable teacher: {name} has values that are not finite.")
    return {name: weights[name] for name in expected_shapes}
