"""Describes any Python object as JSON. A pickle cannot serve, because its bytes differ between processes."""

import copyreg
import functools
import hashlib
import json
import math
import random
import sys
import types
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import cloudpickle
import numpy as np

from corl_bench.runs.bytecode import find_names, normalize_code
from corl_bench.utils.arrays import to_numpy
from corl_bench.utils.hashing import hash_json

_CLASS_METADATA = {
    *("__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "_abc_impl"),
    *("__dataclass_fields__", "__slotnames__", "__orig_bases__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__"),
}
_MAX_LISTED_ARRAY_SIZE = 32
_GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState)


class ObjectEncoder:
    """Encodes objects, and collects the code that they refer to.

    Args:
        inline_module_globals: whether a closure or lambda of an importable module is encoded with the values of its
            globals, as cloudpickle sends it. A script's functions always are.
    """

    def __init__(self, *, inline_module_globals: bool = True) -> None:
        self.definitions: list[object] = []
        """The encoded bodies of the classes and functions that cannot be imported, such as a script's."""
        self.code_objects: list[Any] = []
        """Every class and function met."""
        self.modules: list[types.ModuleType] = []
        """The modules that were met as values."""
        self.script_globals: dict[str, Any] = {}
        """The encoded globals that a script's functions name."""
        self.is_stateful = False
        """Whether a random generator, a trainable tensor or an object that cannot be pickled was met."""
        self._inline_module_globals = inline_module_globals
        self._code_names: dict[object, str] = {}
        self._ancestor_ids: set[int] = set()

    def encode(self, value: Any) -> Any:
        """Return `value` as JSON. A class or function is its import path, and an instance has the key `__class__`."""
        if value is None or type(value) in (bool, int, str):
            return value
        if id(value) in self._ancestor_ids:
            return "<cycle>"
        self._ancestor_ids.add(id(value))
        try:
            return self._encode_by_type(value)
        finally:
            self._ancestor_ids.remove(id(value))

    def _encode_by_type(self, value: Any) -> Any:
        match value:
            case float():
                return float(value) if math.isfinite(value) else str(value)
            case np.generic():
                return self.encode(value.item())
            case PurePath():
                return str(value)
            case bytes() | bytearray():
                return {"sha256": hashlib.sha256(value).hexdigest()}
            case list() | tuple():
                return [self.encode(item) for item in value]
            case set() | frozenset():
                return sorted((self.encode(item) for item in value), key=json.dumps)
            case Mapping():
                return {self._encode_key(key): self.encode(item) for key, item in value.items()}
            case types.ModuleType():
                self.modules.append(value)
                return value.__name__
            case type() | types.FunctionType():
                return self._encode_code(value)
            case types.CodeType():
                return self.encode(normalize_code(value))
            case property():
                return self.encode([value.fget, value.fset])
            case functools.cached_property():
                return self.encode(value.func)
            case staticmethod() | classmethod():
                return self.encode(value.__func__)
            case _ if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):  # `jax.jit`, `cache`.
                return [type(value).__name__, self.encode(value.__wrapped__)]
            case _ if hasattr(type(value), "__array__"):
                self.is_stateful |= getattr(value, "requires_grad", False) is True
                return self._encode_array(value)
        return self._encode_instance(value)

    def _encode_key(self, key: object) -> str:
        return key if type(key) is str else json.dumps(self.encode(key))

    def _encode_array(self, value: Any) -> Any:
        try:
            array = to_numpy(value)
        except Exception:  # A sparse tensor or a JAX key has no NumPy form.
            return self._encode_instance(value)
        is_listed = array.size <= _MAX_LISTED_ARRAY_SIZE or array.dtype.hasobject
        return self.encode(array.tolist() if is_listed else [array.shape, array.tobytes()])

    def _encode_instance(self, value: Any) -> Any:
        class_path = self._encode_code(type(value))
        self.is_stateful |= isinstance(value, _GENERATOR_TYPES) or class_path == "torch._C.Generator"
        try:
            reducer: Any = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # Each type refuses pickling with an error of its own.
            self.is_stateful = True
            return class_path
        if isinstance(reduced, str):  # Pickled by name.
            return reduced
        _, arguments, state, items, entries = (*reduced, None, None, None)[:5]
        arguments = [argument for argument in arguments or () if argument is not type(value)]
        contents = {"args": arguments, "items": list(items or ()), "entries": dict(entries or ())}
        attributes = state if isinstance(state, dict) else {} if state is None else {"state": state}
        extras = {f"__{key}__": content for key, content in contents.items() if content}
        return {"__class__": class_path, **self.encode({**attributes, **extras})}

    def _encode_code(self, code: Any) -> str:
        if code not in self._code_names:
            self._code_names[code] = f"{code.__module__}.{code.__qualname__}"
            self.code_objects.append(code)
            if not is_importable(code):
                self.definitions.append(definition := self._encode_definition(code))
                if not isinstance(code, type) and "<" in code.__qualname__:  # Lambdas and closures share names.
                    self._code_names[code] += f"#{hash_json(definition)[:6]}"
        return self._code_names[code]

    def _encode_definition(self, code: Any) -> Any:
        if isinstance(code, type):
            members = {name: member for name, member in vars(code).items() if name not in _CLASS_METADATA}
            return self.encode([code.__bases__, members])
        cells = dict(zip(code.__code__.co_freevars, map(_get_cell_contents, code.__closure__ or ()), strict=True))
        parts = self.encode([code.__code__, code.__defaults__, code.__kwdefaults__, cells])
        if get_globals_module(code) is None or self._inline_module_globals:
            parts.append(self._encode_globals(code))
        return parts

    def _encode_globals(self, function: types.FunctionType) -> dict[str, Any]:
        encoded = {}
        for name, *attributes in find_names(function.__code__).global_paths:
            if name in function.__globals__ and name != "__file__":
                path, value = follow_attributes(function.__globals__[name], attributes)
                is_module = isinstance(value, types.ModuleType) and attributes
                encoded[".".join([name, *path])] = value.__name__ if is_module else self.encode(value)
                if function.__module__ == "__main__" and not (callable(value) or isinstance(value, types.ModuleType)):
                    self.script_globals[".".join([name, *path])] = encoded[".".join([name, *path])]
        return encoded


def follow_attributes(value: Any, attributes: list[str]) -> tuple[tuple[str, ...], Any]:
    """Follow `attributes` from `value` for as long as they are instance attributes, as in `args.lr`.

    Returns:
        The attributes followed, and the value reached.
    """
    for count, attribute in enumerate(attributes):
        if callable(value) or isinstance(value, types.ModuleType) or attribute not in getattr(value, "__dict__", ()):
            return tuple(attributes[:count]), value
        value = vars(value)[attribute]
    return tuple(attributes), value


def get_globals_module(function: types.FunctionType) -> types.ModuleType | None:
    """Return the module whose globals `function` uses, unless a worker cannot import it."""
    name = function.__globals__.get("__name__", "")
    module = sys.modules.get(name)
    return module if _is_sent_by_reference(name) and vars(module) is function.__globals__ else None


def is_importable(code: Any) -> bool:
    """Return whether cloudpickle sends a class or function by name. Otherwise it sends the body and its globals."""
    if isinstance(code, type) and (code.__module__ == "builtins" or not code.__flags__ & (1 << 9)):
        return True  # A type without the heap flag is defined in C.
    module = sys.modules.get(code.__module__)
    found = functools.reduce(lambda owner, name: getattr(owner, name, None), code.__qualname__.split("."), module)
    return found is code and _is_sent_by_reference(code.__module__)


def _is_sent_by_reference(module_name: str) -> bool:
    by_value = cloudpickle.list_registry_pickle_by_value()
    return (
        module_name != "__main__"
        and module_name in sys.modules
        and not any(f"{module_name}.".startswith(f"{name}.") for name in by_value)
    )


def _get_cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not assigned yet.
        return None
