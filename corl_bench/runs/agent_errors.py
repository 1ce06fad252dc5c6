"""Attributes exceptions to the agent."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from corl_bench.errors import AgentError, CorlError


@contextmanager
def wrap_agent_errors(activity: str) -> Iterator[None]:
    """Convert an exception in the agent's code into an `AgentError` that holds the agent's own traceback.

    Args:
        activity: What the agent is doing, such as "learning task 2".
    """
    try:
        yield
    except AgentError as error:
        raise AgentError(f"While {activity}: {error}") from None
    except CorlError:
        raise
    except (Exception, SystemExit) as error:
        report = traceback.TracebackException.from_exception(error)
        benchmark_paths = (str(Path(__file__).parents[1]), contextmanager.__code__.co_filename)
        while len(report.stack) > 1 and report.stack[0].filename.startswith(benchmark_paths):
            del report.stack[0]
        text = "".join(report.format()).rstrip()
        raise AgentError(f"The agent raised an exception while {activity}.\n\n{text}") from error
