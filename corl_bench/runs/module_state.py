"""Sends the module globals and class attributes that an agent's code names to its workers.

A worker imports the agent's modules anew, which would lose `my_module.RATE = 0.1` or `MyAgent.depth = 3`.
"""

import functools
import importlib
import sys
import types
import uuid
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from corl_bench.runs.bytecode import find_names
from corl_bench.runs.encoding import ObjectEncoder, follow_attributes, get_globals_module, is_importable
from corl_bench.runs.source_files import get_module_file, is_edited_since_import, is_user_source
from corl_bench.utils.formatting import format_bytes
from corl_bench.utils.hashing import hash_json_short
from corl_bench.workers import pickling, unpickling

MAX_VALUE_BYTES = 64 * 1024
_STATEFUL, _UNDEFINED = "stateful", "undefined"


class Variable(NamedTuple):
    """A module global or class attribute, or some instance attributes below one."""

    module_name: str
    path: tuple[str, ...]
    """From the module: ("RATE",) or ("MyAgent", "depth")."""
    attributes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ".".join([self.module_name, *self.path, *self.attributes])

    def get_owner(self) -> Any:
        """Return the module or class that holds the variable, importing it if necessary."""
        return functools.reduce(getattr, self.path[:-1], importlib.import_module(self.module_name))

    def get_value(self) -> Any:
        """Return the value. Raises `AttributeError` or `KeyError` if there is none."""
        return functools.reduce(getattr, self.attributes, vars(self.get_owner())[self.path[-1]])


@dataclass(frozen=True)
class CapturedValue:
    encoded: Any
    """None for a stateful object, such as a generator or a file, which every process makes for itself."""
    definitions: list[object]
    value_hash: str
    is_code: bool
    """Whether the value is a class, function or module."""
    pickled: bytes | None
    """The whole global or class attribute, or None if it cannot be pickled within `MAX_VALUE_BYTES`."""


_import_hashes: dict[str, dict[str, str]] = {}
"""For each `ModuleState` captured or applied in this process, the result of `apply`."""


@dataclass(frozen=True)
class ModuleState:
    """The values of the variables that an agent's code names, in the process that called `run`."""

    values: dict[Variable, CapturedValue]
    module_names: frozenset[str]
    """Every module whose code or value was reached, including libraries."""
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def capture(cls, encoder: ObjectEncoder, source_packages: Collection[str]) -> ModuleState:
        """Capture the variables that are reachable from the code that `encoder` has met."""
        walker = _CodeWalker(source_packages)
        walker.visit_references(encoder)
        walker.drain()
        state = cls(walker.values, frozenset(walker.module_names))
        _import_hashes[state.token] = {}
        return state

    def apply(self) -> dict[str, str]:
        """Assign the captured values that differ from this process's. Only the first call in a process has an effect.

        Returns:
            For each variable that differed, the hash of the value that the import gave it.
        """
        if self.token not in _import_hashes:
            hashes = {variable: _hash_imported_value(variable) for variable in self.values}
            changed = {
                variable: import_hash
                for variable, import_hash in hashes.items()
                if import_hash not in (None, self.values[variable].value_hash)
            }
            _import_hashes[self.token] = {
                str(variable): str(import_hash) for variable, import_hash in changed.items() if self._assign(variable)
            }
        return _import_hashes[self.token]

    def _assign(self, variable: Variable) -> bool:
        if (pickled := self.values[variable].pickled) is None:
            warnings.warn(
                f"{variable} differs from the value that importing {variable.module_name} gives it. Workers use the "
                f"imported value, because yours is not configuration that pickles to {format_bytes(MAX_VALUE_BYTES)}.",
                stacklevel=1,
            )
            return False
        setattr(variable.get_owner(), variable.path[-1], unpickling.loads(pickled))
        return True


def _hash_imported_value(variable: Variable) -> str | None:
    """None if the module cannot be imported by name, in which case the agent loads it by other means."""
    try:
        return _encode_value(variable.get_value())[2]
    except ImportError:
        return None
    except AttributeError, KeyError:
        return _UNDEFINED


def _encode_value(value: object) -> tuple[Any, ObjectEncoder, str]:
    encoder = ObjectEncoder(inline_module_globals=False)
    try:
        encoded = encoder.encode(value)
    except RecursionError:
        encoder.is_stateful = True
    if encoder.is_stateful:
        encoder.definitions.clear()
        return None, encoder, _STATEFUL
    return encoded, encoder, hash_json_short([encoded, encoder.definitions])


def _pickle_if_small(value: object) -> bytes | None:
    try:
        pickled = pickling.dumps(value)
    except Exception:  # Each type refuses pickling with an error of its own.
        return None
    return pickled if len(pickled) <= MAX_VALUE_BYTES else None


class _CodeWalker:
    """Follows the names in user code, from class to method to global, and captures each variable on the way."""

    def __init__(self, source_packages: Collection[str]) -> None:
        self.values: dict[Variable, CapturedValue] = {}
        self.module_names: set[str] = set()
        self._source_packages = source_packages
        self._visited: set[object] = set()
        self._module_level_code: set[object] = set()
        self._queue: list[Any] = []
        self._is_edited = functools.cache(self._warn_if_edited)

    def visit_references(self, encoder: ObjectEncoder) -> None:
        self._queue += [*encoder.code_objects, *encoder.modules]

    def drain(self) -> None:
        while self._queue:
            if (item := self._queue.pop()) not in self._visited:
                self._visited.add(item)
                if isinstance(item, type):
                    self._visit_class(item)
                elif isinstance(item, types.FunctionType):
                    self._visit_function(item)
                else:
                    self._visit_module(item)

    def _is_user_module(self, module: object) -> bool:
        if not isinstance(module, types.ModuleType) or module.__name__ == "__main__":
            return False
        self.module_names.add(module.__name__)
        path = get_module_file(module) or next(iter(map(get_module_file, _list_submodules(module))), None)
        return path is not None and is_user_source(module.__name__, path, self._source_packages)

    def _visit_module(self, module: types.ModuleType) -> None:
        """A module that is passed around as a value, such as a configuration, may have any of its constants read."""
        if self._is_user_module(module):
            for name, value in list(vars(module).items()):
                if not (name.startswith("_") or callable(value) or isinstance(value, types.ModuleType)):
                    self._capture(Variable(module.__name__, (name,)))

    def _visit_class(self, owner: type) -> None:
        self._queue += owner.__bases__
        if not (is_importable(owner) and self._is_user_module(sys.modules.get(owner.__module__))):
            return
        for name, member in list(vars(owner).items()):
            if name.startswith("_") and name.endswith("_"):  # Decorators and metaclasses generate most of these.
                self._queue += [member] if isinstance(member, types.FunctionType) else []
            elif name not in ("_abc_impl", "_is_protocol", "_is_runtime_protocol"):
                self._capture(Variable(owner.__module__, (*owner.__qualname__.split("."), name)))

    def _visit_function(self, function: types.FunctionType) -> None:
        if isinstance(wrapped := getattr(function, "__wrapped__", None), types.FunctionType):
            self._module_level_code.update([wrapped] if is_importable(function) else [])
            self._queue.append(wrapped)
        module = get_globals_module(function)
        # A closure that is part of the agent object is pickled together with its globals.
        is_pickled = module is None or (not is_importable(function) and function not in self._module_level_code)
        if not is_pickled:
            if not self._is_user_module(module):
                return
            cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
            self.visit_references(_encode_value([function.__defaults__, function.__kwdefaults__, cells])[1])
        names = find_names(function.__code__)
        for name, *attributes in names.global_paths:
            if module is not None and not is_pickled:
                self._visit_global(module, name, attributes)
            elif attributes and self._is_user_module(value := function.__globals__.get(name)):
                self._visit_global(value, attributes[0], attributes[1:])
        package = function.__globals__.get("__package__")
        for imported_name in names.imported_modules:
            self.module_names.add(imported_name or "__main__")
            for imported in map(sys.modules.get, (imported_name, f"{package}.{imported_name}".rstrip("."))):
                if self._is_user_module(imported):
                    for identifier in names.identifiers:
                        self._visit_global(imported, identifier, [])

    def _visit_global(self, module: Any, name: str, attributes: list[str]) -> None:
        if name not in vars(module) or name.startswith("__"):
            return
        value = vars(module)[name]
        is_qualifier = isinstance(value, types.ModuleType) and bool(attributes)
        self._capture(Variable(module.__name__, (name,), follow_attributes(value, attributes)[0]), not is_qualifier)
        if is_qualifier and self._is_user_module(value):
            self._visit_global(value, attributes[0], attributes[1:])

    def _capture(self, variable: Variable, follow_references: bool = True) -> None:
        if (variable, follow_references) in self._visited:
            return
        self._visited.add((variable, follow_references))
        value = variable.get_value()
        encoded, encoder, value_hash = _encode_value(value)
        if follow_references:
            self._module_level_code.update(encoder.code_objects)
            self.visit_references(encoder)
        if not self._is_edited(variable.module_name):
            root = variable._replace(attributes=()).get_value()
            pickled = None if value_hash == _STATEFUL else _pickle_if_small(root)
            is_code = callable(value) or isinstance(value, types.ModuleType | property | classmethod)
            self.values[variable] = CapturedValue(encoded, encoder.definitions, value_hash, is_code, pickled)

    @staticmethod
    def _warn_if_edited(module_name: str) -> bool:
        if is_edited := is_edited_since_import(module_name):
            warnings.warn(
                f"The file of {module_name} changed after this process imported it. Workers use the file as it is "
                "now, without any value that you have set in that module.",
                stacklevel=1,
            )
        return is_edited


def _list_submodules(module: types.ModuleType) -> Iterator[types.ModuleType]:
    """A namespace package has no file of its own."""
    prefix = f"{module.__name__}."
    submodules = (value for value in vars(module).values() if isinstance(value, types.ModuleType))
    return (submodule for submodule in submodules if submodule.__name__.startswith(prefix))
