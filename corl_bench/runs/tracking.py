"""Records, inside a job, the modules, files and environment variables that user code reads."""

import glob
import os
import re
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from corl_bench.runs.source_files import (
    find_import_closure,
    get_module_file,
    hash_file,
    is_edited_since_import,
    is_installed,
    is_user_source,
)
from corl_bench.utils.hashing import hash_json_short

Consumer = Literal["agent", "env"]

_NATIVE_FORMATS = re.compile(r".{1,1000}\.(safetensors|h5|hdf5|parquet|arrow|feather|onnx|xml|pt|so|db|sqlite3?)")
"""Their readers open files from C or Rust, which raises no audit event."""
_HOUSEKEEPING_MODULES = re.compile(
    r"(corl_bench|importlib\._bootstrap|importlib\.metadata|linecache|inspect|tempfile|platform|zipimport|filelock"
    r"|torch\._(inductor|dynamo|functorch|export)|triton|numba|jax\._src\.(compil|lru_cache)|matplotlib"
    r"|wandb|mlflow|comet_ml|neptune|clearml|tensorboard)"
)
"""What these read on behalf of user code is a cache, a log's metadata, or tracked by other means."""
_TRANSPARENT_MODULES = re.compile(r"(os|pathlib|genericpath|collections\.abc|omegaconf|pydantic_settings)(\.|$)")
"""A lookup through these modules is the caller's own."""
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")
_IGNORED_PATHS = re.compile(r"^/(proc|sys|dev)/|/(torchinductor_[^/]*|\.git|__pycache__)/")
_VARIABLE_PREFIX = re.compile(r"[A-Z][A-Z0-9_]+")
_library_packages: dict[str, str] = {}
"""The top-level package of each module that `index_library_modules` found."""


@dataclass(frozen=True)
class Access:
    """One thing that was read."""

    kind: Literal["module", "file", "glob", "variable"]
    target: str
    """A path, a glob pattern, a variable's name, or a prefix of names followed by `*`."""
    value_hash: str = ""
    module_name: str = ""
    consumer: Consumer = "agent"


@dataclass(frozen=True)
class Usage:
    """What one job read and wrote."""

    accesses: list[Access]
    output_paths: list[str]
    packages: list[str]
    """The top-level packages that were imported by the end of the job."""
    env_package: str
    """The top-level package that defines the env."""
    import_hashes: dict[str, str]
    """The result of `ModuleState.apply`."""


def hash_glob(pattern: str) -> str:
    """Return a short hash of the names that match `pattern`, which does not depend on the directory above them."""
    depth = next((index for index, part in enumerate(Path(pattern).parts) if glob.has_magic(part)), -1)
    matches = glob.iglob(pattern, recursive=True, include_hidden=True)  # noqa: PTH207
    return hash_json_short(sorted(Path(match).parts[depth:] for match in matches if "__pycache__" not in match))


def index_library_modules() -> None:
    """Record which loaded modules are installed, so that the forks of this process need not examine them again."""
    for name, module in list(sys.modules.items()):
        if (path := get_module_file(module)) and is_installed(path):
            _library_packages[name] = name.partition(".")[0]


class InputTracker:
    """Receives audit events, and keeps those that user code caused.

    Args:
        source_packages: the installed top-level packages that count as user code.
    """

    def __init__(self, source_packages: Collection[str]) -> None:
        self._source_packages = source_packages
        self._consumer: Consumer = "env"
        self._accesses: dict[tuple[str, str], Access] = {}
        self._output_paths: set[Path] = set()
        self._possible_outputs: set[str] = set()
        self._env_package = ""
        self._iterated_names: dict[int, str] = {}
        self._cache_directories = [Path(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)]
        self._thread_state = threading.local()

    def start_agent(self, env_module_name: str) -> None:
        """Attribute all later reads to the agent, and the earlier ones to the env that `env_module_name` defines."""
        self.add_preloaded_modules([env_module_name])
        self._consumer, self._env_package = "agent", env_module_name.partition(".")[0]

    def add_loaded_modules(
        self, predicate: Callable[[Path], bool] = lambda path: True, excluded_packages: Collection[str] = ()
    ) -> None:
        """Record the loaded user modules outside `excluded_packages` whose file satisfies `predicate`."""
        for name, module in self._list_loaded_modules():
            if name == "__main__" or name.partition(".")[0] in excluded_packages:
                continue
            if (path := get_module_file(module)) and predicate(path) and self._is_tracked_module(name, path):
                # What this process runs of an edited module is on no disk, so it must never match a file.
                hasher = (lambda _: "edited") if is_edited_since_import(name) else hash_file
                self._add("module", str(path), hasher, name)

    def add_preloaded_modules(self, module_names: Iterable[str]) -> None:
        """Record the loaded user modules that the import statements of `module_names` reach."""
        paths = set(find_import_closure(module_names, self._source_packages).values()) - {None}
        if paths:
            self.add_loaded_modules(paths.__contains__)

    def add_native_files(self, strings: Iterable[str], directory: Path = Path()) -> None:
        """Record the files that `strings` name, relative to `directory`, if a native library may read them."""
        for string in strings:
            if _NATIVE_FORMATS.fullmatch(string) and os.path.isfile(path := directory / string):  # noqa: PTH113
                self._add("file", str(path), hash_file)
                self._possible_outputs.add(str(path))

    def collect_usage(self, import_hashes: dict[str, str]) -> Usage:
        """Return what was recorded. Call this after tracking has stopped."""
        module_names = {get_module_file(module): name for name, module in reversed(self._list_loaded_modules())}
        self.add_loaded_modules(lambda path: path.suffix != ".py")  # An extension module raises no `exec` event.
        accesses = []
        for access in self._accesses.values():
            path = Path(access.target)
            if access.kind == "module":
                access = replace(access, module_name=module_names.get(path, access.module_name))
            elif access.target in self._possible_outputs and hash_file(path) != access.value_hash:
                self._output_paths.add(path.absolute())
            accesses.append(access)
        packages = sorted({name.partition(".")[0] for name in list(sys.modules)} - sys.stdlib_module_names)
        output_paths = sorted(map(str, self._output_paths))
        return Usage(accesses, output_paths, packages, self._env_package, import_hashes)

    def handle_event(self, event: str, arguments: tuple[Any, ...], frame: types.FrameType) -> None:
        """Process one audit event that was raised in `frame`."""
        if getattr(self._thread_state, "is_handling", False):
            return
        self._thread_state.is_handling = True
        try:
            with suppress(TypeError, ValueError, OSError):  # A descriptor, or an argument that the call will refuse.
                EVENT_HANDLERS[event](self, frame, *arguments)
        finally:
            self._thread_state.is_handling = False

    def _list_loaded_modules(self) -> list[tuple[str, object]]:
        """The items of `sys.modules`, less those that `index_library_modules` shows to be no user source."""
        return [
            (name, module)
            for name, module in list(sys.modules.items())
            if name not in _library_packages or _library_packages[name] in self._source_packages
        ]

    def _on_exec(self, frame: types.FrameType, code: object) -> None:
        if not isinstance(code, types.CodeType) or code.co_name != "<module>" or code.co_filename.startswith("<"):
            return
        path = Path(code.co_filename).absolute()
        name = getattr(getattr(frame.f_back, "f_locals", {}).get("module"), "__name__", "")
        if self._is_tracked_module(name, path) and path.is_file():
            self._add("module", str(path), hash_file, name)
            for directory in (Path(), path.parent):
                self.add_native_files(_iterate_string_constants(code), directory)

    def _on_open(self, frame: types.FrameType, file: Any, mode: object = None, flags: int = os.O_RDONLY) -> None:
        path = Path(os.fsdecode(file))
        if flags & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND):
            self._add_output(path)
            return
        if self._list_modules_up_to_user_code(frame) is None or is_installed(path.absolute()):
            return
        if self._is_ignored(path) or path.is_dir():
            return
        if self._find_direct_caller(frame) or not _is_user_settings_path(path):
            self._add("file", str(path), hash_file)
            self._possible_outputs.update([str(path)] if flags & os.O_RDWR else [])

    def _on_subprocess(self, frame: types.FrameType, executable: Any, arguments: Any, *_: object) -> None:
        if set(self._list_modules_up_to_user_code(frame) or ()) == {"subprocess"}:
            for argument in map(os.fsdecode, arguments):
                for word in argument.split():
                    if word.endswith((".py", ".sh")) and Path(word).is_file():
                        self._add("file", word, hash_file)

    def _on_mkdir(self, frame: types.FrameType, directory: Any, *_: object) -> None:
        if not os.path.lexists(directory):
            self._add_output(Path(os.fsdecode(directory)))

    def _on_rename(self, frame: types.FrameType, source: Any, destination: Any, *_: object) -> None:
        self._add_output(Path(os.fsdecode(destination)))

    def _on_listing(self, frame: types.FrameType, directory: Any) -> None:
        self._add_glob(frame, f"{glob.escape(os.fsdecode(directory or '.'))}/*")

    def _on_existence_check(self, frame: types.FrameType, path: Any) -> None:
        if frame.f_code.co_name not in ("makedirs", "mkdir"):
            self._add_glob(frame, glob.escape(os.fsdecode(path)))

    def _on_glob(self, frame: Any, pattern: Any, recursive: bool, root_directory: Any, *_: object) -> None:
        while frame.f_globals.get("__name__") == "glob":
            frame = frame.f_back
        self._on_path_glob(frame, root_directory or ".", pattern)

    def _on_path_glob(self, frame: types.FrameType, directory: Any, pattern: Any) -> None:
        prefix = "**" if frame.f_code.co_name == "rglob" else ""
        self._add_glob(frame, str(Path(glob.escape(os.fsdecode(directory)), prefix, os.fsdecode(pattern))))

    def _on_variable(self, frame: types.FrameType, name: str) -> None:
        if id(name) not in self._iterated_names and self._find_direct_caller(frame):
            self._add("variable", name)

    def _on_variable_iteration(self, frame: types.FrameType, names: list[str]) -> None:
        """A copy of the environment is not an input. The variables under a prefix that the caller names are."""
        self._iterated_names.update({id(name): name for name in names})
        if caller := self._find_direct_caller(frame):
            for prefix in filter(_VARIABLE_PREFIX.fullmatch, _iterate_string_constants(caller.f_code)):
                self._add("variable", f"{prefix}*")

    def _add(self, kind: Any, target: str, hasher: Callable[[Any], str] | None = None, module_name: str = "") -> None:
        if (kind, target) not in self._accesses:
            value_hash = hasher(Path(target) if hasher is hash_file else target) if hasher else ""
            self._accesses[kind, target] = Access(
                kind=kind, target=target, value_hash=value_hash, module_name=module_name, consumer=self._consumer
            )

    def _add_glob(self, frame: types.FrameType, pattern: str) -> None:
        if self._find_direct_caller(frame) and not self._is_ignored(Path(pattern)):
            self._add("glob", str(Path(pattern)), hash_glob)

    def _add_output(self, path: Path) -> None:
        if not self._is_ignored(path):
            self._output_paths.add(path.absolute())

    def _is_tracked_module(self, name: str, path: Path) -> bool:
        """A module that a compiler generated into its cache is not an input."""
        return is_user_source(name, path, self._source_packages) and not self._is_ignored(path)

    def _is_ignored(self, path: Path) -> bool:
        path = path.absolute()
        return bool(_IGNORED_PATHS.search(path.as_posix())) or any(
            ancestor in self._output_paths or ancestor in self._cache_directories for ancestor in (path, *path.parents)
        )

    def _find_direct_caller(self, frame: types.FrameType | None) -> types.FrameType | None:
        """The user frame that made the call, itself or through transparent modules. None if a library made it."""
        while frame is not None and _TRANSPARENT_MODULES.match(str(frame.f_globals.get("__name__"))):
            frame = frame.f_back
        return frame if frame is not None and self._is_user_frame(frame) else None

    def _list_modules_up_to_user_code(self, frame: types.FrameType | None) -> list[str] | None:
        """The modules on the stack below the innermost user frame, or None if the call is not on its behalf."""
        names = []
        while frame is not None and not self._is_user_frame(frame):
            names.append(str(frame.f_globals.get("__name__")))
            if _HOUSEKEEPING_MODULES.match(names[-1]):
                return None
            frame = frame.f_back
        return None if frame is None else names

    def _is_user_frame(self, frame: types.FrameType) -> bool:
        name, file = frame.f_globals.get("__name__"), frame.f_globals.get("__file__") or frame.f_code.co_filename
        if frame.f_code.co_filename.startswith("<frozen"):
            return False
        return is_user_source(str(name), Path(file), self._source_packages)


EVENT_HANDLERS: dict[str, Callable[..., None]] = {
    "exec": InputTracker._on_exec,
    "open": InputTracker._on_open,
    "ctypes.dlopen": InputTracker._on_open,
    "subprocess.Popen": InputTracker._on_subprocess,
    "os.mkdir": InputTracker._on_mkdir,
    "os.rename": InputTracker._on_rename,
    "os.listdir": InputTracker._on_listing,
    "os.scandir": InputTracker._on_listing,
    "glob.glob/2": InputTracker._on_glob,
    "pathlib.Path.glob": InputTracker._on_path_glob,
    "pathlib.Path.rglob": InputTracker._on_path_glob,
    "corl_bench.exists": InputTracker._on_existence_check,
    "corl_bench.getenv": InputTracker._on_variable,
    "corl_bench.iterate_environ": InputTracker._on_variable_iteration,
}


def _is_user_settings_path(path: Path) -> bool:
    """Libraries keep their settings and downloads in /etc, /usr and the hidden entries of the home directory."""
    path, home = path.absolute(), Path.home()
    if path.is_relative_to(Path.cwd()) and Path.cwd() not in (home, *home.parents):
        return False
    is_hidden = path.is_relative_to(home) and path.relative_to(home).as_posix().startswith(".")
    return is_hidden or path.as_posix().startswith(("/etc/", "/usr/share/", "/usr/lib"))


def _iterate_string_constants(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, types.CodeType | tuple | frozenset):
        for item in constant.co_consts if isinstance(constant, types.CodeType) else constant:
            yield from _iterate_string_constants(item)
