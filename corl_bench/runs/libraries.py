"""Installed distributions: which packages they provide, and their versions."""

import functools
import importlib.metadata
import json
import platform
import sys
from collections import defaultdict
from collections.abc import Iterable

from corl_bench.runs.source_files import MISSING

AGENT_ENTRY_POINT_GROUP = "corl_bench.agents"


def get_library_version(name: str) -> str:
    """Return the version of the distribution `name`, or `MISSING`. "python" is the interpreter."""
    if name == "python":
        return platform.python_version()
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return MISSING


def find_distributions(packages: Iterable[str]) -> set[str]:
    """Return the names of the distributions that provide the top-level `packages`."""
    index = _index_distributions(tuple(sys.path))
    return {_get_name(distribution) for package in packages for distribution in index.get(package, ())}


def find_source_packages(agent: object) -> frozenset[str]:
    """Return the top-level packages that may change under one version number, and so are tracked by their source.

    They are the agent's own package, those that register agents, and those installed from a directory or repository.
    """
    return _find_unpublished_packages(tuple(sys.path)) | {type(agent).__module__.partition(".")[0]}


@functools.cache
def _find_unpublished_packages(search_path: tuple[str, ...]) -> frozenset[str]:
    entry_points = importlib.metadata.entry_points(group=AGENT_ENTRY_POINT_GROUP)
    packages = {entry_point.module.partition(".")[0] for entry_point in entry_points}
    for distribution in importlib.metadata.distributions(path=list(search_path)):
        if json.loads(distribution.read_text("direct_url.json") or "{}").keys() & {"dir_info", "vcs_info"}:
            packages |= _list_packages(distribution)
    return frozenset(packages)


@functools.cache
def _index_distributions(search_path: tuple[str, ...]) -> dict[str, list[importlib.metadata.Distribution]]:
    """As `importlib.metadata.packages_distributions`, which takes ten times as long with PyTorch installed."""
    index = defaultdict(list)
    for distribution in importlib.metadata.distributions(path=list(search_path)):
        for package in _list_packages(distribution):
            index[package].append(distribution)
    return index


def _list_packages(distribution: importlib.metadata.Distribution) -> set[str]:
    lines = (distribution.read_text("RECORD") or distribution.read_text("top_level.txt") or "").splitlines()
    names = {entry.partition(".")[0] for entry in {line.partition("/")[0] for line in lines}}
    return {name for name in names if name.isidentifier() and name != "__pycache__"}


@functools.cache
def _get_name(distribution: importlib.metadata.Distribution) -> str:
    return distribution.name.lower().replace("_", "-")
