import os
import subprocess
import sys
from ctypes.util import find_library

import numpy as np
import pytest
from PIL import Image
from support import FAST_RUN_OPTIONS, Linear, make_small_sequence

from corl_bench import SavedRun, UsageError, run


@pytest.fixture(scope="module")
def run_directory(sequence, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs")
    run(Linear(), make_small_sequence(tasks=2), out=out, isolate=False, **FAST_RUN_OPTIONS)
    return out


def test_evaluate_reproduces_the_stored_returns(run_directory):
    saved = SavedRun(run_directory, Linear(), make_small_sequence(tasks=2))
    assert saved.evaluate() == saved.result.stages[-1].episode_returns
    assert np.shape(saved.evaluate(episodes=3, seed=7)) == (2, 3)
    assert saved.policy(0)(np.ones((4, 20))).shape == (4, 6)


def test_saved_run_with_another_agent_or_sequence_is_refused(run_directory):
    with pytest.raises(UsageError, match="another configuration"):
        SavedRun(run_directory, Linear(ridge=2.0), make_small_sequence(tasks=2))
    with pytest.raises(UsageError, match="was made on"):
        SavedRun(run_directory, Linear())
    with pytest.raises(UsageError, match="Pass the agent"):
        SavedRun(run_directory, sequence=make_small_sequence(tasks=2))


@pytest.mark.skipif(not find_library("OSMesa"), reason="needs libOSMesa")
def test_record_writes_a_real_time_gif(run_directory, tmp_path):
    script = f"""
from support import *
sequence = make_small_sequence(tasks=2)
sequence[1].env_kwargs["max_episode_steps"] = 6
corl_bench.SavedRun({str(run_directory)!r}, Linear(), sequence).record({str(tmp_path / "run.gif")!r}, 1)
"""
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "MUJOCO_GL": "osmesa"}, check=True)
    with Image.open(tmp_path / "run.gif") as gif:
        assert (gif.n_frames, gif.info["duration"]) == (6, 50)
