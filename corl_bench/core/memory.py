"""The state that an agent keeps between tasks: its cost in bytes, and its file format."""

import json
from functools import cache
from typing import Any

import numpy as np
import safetensors.numpy

from corl_bench.core.memory_encoder import MAPPING_TAGS, MemoryEncoder, MemoryUsage
from corl_bench.errors import StorageError
from corl_bench.utils.arrays import Array, get_dtype

Memory = dict[Any, Any]
"""Nested dicts, lists and tuples of arrays, numbers, strings, bytes and None."""

FORMAT_VERSION = 2


def measure_memory(memory: Memory) -> MemoryUsage:
    """Return the bytes that `memory` holds.

    Raises:
        AgentError: `memory` has an entry that would not be restored as it is. The message names its key path.
    """
    return MemoryEncoder(memory).usage


def memory_bytes(memory: Memory, task_count: int = 1) -> int:
    """Return the cost of `memory` that the budget counts.

    Args:
        memory: What `learn` returns.
        task_count: The number of tasks learned, each of which adds an allowance for keys and structure.
            The default gives an upper bound for every task.

    Raises:
        AgentError: `memory` has an entry that would not be restored as it is. The message names its key path.
    """
    return measure_memory(memory).count_charges(task_count).total()


def dumps(memory: Memory) -> bytes:
    """Return `memory` as a safetensors file: one byte string per distinct array, and a JSON `layout` of the nesting.

    The file is marked as format 1 unless it needs a feature of format 2, so a memory's hash does not depend on
    the release that wrote it.

    Raises:
        AgentError: `memory` has an entry that would not be restored as it is.
    """
    encoder = MemoryEncoder(memory)
    blobs = {blob.name: blob.serialize() for blob in encoder.blobs.values()}
    layout = json.dumps({"format_version": encoder.format_version, "memory": encoder.layout})
    return safetensors.numpy.save({**blobs, "layout": np.frombuffer(layout.encode(), np.uint8)})


def loads(content: bytes) -> Memory:
    """Return the memory that `dumps` of this or an earlier release wrote. Nothing that the file names is imported.

    Raises:
        StorageError: The file has a newer format.
    """
    blobs = safetensors.numpy.load(content)
    layout = json.loads(blobs["layout"].tobytes())
    if layout["format_version"] > FORMAT_VERSION:
        raise StorageError("This memory was saved by a newer corl-bench. Upgrade to read it.")
    mapping_types = {tag: mapping_type for mapping_type, tag in MAPPING_TAGS.items()}

    @cache  # Tied arrays are restored as one object.
    def decode_array(name: str, dtype: str, shape: tuple[int, ...], axis_order: tuple[int, ...] = ()) -> Array:
        axes = axis_order or range(len(shape))
        stored = blobs[name].view(get_dtype(dtype)).reshape([shape[axis] for axis in axes])
        return stored.transpose(np.argsort(axes).tolist())

    def decode(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        match next(iter(node.items()), None):
            case tag, items if tag in mapping_types:
                return mapping_types[tag]({key: decode(item) for key, item in items})
            case "list", items:
                return [decode(item) for item in items]
            case "tuple", items:
                return tuple(decode(item) for item in items)
            case "hex", digits:
                return int(digits, 16)
            case "bytes", name:
                return blobs[name].tobytes()
            case "bytearray", name:
                return bytearray(blobs[name].data)
            case "array", [name, dtype, *geometry]:
                return decode_array(name, dtype, *map(tuple, geometry))
            case "scalar", [name, dtype, _]:
                return decode_array(name, dtype, ())[()]
        raise StorageError(f"The memory file has an unknown node: {node!r:.100}.")

    memory: Memory = decode(layout["memory"])
    return memory
