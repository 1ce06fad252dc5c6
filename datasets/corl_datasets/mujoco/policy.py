"""SAC's actor in NumPy, so that building a dataset does not import PyTorch."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from corl_bench.utils.arrays import Array

LOG_STD_RANGE = (-5.0, 2.0)


class GaussianPolicy:
    """A tanh-squashed Gaussian policy.

    Args:
        weights: The actor's parameters, each with a leading ensemble axis of length 1. They are not copied.
        rng: The generator that samples actions. Without one, the policy takes its mean action.
    """

    def __init__(self, weights: dict[str, Array], rng: np.random.Generator | None = None) -> None:
        self.weights, self.rng = {name: array[0] for name, array in weights.items()}, rng

    @classmethod
    def load(cls, path: Path, rng: np.random.Generator | None = None) -> GaussianPolicy:
        """Load the actor in the safetensors file `path`. `rng` is passed to the constructor."""
        return cls(safetensors.numpy.load_file(path), rng)

    def __call__(self, observations: Array) -> Array:
        """Return one action in [-1, 1] per row of `observations`."""
        weights, hidden = self.weights, observations
        for layer in (0, 1):
            hidden = np.maximum(hidden @ weights[f"weight{layer}"] + weights[f"bias{layer}"], 0)
        actions, log_std = np.hsplit(hidden @ weights["head_weight"].T + weights["head_bias"], 2)
        if self.rng is not None:
            std = np.exp(log_std.clip(*LOG_STD_RANGE))
            actions = actions + std * self.rng.standard_normal(actions.shape, dtype=np.float32)
        return np.asarray(np.tanh(actions))
