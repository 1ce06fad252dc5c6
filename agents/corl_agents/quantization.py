"""Stores networks, buffers and the state of a mechanism in fewer bytes."""

from typing import Any, Literal

import numpy as np
import torch

from corl_agents.networks import Params
from corl_bench import Memory
from corl_bench.utils.arrays import to_numpy

Bits = Literal[8, 16, 32]
_INT8_MAX = 127


def quantize_params(params: Params, bits: Bits) -> Memory:
    """Return `params` with 32 or 16 `bits`, or with 8: each weight matrix in int8, with a scale per output unit."""
    if bits == 32:
        return params
    stored: Memory = {}
    for name, tensor in params.items():
        array = to_numpy(tensor)
        if bits == 16 or "weight" not in name:
            stored[name] = array.astype(np.float16)
            continue
        input_axis = 2 if name == "head_weight" else 1
        # Rounded up, so that the largest weight still fits after the scale is stored in float16.
        scales = np.nextafter((np.abs(array).max(input_axis, keepdims=True) / _INT8_MAX).astype(np.float16), np.inf)
        stored[name] = {"values": np.rint(array / scales).astype(np.int8), "scales": scales}
    return stored


def halve_precision(tensors: Memory, dtype: torch.dtype) -> Memory:
    """Return `tensors` with each float32 tensor in the 16-bit `dtype`, saturated at its largest value."""
    limit = torch.finfo(dtype).max
    return {
        name: value.clamp(-limit, limit).to(dtype) if getattr(value, "dtype", None) is torch.float32 else value
        for name, value in tensors.items()
    }


def dequantize_params(stored: Memory) -> Memory:
    """Return the output of `quantize_params` or `halve_precision` with its quantised entries in float32."""
    return {name: _dequantize_entry(entry) for name, entry in stored.items()}


def _dequantize_entry(entry: Any) -> Any:
    if isinstance(entry, dict) and entry.keys() == {"values", "scales"}:
        return entry["values"] * entry["scales"].astype(np.float32)
    return to_numpy(entry).astype(np.float32) if str(getattr(entry, "dtype", "")).endswith("float16") else entry
