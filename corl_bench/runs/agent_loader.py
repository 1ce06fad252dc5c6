"""Finds an agent from a name, `module:Class` or `file.py:Class`."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from corl_bench.core.agent import Agent
from corl_bench.errors import AgentError, CorlError, UsageError, unknown_name
from corl_bench.runs.libraries import AGENT_ENTRY_POINT_GROUP

Factory = Callable[..., Agent]


def get_registered_agents() -> dict[str, Factory]:
    """Return each installed agent's factory by name. An entry point names one factory, or a mapping of them."""
    factories: dict[str, Factory] = {}
    for entry_point in importlib.metadata.entry_points(group=AGENT_ENTRY_POINT_GROUP):
        loaded = entry_point.load()
        factories.update(loaded if isinstance(loaded, Mapping) else {entry_point.name: loaded})
    return factories


def load_agent(reference: str, options: Mapping[str, Any], base_directory: Path | None = None) -> Agent:
    """Construct an agent.

    Args:
        reference: A registered name, `module:Class` or `file.py:Class`.
        options: The constructor's keyword arguments.
        base_directory: Where files and modules are searched. The default is the working directory.

    Raises:
        UsageError: The agent or an option is unknown.
        AgentError: Importing or constructing it raised an exception.
    """
    try:
        factory = _find_factory(reference.strip(), base_directory or Path.cwd())
        _validate_options(factory, options)
        return factory(**options)
    except CorlError:
        raise
    except Exception as error:
        text = "".join(traceback.format_exception(error)).rstrip()
        raise AgentError(f"Making the agent {reference} raised an exception.\n\n{text}") from error


def _validate_options(factory: Factory, options: Mapping[str, Any]) -> None:
    parameters = inspect.signature(factory).parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in options.keys() - parameters.keys():
            raise unknown_name("option", name, parameters)


def _find_factory(reference: str, base_directory: Path) -> Factory:
    location, colon, attribute = reference.rpartition(":")
    if not colon:
        if reference.endswith(".py"):
            raise UsageError(f"Name the agent's class too: {reference}:MyAgent.")
        factories = get_registered_agents()
        for name, factory in factories.items():
            if name.lower() == reference.lower():
                return factory
        raise unknown_name("agent", reference, factories)
    module = importlib.import_module(_make_importable(location, base_directory))
    if not callable(getattr(module, attribute, None)):
        classes = [name for name, value in vars(module).items() if isinstance(value, type)]
        raise unknown_name(f"class in {location}:", attribute, classes)
    agent_factory: Factory = getattr(module, attribute)
    return agent_factory


def _make_importable(location: str, base_directory: Path) -> str:
    """Put the module's directory on the search path, which workers inherit, and return the module's name."""
    path = (base_directory / Path(location).expanduser()).resolve() if location.endswith(".py") else None
    if path is not None and not path.is_file():
        raise UsageError(f"There is no file {path}.")
    base_directory, name = (path.parent, path.stem) if path else (base_directory.resolve(), location)
    if str(base_directory) not in sys.path:
        sys.path.insert(0, str(base_directory))
    importlib.invalidate_caches()
    spec = importlib.util.find_spec(name.partition(".")[0]) if name.partition(".")[0] else None
    if path and (spec is None or Path(spec.origin or "").resolve() != path.resolve()):
        raise UsageError(f"{path} cannot be imported as {name!r}: the name is taken or has a dot. Rename the file.")
    if spec is None:
        raise UsageError(f"There is no module {name!r}. For a file, write {name}.py:Class.")
    return name
