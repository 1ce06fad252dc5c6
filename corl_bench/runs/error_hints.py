"""Adds the fix to the error of a common mistake in an agent."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from corl_bench.errors import AgentError
from corl_bench.runs.agent_errors import wrap_agent_errors

_CAUSE = "Memory returns every array as a NumPy array, also one that went in as a tensor."
_HINTS = {
    r"(?s)optimizer\.py\", line \d+, in _cast.*\nTypeError: ": (
        f"{_CAUSE} Convert the optimiser's state before loading it:\n"
        '    state = {i: {k: torch.as_tensor(v) for k, v in entry.items()} for i, entry in saved["state"].items()}\n'
        '    optimizer.load_state_dict({**saved, "state": state})'
    ),
    r"from checkpoint but received <class 'numpy\.": (
        f"{_CAUSE} Convert the state dict before loading it:\n"
        "    module.load_state_dict({name: torch.as_tensor(array) for name, array in saved.items()})"
    ),
    r"(?i:tensor)\b.*\b(not|got|found) '?numpy\.ndarray"
    r"|'numpy\.ndarray' object has no attribute '(to|detach|clone|cpu|cuda|float|dim|numel|unsqueeze)'": (
        "Memory, datasets and observations hold NumPy arrays. Convert one with torch.tensor(array)."
    ),
}
"""By a pattern of the traceback. The first match applies."""


@contextmanager
def explain_agent_errors(activity: str) -> Iterator[None]:
    """As `wrap_agent_errors`, and append the fix to the message if the mistake is a known one."""
    try:
        with wrap_agent_errors(activity):
            yield
    except AgentError as error:
        for pattern, hint in _HINTS.items():
            if re.search(pattern, str(error)):
                raise AgentError(f"{error}\n\n{hint}") from error.__cause__
        raise
