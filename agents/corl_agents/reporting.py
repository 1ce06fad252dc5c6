"""The interval at which a training loop calls `task.report`."""

_REPORTS_PER_TASK = 100


def is_report_due(step: int, step_count: int) -> bool:
    """Return whether `step`, counted from 1, completes another hundredth of `step_count`."""
    return step * _REPORTS_PER_TASK // step_count > (step - 1) * _REPORTS_PER_TASK // step_count
