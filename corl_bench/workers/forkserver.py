"""Two ways to start a worker: as a new interpreter, or as a fork of one that has only imported libraries.

Importing PyTorch takes seconds, and a run needs two workers per task. A fork is as fresh as a new interpreter,
because its server never sees an agent, a memory or a dataset.
"""

import gc
import importlib
import io
import json
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from corl_bench.workers import worker
from corl_bench.workers.output import open_output_channel

_DEFAULT_ENVIRONMENT = {
    # Small networks gain nothing from a second thread, and lose much when runs share a machine.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # Each bfloat16 product makes and frees many small objects. These keep them in the thread's own cache.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=1000:glibc.malloc.mxfast=0",
    "PYTHONUNBUFFERED": "1",
}
# These replace inherited values. Dask sets its own, which would slow a run down and change the order of sets.
_FIXED_ENVIRONMENT = {
    # Otherwise glibc hands freed activations back to the kernel and faults them in again at every update.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "PYTHONHASHSEED": "0",
    "PYTHONIOENCODING": "utf-8",  # As `forward_output` decodes it.
}
WORKER_ENVIRONMENT = _DEFAULT_ENVIRONMENT | _FIXED_ENVIRONMENT


def _start_python(
    code: str, import_paths: Sequence[Path] = (), environment: Mapping[str, str] = os.environ, **streams: Any
) -> subprocess.Popen[bytes]:
    search_path = json.dumps([str(Path(path).absolute()) for path in [*map(str, import_paths), *sys.path]])
    start = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); {code}"
    environment = {**_DEFAULT_ENVIRONMENT, **environment, **_FIXED_ENVIRONMENT}
    return subprocess.Popen(
        [sys.executable, "-P", "-c", start, search_path], env=environment, start_new_session=True, **streams
    )


def start_interpreter(
    import_paths: Sequence[Path] = (), environment: Mapping[str, str] = os.environ
) -> subprocess.Popen[bytes]:
    """Start a worker that searches `import_paths` and then this process's `sys.path`, with pipes for its streams."""
    read_descriptor, write_descriptor = open_output_channel()
    output = os.fdopen(read_descriptor, "rb")
    with os.fdopen(write_descriptor, "wb") as stderr:
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
        process = _start_python("import corl_bench.workers.worker as w; w.main()", import_paths, environment, **streams)
    process.stderr = output
    return process


class ForkedProcess:
    """A child of a `ForkServer`, with the part of `Popen`'s interface that `run_isolated` uses."""

    def __init__(self, channel: socket.socket, pid: int, streams: Sequence[int]) -> None:
        self._channel, self.pid = channel, pid
        self.stdin, self.stdout, self.stderr = map(os.fdopen, streams, ["wb", "rb", "rb"], strict=True)
        self.returncode: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        """Return the exit code. Raises `subprocess.TimeoutExpired` after `timeout` seconds."""
        if self.returncode is None:
            self._channel.settimeout(timeout)
            try:
                self.returncode = int(self._channel.recv(32) or -signal.SIGKILL)  # Empty if the server was killed.
            except TimeoutError:
                raise subprocess.TimeoutExpired("worker", timeout or 0) from None
            self._channel.close()
        return self.returncode

    def kill(self) -> None:
        """Send SIGKILL, unless the process has exited."""
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


class ForkServer:
    """Imports `module_names` once, and forks a worker on each request, from any thread. Linux only.

    Args:
        module_names: The modules to import.
        initializer: A function to call after the imports, as "module:name".
    """

    inherited: ClassVar[ForkServer | None] = None
    """In a worker that was forked with `share=True`, the server that it came from."""

    def __init__(self, module_names: Sequence[str], initializer: str | None = None) -> None:
        self._channel, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with server_socket:
            arguments = f"{list(module_names)!r}, {initializer!r}, stack"
            code = (
                "import atexit, contextlib; stack = contextlib.ExitStack(); atexit.register(stack.close); "
                f"import corl_bench.workers.forkserver as p; p.serve_forks({arguments})"
            )
            self._process = _start_python(
                code, stdin=server_socket, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )

    @classmethod
    def _from_descriptor(cls, descriptor: int) -> Self:
        server = cls.__new__(cls)
        server._channel = socket.socket(fileno=descriptor)
        server._channel.set_inheritable(False)
        return server

    def fork(self, *, share: bool = False) -> ForkedProcess | None:
        """Return a new worker, or None if the server has exited. A new interpreter then works or shows the cause."""
        job_pipe, event_pipe, output_pipe = os.pipe(), os.pipe(), open_output_channel()
        parent_ends = job_pipe[1], event_pipe[0], output_pipe[0]
        status_channel, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        child_ends = [server_end.detach(), job_pipe[0], event_pipe[1], output_pipe[1]]
        with suppress(OSError):  # The server has exited, so the status channel ends at once.
            shared_ends = [self._channel.fileno()] if share else []
            socket.send_fds(self._channel, [b"fork"], [*child_ends, *shared_ends], socket.MSG_NOSIGNAL)
        _close_descriptors(child_ends)
        if pid := status_channel.recv(32):
            return ForkedProcess(status_channel, int(pid), parent_ends)
        _close_descriptors([status_channel.detach(), *parent_ends])
        return None

    def close(self) -> None:
        """Kill the server. Only the process that started it may call this."""
        self._channel.close()
        self._process.kill()
        self._process.wait()


def _close_descriptors(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def serve_forks(module_names: Sequence[str], initializer: str | None, exit_stack: ExitStack) -> None:
    """Entry point of a `ForkServer`, which answers a request with the worker's pid and later with its exit code.

    `exit_stack` was registered with `atexit` before any import, so it closes after every other exit handler has run.
    """
    preloaded_names: set[str] = set()
    exit_codes: list[object] = []
    exit_stack.callback(_exit_without_teardown, preloaded_names, exit_codes)
    for name in ["multiprocessing.forkserver", *module_names]:  # Each worker configures the first.
        importlib.import_module(name)
    if initializer:
        pkgutil.resolve_name(initializer)()
    if len(list(Path("/proc/self/task").iterdir())) > 1:  # A fork would lose the other threads, and keep their locks.
        return
    preloaded_names.update(sys.modules)
    for value in gc.get_objects():
        if type(value) is weakref.finalize:
            value.atexit = False  # Otherwise each worker unregisters PyTorch's operators when it exits.
    gc.freeze()  # Otherwise each worker's collector copies every page.
    for descriptor, stream in enumerate(streams := _fork_on_request()):
        if descriptor < 3:
            os.dup2(stream, descriptor)
        else:
            ForkServer.inherited = ForkServer._from_descriptor(os.dup(stream))
    _close_descriptors(streams)
    try:
        worker.main()
    except SystemExit as error:
        exit_codes.append(error.code)
        raise


def _fork_on_request() -> list[int]:
    """Serve requests until no client is left. This returns only in a new worker, with the descriptors sent for it."""
    channel = socket.socket(fileno=os.dup(0))
    status_channels: dict[int, int] = {}  # By pid.
    signal_reader, signal_writer = os.pipe2(os.O_NONBLOCK)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(signal_writer)
    while True:
        if signal_reader in select.select([channel.fileno(), signal_reader], [], [])[0]:
            os.read(signal_reader, 4096)
            for pid in list(status_channels):
                if (status := os.waitpid(pid, os.WNOHANG))[0]:
                    _send_number(status_channels[pid], os.waitstatus_to_exitcode(status[1]))
                    os.close(status_channels.pop(pid))
            continue
        if not (descriptors := socket.recv_fds(channel, 32, 5)[1]):
            os._exit(0)
        status_channel, *streams = descriptors
        if not (pid := os.fork()):
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _close_descriptors([channel.detach(), signal_reader, signal_writer, status_channel])
            _close_descriptors(list(status_channels.values()))
            return streams
        _close_descriptors(streams)
        status_channels[pid] = status_channel
        _send_number(status_channel, pid)


def _send_number(descriptor: int, number: int) -> None:
    with suppress(ConnectionError):  # The client was killed.
        os.write(descriptor, b"%d" % number)


def _exit_without_teardown(preloaded_names: set[str], exit_codes: list[object]) -> None:
    """End a successful worker after finalising its own objects. The preloaded libraries would take another second."""
    if exit_codes != [0]:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Extensions such as Triton would report frozen objects as leaks.
        return
    _flush_open_files()
    for name in sys.modules.keys() - preloaded_names:
        del sys.modules[name]
    vars(sys.modules["__main__"]).clear()
    gc.collect()
    os._exit(0)


def _flush_open_files() -> None:
    for value in gc.get_objects():
        if issubclass(type(value), io.IOBase):
            with suppress(OSError, ValueError):  # It is closed, or its reader has gone.
                value.flush()
