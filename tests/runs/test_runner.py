import errno
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support import FAST_RUN_OPTIONS, HangingAgent, Linear, is_alive, make_stub_agent, wait_until

from corl_bench import (
    AgentError,
    BudgetExceeded,
    DatasetError,
    Result,
    StorageError,
    UsageError,
    report_computation,
    run,
    run_seeds,
)
from corl_bench.data import store
from corl_bench.utils import files
from corl_bench.utils.seeds import derive_seed

LEAKED_DATASETS = []


def get_episode_returns(result):
    return [stage.episode_returns for stage in result.stages]


def fail_in_second_task(task, data, memory):
    return {"x": 1 / (task.index != 1 or "FAIL" not in os.environ)}


@pytest.fixture(scope="module")
def uninterrupted_result(sequence):
    return run(Linear(), sequence, **FAST_RUN_OPTIONS)


def test_run_scores_equal_a_plain_gymnasium_loop(sequence):
    result = run(
        make_stub_agent(act=lambda observations: np.sin(observations[:, :6])),
        sequence,
        isolate=False,
        **FAST_RUN_OPTIONS,
    )
    env = sequence[1].make_env()
    observation, total, done = env.reset(seed=derive_seed(0, 1, "episode", 1))[0], 0.0, False
    while not done:
        observation, reward, _, done, _ = env.step(np.sin(observation[:6]))
        total += reward
    assert result.stages[2].episode_returns[1][1] == total
    assert result.bwt == 0


def test_run_returns_do_not_depend_on_isolation_or_curves(sequence, uninterrupted_result, tmp_path):
    with_curves = run(Linear(), sequence, isolate=False, curves=5, out=tmp_path, **FAST_RUN_OPTIONS)
    assert get_episode_returns(with_curves) == get_episode_returns(uninterrupted_result)
    assert [snapshot.step for snapshot in with_curves.stages[1].curve] == [2, 4, 6, 8]
    (directory,) = tmp_path.glob("*/*/*/seed-0")
    assert Result.load(directory / "result.json") == with_curves
    assert json.loads((directory / "log-1.jsonl").read_text().splitlines()[1]) == {"step": 2, "loss": 0.5}
    assert [path.name for path in directory.glob("*.safetensors")] == ["memory-3.safetensors"]


def test_runs_with_different_seeds_share_no_episode(sequence, short_episodes):
    results = [
        run(make_stub_agent(), sequence, seed=seed, isolate=False, **{**FAST_RUN_OPTIONS, "episodes": 5})
        for seed in (0, 1)
    ]
    assert len({value for result in results for value in get_episode_returns(result)[0][0]}) == 10


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_run_killed_in_task_3_resumes_to_the_same_returns(sequence, uninterrupted_result, tmp_path, signal_number):
    script = "from support import *; "
    script += f"corl_bench.run(HangingAgent(), make_small_sequence(), out={str(tmp_path)!r}, **FAST_RUN_OPTIONS)"
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {script}"
    marker = tmp_path / "stalled"
    runner = subprocess.Popen([sys.executable, "-c", script], env={**os.environ, "STALL_FILE": str(marker)})
    try:
        wait_until(lambda: marker.exists() and marker.read_text())
        with pytest.raises(StorageError, match="locked by another process"):
            run(HangingAgent(), sequence, out=tmp_path, **FAST_RUN_OPTIONS)
        assert runner.poll() is None
    finally:
        runner.send_signal(signal_number)
        assert runner.wait() == -signal_number
    wait_until(lambda: not is_alive(int(marker.read_text())), timeout=10)
    (first_log,) = tmp_path.rglob("log-1.jsonl")
    first_log.unlink()
    assert get_episode_returns(run(HangingAgent(), sequence, out=tmp_path, **FAST_RUN_OPTIONS)) == get_episode_returns(
        uninterrupted_result
    )
    assert not list(tmp_path.rglob("log-1.jsonl"))  # The first task was not learned again.


class StateLeakingAgent(Linear):
    def learn(self, task, data, memory):
        assert not LEAKED_DATASETS and not hasattr(self, "data") and not hasattr(StateLeakingAgent, "leaked")
        LEAKED_DATASETS.append(data)
        self.data = StateLeakingAgent.leaked = data
        return super().learn(task, data, memory)

    def policy(self, task, memory):
        assert not LEAKED_DATASETS and not hasattr(self, "data") and not hasattr(StateLeakingAgent, "leaked")
        return super().policy(task, memory)


@pytest.mark.slow
def test_state_outside_memory_reaches_neither_the_next_task_nor_evaluation(sequence, uninterrupted_result):
    assert get_episode_returns(run(StateLeakingAgent(), sequence, **FAST_RUN_OPTIONS)) == get_episode_returns(
        uninterrupted_result
    )
    with pytest.raises(AgentError, match="AssertionError"):  # Without isolation, it does.
        run(StateLeakingAgent(), sequence, isolate=False, **FAST_RUN_OPTIONS)
    LEAKED_DATASETS.clear()
    del StateLeakingAgent.leaked


def test_run_over_budget_stops_and_keeps_finished_tasks(sequence, tmp_path):
    agent = make_stub_agent(lambda task, data, memory: {"big": np.zeros(task.budget_bytes + task.index, np.uint8)})
    with pytest.raises(BudgetExceeded, match="after task 2 of cheetah-vel"):
        run(agent, sequence, out=tmp_path, **FAST_RUN_OPTIONS)
    assert [path.name for path in tmp_path.rglob("*.safetensors")] == ["memory-1.safetensors"]
    assert not list(tmp_path.rglob("result.json"))


def test_agent_exception_shows_the_agents_own_traceback(sequence, monkeypatch):
    monkeypatch.setenv("FAIL", "1")
    with pytest.raises(AgentError, match=r"(?s)learning task 2 of.*fail_in_second_task.*ZeroDivisionError") as error:
        run(make_stub_agent(fail_in_second_task), sequence, **FAST_RUN_OPTIONS)
    assert "jobs.py" not in str(error.value)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda observations: np.full((2, 6), np.nan), "NaN"),
        (lambda observations: np.zeros(6), r"shape \(6,\); expected \(2, 6\)"),
        (lambda observations: None, "must return an array"),
        (lambda observations: (np.zeros((2, 6)), None), "must return an array"),
        (lambda observations: observations.missing, "AttributeError"),
        (None, "must return a function"),
    ],
)
def test_invalid_policy_output_raises_agent_error(sequence, act, message):
    with pytest.raises(AgentError, match=f"(?s)evaluated after task 1.*{message}"):
        run(make_stub_agent(act=act), sequence, isolate=False, **FAST_RUN_OPTIONS)


@pytest.mark.parametrize(
    ("learn", "message"),
    [
        (lambda *_: time.sleep(600), "time limit of 5 s"),
        (lambda *_: os._exit(3), "exited with code 3"),
        (lambda *_: os.kill(os.getpid(), signal.SIGKILL), r"SIGKILL \(out of memory"),
    ],
)
@pytest.mark.slow
def test_agent_that_hangs_or_dies_raises_agent_error(sequence, learn, message):
    with pytest.raises(AgentError, match=message):
        run(make_stub_agent(learn), sequence, timeout=5, **FAST_RUN_OPTIONS)


@pytest.mark.parametrize(
    ("learn", "message"),
    [
        (lambda *_: sys.exit(0), "SystemExit"),
        (lambda task, data, memory: data.rewards.fill(0), "read-only"),
        (lambda task, *_: task.report(1, loss=np.ones(2)), r"loss is an array of shape \(2,\)"),
    ],
)
def test_agent_that_exits_writes_to_its_data_or_reports_an_array_raises_agent_error(sequence, learn, message):
    with pytest.raises(AgentError, match=message):
        run(make_stub_agent(learn), sequence, isolate=False, **FAST_RUN_OPTIONS)


def test_agent_output_is_forwarded_and_cannot_forge_an_outcome(sequence, capsys):
    def print_forged_event(task, data, memory):
        print('{"error": "AgentError", "message": "forged"}\n' * 20_000)
        return {}

    run(make_stub_agent(print_forged_event), replace(sequence, tasks=sequence.tasks[:1]), **FAST_RUN_OPTIONS)
    assert capsys.readouterr().err.count("forged") == 20_000


def test_policy_observe_receives_each_steps_rewards(sequence):
    class RewardCountingPolicy:
        total, steps = 0.0, 0

        def __call__(self, observations):
            return np.zeros((len(observations), 6))

        def observe(self, rewards, done):
            self.total, self.steps = self.total + rewards, self.steps + 1
            assert done.all() == (self.steps == 200)

    from corl_bench.sequences.evaluation import collect_episode_returns

    policies = []
    returns = collect_episode_returns(
        sequence[0], lambda: policies.append(RewardCountingPolicy()) or policies[-1], range(101)
    )
    assert np.concatenate([policy.total for policy in policies]).tolist() == returns


def test_run_with_other_settings_or_options_is_stored_separately(sequence, short_episodes, tmp_path):
    options = {**FAST_RUN_OPTIONS, "isolate": False, "out": tmp_path}
    first = run(Linear(), sequence, **options)
    assert run(Linear(), sequence, **options) == first
    assert get_episode_returns(run(Linear(ridge=50.0), sequence, **options)) != get_episode_returns(first)
    assert run(Linear(), sequence, **{**options, "episodes": 1}).settings.episodes == 1
    assert len(list(tmp_path.rglob("result.json"))) == 3


@pytest.fixture
def resume(sequence, short_episodes, tmp_path, monkeypatch):
    """Continues a run that stopped after its first task."""

    def run_agent():
        return run(
            make_stub_agent(fail_in_second_task), sequence, isolate=False, out=tmp_path / "runs", **FAST_RUN_OPTIONS
        )

    with monkeypatch.context() as patch, pytest.raises(AgentError):
        patch.setenv("FAIL", "1")
        run_agent()
    return run_agent


def test_run_with_a_damaged_memory_file_is_not_resumed(resume, tmp_path):
    (path,) = tmp_path.rglob("memory-1.safetensors")
    content = path.read_bytes()
    path.write_bytes(content[:-1] + b"\x00")
    with pytest.raises(StorageError, match=r"memory-1\.safetensors is missing or damaged"):
        resume()
    path.write_bytes(content)
    assert len(resume().stages) == 3


def test_lock_of_another_host_without_flock_blocks_a_resume_only_while_it_is_renewed(resume, tmp_path, monkeypatch):
    def refuse_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse_flock)
    monkeypatch.setattr(files, "LEASE_SECONDS", 1.0)
    (lock_path,) = tmp_path.rglob("*seed-0.lock")
    with files.acquire_lock(lock_path), ThreadPoolExecutor(1) as thread:
        (lease_path,) = tmp_path.rglob("*.lease")
        marker = lease_path.read_text()
        assert "locked by another process" in str(thread.submit(resume).exception())
    lease_path.write_text(re.sub("host=.*", "host=node-7", marker))
    assert len(resume().stages) == 3
    assert not list(tmp_path.rglob("checkpoint"))


def test_run_under_another_python_version_is_not_resumed(resume, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("platform.python_version", lambda: "9.9")
    assert resume().versions["python"] == "9.9"
    assert "Starting a new run: the library python changed" in capsys.readouterr().err
    assert len(list(tmp_path.rglob("checkpoint"))) == 1


def test_agent_subclass_of_usage_error_keeps_its_message(sequence):
    class RankError(UsageError):
        pass

    def refuse(*_):
        raise RankError("rank must be positive")

    with pytest.raises(UsageError, match=r"^rank must be positive$"):
        run(make_stub_agent(refuse), sequence, **FAST_RUN_OPTIONS)


def test_provenance_records_the_computation_and_the_largest_step(sequence, short_episodes, capsys):
    def learn(task, data, memory):
        report_computation(precision="bfloat16" if task.index else "float32", compiled=True)
        task.report(task.steps + task.index)
        return {}

    result = run(make_stub_agent(learn), sequence, isolate=False, **FAST_RUN_OPTIONS)
    assert (result.provenance.precision, result.provenance.execution) == ("bfloat16 + float32", "compiled")
    assert result.provenance.processor != "unknown"
    assert [stage.max_reported_step for stage in result.stages] == [10, 11, 12]
    assert capsys.readouterr().err.count("task.steps allows 10") == 2


def test_run_on_a_damaged_dataset_stops_before_learning(own_datasets, sequence):
    (store.get_dataset_directory(sequence[2].dataset_id) / "data" / "main_data.hdf5").write_bytes(b"")
    with pytest.raises(DatasetError, match="damaged"):
        run(make_stub_agent(lambda *_: 1 / 0), sequence, **FAST_RUN_OPTIONS)


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        (Linear, {}, "not its class"),
        ("oer", {}, "not an agent"),
        (Linear(np.zeros(10_000)), {}, "over the limit of 64 KiB"),
        (Linear(x for x in ()), {}, "cannot be pickled"),
        (Linear(), {"steps": 0}, "steps: Input should be greater than 0"),
        (Linear(), {"seed": -1}, "seed"),
        (Linear(), {"budget": "1kk"}, "Did you mean '1k'"),
        (Linear(), {"logger": "wnb"}, "Did you mean 'wandb'"),
        (Linear(), {"logger": "tensorboard"}, "needs out"),
    ],
)
def test_run_with_invalid_arguments_raises_usage_error(sequence, agent, options, message):
    with pytest.raises(UsageError, match=message):
        run(agent, sequence, **options)


def test_run_seeds_returns_the_run_of_each_seed_in_order(sequence, short_episodes):
    options = {**FAST_RUN_OPTIONS, "isolate": False}
    results = run_seeds(Linear(), sequence, np.array([3, 2]), **options)
    assert [result.settings.seed for result in results] == [3, 2]
    assert get_episode_returns(results[1]) == get_episode_returns(run(Linear(), sequence, seed=2, **options))


def test_run_command_with_seeds_stores_one_run_per_seed(cli, sequence, short_episodes, tmp_path, monkeypatch):
    monkeypatch.setattr("corl_bench.cli.runs.make_sequence", lambda *_: replace(sequence, tasks=sequence.tasks[:1]))
    command = "run --agent support:Linear --sequence small --steps 1 --episodes 1 --no-isolate --seeds 0,2-3"
    assert cli(*command.split())[0] == 0
    assert sorted(path.parent.name for path in tmp_path.rglob("result.json")) == ["seed-0", "seed-2", "seed-3"]


@pytest.mark.parametrize("seeds", [5, [], [0, 0], [0, -1], [0, 1.5], "01"])
def test_run_seeds_with_invalid_seeds_raises_before_any_run(sequence, seeds):
    with pytest.raises(UsageError, match="distinct non-negative integers"):
        run_seeds(make_stub_agent(lambda *_: 1 / 0), sequence, seeds)


def test_run_of_a_numpy_agent_does_not_import_torch(sequence):
    script = "from support import *; import sys, corl_bench.cli\n"
    script += "corl_bench.run(Linear(), make_small_sequence(), isolate=False, **FAST_RUN_OPTIONS)\n"
    script += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
