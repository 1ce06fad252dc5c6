"""Training curves: the returns of training episodes."""

import numpy as np

Curve = list[tuple[int, float]]
"""(update or step count, return) at the end of each training episode."""


def compute_mean_return(curve: Curve, start: int, stop: int) -> float:
    """Return the mean return of the episodes in `curve` that ended at a step in [`start`, `stop`)."""
    return float(np.mean([episode_return for step, episode_return in curve if start <= step < stop]))


def downsample_curve(curve: Curve, window_size: int, last_step: int) -> dict[int, float]:
    """Map the end of each `window_size` steps, up to `last_step`, to their mean return. Empty windows are omitted."""
    window_indices = {max(step - 1, 0) // window_size for step, _ in curve if step <= last_step}
    bounds = [(index * window_size + bool(index), (index + 1) * window_size) for index in sorted(window_indices)]
    return {last: round(compute_mean_return(curve, first, last + 1), 1) for first, last in bounds}
