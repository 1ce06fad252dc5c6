"""Entry point of a worker process, which reads one job from standard input and writes events to standard output."""

import base64
import json
import os
import pickle
import signal
import sys
import threading
from typing import NoReturn

from corl_bench.errors import CorlError, StorageError, make_portable
from corl_bench.workers import unpickling
from corl_bench.workers.env_marker import attach_marker
from corl_bench.workers.output import redirect_output


def main() -> NoReturn:
    """Run the job and exit."""
    # Move the two pipes to other descriptors, so that the job's own input and output cannot disturb them.
    # The first stays open until exit, since the thread that monitors it may start to read after the job is done.
    job_pipe, event_pipe = os.fdopen(os.dup(0), "rb", closefd=False), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    redirect_output()
    del sys.argv[1:]

    def send_event(**event: object) -> None:
        event_pipe.write(f"\n{json.dumps(event, skipkeys=True, default=str)}\n")

    logging_config, marker_path, pickled_job = pickle.load(job_pipe)
    attach_marker(marker_path)
    logging_config.apply(lambda record: send_event(log=record))
    job = unpickling.loads(pickled_job)
    threading.Thread(target=_exit_with_parent, args=[job_pipe.fileno()], daemon=True).start()
    try:
        outcome = job(lambda step: send_event(step=step))
        send_event(value=base64.b64encode(pickle.dumps(outcome)).decode())
    except CorlError as error:
        send_event(error=type(make_portable(error)).__name__, message=str(error))
    except OSError as error:
        send_event(error=StorageError.__name__, message=f"Cannot use the run directory: {error}.")
    sys.stdout.flush()
    sys.stderr.flush()
    sys.exit(0)


def _exit_with_parent(pipe: int) -> None:
    os.read(pipe, 1)  # Returns when the parent's end closes, however the parent ended.
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
