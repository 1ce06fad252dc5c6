"""Reparameterises the first layer, so that its inputs are three amplified frame differences and the newest frame.

This separates a small moving object from the background, so it is learned in far fewer steps. The change of basis folds
into the kernel, so the stored network takes ordinary frame stacks.
"""

import torch
from torch import Tensor

from corl_agents.networks import Params


class MotionBasis:
    """Converts the first layer's kernel between the frame-difference basis and the frame basis."""

    def __init__(self, device: str | torch.device = "cpu") -> None:
        self._basis = torch.tensor([[-4.0, 4, 0, 0], [0, -4, 4, 0], [0, 0, -4, 4], [0, 0, 0, 1]], device=device)

    def to_network(self, params: Params) -> Params:
        """Return the frame-basis network that is equivalent to the frame-difference `params`."""
        return _change_basis(params, self._basis)

    def from_network(self, network: Params) -> Params:
        """Return the frame-difference parameters that are equivalent to the frame-basis `network`."""
        return _change_basis(network, self._basis.inverse())


class FrameBasis:
    """The identity conversion, for a first layer that is trained on ordinary frame stacks."""

    def to_network(self, params: Params) -> Params:
        """Return `params`."""
        return params

    def from_network(self, network: Params) -> Params:
        """Return `network`."""
        return network


def _change_basis(params: Params, basis: Tensor) -> Params:
    kernel = (params["conv0.weight"][:, :, None] * basis[:, :, None, None]).sum(1)
    return {**params, "conv0.weight": kernel.contiguous(memory_format=torch.channels_last)}
