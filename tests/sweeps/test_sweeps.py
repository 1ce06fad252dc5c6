import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
from support import FAST_RUN_OPTIONS, Linear, is_alive, make_small_sequence, make_stub_agent, wait_until

from corl_bench import SavedRun, UsageError, run, sweep
from corl_bench.runs.agent_loader import load_agent
from corl_bench.sweeps.grid import Sweep

SWEEP_FILE = """
sequences = ["cheetah-vel", "ant-dir"]
seeds = [0, 1]
budgets = ["0", "1k"]

[[agents]]
agent = "support:Linear"
vary = { ridge = [1.0, 2.0] }

[[agents]]
agent = "multitask"
sequences = "walker-par"
budgets = "unlimited"
options = { hidden = [8, 8] }
"""

HANGING_AGENT_SOURCE = """
import os, pathlib, time
from support import Linear

class Slow(Linear):
    def learn(self, task, data, memory):
        marker = pathlib.Path(os.environ.get("STALL_FILE", "."))
        if not marker.exists() and task.seed % 2 == {parity}:
            marker.write_text(f"{{os.getpid()}} {{os.environ.get('WORKER_NAME')}}")
            time.sleep(600)
        return super().learn(task, data, memory)
"""


def read_sweep(tmp_path, text, **write_options):
    (tmp_path / "sweep.toml").write_text(text, **write_options)
    return Sweep.read(tmp_path / "sweep.toml")


def test_sweep_orders_runs_by_seed_and_shards_cover_each_once(tmp_path):
    plan = read_sweep(tmp_path, SWEEP_FILE)
    assert [spec.settings.seed for spec in plan.runs] == [0] * 9 + [1] * 9
    keys = sorted(spec.key for spec in plan.runs)
    assert len(set(keys)) == 18
    for shard_indices in (range(4), range(1, 5)):
        assert sorted(spec.key for i in shard_indices for spec in plan.select_shard(i, 4).runs) == keys
    assert sorted(r.key for r in read_sweep(tmp_path, SWEEP_FILE, encoding="utf-8-sig", newline="\r\n").runs) == keys


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds", "sedes", "Unknown key 'sedes'. Did you mean 'seeds'"),
        ("vary", "varry", r"agents\[0\]: Unknown key 'varry'. Did you mean 'vary'"),
        ("ridge", "rigde", r"agents\[0\]: Unknown option 'rigde'. Did you mean 'ridge'"),
        ("hidden", "hiden", r"agents\[1\]: Unknown option 'hiden'. Did you mean 'hidden'"),
        ("walker-par", "walker", r"agents\[1\].sequences.*Did you mean 'walker-par'"),
        ('"1k"', '"2k"', "budgets: Unknown budget"),
        ('"unlimited"', '"1k"', 'needs budget="unlimited"'),
        ("[0, 1]", "5", "seeds: Input should be a valid list"),
        ("[0, 1]", "[0 1]", "not valid TOML.*line 3"),
        ("[0, 1]", str(list(range(20_000))), "takes up to 100,000"),
    ],
    ids=lambda value: value[:12],
)
def test_invalid_sweep_file_is_refused_with_the_key_path(tmp_path, old, new, message):
    with pytest.raises(UsageError, match=f"sweep.toml.*{message}"):
        read_sweep(tmp_path, SWEEP_FILE.replace(old, new))


@pytest.mark.slow
def test_sweep_continues_after_a_failure_and_skips_finished_runs(cli, small_data, tmp_path):
    agents = '["support:Linear", { agent = "support:Linear", options = { ridge = "text" } }]'
    (tmp_path / "s.toml").write_text(f'sequences = "cheetah-vel"\nagents = {agents}')
    assert "2 of 2 runs are pending" in cli("sweep", "s.toml", "--dry-run")[1]
    code, table, errors = cli("sweep", "s.toml", "--logger", "tensorboard")
    assert b"train/loss" in next(next(tmp_path.rglob("result.json")).parent.glob("events.out.*")).read_bytes()
    assert code == 1
    assert "Linear" in table
    assert "1 of 2 runs failed" in errors
    assert "in learn" in errors
    assert "1 of 2 runs are pending" in cli("sweep", "s.toml", "--dry-run")[1]


def make_small_sweep(agent, **overrides):
    return {"agents": [agent], "sequences": [make_small_sequence(tasks=1)], "steps": 10, "episodes": 2, **overrides}


def get_final_returns(outcome):
    assert outcome.failures == []
    return [result.stages[-1].episode_returns for result in outcome.results]


@pytest.fixture(scope="module")
def expected_returns(sequence):
    runs = [
        run(Linear(), make_small_sequence(tasks=1), seed=seed, isolate=False, **FAST_RUN_OPTIONS) for seed in range(3)
    ]
    return [result.stages[-1].episode_returns for result in runs]


@pytest.mark.slow
def test_concurrent_sweeps_share_one_output_directory(tmp_path, expected_returns):
    with ThreadPoolExecutor(2) as threads:
        futures = [
            threads.submit(sweep, make_small_sweep(Linear(), seeds=[0, 1, 2]), out=tmp_path, jobs=1) for _ in range(2)
        ]
    assert [get_final_returns(future.result()) for future in futures] == [expected_returns, expected_returns]


@pytest.mark.slow
def test_executor_runs_an_agent_without_a_module_and_reuses_its_result(tmp_path, sequence):
    agent = make_stub_agent(lambda *_: {"x": np.ones(3)})
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        (result,) = sweep(make_small_sweep(agent), out=tmp_path, executor=executor, logger="tensorboard").results
        assert b"score/per" in next(tmp_path.rglob("events.out.*")).read_bytes()
        assert sweep(make_small_sweep(agent), out=tmp_path, executor=executor).results == [result]
    assert result.memory_bytes == 24
    assert SavedRun(tmp_path, agent, make_small_sequence(tasks=1)).evaluate() == result.stages[-1].episode_returns


@pytest.fixture
def hanging_agent(tmp_path, monkeypatch):
    """Hangs once, in seed 0, if STALL_FILE is set. Its file is in a directory that no worker can import from."""
    from corl_bench.utils.seeds import derive_seed

    name = f"slow_{tmp_path.name[-12:].replace('-', '_')}"
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / f"{name}.py").write_text(
        HANGING_AGENT_SOURCE.format(parity=derive_seed(0, 0, "learn", bits=31) % 2)
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    return f"{tmp_path}/code/{name}.py:Slow"


@pytest.mark.slow
def test_interrupted_sweep_leaves_no_worker_and_resumes(tmp_path, expected_returns, hanging_agent):
    marker, plan = tmp_path / "stalled", f"make_small_sweep({hanging_agent!r}, seeds=[0, 1, 2])"
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    script += f"from test_sweeps import *; sweep({plan}, out={str(tmp_path)!r})"
    runner = subprocess.Popen(
        [sys.executable, "-c", script],
        env={**os.environ, "STALL_FILE": str(marker), "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    try:
        wait_until(lambda: marker.exists() and marker.read_text())
        assert runner.poll() is None
        runner.send_signal(signal.SIGINT)
        assert runner.wait(20) == -signal.SIGINT
    finally:
        runner.kill()
    wait_until(lambda: not is_alive(int(marker.read_text().split()[0])), timeout=10)
    assert get_final_returns(sweep(make_small_sweep(hanging_agent, seeds=[0, 1, 2]), out=tmp_path)) == expected_returns


@pytest.mark.slow
def test_dask_sweep_survives_a_killed_worker(tmp_path, expected_returns, hanging_agent):
    from distributed import Client

    def start_dask(*command, **environment):
        directory = tmp_path / environment.get("WORKER_NAME", "scheduler")
        directory.mkdir()
        command = [sys.executable, "-m", "dask", *command, "--host", "127.0.0.1", "--no-dashboard"]
        command += ["--dashboard-address", "127.0.0.1:0", "--scheduler-file", str(address_file)]
        return subprocess.Popen(command, cwd=directory, env={**os.environ, **environment})

    address_file, marker = tmp_path / "scheduler.json", tmp_path / "stalled"
    processes = {"scheduler": start_dask("scheduler", "--port", "0")}
    try:
        for name in ("first", "second"):  # Each has its own datasets directory, as if on another machine.
            worker_environment = {
                "WORKER_NAME": name,
                "STALL_FILE": str(marker),
                "MINARI_DATASETS_PATH": str(tmp_path / name / "d"),
            }
            processes[name] = start_dask("worker", "--nthreads", "1", "--no-nanny", **worker_environment)
        wait_until(lambda: address_file.exists() and address_file.read_text().endswith("}"))
        with Client(json.loads(address_file.read_text())["address"]) as client, ThreadPoolExecutor(1) as thread:
            client.wait_for_workers(2, timeout=60)
            plan = make_small_sweep(load_agent(hanging_agent, {}), seeds=[0, 1, 2])
            outcome = thread.submit(sweep, plan, out=tmp_path / "runs", executor=client.get_executor(pure=False))
            wait_until(lambda: outcome.done() or (marker.exists() and marker.read_text()))
            hanging_pid, worker = marker.read_text().split()
            processes[worker].kill()
            assert get_final_returns(outcome.result(120)) == expected_returns
        assert not is_alive(int(hanging_pid))
    finally:
        for process in processes.values():
            process.kill()
            process.wait()
