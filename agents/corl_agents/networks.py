"""Networks as plain functions of a dict of tensors.

In this form a network goes into `Memory` as it is, `torch.func.grad` differentiates it, and a whole
update compiles into one graph.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

Params = dict[str, Tensor]


def init_mlp(sizes: Sequence[int], rng: torch.Generator, *, members: int = 1) -> Params:
    """Create an ensemble of independent ReLU networks, initialised as `nn.Linear` is.

    Args:
        sizes: The layer widths, (input, *hidden, output).
        rng: The generator to sample from. The tensors are on its device.
        members: The number of networks.

    Returns:
        The parameters. Hidden weights are (member, in, out) and the output weight is (member, out, in): for each
        shape, the layout that the BLAS multiplies faster.
    """

    def sample_uniform(fan_in: int, *shape: int) -> Tensor:
        return (2 * torch.rand(members, *shape, generator=rng, device=rng.device) - 1) / math.sqrt(fan_in)

    params = {}
    for layer, (fan_in, fan_out) in enumerate(pairwise(sizes[:-1])):
        params[f"weight{layer}"] = sample_uniform(fan_in, fan_in, fan_out)
        params[f"bias{layer}"] = sample_uniform(fan_in, 1, fan_out)
    params["head_weight"] = sample_uniform(sizes[-2], sizes[-1], sizes[-2])
    params["head_bias"] = sample_uniform(sizes[-2], 1, sizes[-1])
    return params


def compute_features(params: Params, x: Tensor, layer_norm: bool = False) -> Tensor:
    """Return the last hidden layer of `mlp`, which takes the same arguments, as (member, batch, hidden)."""

    def activate(x: Tensor) -> Tensor:
        return torch.relu(torch.layer_norm(x, x.shape[-1:]) if layer_norm else x)

    # A column of ones folds the first bias into the product, which saves a pass over the batch for its gradient.
    # The width is then padded to a multiple of four with zero weights, since the BLAS is slow on other widths.
    weight, padding = params["weight0"], -(x.shape[-1] + 1) % 4
    x = torch.cat([x, x.new_ones(*x.shape[:-1], 1 + padding)], dim=-1)
    weight = torch.cat([weight, params["bias0"], weight.new_zeros(len(weight), padding, weight.shape[2])], dim=1)
    x = activate(torch.bmm(x.expand(len(weight), -1, -1), weight))
    layer = 1
    while f"weight{layer}" in params:
        weight = params[f"weight{layer}"]
        x = activate(torch.bmm(x.expand(len(weight), -1, -1), weight) + params[f"bias{layer}"])
        layer += 1
    return x


def mlp(params: Params, x: Tensor, layer_norm: bool = False) -> Tensor:
    """Evaluate the networks that `init_mlp` created.

    Args:
        params: The ensemble's parameters.
        x: Inputs of shape (batch, in), or (member, batch, in) for a batch per member.
        layer_norm: Whether to normalise each hidden layer before its ReLU.

    Returns:
        Outputs of shape (member, batch, out).
    """
    hidden, weight = compute_features(params, x, layer_norm), params["head_weight"]
    if weight.shape[1] == 1:  # As a sum it fuses with the ReLU, and the BLAS is slow on one column.
        return (hidden * weight).sum(-1, keepdim=True) + params["head_bias"]
    # With so few outputs, the transposed product is twice as fast.
    return torch.stack([(w @ h.T).T for h, w in zip(hidden, weight, strict=True)]) + params["head_bias"]


def q_values(critics: Params, observations: Tensor, actions: Tensor, layer_norm: bool = False) -> Tensor:
    """Return each critic's value of each observation-action pair, as (member, batch). `layer_norm` is as in `mlp`."""
    return mlp(critics, torch.cat([observations, actions], dim=-1), layer_norm)[..., 0]


def clone(params: Params) -> Params:
    """Return a copy of `params` that shares no memory with it."""
    return {name: tensor.clone() for name, tensor in params.items()}


def zeros_like(params: Params) -> Params:
    """Return zero tensors with the names and shapes of `params`."""
    return {name: torch.zeros_like(tensor) for name, tensor in params.items()}


def polyak(target: Params, source: Params, rate: float) -> None:
    """Apply Polyak averaging in place: `target += rate * (source - target)`."""
    for name, tensor in target.items():
        tensor.add_(rate * (source[name] - tensor))
