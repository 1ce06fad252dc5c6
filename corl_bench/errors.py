"""The benchmark's exceptions, which the CLI prints without a traceback."""

import difflib
from collections.abc import Iterable

import pydantic


class CorlError(Exception):
    """Base class of every error that the benchmark raises deliberately."""


class UsageError(CorlError, ValueError):
    """An argument, name or option is invalid."""


class BudgetExceeded(CorlError):
    """The agent returned more memory than the budget allows."""


class AgentError(CorlError):
    """The agent raised an exception, crashed, or returned an invalid value."""


class EnvError(CorlError):
    """An env raised an exception, returned an invalid value, or does not repeat an episode for the same seed."""


class SimulationError(EnvError):
    """The simulation diverged, so the episode has no valid return."""


class DatasetError(CorlError):
    """A dataset is corrupt, cannot be built, or disagrees with its env."""


class StorageError(CorlError):
    """A run directory or result file is corrupt, locked, or belongs to another configuration."""


class RunInProgress(StorageError):
    """Another process holds the lock on the run directory."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """Return, without raising it, an error that suggests the closest valid name and lists all of them.

    Args:
        kind: What the name identifies, such as "agent".
        name: The name that was not found.
        known: The valid names.
    """
    names_by_lowercase = {known_name.lower(): known_name for known_name in known}
    close_matches = difflib.get_close_matches(str(name).lower(), names_by_lowercase, n=1, cutoff=0.5)
    hint = f" Did you mean {names_by_lowercase[close_matches[0]]!r}?" if close_matches else ""
    return UsageError(f"Unknown {kind} {name!r}.{hint} Known: {', '.join(names_by_lowercase.values()) or 'none'}.")


def format_validation_error(error: pydantic.ValidationError) -> str:
    """Return the first entry of `error` as `key.path: message`."""
    first_error = error.errors()[0]
    key_path, message = ".".join(map(str, first_error["loc"])), first_error["msg"].removeprefix("Value error, ")
    return f"{key_path}: {message}" if key_path else message


def make_portable(error: CorlError) -> CorlError:
    """Return `error` as the nearest class of this module, since another process may lack an agent's subclass."""
    error_class: type[CorlError] = next(base for base in type(error).__mro__ if base.__module__ == __name__)
    return error_class(str(error))
