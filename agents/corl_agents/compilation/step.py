"""Compiles a whole training step (losses, gradients, optimisers, target networks) into one graph.

Modules that use private torch APIs are imported only where a failure falls back to eager execution.
"""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from corl_agents.compilation.precision import get_matmul_dtype
from corl_bench import report_computation

Outputs = tuple[Tensor, ...]
PRELOAD_MODULES = ("corl_agents", "torch._inductor.package", "torch._inductor.codecache", "torch.utils.cpp_extension")
"""This package, and what loading a compiled step imports. Importing them takes longer than a short task."""
_MIN_STEPS_TO_COMPILE = 1_000


def should_compile(compile_option: bool | None, step_count: int) -> bool:
    """Return `compile_option`, or if that is None, whether `step_count` is large enough to amortise compilation."""
    return step_count >= _MIN_STEPS_TO_COMPILE if compile_option is None else compile_option


def is_traceable(part: object) -> bool:
    """Return whether the class of `part`, a guard or a learner, declares `traceable = True` in its own body.

    That declares that the methods called within a step hold all state in tensors, update those in place, and have no
    control flow that depends on their values. It is not inherited, since a subclass may add state in Python objects.
    """
    return vars(type(part)).get("traceable") is True


class CompiledStep:
    """A callable that runs `step` compiled, or eagerly with a warning if compilation fails, as without a C++ compiler.

    Args:
        step: A function from tensors, whose shapes must not change between calls, to a tuple of tensors.
        compile: False always runs `step` eagerly.
        traceable: Whether `step` meets the conditions of `is_traceable`. It is then traced once, which is faster than
            `torch.compile`, and a call may overwrite the previous call's outputs.
        bfloat16: With `traceable`, whether matrix products use bfloat16 on a device that supports it.
    """

    def __init__(
        self, step: Callable[..., Outputs], *, compile: bool = True, traceable: bool = False, bfloat16: bool = False
    ) -> None:
        self.is_compiled = compile
        self._step, self._traceable, self._bfloat16 = step, traceable, bfloat16
        self._call = self._compile_and_call if compile else step
        self._reported_state: bool | None = None

    def __call__(self, *args: Tensor) -> Outputs:
        """Run the step exactly once, and return its outputs. The first call also compiles it."""
        torch.set_flush_denormal(True)  # Adam's moments of dead units decay to denormals, which are slow.
        try:
            outputs = self._call(*args)
        finally:
            torch.set_flush_denormal(False)  # The mode would affect NumPy and MuJoCo too.
        if self._reported_state != self.is_compiled:
            self._reported_state = self.is_compiled
            # A step whose input is in bfloat16, as Atari pixels may be, multiplies in that dtype by itself.
            dtype = self._get_product_dtype(args[0]) if self.is_compiled and self._traceable else args[0].dtype
            report_computation(precision=str(dtype).removeprefix("torch."), compiled=self.is_compiled)
        return outputs

    def _get_product_dtype(self, first_argument: Tensor) -> torch.dtype:
        return get_matmul_dtype(first_argument.device) if self._bfloat16 else first_argument.dtype

    def _compile_and_call(self, *args: Tensor) -> Outputs:
        device_type, has_started, outputs = args[0].device.type, False, None

        def run_step(*inputs: Tensor) -> Outputs:
            nonlocal has_started, outputs
            has_started = True
            return (outputs := self._step(*inputs))

        try:
            if self._traceable and device_type in ("cpu", "cuda"):
                from corl_agents.compilation.tracing import trace_and_compile

                dtype = get_matmul_dtype(args[0].device) if self._bfloat16 else torch.float32
                self._call = trace_and_compile(run_step, args, dtype)
            else:
                self._call = self._compile_with_dynamo(device_type)
        except Exception as error:  # Compilers raise many types of exception, and none need end a run.
            if has_started and outputs is None:
                raise  # The step itself failed. Running it again would repeat part of its update.
            self._fall_back_to_eager(error)
        return self._call(*args) if outputs is None else outputs

    def _compile_with_dynamo(self, device_type: str) -> Callable[..., Outputs]:
        from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

        options: dict[str, Any] = {"cpp_wrapper": device_type == "cpu", "compile_threads": 1}
        compiled_step = torch.compile(self._step, fullgraph=True, dynamic=False, options=options)

        def call_with_fallback(*args: Tensor) -> Outputs:
            try:
                return compiled_step(*args)
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                self._fall_back_to_eager(error)
            return self._step(*args)  # Compilation precedes execution, so no part of the step runs twice.

        return call_with_fallback

    def _fall_back_to_eager(self, error: Exception) -> None:
        cause = str(error).strip().partition("\n")[0]
        for directory in (torch.__path__[0], os.environ.get("TORCHINDUCTOR_CACHE_DIR", "")):
            if " " in directory:
                cause += f". PyTorch's compiler cannot handle the space in {directory}"
        warnings.warn(f"Training without compilation, which is slower: {cause}", stacklevel=2)
        self.is_compiled, self._call = False, self._step
