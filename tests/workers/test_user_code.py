"""Code that works in the user's process works in a worker."""

import io
import linecache
import logging
import os
import sys
import types
from contextlib import redirect_stderr

import cloudpickle
import pytest
from support import wait_until
from support.workers import CallJob

from corl_bench.workers.pickling import PickledValue
from corl_bench.workers.supervisor import run_isolated

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks.")

CELL = """
import functools, multiprocessing, pickle, traceback, typing

RATE = 1

class Row(typing.NamedTuple):
    value: int

class Agent:
    def get_rate(self):
        return RATE

@functools.cache
def compute_factorial(n):
    return n * compute_factorial(n - 1) if n else 1

def set_offset(offset):
    global OFFSET
    OFFSET = offset

def make_row(n):
    return Row(compute_factorial(n) + OFFSET)

def map_in_pool():
    with multiprocessing.Pool(1, set_offset, [100]) as pool:
        rows = pickle.loads(pickle.dumps(pool.map(make_row, [3, 4])))
    return multiprocessing.get_start_method(), [row.value for row in rows if type(row) is Row]

def format_failure():
    try:
        [][RATE]
    except IndexError:
        return traceback.format_exc()
"""


@pytest.fixture
def notebook(monkeypatch):
    """A `__main__` whose source is in no file."""
    module = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)
    monkeypatch.setitem(linecache.cache, "<cell-1>", (len(CELL), None, CELL.splitlines(keepends=True), "<cell-1>"))
    exec(compile(CELL, "<cell-1>", "exec"), vars(module))
    return module


@pytest.fixture
def call_in_worker(fork_server):
    def call(function):
        pickled = PickledValue(function)
        return run_isolated(CallJob(lambda: pickled.load()()), timeout=60, fork_server=fork_server)["result"]

    return call


@pytest.mark.parametrize("start_method", [pytest.param(None, marks=pytest.mark.slow), "fork"])
def test_pool_in_a_worker_runs_script_functions_with_shared_globals(
    notebook, call_in_worker, monkeypatch, start_method
):
    with monkeypatch.context() as patch:
        patch.setattr("multiprocessing.get_start_method", lambda allow_none: start_method)
        assert call_in_worker(notebook.map_in_pool) == (start_method or "forkserver", [106, 124])


def test_traceback_in_a_worker_has_source_lines_although_cloudpickle_drops_file_names(
    notebook, call_in_worker, monkeypatch
):
    def reduce_without_filename(code, reduce=cloudpickle.Pickler.dispatch_table[types.CodeType]):
        return reduce(code.replace(co_filename="<dynamic-code>"))

    monkeypatch.setitem(cloudpickle.Pickler.dispatch_table, types.CodeType, reduce_without_filename)
    assert 'File "<cell-1>", line 31, in format_failure\n    [][RATE]' in call_in_worker(notebook.format_failure)


def test_loading_a_copy_in_the_same_process_leaves_the_script_class_its_live_globals(notebook):
    agent = notebook.Agent()
    agent.history = [0]
    pickled = PickledValue(agent)
    pickled.load().history.append(1)
    notebook.RATE = 2
    assert (agent.get_rate(), agent.history, pickled.load().history) == (2, [0], [0])


def test_unfinished_line_reaches_the_parent_while_the_worker_runs(call_in_worker, tmp_path):
    class AcknowledgingStream(io.StringIO):
        def flush(self):
            (tmp_path / "received").touch()

    def draw_bar():
        print("\r1/2 █", end="", file=sys.stderr)
        wait_until((tmp_path / "received").exists, timeout=20)

    with redirect_stderr(AcknowledgingStream()) as stream:
        call_in_worker(draw_bar)
    assert stream.getvalue() == "\r1/2 █"


def test_worker_of_a_parent_in_a_terminal_writes_to_a_terminal_of_that_size(call_in_worker, monkeypatch):
    def print_terminal_width():
        print(os.get_terminal_size(sys.stderr.fileno()).columns)

    monkeypatch.setattr(os, "isatty", lambda descriptor: True)
    monkeypatch.setattr("termios.tcgetwinsize", lambda descriptor: (24, 97))
    with redirect_stderr(io.StringIO()) as stream:
        stream.isatty = lambda: True
        call_in_worker(print_terminal_width)
    assert stream.getvalue() == "97\n"


def test_worker_log_records_reach_each_handler_once_at_the_parent_level(call_in_worker, caplog, tmp_path, request):
    def add_file_handler():
        logging.getLogger("agent").addHandler(handler := logging.FileHandler(tmp_path / "log"))
        return handler

    def write_records():
        add_file_handler()  # As the import of the agent's module would.
        logging.getLogger("agent.net").debug("hidden")
        logging.getLogger("agent.net").info("loss %d", 3, extra={"path": tmp_path})

    request.addfinalizer(logging.getLogger("agent").handlers.clear)
    request.addfinalizer(add_file_handler().close)
    caplog.set_level(logging.INFO, "agent")
    call_in_worker(write_records)
    assert caplog.record_tuples == [("agent.net", logging.INFO, "loss 3")]
    assert (tmp_path / "log").read_text() == "loss 3\n"


def test_worker_ignores_the_allocator_setting_and_hash_seed_of_dask(call_in_worker):
    settings = call_in_worker(lambda: (os.environ["MALLOC_TRIM_THRESHOLD_"], sys.flags.hash_randomization))
    assert settings == (str(256 * 2**20), 0)
