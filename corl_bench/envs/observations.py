"""The one form in which an agent receives external observations, from a dataset and from an env alike."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from corl_bench.utils.arrays import Array

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def list_leaf_spaces(space: Space[Any], path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Space[Any]]:
    """Return the spaces in `space` other than Dict and Tuple, by their path of keys, in the order of flattening."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {path: space}
    items = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    return {
        leaf_path: leaf for key, child in items for leaf_path, leaf in list_leaf_spaces(child, (*path, key)).items()
    }


def is_supported(space: Space[Any]) -> bool:
    """Return whether the observations of `space` can be converted to one array."""
    leaves = list_leaf_spaces(space).values()
    return bool(leaves) and all(isinstance(leaf, _ARRAY_SPACES) for leaf in leaves)


def convert_space(space: Space[Any]) -> Space[Any]:
    """Return `space` as an agent sees it: a Dict or Tuple is flattened to a Box, and floats are float32."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        space = spaces.flatten_space(space)
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32), dtype=np.float32)
    return space


class ObservationConverter:
    """Converts observations of `space` to those of `convert_space(space)`, as `gymnasium.spaces.flatten` would."""

    def __init__(self, space: Space[Any]) -> None:
        self._leaves, self._dtype = list_leaf_spaces(space), convert_space(space).dtype

    def convert(self, observations: Any, batch_shape: tuple[int, ...] = ()) -> Array:
        """Return `observations`, whose arrays have the leading dimensions `batch_shape`, as one array.

        Raises:
            ValueError: They do not fit the space. The message is a noun phrase that starts with "observations".
        """
        parts = []
        for path, leaf in self._leaves.items():
            name, values = "observations" + "".join(f"[{key!r}]" for key in path), observations
            try:
                for key in path:
                    values = values[key]
            except LookupError, TypeError:
                raise ValueError(f"observations without the entry {name}") from None
            values = convert_values(name, values, leaf, batch_shape)
            parts.append(_flatten_leaf(values, leaf, batch_shape) if path else values)
        return np.asarray(np.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0], dtype=self._dtype)


def convert_values(name: str, values: Any, space: Space[Any], batch_shape: tuple[int, ...]) -> Array:
    """Return `values` in the dtype of the array space `space`, or in float32 if that is a float.

    Raises:
        ValueError: They have another shape, are not finite, or would change in an integer dtype. The message is a
            noun phrase that starts with `name`.
    """
    array, expected_shape = np.asarray(values), (*batch_shape, *(space.shape or ()))
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} that are not numbers: {values!r:.80}")
    if array.shape != expected_shape:
        raise ValueError(f"{name} of shape {array.shape}, where {expected_shape} is required")
    is_float = np.dtype(space.dtype).kind == "f"
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(np.float32 if is_float else space.dtype, copy=False)
    if is_float and not np.isfinite(converted).all():
        raise ValueError(f"{name} that are not finite")
    if not is_float and converted is not array and not np.array_equal(converted, array):
        raise ValueError(f"{name} of dtype {array.dtype} whose values do not fit {space}")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        stop = space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec)
        if ((converted < space.start) | (converted >= stop)).any():
            raise ValueError(f"{name} outside {space}")
    return converted


def _flatten_leaf(values: Array, leaf: Space[Any], batch_shape: tuple[int, ...]) -> Array:
    values = values.reshape(*batch_shape, -1)
    if not isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return values
    counts, indices = (
        np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec),
        values - np.ravel(leaf.start),
    )
    one_hot_parts = [indices[..., [axis]] == np.arange(count) for axis, count in enumerate(counts)]
    return np.concatenate(one_hot_parts, axis=-1)
