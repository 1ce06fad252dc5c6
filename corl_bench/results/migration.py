"""Converts results of format 1 to format 2."""

import json
import re
from typing import Any

from corl_bench.utils.credentials import redact_credentials
from corl_bench.utils.hashing import hash_json

_VERSION_1_SOURCE_HASHES = (
    "a722e1d08d57a8c41b3baa26a6f23f70a283d4d89ef2a2e5642de529c94283b0",
    "deff79e6d2661c22cf4af9370c4c7f9bc4f9ac962df3e3b5091b30b05e82f08a",
    "2edeb42735621d2103d6697ab6737d9c14fc814923a3bd933c56bb0f6b94a162",
    "eee1a149980eaed8d7b9d75ea2671cc1ae821f1a85f02d0cd386b4ed6161256b",
    "2aef8d95bd522ddbf4cbb981c51bb2c3ed8c58ddac03ead22ad437adc2227cd9",
    "43c330fc10e600636987580c1aa425a8688fd206a1664455816da45456929cd8",
)
"""The source hashes, in format 1, of the `corl_agents` revisions whose golden runs equal those of version 1."""
_RENAMED_PARTS = {
    "Unprotected": "FineTuning",
    "Pairs": "StateActionStorage",
    "Anchors": "CentroidStorage",
    "WholeTransitions": "TransitionStorage",
    "WholeDatasets": "DatasetStorage",
}
_NAMED_PARTS = ("backbone", "mechanism", "selector", "storage")
_ROLES = {"multitask": "joint", "separate": "independent"}


def migrate_result(document: dict[str, Any]) -> dict[str, Any]:
    """Return a format-1 result or checkpoint as a format-2 document.

    Format 1 did not record the inputs of a run, so its source hash is used as the only input.

    Raises:
        KeyError, TypeError, AttributeError: if `document` is not shaped like format 1.
    """
    agent, settings = document["agent"], document["settings"]
    config, source_hash = agent["config"], agent["source_sha256"]
    attributes = dict(config) if isinstance(config, dict) else {"state": config}
    class_path = attributes.pop("__class__", "")
    class_paths = re.findall(r'"(?:__class__|selector)": "([^"]*)"', json.dumps(config))
    is_reference = bool(class_paths) and all(path.startswith("corl_agents.") for path in class_paths)
    options = _flatten_reference_options(config) if is_reference else attributes
    options.pop("name", None)
    unseeded_settings = {name: value for name, value in settings.items() if name != "seed"}
    return {
        **document,
        "format_version": 2,
        "agent": {
            "name": agent["name"],
            "version": 1 if is_reference and source_hash in _VERSION_1_SOURCE_HASHES else None,
            "role": _ROLES.get(agent["name"].partition("[")[0]),
            "class_path": class_path,
            "options": redact_credentials(options),
        },
        "directory_hash": hash_json([agent, document["sequence"], unseeded_settings])[:10],
        "inputs": {"agent": {"code": source_hash}},
        "provenance": {"source_sha256": source_hash},
    }


def _flatten_reference_options(config: dict[str, Any]) -> dict[str, Any]:
    """Return what `get_options` gives for the reference agent whose format-1 attributes are `config`."""
    if "versions" in config:
        by_kind = {kind: _flatten_reference_options(part) for kind, part in config["versions"].items()}
        atari_options = {f"atari.{name}": value for name, value in by_kind.get("discrete", {}).items()}
        return by_kind.get("continuous", {}) | atari_options
    if "single" in config:
        return _flatten_reference_options(config["single"])
    options: dict[str, Any] = {"remembers": config["keeping"] is not None} if "keeping" in config else {}
    for name, part in config.items():
        if name in _NAMED_PARTS:
            part_name = part and (part["__class__"] if isinstance(part, dict) else part).rpartition(".")[2]
            options[name] = _RENAMED_PARTS.get(part_name, part_name)
        if isinstance(part, dict):
            options |= {key: value for key, value in part.items() if key not in ("__class__", "compile")}
    return options
