"""Runs a job in a new process, which cannot outlive its parent."""

import base64
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from corl_bench import errors
from corl_bench.workers import pickling
from corl_bench.workers.env_marker import EnvMarker
from corl_bench.workers.forkserver import ForkedProcess, ForkServer, start_interpreter
from corl_bench.workers.job import Job, ProgressCallback
from corl_bench.workers.log_records import LoggingConfig, handle_record
from corl_bench.workers.output import forward_output

Worker = subprocess.Popen[bytes] | ForkedProcess


def run_isolated[Outcome](
    job: Job[Outcome],
    progress: ProgressCallback = lambda step: None,
    timeout: float | None = None,
    *,
    import_paths: Sequence[Path] = (),
    stop_event: threading.Event | None = None,
    fork_server: ForkServer | None = None,
    share_server: bool = False,
    environment: Mapping[str, str] = os.environ,
) -> Outcome:
    """Run `job` in a worker process and return its outcome.

    The worker's output goes to standard error, and its `logging` records to this process's handlers.

    Args:
        job: The work to do.
        progress: Receives the job's progress reports.
        timeout: The seconds after which the worker is killed.
        import_paths: Directories that a new interpreter searches before this process's `sys.path`.
        stop_event: Another thread can set it to kill the worker.
        fork_server: The server to fork the worker from, in place of starting a new interpreter.
        share_server: Whether the worker may fork its own workers from `fork_server`, as `ForkServer.inherited`.
        environment: The environment variables of a new interpreter.

    Raises:
        CorlError: The job raised it. `AgentError` also means that the worker died or timed out, and `EnvError` that
            it did so in a call to an external env.
    """
    worker = (fork_server and fork_server.fork(share=share_server)) or start_interpreter(import_paths, environment)
    assert worker.stdin and worker.stdout and worker.stderr
    final_event: dict[str, Any] = {}
    marker = EnvMarker()
    readers = [
        threading.Thread(target=forward_output, args=[worker.stderr], daemon=True),
        threading.Thread(target=_read_events, args=[worker.stdout, progress, final_event], daemon=True),
    ]
    try:
        for reader in readers:
            reader.start()
        with suppress(BrokenPipeError):
            worker.stdin.write(pickle.dumps((LoggingConfig.capture(), marker.path, pickling.dumps(job))))
            worker.stdin.flush()
        _wait_for_exit(worker, timeout, stop_event)
        env_call, _ = marker.read_call()
    except subprocess.TimeoutExpired as error:
        env_call, seconds = marker.read_call()
        if env_call and seconds > error.timeout / 2:
            raise errors.EnvError(f"At the time limit, the worker had spent {seconds:.0f} s in {env_call}.") from None
        raise errors.AgentError(f"The agent was still {job.activity} at the time limit of {timeout:g} s.") from None
    finally:
        _kill_process_group(worker)
        marker.close()
        with suppress(BrokenPipeError):
            worker.stdin.close()
        for reader in readers:
            reader.join(10)

    if "error" in final_event:
        raise getattr(errors, final_event["error"])(final_event["message"])
    if "value" not in final_event and env_call:
        raise errors.EnvError(f"The worker process {_describe_exit_code(worker.wait())} in {env_call}.")
    if "value" not in final_event:
        raise errors.AgentError(f"The agent's process {_describe_exit_code(worker.wait())} while {job.activity}.")
    value: Outcome = pickle.loads(base64.b64decode(final_event["value"]))
    return value


def make_build_error(error: errors.AgentError) -> errors.DatasetError:
    """Return the error for a worker that died while it built datasets, where no agent was involved."""
    return errors.DatasetError(str(error).replace("The agent's process", "A build process"))


def _wait_for_exit(worker: Worker, timeout: float | None, stop_event: threading.Event | None) -> None:
    if stop_event is None:
        worker.wait(timeout)
        return
    start_time = time.monotonic()
    while not stop_event.is_set():
        with suppress(subprocess.TimeoutExpired):
            worker.wait(0.05)
            return
        if timeout is not None and time.monotonic() - start_time > timeout:
            raise subprocess.TimeoutExpired("worker", timeout)


def _kill_process_group(worker: Worker) -> None:
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)  # The worker may have started a compiler.
    worker.kill()
    worker.wait()


def _describe_exit_code(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    hint = " (out of memory?)" if -code == 9 else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"


def _read_events(events: IO[bytes], progress: ProgressCallback, final_event: dict[str, Any]) -> None:
    with events:
        for line in filter(bytes.strip, events):
            try:
                event = json.loads(line)
            except ValueError:  # It was printed while Python started, or cut off by the worker's death.
                continue
            match event:
                case {"step": step}:
                    progress(step)
                case {"log": record}:
                    handle_record(record)
                case {"value": _} | {"error": _}:
                    final_event.update(event)
