"""Locates the source files of modules without importing them, and hashes their syntax trees."""

import ast
import functools
import hashlib
import os
import site
import sys
import sysconfig
import time
import warnings
from collections.abc import Collection, Iterable, Iterator
from importlib.machinery import ModuleSpec, all_suffixes
from pathlib import Path

from corl_bench.utils.files import compute_file_sha256
from corl_bench.utils.hashing import SHORT_HASH_LENGTH

MISSING = "missing"
_BENCHMARK_PACKAGES = ("corl_bench", "corl_datasets")
_MAIN_GUARD = ast.dump(ast.parse("__name__ == '__main__'", mode="eval").body)


class _ImportClock:
    """A finder that finds nothing, and records when each module was last imported or reloaded."""

    def __init__(self) -> None:
        self.start_time = time.time()
        self.import_times: dict[str, float] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self.import_times[name] = time.time()


_import_clock = _ImportClock()
sys.meta_path.insert(0, _import_clock)
_hashes_at_import: dict[tuple[str, float], str] = {}


def is_edited_since_import(module_name: str) -> bool:
    """Return whether the file of a loaded module now holds other code than this process imported."""
    path = get_module_file(sys.modules.get(module_name))
    if path is None or not path.is_file():
        return False
    import_time = _import_clock.import_times.get(module_name, _import_clock.start_time)
    if path.stat().st_mtime <= import_time:
        _hashes_at_import[module_name, import_time] = hash_file(path)
    return _hashes_at_import.get((module_name, import_time)) != hash_file(path)


def hash_file(path: Path) -> str:
    """Return a short hash of the file, or `MISSING`. Python source is hashed by its syntax tree."""
    try:
        if not path.is_file():
            return MISSING
        return (_hash_source(path.read_bytes()) if path.suffix == ".py" else compute_file_sha256(path))[
            :SHORT_HASH_LENGTH
        ]
    except OSError:
        return MISSING


@functools.lru_cache(maxsize=4096)
def _hash_source(source: bytes) -> str:
    """Comments, docstrings, formatting and a `__main__` block do not change the hash."""
    tree = _parse_source(source)
    if tree is None:
        return hashlib.sha256(source).hexdigest()
    tree.body = [
        statement
        for node in tree.body
        for statement in (node.orelse if isinstance(node, ast.If) and ast.dump(node.test) == _MAIN_GUARD else [node])
    ]
    _remove_docstrings(tree)
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest()


def _remove_docstrings(node: ast.AST) -> None:
    """Removes every statement that is a constant or `pass`, which includes the docstrings of attributes."""
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        if isinstance(children := getattr(node, field, None), list):
            children[:] = [child for child in children if not _has_no_effect(child)]
            for child in children:
                _remove_docstrings(child)


def _has_no_effect(node: ast.AST) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _parse_source(source: bytes) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except SyntaxError, ValueError:
        return None


@functools.cache
def is_installed(path: Path) -> bool:
    """Return whether `path` belongs to the standard library or to an installed distribution."""
    # Strings, since each worker asks about thousands of modules.
    if {"site-packages", "dist-packages"} & set(os.fspath(path).split(os.sep)):  # noqa: PTH206
        return True  # Also another environment's, reached by a path.
    return os.path.realpath(path).startswith(_get_library_prefixes())


@functools.cache
def _get_library_prefixes() -> tuple[str, ...]:
    directories = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return tuple(os.path.realpath(directory) + os.sep for directory in directories)


def get_module_file(module: object) -> Path | None:
    """Return the file that a module object was loaded from, without triggering its lazy attributes."""
    try:
        file = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
    return _parse_absolute_path(file) if isinstance(file, str) else None


@functools.cache
def _parse_absolute_path(file: str) -> Path | None:
    return Path(file) if os.path.isabs(file) else None  # noqa: PTH117


def is_user_source(module_name: str, path: Path, source_packages: Collection[str]) -> bool:
    """Return whether a module is tracked by its source, where a library is tracked by its version.

    That holds for uninstalled code, and for the installed top-level packages in `source_packages`.
    """
    package = module_name.partition(".")[0]
    return package not in _BENCHMARK_PACKAGES and (package in source_packages or not is_installed(path))


def find_module_path(module_name: str) -> Path | None:
    """Return the file that a new process would import as `module_name`, or a namespace package's directory."""
    package, *parts = module_name.split(".")
    spec = _find_top_level_spec(package)
    if spec is None:
        return None
    directories = [Path(directory) for directory in spec.submodule_search_locations or ()]
    if not parts:
        return Path(spec.origin) if spec.has_location and spec.origin else next(iter(directories), None)
    stems = [directory.joinpath(*parts) for directory in directories]
    candidates = (
        Path(f"{stem}{name}{suffix}") for stem in stems for name in ("/__init__", "") for suffix in all_suffixes()
    )
    return next((path for path in candidates if path.is_file()), None)


def _find_top_level_spec(package: str) -> ModuleSpec | None:
    """Unlike `importlib.util.find_spec`, this ignores what is already in `sys.modules`."""
    specs = (finder.find_spec(package, None) for finder in sys.meta_path if finder is not _import_clock)
    return next((spec for spec in specs if spec is not None), None)


def iterate_package_files(package: str) -> Iterator[tuple[str, Path]]:
    """Yield the module name and path of each Python file of a top-level package."""
    spec = _find_top_level_spec(package)
    if spec is None:
        return
    if spec.submodule_search_locations is None and spec.origin is not None and spec.origin.endswith(".py"):
        yield package, Path(spec.origin)
    for directory in spec.submodule_search_locations or ():
        for path in sorted(Path(directory).rglob("*.py")):
            parts = [part for part in path.relative_to(directory).with_suffix("").parts if part != "__init__"]
            if all(part.isidentifier() for part in parts):  # Excludes .venv and .ipynb_checkpoints.
                yield ".".join([package, *parts]), path


def find_import_closure(
    module_names: Iterable[str], source_packages: Collection[str], *, whole_packages: bool = False
) -> dict[str, Path | None]:
    """Follow the import statements of user source, starting from `module_names`.

    Args:
        module_names: The modules to start from.
        source_packages: The installed top-level packages that count as user source.
        whole_packages: Whether to include every module of each user package reached, as a dynamic import may need.

    Returns:
        Each name reached, with its file if it is a user module.
    """
    closure: dict[str, Path | None] = {}
    queue = list(module_names)
    while queue:
        name = queue.pop()
        package, parent = name.partition(".")[0], name.rpartition(".")[0]
        if name in closure or package in ("", "__main__") or package in sys.stdlib_module_names:
            continue
        closure[name], root = None, find_module_path(package)
        queue.append(parent)
        if root is None or not is_user_source(package, root, source_packages):
            continue
        if whole_packages and name == package:
            queue += [module_name for module_name, _ in iterate_package_files(package)]
        if (path := find_module_path(name)) is not None and path.suffix == ".py":
            closure[name] = path
            queue += _list_imports(path.read_bytes(), name if path.stem == "__init__" else parent)
    return closure


@functools.lru_cache(maxsize=4096)
def _list_imports(source: bytes, package: str) -> list[str]:
    """The absolute names that `source` imports. `from a import b` gives `a.b`, which may not be a module."""
    names = []
    for node in ast.walk(_parse_source(source) or ast.Pass()):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            anchor = package.rsplit(".", node.level - 1)[0] if node.level else ""
            names += [".".join(filter(None, [anchor, node.module, alias.name])) for alias in node.names]
    return names
