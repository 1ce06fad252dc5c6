"""Formats labels, byte counts and path components."""

import re
from collections.abc import Mapping
from typing import Any

from corl_bench.utils.credentials import redact_credentials

_MAX_VALUE_LENGTH = 40


def format_label(name: str, options: Mapping[str, Any]) -> str:
    """Return `name` with the JSON values `options` appended, inside its brackets if it already ends with some."""
    formatted_options = ", ".join(
        f"{key}={_truncate_middle(_format_value(value))}"
        for key, value in sorted(redact_credentials(dict(options)).items())
    )
    if not formatted_options:
        return name
    return f"{name[:-1]}, {formatted_options}]" if name.endswith("]") else f"{name}[{formatted_options}]"


def get_base_name(label: str) -> str:
    """Return `label` without the options in brackets that `format_label` appends."""
    return (label.partition("[")[0] if label.endswith("]") else "") or label


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """Split `text` at each `separator` character that is outside square brackets, where a label has its options."""
    parts, depth = [""], 0
    for character in text:
        depth = max(depth + (character == "[") - (character == "]"), 0)
        if character == separator and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return parts


def replace_control_characters(text: str) -> str:
    """Return `text` with a space for each non-printable character."""
    return "".join(character if character.isprintable() else " " for character in text)


def _format_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_format_value, value))}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        entries = ", ".join(f"{key}={_format_value(item)}" for key, item in value.items() if key != "__class__")
        class_name = value.get("__class__", "").rpartition(".")[2]
        return f"{class_name}({entries})" if entries or not class_name else class_name
    return str(value)


def _truncate_middle(text: str) -> str:
    half_length = _MAX_VALUE_LENGTH // 2
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:half_length]}…{text[-half_length:]}"


def format_bytes(byte_count: float) -> str:
    """Return `byte_count` in binary units, such as "1.5 KiB"."""
    for unit in ("B", "KiB", "MiB"):
        if byte_count < 1024:
            return f"{byte_count:.1f} {unit}" if byte_count < 10 and unit != "B" else f"{byte_count:.0f} {unit}"
        byte_count /= 1024
    return f"{byte_count:.1f} GiB"


def slugify(name: str) -> str:
    """Return `name` as one path component of at most 60 ASCII letters, digits, plus signs and hyphens."""
    return re.sub(r"[^A-Za-z0-9+]+", "-", name)[:60].strip("-") or "unnamed"
