"""A job for the tests of worker processes."""

import os
from dataclasses import dataclass


@dataclass
class CallJob:
    function: object
    activity = "working"

    def __call__(self, progress):
        return {"result": self.function(), "parent": os.getppid()}
