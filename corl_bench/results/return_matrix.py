"""Eq. 5 of the OER paper. `returns` is N x N: entry (i, j) is the mean return on task j after learning task i."""

import numpy as np
from numpy.typing import ArrayLike

from corl_bench.errors import UsageError
from corl_bench.utils.arrays import Array, to_numpy


def compute_per(returns: ArrayLike) -> float:
    """Return the performance (PER) of the N x N matrix `returns`: the mean of its last row.

    Raises:
        UsageError: `returns` is not a square matrix of numbers, or its last row has a NaN.
    """
    return float(_require_values(_validate_matrix(returns)[-1], "last row").mean())


def compute_bwt(returns: ArrayLike) -> float:
    """Return the forgetting (BWT) of `returns`: the mean drop from the diagonal to the last row, or 0 for one task.

    Raises:
        UsageError: `returns` is not a square matrix of numbers, or its diagonal or last row has a NaN.
    """
    matrix = _validate_matrix(returns)
    drops = _require_values(matrix.diagonal(), "diagonal") - _require_values(matrix[-1], "last row")
    return float(drops[:-1].mean()) if len(matrix) > 1 else 0.0


def _validate_matrix(returns: ArrayLike) -> Array:
    try:
        matrix = to_numpy(returns).astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise UsageError(f"returns must be an N x N matrix of numbers, with NaN where unmeasured: {error}") from None
    if matrix.ndim != 2 or not 0 < matrix.shape[0] == matrix.shape[1]:
        raise UsageError(f"returns must be an N x N matrix of mean returns, not of shape {matrix.shape}.")
    return matrix


def _require_values(cells: Array, location: str) -> Array:
    if (is_missing := np.isnan(cells)).any():
        raise UsageError(
            f"The {location} of returns has NaN in column {is_missing.argmax()}. "
            "returns[i, j] must be the mean return on task j after learning task i."
        )
    return cells
