"""Pickles agents and jobs for another process, with the code that a script or notebook defines."""

import annotationlib
import functools
import io
import linecache
import multiprocessing
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle

from corl_bench.workers.unpickling import DEFINITION_TYPES, CachedFunction, loads


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self) -> None:
        self.stream = io.BytesIO()
        self.definitions: dict[int, Any] = {}
        """The classes and functions that were pickled by value, by id."""
        super().__init__(self.stream)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, annotationlib.ForwardRef):  # It holds all the globals of its module.
            return annotationlib.ForwardRef, (value.__forward_arg__,)
        if isinstance(value, types.CodeType):  # cloudpickle drops the file name, which tracebacks need.
            return _make_code, (*self.dispatch_table[types.CodeType](value), value.co_filename)
        reduced = self._reduce_by_value(value)
        if reduced is not NotImplemented and value.__module__ != "builtins":
            self.definitions[id(value)] = value
        return reduced

    def _reduce_by_value(self, value: Any) -> Any:
        if isinstance(value, CachedFunction) and _is_local_definition(value):  # It pickles only by name.
            return _make_cached_function, (value.__wrapped__, value.cache_parameters())
        try:
            return super().reducer_override(value)
        except NameError:  # An annotation names what only a type checker imports.
            value.__annotations__ = annotationlib.get_annotations(value, format=annotationlib.Format.STRING)
            return super().reducer_override(value)

    def dump_with_definitions(self, value: object) -> bytes:
        """Return two pickles that share a memo: `value`, then its definitions and their names in `__main__`."""
        self.dump(value)
        script_globals = list(vars(sys.modules["__main__"]).items())
        named = {name: definition for name, definition in script_globals if id(definition) in self.definitions}
        self.dump((list(self.definitions.values()), named))
        return self.stream.getvalue()


def _is_local_definition(function: object) -> bool:
    return function.__module__ == "__main__" or "<locals>" in getattr(function, "__qualname__", "")


def _make_code(constructor: Callable[..., types.CodeType], arguments: tuple[Any, ...], filename: str) -> types.CodeType:
    return constructor(*arguments).replace(co_filename=filename)


def _make_cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(parameters["maxsize"], parameters["typed"])(function)


def dumps(value: object) -> bytes:
    """Return `value` pickled, for `unpickling.loads` in a worker or for `pickle.loads`."""
    return _Pickler().dump_with_definitions(value)


class _LocalPickler(_Pickler):
    """Refers to the classes and functions of this process, and copies everything else."""

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, DEFINITION_TYPES):
            return None
        self.definitions[id(value)] = value
        return id(value)


class _LocalUnpickler(pickle.Unpickler):
    def __init__(self, content: bytes, definitions: dict[int, Any]) -> None:
        super().__init__(io.BytesIO(content))
        self._definitions = definitions

    def persistent_load(self, definition_id: int) -> Any:
        return self._definitions[definition_id]


class PickledValue:
    """A snapshot of `value`, of which this process and its workers can load copies.

    This process keeps its own classes and functions. Loading a class by value here would replace its methods by copies
    with frozen globals, and a later run would then miss a change to a global of the script.
    """

    def __init__(self, value: object) -> None:
        pickler, local_pickler = _Pickler(), _LocalPickler()
        self.content = pickler.dump_with_definitions(value)
        local_pickler.dump(value)
        self._local = local_pickler.stream.getvalue(), local_pickler.definitions
        self._start_method = multiprocessing.get_start_method(allow_none=True)
        self._source_lines = {  # A notebook's cell has no file, and a script's may change or be on another machine.
            function.__code__.co_filename: linecache.getlines(function.__code__.co_filename)
            for function in pickler.definitions.values()
            if isinstance(function, types.FunctionType) and function.__module__ == "__main__"
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: attribute for name, attribute in vars(self).items() if name != "_local"}

    def load(self) -> Any:
        """Return a new copy. A worker also gets the script's source lines and its `multiprocessing` start method."""
        if hasattr(self, "_local"):
            return _LocalUnpickler(*self._local).load()
        linecache.cache.update({name: (0, None, lines, name) for name, lines in self._source_lines.items() if lines})
        value = loads(self.content)
        default_start_method = multiprocessing.get_all_start_methods()[0]
        if self._start_method not in (None, default_start_method):  # The imports of `loads` may have set it too.
            multiprocessing.set_start_method(self._start_method, force=True)
        return value
