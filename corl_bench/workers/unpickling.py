"""Unpickles in a worker, so that `pickle` and `multiprocessing` work there on the code of a script or notebook.

Both pickle a class or function by name, and a worker's `__main__` is not the script. So the names are added to
`__main__`, and a child process is sent the pickle that holds the definitions. It loads that once, in place of
importing the script, so its functions share their globals.
"""

import functools
import io
import multiprocessing
import pickle
import sys
import types
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

CachedFunction: type[Any] = type(functools.cache(int))
DEFINITION_TYPES = (type, types.FunctionType, CachedFunction)

_definitions_by_content: dict[bytes, list[Any]] = {}
_locations_by_definition: weakref.WeakKeyDictionary[Any, tuple[bytes, int]] = weakref.WeakKeyDictionary()


def loads(content: bytes) -> Any:
    """Return the value that `pickling.dumps` pickled. This changes `__main__`, so it is only for workers."""
    unpickler = pickle.Unpickler(io.BytesIO(content))
    value, (definitions, named_definitions) = unpickler.load(), unpickler.load()
    if definitions:
        vars(sys.modules["__main__"]).update(named_definitions)
        _definitions_by_content[content] = definitions
        _locations_by_definition.update({definition: (content, index) for index, definition in enumerate(definitions)})
        ForkingPickler.reducer_override = _reduce_definition  # type: ignore[method-assign, assignment]
    # In place of the script's imports. Otherwise each epoch of a DataLoader would import them again.
    multiprocessing.set_forkserver_preload([__name__, *sys.modules.keys() & {"torch"}])
    return value


def _reduce_definition(pickler: ForkingPickler, value: object) -> Any:
    if isinstance(value, DEFINITION_TYPES) and (location := _locations_by_definition.get(value)):
        return _load_definition, location
    return NotImplemented


def _load_definition(content: bytes, index: int) -> Any:
    if content not in _definitions_by_content:
        loads(content)
    return _definitions_by_content[content][index]
