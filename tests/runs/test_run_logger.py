import json
import os
import sys
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from support import FAST_RUN_OPTIONS, Linear, make_small_sequence, make_stub_agent, wait_until

from corl_bench import AgentError, UsageError, run, sweep
from corl_bench.runs import logger_backends, run_logger

pytestmark = pytest.mark.usefixtures("short_episodes")

IN_PROCESS = {**FAST_RUN_OPTIONS, "isolate": False}


def read_tensorboard(directory):
    """Each tag's (step, value) pairs."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    series = defaultdict(list)
    for path in directory.rglob("events.out.*"):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                series[value.tag].append((event.step, value.tensor.float_val[0]))
    return series


class InterruptedAgent(Linear):
    def learn(self, task, data, memory):
        memory = super().learn(task, data, memory)
        assert task.index != 1 or "FAIL" not in os.environ
        return memory


def test_tensorboard_of_a_resumed_run_has_each_loss_and_score_once(sequence, tmp_path, monkeypatch):
    shuffled, options = replace(sequence, shuffled=True), {"seed": 1, "curves": 2, "out": tmp_path, **IN_PROCESS}
    with monkeypatch.context() as patch, pytest.raises(AgentError):
        patch.setenv("FAIL", "1")
        run(InterruptedAgent(), shuffled, logger="tensorboard", **options)
    result = run(InterruptedAgent(), shuffled, logger="tensorboard", **options)
    series, first_task = read_tensorboard(tmp_path), result.ordered_tasks[0].name
    assert first_task != sequence[0].name
    np.testing.assert_allclose(series["train/loss"], [(i + 1, 1 / (i % 10 + 1)) for i in range(30)], rtol=1e-6)
    np.testing.assert_allclose(series[f"return/{first_task}"], np.c_[[10, 20, 30], result.returns[:, 0]], rtol=1e-6)
    np.testing.assert_allclose(series["score/bwt"], [(30, result.bwt)], rtol=1e-6)
    assert [step for step, _ in series[f"curve/{first_task}"]] == [5, 15, 25]


@pytest.fixture
def logged_scalars(monkeypatch):
    """What the logger "tensorboard" receives in this process."""
    received = []
    monkeypatch.setitem(
        logger_backends.BACKENDS, "tensorboard", lambda *_: nullcontext(lambda step, scalars: received.append(scalars))
    )
    return received


def test_logger_receives_a_loss_before_the_task_ends(sequence, logged_scalars, tmp_path, monkeypatch):
    def learn(task, data, memory):
        task.report(1, loss=2)
        wait_until(lambda: logged_scalars, timeout=20)
        return {}

    monkeypatch.setattr(run_logger, "_POLL_INTERVAL_SECONDS", 0.01)
    run(make_stub_agent(learn), make_small_sequence(tasks=1), out=tmp_path, logger="tensorboard", **IN_PROCESS)
    assert logged_scalars[0] == {"train/loss": 2}


def test_finished_run_is_logged_when_first_reused_with_a_logger(sequence, logged_scalars, tmp_path):
    for logger in (None, "tensorboard", "tensorboard"):
        result = run(Linear(), make_small_sequence(tasks=1), out=tmp_path, logger=logger, **IN_PROCESS)
    assert len(logged_scalars) == 11
    assert logged_scalars[-1]["score/per"] == result.per


@pytest.mark.slow
def test_wandb_offline_run_holds_the_losses_and_scores(sequence, tmp_path, monkeypatch, request):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    import wandb

    def learn(task, data, memory):
        assert wandb.run is None
        task.report(3, loss=0.4375)
        return {}

    request.addfinalizer(wandb.teardown)
    result = run(make_stub_agent(learn), make_small_sequence(tasks=1), logger="wandb", **IN_PROCESS)
    wandb.teardown()
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    for text in ("train/loss", "0.4375", "score/per", json.dumps(result.per), "cheetah-vel M-R, seed 0"):
        assert text.encode() in path.read_bytes()


def test_logger_without_its_package_is_refused_with_the_install_command(sequence, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UsageError, match="pip install wandb"):
        sweep({"agents": [Linear()], "sequences": [sequence], "logger": "wandb"})
