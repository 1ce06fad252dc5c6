"""Workers that are forked from a fork server behave as new interpreters do."""

import atexit
import gzip
import multiprocessing.util
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TYPE_CHECKING

import pytest
from support import FAST_RUN_OPTIONS, is_alive, make_small_sequence, make_stub_agent, wait_until
from support.workers import CallJob

from corl_bench import AgentError, run
from corl_bench.workers.forkserver import ForkServer
from corl_bench.workers.supervisor import run_isolated

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks.")


def test_fork_has_the_preloaded_modules_and_no_state_of_an_earlier_fork(fork_server, capsys):
    def increment():
        print("heard")
        sys.modules["colorsys"].increment = getattr(sys.modules["colorsys"], "increment", 0) + 1
        return sys.modules["colorsys"].increment

    first, second = (run_isolated(CallJob(increment), fork_server=fork_server) for _ in range(2))
    assert first == second
    assert (first["result"], capsys.readouterr().err) == (1, "heard\n" * 2)


@pytest.mark.slow
def test_fork_runs_exit_handlers_and_prints_no_library_warnings(tmp_path, capsys):
    def register_exit_work():
        atexit.register(print, "goodbye", file=sys.stderr)
        sys.modules["__main__"].log = (tmp_path / "log").open("w")
        sys.modules["__main__"].log.write("kept")
        sys.modules["__main__"].archive = gzip.open(tmp_path / "log.gz", "wt")  # noqa: SIM115
        sys.modules["__main__"].archive.write("closed")

    with closing(ForkServer(["torch", "torch._dynamo"])) as fork_server:
        assert run_isolated(CallJob(register_exit_work), fork_server=fork_server)["parent"] != os.getpid()
    assert (capsys.readouterr().err, (tmp_path / "log").read_text()) == ("goodbye\n", "kept")
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"closed"


def test_job_with_type_checking_only_annotations_runs(fork_server):
    if TYPE_CHECKING:
        from numbers import Integral

    def get_six() -> Integral:
        return 6

    assert run_isolated(CallJob(get_six), fork_server=fork_server)["result"] == 6


def test_job_that_ends_before_the_parent_monitor_starts_exits_cleanly(fork_server, capsys):
    class DelayedMonitorJob(CallJob):
        def __setstate__(self, state):  # Runs in the worker, before the watching thread starts.
            vars(self).update(state)
            read = os.read
            os.read = lambda *arguments: time.sleep(0.1) or read(*arguments)
            atexit.register(time.sleep, 0.3)

    assert run_isolated(DelayedMonitorJob(int), fork_server=fork_server)["result"] == 0
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: time.sleep(600), "time limit of 2 s"),
        (lambda: os._exit(3), "exited with code 3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
    ],
)
def test_fork_that_hangs_or_dies_leaves_the_server_usable(fork_server, function, message):
    with pytest.raises(AgentError, match=message):
        run_isolated(CallJob(function), timeout=2, fork_server=fork_server)
    assert run_isolated(CallJob(int), fork_server=fork_server)["parent"] != os.getpid()


def test_fork_runs_the_exit_handlers_of_preloaded_modules(fork_server, tmp_path):
    def register_finalizer():
        multiprocessing.util.Finalize(None, (tmp_path / "finalized").touch, exitpriority=0)

    run_isolated(CallJob(register_finalizer), fork_server=fork_server)
    assert (tmp_path / "finalized").exists()


def test_concurrent_forks_each_get_their_own_exit_code(fork_server):
    with ThreadPoolExecutor(3) as threads:
        jobs = {code: CallJob(lambda code=code: time.sleep(0.5 / code) or os._exit(code)) for code in (1, 2, 3)}
        futures = {code: threads.submit(run_isolated, job, fork_server=fork_server) for code, job in jobs.items()}
    for code, future in futures.items():
        assert f"exited with code {code}" in str(future.exception())


def test_child_of_a_fork_is_killed_with_it(fork_server):
    outcome = run_isolated(CallJob(lambda: subprocess.Popen(["sleep", "600"]).pid), fork_server=fork_server)
    wait_until(lambda: not is_alive(outcome["result"]), timeout=10)


@pytest.mark.parametrize(
    "source",
    ["raise ImportError", "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"],
)
def test_server_that_cannot_fork_falls_back_to_new_interpreters(tmp_path, monkeypatch, source):
    (tmp_path / "library.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with closing(ForkServer(["library"])) as fork_server:
        assert [run_isolated(CallJob(int), fork_server=fork_server)["parent"] for _ in range(2)] == [os.getpid()] * 2


def test_killed_parent_leaves_no_server_and_no_fork(tmp_path):
    script = """
import os, pathlib, time
from corl_bench.workers.supervisor import ForkServer, run_isolated
from support.workers import CallJob
def hang():
    pathlib.Path("pids").write_text(f"{os.getpid()} {os.getppid()}")
    time.sleep(600)
run_isolated(CallJob(hang), fork_server=ForkServer([]))
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    runner, marker = subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=environment), tmp_path / "pids"
    try:
        wait_until(lambda: marker.exists() and marker.read_text())
    finally:
        runner.kill()
        runner.wait()
    wait_until(lambda: not any(map(is_alive, marker.read_text().split())), timeout=10)


@pytest.mark.slow
def test_run_forks_its_workers_and_preloads_torch_only_for_an_agent_that_imports_it(sequence):
    import torch

    runner = os.getpid()

    def assert_torch_preloaded(task, data, memory):
        assert os.getppid() != runner and not torch.cuda.is_initialized()
        return {}

    def assert_torch_absent(task, data, memory):
        assert os.getppid() != runner and "torch" not in sys.modules
        return {}

    for learn in (assert_torch_preloaded, assert_torch_absent):
        assert len(run(make_stub_agent(learn), make_small_sequence(tasks=1), **FAST_RUN_OPTIONS).stages) == 1
