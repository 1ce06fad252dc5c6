"""Validates a memory, counts its bytes and lays out its file.

One traversal does all three, so the file holds only what was counted.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from corl_bench.errors import AgentError
from corl_bench.utils.arrays import Array, ArrayView, is_ml_dtype, is_tensor

FREE_KEY_BYTES, FREE_STRUCTURE_BYTES = 4096, 1024
"""Allowances per task learned."""

_MAX_DEPTH = 64
_MAX_KEY_LENGTH = 256
_MAX_DECIMAL_BITS = 2048  # Python limits the number of decimal digits that it converts.
_REFERENCE_BYTES = 8
MAPPING_TAGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered_dict", Counter: "counter"}
_FORMAT_1_TAGS = {"dict", "list", "tuple", "bytes", "array", "scalar"}

KeyPath = tuple[str, ...]


@dataclass
class MemoryUsage:
    """The bytes that a memory holds, before any allowance."""

    entry_bytes: Counter[str] = field(default_factory=Counter)
    """Key path -> bytes of values. A list or tuple is one entry."""
    key_bytes: int = 0
    structure_bytes: int = 0
    """Containers, None values, string lengths, array dtypes and shapes, and references to tied arrays."""

    def count_overhead(self, task_count: int) -> Counter[str]:
        """Return the bytes of keys and of structure that exceed the allowances for `task_count` tasks."""
        key_excess = self.key_bytes - task_count * FREE_KEY_BYTES
        structure_excess = self.structure_bytes - task_count * FREE_STRUCTURE_BYTES
        return +Counter({"(keys)": key_excess, "(structure)": structure_excess})

    def count_charges(self, task_count: int) -> Counter[str]:
        """Return the bytes charged after `task_count` tasks, by key path and for the overhead."""
        return self.entry_bytes + self.count_overhead(task_count)


@dataclass
class _Blob:
    """One byte string of the file, and the layout nodes of the arrays that share it."""

    name: str
    references: list[tuple[ArrayView, list[Any]]] = field(default_factory=list)

    def serialize(self) -> Array:
        """Return the bytes. If the arrays differ in shape or axis order, add each one's axis order to its node."""
        first_view = self.references[0][0]
        values = first_view.values
        if len({(view.values.shape, view.axis_order) for view, _ in self.references}) > 1:
            values = values.transpose(first_view.axis_order)
            for view, node in self.references:
                node.append(view.axis_order)
        return np.ascontiguousarray(values, values.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)


class MemoryEncoder:
    """Converts a memory to a JSON layout and the blobs that it refers to, and counts its bytes."""

    def __init__(self, memory: Mapping[Any, Any]) -> None:
        if not isinstance(memory, Mapping):
            raise AgentError(f"Memory must be a dict, not {type(memory).__name__}. Does learn() return its memory?")
        self.usage = MemoryUsage()
        self.blobs: dict[Hashable, _Blob] = {}
        self.format_version = 1
        """The oldest format that can represent the memory."""
        self.layout = self._encode(memory, (), None)

    def _encode(self, value: Any, path: KeyPath, sequence_entry: str | None) -> object:
        """Return the node of `value`. `sequence_entry` is the key path of the outermost list or tuple around it."""
        if len(path) > _MAX_DEPTH:
            raise AgentError(f"Memory is nested over {_MAX_DEPTH} deep under {path[0]!r}. Does it contain itself?")
        entry, value_type = sequence_entry or "/".join(path), type(value)
        if value_type in (bool, int, float):
            self.usage.entry_bytes[entry] += _count_scalar_bytes(value)
            is_large = value_type is int and value.bit_length() > _MAX_DECIMAL_BITS
            return self._make_node("hex", hex(value)) if is_large else value
        self.usage.structure_bytes += 1
        if value is None:
            return None
        if value_type in (str, np.str_):
            self.usage.entry_bytes[entry] += _count_scalar_bytes(value)
            return value
        if value_type in MAPPING_TAGS:
            items = [
                [self._encode_key(key, path), self._encode(item, (*path, str(key)), sequence_entry)]
                for key, item in value.items()
            ]
            return self._make_node(MAPPING_TAGS[value_type], items)
        if value_type in (list, tuple) or (value_type.__module__, value_type.__name__) == ("torch", "Size"):
            nodes = [self._encode(item, (*path, str(index)), entry) for index, item in enumerate(value)]
            return self._make_node("list" if value_type is list else "tuple", nodes)
        if value_type in (bytes, bytearray, np.bytes_):
            blob = self._add_blob(ArrayView.from_array(np.frombuffer(value, np.uint8)), [], entry, can_share=False)
            return self._make_node("bytearray" if value_type is bytearray else "bytes", blob.name)
        return self._encode_array(value, path, entry)

    def _encode_key(self, key: Any, path: KeyPath) -> str | int:
        plain_key: str | int = key.item() if isinstance(key, np.integer | np.str_) else key
        is_short_string = type(plain_key) is str and len(plain_key) <= _MAX_KEY_LENGTH
        if not (is_short_string or (type(plain_key) in (bool, int) and abs(int(plain_key)) < 10**_MAX_KEY_LENGTH)):
            raise AgentError(
                f"Memory keys must be plain integers or strings of up to {_MAX_KEY_LENGTH} characters; "
                f"{'/'.join(path) or 'the top level'} has the key {key!r:.60}."
            )
        self.usage.key_bytes += max(_count_scalar_bytes(plain_key), 1)
        return plain_key

    def _encode_array(self, value: Any, path: KeyPath, entry: str) -> object:
        view = _validate_array(value, "/".join(path) or "at the top level")
        dtype_name, shape = view.values.dtype.name, view.values.shape
        self.usage.structure_bytes += sum(max((size.bit_length() + 7) // 8, 1) for size in shape)
        if is_ml_dtype(dtype_name) and dtype_name != "bfloat16":
            self.format_version = 2
        node: list[Any] = []
        node += self._add_blob(view, node, entry, can_share=view.values.size > 0).name, dtype_name, shape
        return self._make_node("scalar" if isinstance(value, np.generic) else "array", node)

    def _add_blob(self, view: ArrayView, node: list[Any], entry: str, *, can_share: bool) -> _Blob:
        blob = self.blobs.setdefault(view.buffer_key if can_share else object(), _Blob(str(len(self.blobs))))
        if blob.references:
            self.usage.structure_bytes += _REFERENCE_BYTES
            self.format_version = 2
        else:
            self.usage.entry_bytes[entry] += view.values.nbytes
        blob.references.append((view, node))  # Keeps a converted copy alive, so that its address is not reused.
        return blob

    def _make_node(self, tag: str, content: object) -> dict[str, object]:
        if tag not in _FORMAT_1_TAGS:
            self.format_version = 2
        return {tag: content}


def _count_scalar_bytes(value: str | float) -> int:
    if isinstance(value, str):
        return len(value.encode(errors="surrogatepass"))
    if isinstance(value, bool):
        return 1
    return max(8, (value.bit_length() + 7) // 8) if isinstance(value, int) else 8


def _validate_array(value: Any, key_path: str) -> ArrayView:
    """Return the view of `value` if it is a dense numeric array that a plain NumPy array represents in full."""
    if isinstance(value, np.ndarray):
        is_supported = type(value) in (np.ndarray, np.memmap)
    elif is_tensor(value):
        is_supported = str(value.layout) == "torch.strided" and not value.is_quantized
    else:
        is_supported = isinstance(value, np.generic) or (hasattr(value, "__array__") and hasattr(value, "__dlpack__"))
    if not is_supported:
        raise AgentError(
            f"Memory entry {key_path} has type {type(value).__name__}; memory holds only dense arrays and plain "
            f"numbers, strings, bytes, lists, tuples and dicts. {_suggest_conversion(value)}".rstrip()
        )
    try:
        view = ArrayView.from_array(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise AgentError(f"Memory entry {key_path} cannot be converted to a NumPy array: {error}") from None
    dtype = view.values.dtype
    if dtype.kind not in "biufc" and not is_ml_dtype(dtype.name):
        raise AgentError(f"Memory entry {key_path} has dtype {dtype}; only numeric arrays can be stored.")
    return view


def _suggest_conversion(value: Any) -> str:
    if is_tensor(value):
        if value.is_quantized:
            return "It is quantized: store its int_repr(), scale and zero point."
        return f"Its layout is {value.layout}: store its to_dense(), or its indices and values."
    if isinstance(value, np.ma.MaskedArray):
        return "Store its data and its mask as two arrays."
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return (
            "The class of a named tuple cannot be restored: store its _asdict(). For an Optax state, store "
            "jax.tree.leaves(state) and restore it with jax.tree.unflatten."
        )
    if isinstance(value, Mapping):
        return "Convert it with dict()."
    if str(getattr(value, "dtype", "")).startswith("key<"):
        return "Store jax.random.key_data(key)."
    methods = [name for name in ("to_memory", "state_dict", "toarray", "todense", "to_numpy") if hasattr(value, name)]
    return f"Store its {methods[0]}()." if methods else ""
