"""An agent's name, version, role and options, as its result records them."""

import inspect
from typing import Any, get_args

from corl_bench.results.schema import AgentRecord, AgentRole, is_seed_name
from corl_bench.runs.encoding import ObjectEncoder
from corl_bench.utils.credentials import redact_credentials
from corl_bench.utils.formatting import format_label


def make_agent_record(agent: object, script_globals: dict[str, Any]) -> AgentRecord:
    """Return the record of `agent`.

    Args:
        agent: the agent object.
        script_globals: the encoded globals that the agent's code names in a script. They count as options.
    """
    options = {**script_globals, **_encode_options(agent)}
    version, role = _get_own_attribute(agent, "version"), getattr(agent, "role", None)
    return AgentRecord(
        name=_make_label(agent),
        version=version if type(version) is int and version >= 0 else None,
        role=next((known for known in get_args(AgentRole) if isinstance(role, str) and role == known), None),
        class_path=f"{type(agent).__module__}.{type(agent).__qualname__}",
        options=remove_seeds(redact_credentials(options))[0],
    )


def remove_seeds(value: Any) -> tuple[Any, list[Any]]:
    """Return the JSON `value` without the entries that are named as a seed, and those entries' values."""
    seeds: list[Any] = []

    def remove(node: Any) -> Any:
        if isinstance(node, list):
            return [remove(item) for item in node]
        if not isinstance(node, dict):
            return node
        seed_names = [name for name, item in node.items() if is_seed_name(name) and isinstance(item, int | None)]
        seeds.extend(node[name] for name in seed_names)
        return {name: remove(item) for name, item in node.items() if name not in seed_names}

    return remove(value), seeds


def _get_own_attribute(agent: object, name: str) -> Any:
    """None if the attribute is inherited from another package, whose author cannot speak for the subclass."""
    owner = next((base for base in type(agent).__mro__ if name in vars(base)), type(agent))
    is_own = _get_package(owner) == _get_package(type(agent))
    return getattr(agent, name, None) if is_own or name in getattr(agent, "__dict__", ()) else None


def _get_package(owner: type) -> str:
    return owner.__module__.partition(".")[0]


def _encode_options(agent: Any) -> dict[str, Any]:
    encoder = ObjectEncoder()
    if callable(get_options := _get_own_attribute(agent, "get_options")):
        return dict(encoder.encode(get_options()))
    class_attributes = {
        name: value
        for base in reversed(type(agent).__mro__)
        for name, value in vars(base).items()
        if not name.startswith("_") and isinstance(value, int | float | str | tuple | None)
    }
    state = encoder.encode(agent)
    options = {**encoder.encode(class_attributes), **(state if isinstance(state, dict) else {"state": state})}
    return {name: value for name, value in options.items() if name not in ("__class__", "name")}


def _make_label(agent: object) -> str:
    """A name that was chosen for this instance is the whole label. Any other gets the options that were changed."""
    name = getattr(agent, "name", None)
    if not isinstance(name, str) or not name.strip():
        name = type(agent).__name__
    elif name != _get_defaults(agent).get("name", getattr(type(agent), "name", None)):
        return name
    if _get_own_attribute(agent, "get_options") is not None:
        return name
    changes = {option: value for option, value in _find_changes(agent).items() if option != "name"}
    return format_label(name, remove_seeds(changes)[0])


def _get_defaults(instance: object) -> dict[str, Any]:
    """The constructor's parameters, with `inspect.Parameter.empty` for a required one."""
    defaults: dict[str, Any] = {}
    for base in type(instance).__mro__[:-1]:
        if _get_package(base) != _get_package(type(instance)):
            break
        try:
            parameters = inspect.signature(base).parameters.values()
        except TypeError, ValueError, NameError:
            break
        variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        defaults = {each.name: each.default for each in parameters if each.kind not in variadic_kinds} | defaults
        if not any(parameter.kind in variadic_kinds for parameter in parameters):
            break
    for name, field in getattr(instance, "__dataclass_fields__", {}).items():
        if name in defaults and callable(field.default_factory):
            defaults[name] = field.default_factory()
    return defaults


def _find_changes(instance: object, depth: int = 0) -> dict[str, Any]:
    """The constructor arguments that differ from their defaults. A part contributes its class and its own changes."""
    changes: dict[str, Any] = {}
    for name, default in _get_defaults(instance).items():
        if not hasattr(instance, name):
            continue
        value = getattr(instance, name)
        encoded = ObjectEncoder().encode(value)
        if encoded == ObjectEncoder().encode(default):
            continue
        if callable(value) and hasattr(value, "__name__"):
            changes[name] = value.__name__
        elif isinstance(encoded, dict) and "__class__" in encoded and hasattr(value, "__dict__") and depth < 3:
            changes |= _find_part_changes(name, value, default, depth + 1)
        else:
            changes[name] = encoded
    return changes


def _find_part_changes(name: str, part: object, default: object, depth: int) -> dict[str, Any]:
    if isinstance(member_name := getattr(part, "_name_", None), str):  # An enum member.
        return {name: member_name}
    changes = _find_changes(part, depth)
    if type(part) is type(default):
        default_changes = _find_changes(default, depth)
        reverted = {key: ObjectEncoder().encode(getattr(part, key, None)) for key in default_changes.keys() - changes}
        return {key: value for key, value in changes.items() if (key, value) not in default_changes.items()} | reverted
    is_configuration = default is inspect.Parameter.empty and not any(
        inspect.isfunction(member) for key, member in vars(type(part)).items() if not key.startswith("_")
    )
    return changes if is_configuration else {name: type(part).__name__, **changes}
