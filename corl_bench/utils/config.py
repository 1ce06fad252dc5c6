"""Reads and validates the TOML configuration files of sweeps and sequences."""

import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import pydantic

from corl_bench.errors import UsageError, unknown_name


class ConfigModel(pydantic.BaseModel):
    """The schema of a TOML table. An unknown key is an error that suggests the closest valid key."""

    model_config = pydantic.ConfigDict(frozen=True, strict=True, allow_inf_nan=False, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, table: Any) -> Any:
        for key in table if isinstance(table, Mapping) else ():
            if key not in cls.model_fields:
                raise unknown_name("key", key, cls.model_fields)
        return table

    @classmethod
    def parse(cls, table: Mapping[str, Any]) -> Self:
        """Return `table` as a validated model. Raises `UsageError` with the key path of the first invalid entry."""
        try:
            return cls.model_validate(dict(table))
        except pydantic.ValidationError as error:
            first_error = error.errors()[0]
            key_path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first_error["loc"])
            message = first_error["msg"].removeprefix("Value error, ")
            raise UsageError(f"{key_path[1:]}: {message}" if key_path else message) from None


def read_toml(path: Path) -> dict[str, Any]:
    """Return the contents of the TOML file `path`. Raises `UsageError` if it is unreadable or invalid."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None


@contextmanager
def prefix_usage_errors(location: object) -> Iterator[None]:
    """Prefix `location`, such as a file or key path, to the message of a `UsageError` raised in the block."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{location}: {error}") from None
