"""The unit of work that a worker process runs."""

from collections.abc import Callable
from typing import Protocol

ProgressCallback = Callable[[int], None]


class Job[Outcome](Protocol):
    """A picklable callable."""

    @property
    def activity(self) -> str:
        """What the job does, for error messages: "learning task 2 of ant-dir"."""

    def __call__(self, progress: ProgressCallback) -> Outcome:
        """Do the work, passing the number of completed steps to `progress`, and return a picklable outcome."""
