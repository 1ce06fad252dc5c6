"""SIGKILL and Ctrl-C at random moments. `KILLS=50 pytest tests/integration/test_kills.py` is the long form."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support import is_alive, wait_until

from corl_bench import Result
from corl_bench.data import store

KILL_COUNT = int(os.environ.get("KILLS", "2"))
SCRIPT_HEADER = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
from support import *
sequence = make_small_sequence(tasks=2)
print(flush=True)
"""
WORK = {
    "build": "[task.prepare() for task in sequence]",
    "run": "corl_bench.run(Linear(), sequence, out='runs', **FAST_RUN_OPTIONS)",
    "sweep": "assert not corl_bench.sweep({'agents': [Linear()], 'sequences': [sequence], 'seeds': [0, 1], "
    "'steps': 10, 'episodes': 2}, out='runs').failures",
}


def start_work(work, directory):
    """The process, once its imports are done. Its datasets are in `directory` too."""
    environment = {**os.environ, "MINARI_DATASETS_PATH": str(directory / "datasets")}
    process = subprocess.Popen(
        [sys.executable, "-c", SCRIPT_HEADER + WORK[work]], cwd=directory, env=environment, stdout=-1
    )
    with process.stdout:
        process.stdout.readline()
    return process


def find_processes(directory):
    for path in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            if path.readlink() == directory and is_alive(path.parent.name):
                yield path.parent.name


def read_outcome(directory):
    """Each dataset's checksums, and each run's memories and returns."""
    manifests = [path.read_text() for path in sorted(directory.rglob("manifest.json"))]
    results = [Result.load(path) for path in sorted(directory.rglob("result.json"))]
    return manifests, [(stage.memory_sha256, stage.episode_returns) for result in results for stage in result.stages]


def interrupt_while_running(work, directory, signal_number, delay):
    """Sends the signal after `delay` seconds. If the work ends sooner, this starts again with half of the delay."""
    backup = shutil.copytree(directory, directory.with_name(f"{directory.name} backup {signal_number}"))
    while True:
        process = start_work(work, directory)
        with suppress(subprocess.TimeoutExpired):
            process.wait(delay)
        process.send_signal(signal_number)
        if process.wait(30) != 0:
            return process.returncode
        delay /= 2
        shutil.rmtree(directory)
        shutil.copytree(backup, directory)


@pytest.mark.slow
@pytest.mark.parametrize("work", WORK)
def test_work_killed_at_random_times_ends_with_the_uninterrupted_outcome(work, tmp_path, sequence):
    def make_directory(name):
        """Only the build starts without datasets."""
        (tmp_path / name).mkdir()
        for task in sequence.tasks[: 0 if work == "build" else 2]:
            shutil.copytree(
                store.get_dataset_directory(task.dataset_id), tmp_path / name / "datasets" / task.dataset_id
            )
        return tmp_path / name

    uninterrupted, start_time = start_work(work, make_directory("uninterrupted")), time.monotonic()
    assert uninterrupted.wait() == 0
    seconds, expected, rng = time.monotonic() - start_time, read_outcome(tmp_path / "uninterrupted"), random.Random(0)
    assert len(expected[0]) == 2
    assert len(expected[1]) == {"build": 0, "run": 2, "sweep": 4}[work]
    for index in range(KILL_COUNT // 2):
        directory = make_directory(f"été {index}")
        for signal_number in rng.sample([signal.SIGKILL, signal.SIGINT], 2):
            delay = rng.uniform(0, seconds / 2)
            assert interrupt_while_running(work, directory, signal_number, delay) == -signal_number
            wait_until(lambda directory=directory: not any(find_processes(directory)), timeout=10)
        assert start_work(work, directory).wait() == 0
        assert read_outcome(directory) == expected
