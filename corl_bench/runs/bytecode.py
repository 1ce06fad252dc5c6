"""What a code object does and names, independent of its comments, docstrings and line numbers."""

import bisect
import dis
import functools
import types
from collections.abc import Iterator
from itertools import pairwise, takewhile
from typing import NamedTuple

_PADDING = ("NOP", "EXTENDED_ARG", "NOT_TAKEN")
_CLASS_BODY_METADATA = ("__doc__", "__firstlineno__")


class CodeNames(NamedTuple):
    """The names that a function uses, including those of its nested functions."""

    global_paths: list[tuple[str, ...]]
    """Each global with the attributes that follow it: `args.lr` is ("args", "lr")."""
    imported_modules: list[str]
    identifiers: frozenset[str]


@functools.lru_cache(maxsize=4096)
def find_names(code: types.CodeType) -> CodeNames:
    """Return the globals, imports and identifiers of `code`."""
    paths, imports, identifiers = set(), set(), set[str]()
    for nested in _iterate_nested_code(code):
        identifiers.update(nested.co_names)
        instructions = _list_instructions(nested)
        for index, instruction in enumerate(instructions):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                following = (instructions[later] for later in range(index + 1, len(instructions)))
                attributes = takewhile(lambda later: later.opname == "LOAD_ATTR", following)
                paths.add((instruction.argval, *(attribute.argval for attribute in attributes)))
            elif instruction.opname == "IMPORT_NAME":
                imports.add(instruction.argval)
    return CodeNames(sorted(paths), sorted(imports), frozenset(identifiers))


def normalize_code(code: types.CodeType) -> list[object]:
    """Return the parameters, instructions and exception ranges of `code`, with instruction indices for offsets."""
    instructions = _list_instructions(code)
    to_index = functools.partial(bisect.bisect_left, [instruction.offset for instruction in instructions])
    operations = [
        [instruction.opname, to_index(instruction.argval) if instruction.opcode in dis.hasjrel else instruction.argval]
        for instruction in instructions
    ]
    entries = getattr(dis.Bytecode(code), "exception_entries", ())
    handlers = [[to_index(offset) for offset in (entry.start, entry.end, entry.target)] for entry in entries]
    return [code.co_varnames, code.co_argcount, code.co_kwonlyargcount, operations, handlers]


def _list_instructions(code: types.CodeType) -> list[dis.Instruction]:
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname not in _PADDING]
    metadata_offsets = {
        instruction.offset
        for load, store in pairwise(instructions)
        if store.opname == "STORE_NAME" and store.argval in _CLASS_BODY_METADATA
        for instruction in (load, store)
    }
    return [instruction for instruction in instructions if instruction.offset not in metadata_offsets]


def _iterate_nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_nested_code(constant)
