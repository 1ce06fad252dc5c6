"""Flat, validated options for an agent that is composed of parts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pydantic

from corl_bench import Task, UsageError
from corl_bench.errors import format_validation_error, unknown_name
from corl_bench.utils.formatting import format_label

STRICT = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)


def get_option_values(part: object) -> dict[str, Any]:
    """Return the field values of a dataclass instance. Any other `part`, such as a function, has no options."""
    if not dataclasses.is_dataclass(part) or isinstance(part, type):
        return {}
    return {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}


def configure_parts(
    standard_parts: Mapping[str, Any], options: Mapping[str, Any], name: str
) -> tuple[dict[str, Any], str]:
    """Apply `options` to copies of the parts.

    Args:
        standard_parts: The default part for each role.
        options: Each is set on the parts that have a field of its name. One named after a role replaces its part.
        name: The name of the agent with `standard_parts`.

    Returns:
        The new parts, and `name` with everything that differs from `standard_parts`, so that no table shows a variant
        under the standard name.

    Raises:
        UsageError: if no part has an option, or its value is invalid.
    """
    parts = {role: options.get(role, part) for role, part in standard_parts.items()}
    known_options = [option for part in parts.values() for option in get_option_values(part)]
    for option in options:
        if option not in known_options and option not in parts:
            raise unknown_name("option", option, known_options)
    changes: dict[str, Any] = {}
    for role, part in parts.items():
        overrides = {option: value for option, value in options.items() if option in get_option_values(part)}
        try:
            parts[role] = part = dataclasses.replace(part, **overrides) if overrides else part
        except pydantic.ValidationError as error:
            raise UsageError(f"Invalid option, {format_validation_error(error)}.") from None
        defaults = get_option_values(standard_parts[role])
        if get_part_name(part) != get_part_name(standard_parts[role]):
            changes[role], defaults = get_part_name(part), _get_field_defaults(part)
        changes |= {option: value for option, value in get_option_values(part).items() if value != defaults[option]}
    changes.pop("compile", None)
    return parts, format_label(name, changes)


def collect_options(*parts: object) -> dict[str, Any]:
    """Return the options of all `parts`, except `compile`, which changes only rounding and so does not split a row."""
    return {option: value for part in parts for option, value in get_option_values(part).items() if option != "compile"}


def get_part_name(part: object) -> str | None:
    """Return the name of a part's function or class, or None for an absent part."""
    return None if part is None else str(getattr(part, "__name__", type(part).__name__))


def _get_field_defaults(part: Any) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(part)} if get_option_values(part) else {}


def require_unlimited_budget(agent_name: str, task: Task) -> None:
    """Raise `UsageError`, naming the agent, if the budget of `task` is limited."""
    if not task.budget.is_unlimited:
        raise UsageError(f'{agent_name} stores every dataset, so it needs budget="unlimited" (--budget unlimited).')
