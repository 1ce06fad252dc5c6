"""The env that a Minari dataset's metadata describes. Nothing that it names is imported."""

from pathlib import Path
from typing import Any

import pydantic

from corl_bench.data.minari_reader import read_metadata
from corl_bench.errors import DatasetError, format_validation_error


class StoredWrapper(pydantic.BaseModel):
    """A Gymnasium `WrapperSpec`."""

    model_config = pydantic.ConfigDict(defer_build=True)

    name: str
    entry_point: str
    kwargs: dict[str, Any] | None = None
    """None if the wrapper did not record its arguments."""


class StoredEnv(pydantic.BaseModel):
    """The fields of a Gymnasium `EnvSpec` that determine an env's behaviour."""

    model_config = pydantic.ConfigDict(defer_build=True)

    id: str
    entry_point: str
    kwargs: dict[str, Any] = {}
    max_episode_steps: pydantic.PositiveInt | None = None
    additional_wrappers: list[StoredWrapper] = []


def read_stored_envs(directory: Path) -> tuple[StoredEnv | None, StoredEnv | None]:
    """Return the env that collected the dataset in `directory`, and the env to evaluate in, which defaults to that.

    Raises:
        DatasetError: The metadata is unreadable or invalid.
    """
    metadata = read_metadata(directory)

    def parse_env(key: str) -> StoredEnv | None:
        try:
            return StoredEnv.model_validate_json(metadata[key]) if metadata.get(key) else None
        except pydantic.ValidationError as error:
            cause = format_validation_error(error)
            raise DatasetError(f"The metadata in {directory} has an invalid {key}: {cause}.") from None

    collection_env = parse_env("env_spec")
    return collection_env, parse_env("eval_env_spec") or collection_env
