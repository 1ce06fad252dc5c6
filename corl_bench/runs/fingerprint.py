"""The part of a run's inputs that is known before it starts."""

import functools
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corl_bench.results.schema import AgentRecord, is_seed_name
from corl_bench.runs.encoding import ObjectEncoder
from corl_bench.runs.libraries import find_source_packages
from corl_bench.runs.module_state import ModuleState
from corl_bench.runs.options import make_agent_record, remove_seeds
from corl_bench.runs.source_files import find_import_closure, hash_file
from corl_bench.sequences.spec import TaskSequence
from corl_bench.utils.credentials import is_credential_name, redact_credentials
from corl_bench.utils.hashing import hash_json, hash_json_short

_PROTOCOL_SOURCES = ("core/*.py", "envs/*.py", "data/episodes.py", "sequences/evaluation.py", "utils/seeds.py")


@dataclass(frozen=True)
class AgentFingerprint:
    record: AgentRecord
    inputs: dict[str, str]
    """The `code` and `global` inputs: the agent object, a script's definitions, and the variables that they name."""
    module_state: ModuleState
    source_packages: frozenset[str]
    """The installed top-level packages that are tracked by their source."""
    packages: frozenset[str]
    """The top-level packages that its import statements may reach."""
    strings: list[str]
    """The strings among its attributes and variables, which may name files."""

    @classmethod
    def from_agent(cls, agent: object) -> AgentFingerprint:
        """Fingerprint `agent` as it is now, in this process."""
        encoder, source_packages = ObjectEncoder(), find_source_packages(agent)
        encoded = [encoder.encode(agent), encoder.definitions]
        state = ModuleState.capture(encoder, source_packages)
        code_hash, seeds = _hash_without_seeds(encoded)
        inputs = {"code": code_hash}
        code_by_module: dict[str, dict[str, str]] = defaultdict(dict)
        for variable, value in state.values.items():
            name = str(variable)
            if value.is_code:  # One entry per module keeps the record small.
                code_by_module[variable.module_name][name] = value.value_hash
            elif is_seed_name(name):
                seeds.append(value.encoded)
            elif not is_credential_name(name.rpartition(".")[2]):
                inputs[f"global:{name}"], nested_seeds = _hash_without_seeds([value.encoded, value.definitions])
                seeds += nested_seeds
        inputs |= {f"global:{module}.*": hash_json_short(hashes) for module, hashes in code_by_module.items()}
        inputs["code:seed"] = ",".join(sorted({str(seed) for seed in seeds}))
        packages = frozenset(
            name.partition(".")[0] for name in find_import_closure(state.module_names, source_packages)
        )
        strings = _list_strings([encoded[0], encoder.script_globals, [each.encoded for each in state.values.values()]])
        record = make_agent_record(agent, encoder.script_globals)
        return cls(record, inputs, state, source_packages, packages, strings)


def hash_env_definitions(sequence: TaskSequence) -> str:
    """Return a short hash of each task's env id and arguments, and of an external env's registration."""
    encoder, definitions = ObjectEncoder(), []
    for task in sequence:
        definition = [task.env_id, task.env_kwargs, task.epsilon]
        if task.env_factory is not None:
            definition.append(task.env_factory)
        definitions.append(encoder.encode(definition))
    return hash_json_short([definitions, encoder.definitions])


@functools.cache
def hash_protocol_source() -> str:
    """Return a short hash of the benchmark's own code that decides a score: its envs, data and evaluation loop."""
    package_directory = Path(__file__).parents[1]
    paths = [path for pattern in _PROTOCOL_SOURCES for path in sorted(package_directory.glob(pattern))]
    return hash_json_short([hash_file(path) for path in paths])


def hash_source(inputs: dict[str, str]) -> str:
    """Return one SHA-256 of the code among an agent's `inputs`."""
    return hash_json({key: value for key, value in inputs.items() if key == "code" or key.startswith("module:")})


def _hash_without_seeds(encoded: Any) -> tuple[str, list[Any]]:
    remainder, seeds = remove_seeds(redact_credentials(encoded))
    return hash_json_short(remainder), seeds


def _list_strings(encoded: Any) -> list[str]:
    if isinstance(encoded, list | dict):
        items = encoded.values() if isinstance(encoded, dict) else encoded
        return [string for item in items for string in _list_strings(item)]
    return [encoded] if isinstance(encoded, str) and "." in encoded else []
