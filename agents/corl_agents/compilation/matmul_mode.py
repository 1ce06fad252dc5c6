"""A dispatch mode that lowers the precision of matrix products while a step is traced."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_MATMUL_OPERATORS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default)
_MIN_DIMENSION = 16
"""A product with a smaller dimension takes less time in float32 than the overhead of a bfloat16 call."""


class MatmulPrecisionMode(TorchDispatchMode):
    """Within this context, float32 matrix products round their factors and result to `dtype`, in gradients too.

    Unlike under autocast, every tensor that the caller sees stays float32.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtype = dtype

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _MATMUL_OPERATORS and args[0].dtype == torch.float32 != self.dtype:
            left, right = args
            if min(*left.shape[-2:], right.shape[-1]) >= _MIN_DIMENSION:
                return self._multiply(left, right)
        return func(*args, **kwargs or {})

    def _multiply(self, left: Tensor, right: Tensor) -> Tensor:
        if left.dim() == 2:
            return torch.mm(self._cast(left), self._cast(right)).float()
        if len(left) == 1:  # oneDNN would copy a transposed batch of one.
            return self._multiply(left[0], right[0])[None]
        return torch.bmm(self._cast(left), self._cast(right)).float()

    def _cast(self, matrix: Tensor) -> Tensor:
        """Cast `matrix` in its storage order, so that the compiler does not transpose it."""
        return matrix.to(self.dtype) if matrix.stride(-1) == 1 else matrix.mT.to(self.dtype).mT
