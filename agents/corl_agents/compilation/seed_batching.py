"""Runs the training step of several seeds as one compiled graph, by `vmap` over the step's trace."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.func import vmap

from corl_agents.compilation.step import CompiledStep, Outputs

_ROUNDS_PER_BLOCK = 25
"""Rounds that are sampled at once, so that sampling costs a few kernel launches per block instead of per round."""


class Sampler(Protocol):
    def __call__(self, *block_shape: int) -> Sequence[Tensor]:
        """Return the arguments of a step, each with the leading axes `block_shape`."""


def make_training_round(
    steps: Sequence[Callable[..., Outputs]],
    samplers: Sequence[Sampler],
    *,
    compile: bool,
    traceable: bool,
    bfloat16: bool,
) -> Callable[[], Sequence[Sequence[Tensor] | Tensor]]:
    """Return a function that runs each seed's step on a batch from its sampler, and returns `[output][seed]`.

    Several steps must be traceable. The other arguments are as in `CompiledStep`.
    """
    if len(steps) == 1:
        step = CompiledStep(steps[0], compile=compile, traceable=traceable, bfloat16=bfloat16)
        return lambda: [(output,) for output in step(*samplers[0]())]
    batched_step = BatchedStep(steps, compile=compile, bfloat16=bfloat16)
    pending_rounds: list[tuple[Tensor, ...]] = []

    def run_round() -> Outputs:
        if not pending_rounds:
            blocks = zip(*(sampler(_ROUNDS_PER_BLOCK) for sampler in samplers), strict=True)
            pending_rounds.extend(zip(*(torch.stack(block, dim=1).unbind() for block in blocks), strict=True))
        return batched_step(*pending_rounds.pop(0))

    return run_round


class BatchedStep:
    """Runs `steps[i]` on row i of each argument, and returns the stacked outputs.

    The first call traces each step, and turns the tensors of its state into views of one stacked tensor, so that code
    outside the step still reads and writes each seed's own. A tensor that all steps share stays as it is.

    Args:
        steps: One traceable step per seed. They may differ only in the values of their tensors.
        compile, bfloat16: As in `CompiledStep`.
    """

    def __init__(self, steps: Sequence[Callable[..., Outputs]], *, compile: bool, bfloat16: bool = False) -> None:
        self._steps, self._compile, self._bfloat16 = steps, compile, bfloat16
        self.stacked_step: CompiledStep | None = None

    def __call__(self, *args: Tensor) -> Outputs:
        """Run each step once. The first call raises `ValueError` if their operations or shapes differ."""
        return self.stacked_step(*args) if self.stacked_step else self._trace_and_stack(args)

    def _trace_and_stack(self, args: Sequence[Tensor]) -> Outputs:
        from corl_agents.compilation.tracing import record_step

        traces = [record_step(step, [arg[index] for arg in args]) for index, step in enumerate(self._steps)]
        if any(trace.signature != traces[0].signature for trace in traces):
            raise ValueError(
                "The seeds cannot be batched, because their training steps differ in operations or shapes."
            )
        state, state_axes = zip(
            *map(_stack_in_place, zip(*(trace.state for trace in traces), strict=True)), strict=True
        )
        stacked_graph = vmap(traces[0].module, in_dims=(*(0 for _ in args), *state_axes))
        output_count = len(traces[0].outputs)
        self.stacked_step = CompiledStep(
            lambda *args: tuple(stacked_graph(*args, *state))[:output_count],
            compile=self._compile,
            traceable=True,
            bfloat16=self._bfloat16,
        )
        return tuple(map(torch.stack, zip(*(trace.outputs for trace in traces), strict=True)))


def _stack_in_place(tensors: tuple[Tensor, ...]) -> tuple[Tensor, int | None]:
    """Return one tensor that holds all of `tensors`, and its seed axis."""
    if all(tensor is tensors[0] for tensor in tensors):
        return tensors[0], None
    stacked = torch.stack(tensors)
    for tensor, row in zip(tensors, stacked, strict=True):
        tensor.data = row
    return stacked, 0
