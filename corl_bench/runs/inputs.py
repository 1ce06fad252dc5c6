"""Names the inputs of a run independently of the machine, and checks whether they have changed.

A key is `KIND:TARGET`. A path below a user module's directory is written `<module>/relative/path`, so that a copy of
the project is checked against its own files.
"""

import functools
import os
import re
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from corl_bench.errors import StorageError
from corl_bench.results.schema import VOLATILE, RunRecord, is_seed_name
from corl_bench.runs.fingerprint import AgentFingerprint
from corl_bench.runs.libraries import find_distributions, get_library_version
from corl_bench.runs.options import remove_seeds
from corl_bench.runs.source_files import MISSING, find_module_path, get_module_file, hash_file
from corl_bench.runs.tracking import Access, Usage, hash_glob
from corl_bench.utils.credentials import is_credential_name, redact_credentials
from corl_bench.utils.hashing import hash_json_short

_ANCHORED_PATH = re.compile(r"<([\w.]+)>/(.*)", re.DOTALL)


class InputReader:
    """Reads the current values of inputs, each at most once."""

    def __init__(self) -> None:
        self.read = functools.cache(self._read)

    def find_change(self, stored: dict[str, str], known: dict[str, str], overrides: Collection[str] = ()) -> str | None:
        """Return the input that has changed since a run, in words, or None if none has.

        Args:
            stored: the run's inputs.
            known: the current values of the inputs that are known before a run starts.
            overrides: the variables that the run's workers had to assign.
        """
        for key in sorted({*stored, *known}, key=lambda key: (key.startswith("global:"), key)):
            if key in known:
                is_changed = stored.get(key) not in (known[key], VOLATILE)
            elif key.startswith("global:"):  # Its module is not loaded in this process, so nothing overrides it.
                is_changed = key.removeprefix("global:") in overrides
            else:
                is_changed = self.read(key) != stored[key]
            if is_changed:
                return describe_input(key)
        return None

    def _read(self, key: str) -> str:
        kind, _, target = key.partition(":")
        if kind == "library":
            return get_library_version(target)
        if kind == "variable":
            return _hash_variables(target)
        path = find_module_path(target) if kind == "module" else _resolve_path(target)
        if path is None:
            return MISSING
        return hash_glob(str(path)) if kind == "glob" else hash_file(path)


def describe_input(key: str) -> str:
    """Return an input's key as words for a message."""
    kind, _, target = key.partition(":")
    if kind == "code":
        return "the seed option" if target else "the agent's attributes or script"
    if kind == "definition":
        return "the env's definition"
    nouns = {"variable": "environment variable", "glob": "files matching", "source": "file"}
    return f"the {nouns.get(kind, kind)} {_ANCHORED_PATH.sub(r'\2', target)}"


class InputRecorder:
    """Adds what each job reports to the inputs of its run.

    Args:
        record: the run so far. Its `inputs`, `versions` and `agent.overrides` are changed in place.
        fingerprint: the run's agent.
    """

    def __init__(self, record: RunRecord, fingerprint: AgentFingerprint) -> None:
        self._record, self._fingerprint, self._reader = record, fingerprint, InputReader()
        self._import_hashes: dict[str, str] = {}

    def add_usage(self, usage: Usage) -> None:
        """Record a job's reads. Raises `StorageError` if an earlier job read something else under the same key."""
        inputs = self._record.inputs
        inputs.output_paths[:] = sorted({*inputs.output_paths, *usage.output_paths})
        anchors = _find_anchors(access.module_name for access in usage.accesses if access.kind == "module")
        for access in usage.accesses:
            if access.kind == "variable" and is_credential_name(access.target):
                continue
            key = _make_key(access, anchors)
            if not self._is_output(key):
                group = inputs.env if access.consumer == "env" or key in inputs.env else inputs.agent
                value = access.value_hash or self._reader.read(key)
                if group.setdefault(key, value) != value:
                    raise StorageError(
                        f"During the run, {describe_input(key)} changed. Finished tasks are kept: undo the change "
                        "to resume, or run again to start a new run."
                    )
        for group in (inputs.agent, inputs.env):
            for key in [key for key in group if self._is_output(key)]:
                del group[key]
        for name in sorted({"python", "corl-bench", *find_distributions(usage.packages)}):
            self._record.versions[name] = inputs.agent[f"library:{name}"] = self._reader.read(f"library:{name}")
        for name in find_distributions([usage.env_package]) - {"corl-bench"}:
            inputs.env[f"library:{name}"] = self._reader.read(f"library:{name}")
        self._add_overrides(usage.import_hashes)

    def _add_overrides(self, import_hashes: dict[str, str]) -> None:
        """Record the variables that a worker had to assign. One that differs between imports is not an override."""
        overrides, inputs = self._record.agent.overrides, self._record.inputs.agent
        values = {str(variable): value for variable, value in self._fingerprint.module_state.values.items()}
        for name in self._import_hashes.keys() | import_hashes.keys():
            import_hash = import_hashes.get(name)
            if self._import_hashes.setdefault(name, str(import_hash)) != import_hash and f"global:{name}" in inputs:
                inputs[f"global:{name}"] = VOLATILE
            if inputs.get(f"global:{name}") == VOLATILE:
                overrides.pop(name, None)
            else:
                overrides.update(remove_seeds(redact_credentials({name: values[name].encoded}))[0])

    def _is_output(self, key: str) -> bool:
        kind, _, target = key.partition(":")
        if kind not in ("file", "glob") or (path := _resolve_path(target)) is None:
            return False
        path, outputs = path.absolute(), [Path(output) for output in self._record.inputs.output_paths]
        return any(path.is_relative_to(output) or (kind == "glob" and output.full_match(path)) for output in outputs)


def _make_key(access: Access, anchors: dict[Path, str]) -> str:
    if access.kind == "variable":
        return f"variable:{access.target}"
    path = Path(access.target)
    if access.kind == "module" and access.module_name and find_module_path(access.module_name) == path:
        return f"module:{access.module_name}"
    kind = "source" if access.kind == "module" else access.kind
    anchor = next((directory for directory in path.parents if directory in anchors), None)
    if anchor is not None:
        return f"{kind}:<{anchors[anchor]}>/{path.relative_to(anchor).as_posix()}"
    return f"{kind}:{(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()}"


def _find_anchors(module_names: Iterable[str]) -> dict[Path, str]:
    """The directory of each importable module, with the alphabetically first module that it holds."""
    directories = {name: _get_anchor_directory(name) for name in {*filter(None, module_names), "__main__"}}
    names = sorted(directories, key=lambda name: (name == "__main__", name), reverse=True)
    return {directory: name for name in names if (directory := directories[name]) is not None}


def _get_anchor_directory(module_name: str) -> Path | None:
    path = get_module_file(sys.modules["__main__"]) if module_name == "__main__" else find_module_path(module_name)
    return None if path is None else path.parent


def _resolve_path(target: str) -> Path | None:
    if not (match := _ANCHORED_PATH.fullmatch(target)):
        return Path(target)
    directory = _get_anchor_directory(match[1])
    return None if directory is None else directory / match[2]


def _hash_variables(pattern: str) -> str:
    if pattern.endswith("*"):
        names = [name for name in os.environ if name.startswith(pattern[:-1]) and not is_credential_name(name)]
        return hash_json_short({name: os.environ[name] for name in names})
    value = os.environ.get(pattern)
    return MISSING if value is None else value if is_seed_name(pattern) else hash_json_short(value)
