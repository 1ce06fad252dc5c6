"""Run directories that release 0.1.0 wrote open in every later release. Never regenerate the files in `released/`.

Each run is of `cheetah-vel` M-R with `order=[0, 1]`, 10 steps and 2 episodes.
"""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import corl_agents
import corl_bench

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released" / "0.1.0"
EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "agents" / "examples"
OER_OPTIONS = {"hidden": [8, 8], "buffer_rows": 20}
RETURN_TOLERANCE = 1e-3
"""For another processor's rounding. These policies barely move the robot, so the physics does not amplify it."""

pytestmark = pytest.mark.filterwarnings("ignore:Since the run")


def find_run(directory, prefix):
    (run_directory,) = directory.glob(f"*/*/{prefix}-*/seed-0")
    return run_directory


def read_stored_returns(path):
    """For each stage, each task's episode returns, read without the code under test."""
    return [stage["episode_returns"] for stage in json.loads(path.read_text())["stages"]]


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RELEASED_DIRECTORY, tmp_path / "released")


@pytest.fixture
def ridge(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    from numpy_agent import Ridge

    return Ridge()


@pytest.mark.parametrize(("prefix", "memory_bytes"), [("oer", 5_872), ("finetune", 83_312), ("Ridge", 2_016)])
def test_result_load_of_a_released_file_gives_the_metrics_of_its_returns(released, prefix, memory_bytes):
    path = find_run(released / "finished", prefix) / "result.json"
    result, (first, final) = corl_bench.Result.load(path), read_stored_returns(path)
    assert result.per == pytest.approx(np.mean(final))
    assert result.bwt == pytest.approx(np.mean(first[0]) - np.mean(final[0]))
    assert result.memory_bytes == memory_bytes


def test_leaderboard_of_released_runs_lists_the_finished_ones_without_a_warning(released):
    with warnings.catch_warnings(action="error"):
        records = json.loads(corl_bench.leaderboard(released, "json"))
    assert {record["agent"]: record["seeds"] for record in records} == {
        corl_agents.make("oer", **OER_OPTIONS).name: 1,
        "finetune": 1,
        "Ridge": 1,
    }


@pytest.mark.parametrize("prefix", ["oer", "finetune", "Ridge"])
def test_saved_run_evaluate_of_a_released_run_replays_to_its_stored_returns(released, ridge, prefix):
    run_directory = find_run(released / "finished", prefix)
    expected = read_stored_returns(run_directory / "result.json")[-1]
    agent = {"oer": corl_agents.make("oer", **OER_OPTIONS), "finetune": None, "Ridge": ridge}[prefix]
    actual = corl_bench.SavedRun(run_directory, agent).evaluate()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=RETURN_TOLERANCE)


def test_run_over_a_released_checkpoint_ends_with_the_returns_of_the_finished_run(released, ridge, monkeypatch):
    """Whether it resumes or starts again. It builds two standard datasets, apart from the other tests' small ones."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(released.parent / "datasets"))
    sequence = corl_bench.make_sequence("cheetah-vel", "M-R", order=[0, 1])
    result = corl_bench.run(ridge, sequence, steps=10, episodes=2, out=released / "unfinished", progress=False)
    first, final = read_stored_returns(find_run(released / "finished", "Ridge") / "result.json")
    expected = [[np.mean(first), np.nan], np.mean(final, axis=1)]
    np.testing.assert_allclose(result.returns, expected, rtol=0, atol=RETURN_TOLERANCE)


@pytest.mark.parametrize(("name", "options"), [("oer", OER_OPTIONS), ("finetune", {})])
def test_result_load_of_a_released_reference_run_gives_todays_version_and_options(released, name, options):
    stored = corl_bench.Result.load(find_run(released / "finished", name) / "result.json")
    current_options = json.loads(json.dumps(corl_agents.make(name, **options).get_options()))
    assert stored.agent.version == 1
    assert len(stored.agent.options) > 10
    assert stored.agent.options.items() <= current_options.items()
    assert find_run(released / "finished", name).parent.name.endswith(stored.directory_hash)
