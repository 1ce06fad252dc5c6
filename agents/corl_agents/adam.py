"""Adam on a dict of tensors, in a form that compiles into the same graph as the gradients."""

import math

import torch

from corl_agents.networks import Params, zeros_like

_BETA1, _BETA2 = 0.9, 0.999


class Adam:
    """Updates `params` in place, as `torch.optim.Adam` does with its defaults.

    Args:
        params: The tensors to optimise, by name.
        learning_rate: The initial step size. Change it with `optimizer.learning_rate.fill_(value)`.
        epsilon: Added to the root of the second moment.
    """

    def __init__(self, params: Params, learning_rate: float, epsilon: float = 1e-8) -> None:
        device = next(iter(params.values())).device
        self.params, self.epsilon = params, epsilon
        self.learning_rate = torch.tensor(learning_rate, device=device)  # A tensor, so a change does not recompile.
        self.first_moment, self.second_moment = zeros_like(params), zeros_like(params)
        # The bias corrections 1 - beta^t, by recurrence: the compiler would evaluate a power per weight.
        self.first_correction, self.second_correction = torch.zeros((), device=device), torch.zeros((), device=device)

    def step(self, grads: Params) -> None:
        """Apply one update, given the gradient of each tensor in `params`."""
        self.first_correction.mul_(_BETA1).add_(1 - _BETA1)
        self.second_correction.mul_(_BETA2).add_(1 - _BETA2)
        step_size, square_scale = self.learning_rate / self.first_correction, 1 / self.second_correction
        for name, tensor in self.params.items():
            mean = self.first_moment[name].mul_(_BETA1).add_((1 - _BETA1) * grads[name])
            square = self.second_moment[name].mul_(_BETA2).add_((1 - _BETA2) * grads[name].square())
            tensor.sub_(step_size * mean / ((square * square_scale).sqrt() + self.epsilon))

    def state_dict(self) -> Params:
        """Return the parameters and the optimiser state by unique names. The tensors are not copied."""
        groups = {"params": self.params, "mean": self.first_moment, "square": self.second_moment}
        state = {f"{prefix}.{name}": tensor for prefix, group in groups.items() for name, tensor in group.items()}
        return {**state, "mean_weight": self.first_correction, "square_weight": self.second_correction}


def compute_cosine_decay(step: int, step_count: int) -> float:
    """Return the learning-rate multiplier, which falls from 1 at step 0 to 0 at `step_count`."""
    return (1 + math.cos(math.pi * step / step_count)) / 2
