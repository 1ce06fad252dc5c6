"""Converts arrays of any framework to NumPy, without importing the framework."""

import math
import sys
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_ML_DTYPE_PREFIXES = ("bfloat16", "float8_", "float6_", "float4_")
_ML_INTEGER_DTYPES = ("int1", "int2", "int4", "uint1", "uint2", "uint4")


def is_ml_dtype(name: str) -> bool:
    """Return whether `name` is a low-precision dtype that `ml_dtypes` adds to NumPy."""
    return name.startswith(_ML_DTYPE_PREFIXES) or name in _ML_INTEGER_DTYPES


def get_dtype(name: str) -> np.dtype[Any]:
    """Return the NumPy or `ml_dtypes` dtype called `name`. Raises `TypeError` if there is none."""
    if is_ml_dtype(name):
        import ml_dtypes  # noqa: F401  # Registers its dtypes with NumPy, and is slow to import.
    return np.dtype(name)


def is_tensor(value: object) -> bool:
    """Return whether `value` is a PyTorch tensor."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_numpy(value: Any) -> Array:
    """Return `value` as a NumPy array, which shares its buffer where possible. Conversion errors propagate."""
    if not is_tensor(value):
        return np.asarray(value)
    torch, tensor = sys.modules["torch"], value.detach().cpu()
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    if is_ml_dtype(dtype_name):
        bits = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8)
        return np.asarray(bits.numpy().view(get_dtype(dtype_name)))
    return np.asarray(tensor.numpy(force=True))


@dataclass(frozen=True)
class ArrayView:
    """The values of an array, and the location of its elements on their original device."""

    values: Array
    axis_order: tuple[int, ...]
    """The axes by decreasing stride, which is the order of the elements in the buffer."""
    buffer_key: Hashable
    """Equal for aliases, transposes and contiguous reshapes of one array, as long as that array is alive."""

    @classmethod
    def from_array(cls, array: Any) -> ArrayView:
        """Return the view of a NumPy, PyTorch or JAX array. Conversion errors propagate."""
        values = to_numpy(array)
        device, address, strides = "cpu", values.ctypes.data, values.strides
        if is_tensor(array) and not array.is_cpu:  # `values` is a new copy on every call.
            device = f"{array.device} {array.is_conj()} {array.is_neg()}"
            address, strides = array.data_ptr(), tuple(stride * values.itemsize for stride in array.stride())
        axis_order = tuple(sorted(range(values.ndim), key=lambda axis: -strides[axis]))
        dimensions = tuple((values.shape[axis], strides[axis]) for axis in axis_order if values.shape[axis] != 1)
        is_dense = all(
            stride == values.itemsize * math.prod(size for size, _ in dimensions[index + 1 :])
            for index, (_, stride) in enumerate(dimensions)
        )
        return cls(values, axis_order, (device, address, values.dtype, values.size if is_dense else dimensions))


def make_read_only(array: Array) -> Array:
    """Return a read-only view of `array`, which itself stays writable."""
    view = array.view()
    view.flags.writeable = False
    return view
