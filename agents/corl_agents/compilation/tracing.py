"""Traces a step once, into a graph of tensor operations, and compiles that for its device.

Compared with `torch.compile`, this avoids the guard checks on every call and most of the start-up time of each new
process. Python side effects are not replayed, so the step must hold all its state in tensors and update those in place.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from corl_agents.compilation.aot_inductor import compile_for_cpu, get_layouts
from corl_agents.compilation.cuda_graphs import compile_for_cuda
from corl_agents.compilation.matmul_mode import MatmulPrecisionMode

Step = Callable[..., tuple[Tensor, ...]]


class Trace(NamedTuple):
    """One execution of a step. `module(*args, *state)` repeats it."""

    module: fx.GraphModule
    state: list[Tensor]
    outputs: tuple[Tensor, ...]

    @property
    def signature(self) -> object:
        """Equal for two traces if either's `module` can run on the other's `state`."""
        return self.module.code, get_layouts(self.state)


def record_step(step: Step, args: Sequence[Tensor], matmul_dtype: torch.dtype = torch.float32) -> Trace:
    """Execute `step(*args)` once, with its matrix products in `matmul_dtype`, and return the recorded operations.

    Raises:
        RuntimeError: if the step reads a tensor's value into Python, or two tensors of its state share memory.
    """
    with _GraphRecorder(args) as recorder, MatmulPrecisionMode(matmul_dtype):
        outputs = step(*args)
        graph_outputs = outputs or (args[0].new_zeros(()),)  # A compiled graph must have an output.
    recorder.graph.output(tuple(map(recorder.get_node, graph_outputs)))
    if recorder.graph.find_nodes(op="call_function", target=torch.ops.aten._local_scalar_dense.default):
        raise RuntimeError("the step reads the value of a tensor")
    if len({tensor.untyped_storage().data_ptr() for tensor in recorder.state}) < len(recorder.state):
        raise RuntimeError("two tensors of the step's state share memory")
    return Trace(fx.GraphModule(torch.nn.Module(), recorder.graph), recorder.state, outputs)


def trace_and_compile(step: Step, args: Sequence[Tensor], matmul_dtype: torch.dtype) -> Step:
    """Call `record_step`, and compile the trace. The errors of both propagate.

    Returns:
        The compiled step. It raises `ValueError` if its arguments differ from `args` in shape, stride or dtype.
    """
    module, state, outputs = record_step(step, args, matmul_dtype)
    expected_layouts, output_count = get_layouts(args), len(outputs)
    compiled_graph = (compile_for_cuda if args[0].is_cuda else compile_for_cpu)(module, args, state)

    def call_graph(*args: Tensor) -> tuple[Tensor, ...]:
        if get_layouts(args) != expected_layouts:
            raise ValueError(f"The compiled step expects the layouts {expected_layouts}, not {get_layouts(args)}.")
        return tuple(compiled_graph(*args)[:output_count])

    return call_graph


class _GraphRecorder(TorchDispatchMode):
    """Records operations into `graph`, whose arguments are `args` and then `state`: every other tensor that they read.

    `make_fx` gives the same graph, but computes metadata for each node, which takes longer than a short task.
    """

    def __init__(self, args: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = fx.Graph()
        self.state: list[Tensor] = []
        self._nodes = {tensor: self.graph.placeholder(f"argument_{index}") for index, tensor in enumerate(args)}
        self._last_placeholder = self._nodes[args[-1]]

    def get_node(self, value: Any) -> Any:
        """Return the node that computes the tensor `value`. Any other value is a constant."""
        if not isinstance(value, Tensor):
            return value
        if value not in self._nodes:
            with self.graph.inserting_after(self._last_placeholder):
                self._nodes[value] = self._last_placeholder = self.graph.placeholder(f"state_{len(self.state)}")
            self.state.append(value)
        return self._nodes[value]

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.lift_fresh.default:  # A literal tensor, which each call must start from again.
            func = torch.ops.aten.clone.default
        node = self.graph.call_function(func, *fx.node.map_aggregate((tuple(args), kwargs or {}), self.get_node))
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self._nodes[result] = node
        elif isinstance(result, tuple | list):
            for index, item in enumerate(result):
                self._nodes[item] = self.graph.call_function(operator.getitem, (node, index))
        return result
