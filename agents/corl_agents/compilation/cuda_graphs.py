"""Compiles a traced step for CUDA, and launches all its kernels at once as a CUDA graph.

The kernels are so small that launching them one by one takes several times as long as their execution.
"""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

# Without `deterministic`, timings would choose between kernels that round differently.
_OPTIONS = {"compile_threads": 1, "deterministic": True}


def compile_for_cuda(
    module: fx.GraphModule, args: Sequence[Tensor], state: Sequence[Tensor]
) -> Callable[..., Sequence[Tensor]]:
    """Return `module(*args, *state)` as a compiled function of `args`. A call overwrites the previous outputs."""
    with torch.cuda.device(args[0].device):
        static_inputs = [tensor.clone() for tensor in args]
        compiled = torch.compile(module, fullgraph=True, dynamic=False, options=dict(_OPTIONS))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TensorFloat32")  # The wide products are in bfloat16 already.
            compiled(*static_inputs, *map(torch.clone, state))  # Compiles, which cannot happen during a capture.
        if _has_cpu_operator(module):
            return lambda *args: compiled(*args, *state)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            outputs: Sequence[Tensor] = compiled(*static_inputs, *state)

    def replay_graph(*args: Tensor) -> Sequence[Tensor]:
        torch.foreach.copy_(static_inputs, args)
        graph.replay()
        return outputs

    return replay_graph


def _has_cpu_operator(module: fx.GraphModule) -> bool:
    """Detect this package's operators, such as GEM's solver. They run on the CPU, so a CUDA graph cannot hold them."""
    return any(getattr(node.target, "namespace", "") == "corl_agents" for node in module.graph.nodes)
