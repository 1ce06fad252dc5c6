"""Runs whose seeds are learned together."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
from support import FAST_RUN_OPTIONS, BatchLinear, Linear, wait_until

from corl_bench import AgentError, BudgetExceeded, UsageError, load_results, run, run_seeds, sweep
from corl_bench.runs.seed_batches import group_seeds
from corl_bench.runs.seeding import derive_task_seed
from corl_bench.runs.spec import RunSpec, SerializedAgent, resolve_settings

IN_PROCESS_OPTIONS = {**FAST_RUN_OPTIONS, "isolate": False}


def get_stage_values(results):
    return [[(stage.episode_returns, stage.memory_sha256, stage.curve) for stage in run.stages] for run in results]


class OverriddenLearn(BatchLinear):
    def learn(self, task, data, memory):
        return super().learn(task, data, memory)


class ShortBatch(BatchLinear):
    def learn_batch(self, tasks, data, memories):
        return []


def test_batched_seeds_with_their_own_task_orders_equal_single_runs(sequence, short_episodes):
    sequence = replace(sequence, shuffled=True)
    batched, single = (
        run_seeds(BatchLinear(), sequence, [2, 0, 1], batch_seeds=batch_seeds, curves=2, **IN_PROCESS_OPTIONS)
        for batch_seeds in (True, None)
    )
    assert len({tuple(result.task_order) for result in batched}) > 1
    assert get_stage_values(batched) == get_stage_values(single)
    assert [result.provenance.seed_batch_size for result in (*batched, *single)] == [3, 3, 3, 1, 1, 1]


@pytest.mark.parametrize(
    ("fault", "error"), [("nan", AgentError), ("exception", AgentError), ("budget", BudgetExceeded)]
)
def test_failing_seed_does_not_stop_the_others(sequence, short_episodes, tmp_path, capsys, fault, error):
    agent = BatchLinear(faulty_seed=derive_task_seed(1, 1, "learn"), fault=fault)
    with pytest.raises(error):
        run_seeds(agent, sequence, range(3), batch_seeds=True, out=tmp_path, **IN_PROCESS_OPTIONS)
    assert "Seed 1 failed" in capsys.readouterr().err
    results = sorted(load_results(tmp_path), key=lambda result: result.settings.seed)
    assert get_stage_values(results) == get_stage_values(run_seeds(agent, sequence, [0, 2], **IN_PROCESS_OPTIONS))


def test_learn_batch_with_a_wrong_return_value_is_reported_and_not_called_again(sequence, short_episodes, capsys):
    results = run_seeds(ShortBatch(), sequence, range(2), batch_seeds=True, **IN_PROCESS_OPTIONS)
    assert capsys.readouterr().err.count("must return a list of 2 memories") == 1
    assert [result.provenance.seed_batch_size for result in results] == [1, 1]


@pytest.mark.parametrize(
    ("agent", "device", "batch_seeds", "expected_sizes"),
    [
        (BatchLinear(), "cuda:1", None, [32, 2]),
        (BatchLinear(), "cpu", True, [32, 2]),
        (BatchLinear(), "cpu", None, [1] * 34),
        (BatchLinear(), "cuda", False, [1] * 34),
        (OverriddenLearn(), "cuda", None, [1] * 34),
    ],
)
def test_group_seeds_batches_on_cuda_or_on_request(sequence, agent, device, batch_seeds, expected_sizes):
    spec = RunSpec(SerializedAgent.from_agent(agent), sequence, resolve_settings(sequence, device=device))
    assert list(map(len, group_seeds(map(spec.replace_seed, range(34)), batch_seeds))) == expected_sizes


def test_batch_seeds_without_learn_batch_raises(sequence):
    with pytest.raises(UsageError, match="defines learn_batch"):
        run_seeds(Linear(), sequence, range(2), batch_seeds=True)


@pytest.mark.slow
def test_batch_killed_in_task_3_resumes_in_a_sweep_to_the_uninterrupted_results(sequence, tmp_path):
    script = "from support import *; corl_bench.run_seeds(BatchLinear(), make_small_sequence(), [0, 1], "
    script += f"batch_seeds=True, out={str(tmp_path)!r}, **FAST_RUN_OPTIONS)"
    marker = tmp_path / "stalled"
    with subprocess.Popen([sys.executable, "-c", script], env={**os.environ, "STALL_FILE": str(marker)}) as runner:
        try:
            wait_until(lambda: marker.exists() and marker.read_text())
        finally:
            runner.kill()
    for path in tmp_path.rglob("log-1.jsonl"):
        path.unlink()
    config = {"agents": [BatchLinear()], "sequences": [sequence], "seeds": [0, 1, 2], "steps": 10, "episodes": 2}
    results = sweep({**config, "batch_seeds": True}, out=tmp_path, progress=False).results
    expected = [run(BatchLinear(), sequence, seed=seed, **IN_PROCESS_OPTIONS) for seed in range(3)]
    assert get_stage_values(results) == get_stage_values(expected)
    assert [result.provenance.seed_batch_size for result in results] == [3, 3, 3]
    assert [path.parent.name for path in tmp_path.rglob("log-1.jsonl")] == ["seed-2"]
