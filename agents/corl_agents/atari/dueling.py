"""The dueling Q-network (Wang et al., 2016) that teachers and students share, at half the usual width."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from corl_agents.networks import Params
from corl_bench.core.frames import FrameStacks
from corl_bench.utils.arrays import Array

_CONVOLUTIONS = ((4, 16, 8, 4), (16, 32, 4, 2), (32, 32, 3, 1))  # in, out, kernel, stride
_FEATURE_COUNT, _HIDDEN_SIZE = 32 * 7 * 7, 256
HEAD_KEYS = ("head.weight", "head.bias")


def shapes(action_count: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor, by name. The head's outputs are the state value, then the advantages."""
    kernels = {f"conv{i}": (out, inputs, size, size) for i, (inputs, out, size, _) in enumerate(_CONVOLUTIONS)}
    hidden_layers = {**kernels, "hidden": (_HIDDEN_SIZE, _FEATURE_COUNT), "norm": (_HIDDEN_SIZE,)}
    return {
        f"{layer}.{kind}": shape if kind == "weight" else shape[:1]
        for layer, shape in {**hidden_layers, "head": (1 + action_count, _HIDDEN_SIZE)}.items()
        for kind in ("weight", "bias")
    }


def init_network(action_count: int, rng: torch.Generator) -> Params:
    """Return random weights for `action_count` actions, on the device of `rng`."""
    params = {}
    for name, shape in shapes(action_count).items():
        if len(shape) == 1:
            params[name] = torch.full(shape, float(name == "norm.weight"), device=rng.device)
        else:
            gain = 0.1 if name == "head.weight" else 1.0
            params[name] = torch.randn(shape, generator=rng, device=rng.device) * gain / math.sqrt(math.prod(shape[1:]))
    return load_network(params, rng.device)


def load_network(weights: Mapping[str, Array | Tensor], device: str | torch.device = "cpu") -> Params:
    """Return float32 copies of `weights` on `device`, with the convolution kernels in channels-last layout."""

    def copy_tensor(value: Array | Tensor) -> Tensor:
        tensor = value if isinstance(value, Tensor) else torch.tensor(value)
        layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
        return tensor.to(device, torch.float32, memory_format=layout, copy=True)

    return {name: copy_tensor(value) for name, value in weights.items()}


def to_pixels(stacks: Array, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32) -> Tensor:
    """Convert (batch, 4, 84, 84) uint8 `stacks` to a channels-last tensor. The large matmuls then use its `dtype`.

    Each pixel's four bytes are packed as one word, which is several times faster than a transposing copy. Call this
    outside a compiled graph, where the conversion from bytes is ten times as slow.
    """
    words = stacks[:, 3].astype("<u4")
    for frame in (2, 1, 0):
        words <<= 8
        words |= stacks[:, frame]
    return torch.from_numpy(words[..., None].view(np.uint8)).to(device).to(dtype).permute(0, 3, 1, 2)


def compute_hidden_layer(params: Params, pixels: Tensor) -> Tensor:
    """Return the float32 input of the head, given the output of `to_pixels`."""
    x, dtype = pixels, pixels.dtype
    for i, (*_, stride) in enumerate(_CONVOLUTIONS):
        weight = params[f"conv{i}.weight"] / (255 if i == 0 else 1)  # Cheaper than scaling the pixels.
        x = torch.relu(functional.conv2d(x, weight.to(dtype), params[f"conv{i}.bias"].to(dtype), stride))
    x = functional.linear(x.permute(0, 2, 3, 1).flatten(1), params["hidden.weight"].to(dtype)).float()
    x = x + params["hidden.bias"]
    return torch.relu(functional.layer_norm(x, [_HIDDEN_SIZE], params["norm.weight"], params["norm.bias"]))


def apply_head(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return the Q-values for the activations `hidden`: the state value plus the centred advantages."""
    outputs = functional.linear(hidden, weight, bias)
    value, advantages = outputs[:, :1], outputs[:, 1:]
    return value + advantages - advantages.mean(1, keepdim=True)


def compute_q_values(params: Params, pixels: Tensor) -> Tensor:
    """Return the differentiable Q-values, as (batch, action), given the output of `to_pixels`."""
    return apply_head(compute_hidden_layer(params, pixels), *(params[name] for name in HEAD_KEYS))


def predict_q_values(params: Params, stacks: Array | FrameStacks, dtype: torch.dtype = torch.float32) -> Array:
    """Return the Q-values of any number of uint8 `stacks`, computed in `dtype` in cache-sized batches."""
    device = params["head.bias"].device
    # Preallocated: thousands of small results allocated between large temporaries fragment the heap by gigabytes.
    q_values = torch.empty(len(stacks), len(params["head.bias"]) - 1, device=device)
    for start in range(0, len(stacks), 32):
        q_values[start : start + 32] = compute_q_values(params, to_pixels(stacks[start : start + 32], device, dtype))
    return q_values.cpu().numpy()


class GreedyPolicy:
    """Selects the action with the highest Q-value. It skips the finished episodes of a batch, and returns 0 there."""

    def __init__(self, network: Mapping[str, Array | Tensor], device: str | torch.device = "cpu") -> None:
        self._params = load_network(network, device)
        self._active_rows: Array | slice = slice(None)

    def __call__(self, stacks: Array) -> Array:
        actions = np.zeros(len(stacks), np.int64)
        actions[self._active_rows] = predict_q_values(self._params, stacks[self._active_rows]).argmax(1)
        return actions

    def observe(self, rewards: Array, done: Array) -> None:
        """Record which episodes are `done`. Once all are, the next call starts a new batch."""
        self._active_rows = slice(None) if done.all() else ~done
