import json

import gymnasium
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer
from support import FAST_RUN_OPTIONS, Linear, make_stub_agent

from corl_bench import DatasetError, UsageError, custom_sequence, run
from corl_bench.data import store
from corl_bench.tables.validation import validate_results

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.fixture
def write_minari_dataset(tmp_path, monkeypatch):
    """A function that writes a Pendulum dataset with plain Minari. Keywords replace columns of its second episode."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))

    def write(dataset_id="external/swing-v0", **changes):
        rng = np.random.default_rng(len(dataset_id))
        episode = {
            "observations": rng.uniform(-1, 1, (5, 3)).astype(np.float32),
            "actions": rng.uniform(-2, 2, (4, 1)).astype(np.float32),
            "rewards": np.full(4, -0.1),
            "terminations": np.zeros(4, bool),
            "truncations": np.arange(4) == 3,
        }
        buffers = [EpisodeBuffer(**episode), EpisodeBuffer(**{**episode, **changes})]
        minari.create_dataset_from_buffers(
            dataset_id, buffers, env=gymnasium.make("Pendulum-v1", g=5.0, max_episode_steps=4)
        )
        return {"dataset": dataset_id}

    return write


def edit_metadata(dataset_id, change):
    path = store.get_root_directory() / dataset_id / "data" / "metadata.json"
    metadata = json.loads(path.read_text())
    change(metadata)
    path.write_text(json.dumps(metadata))


def test_custom_sequence_of_external_datasets_loads_and_runs(write_minari_dataset):
    sequence = custom_sequence(
        "swings", [write_minari_dataset(), {**write_minari_dataset("external/other-v1"), "random": -500, "expert": 0}]
    )
    assert sequence[0].make_env().unwrapped.g == 5.0
    data, minari_episode = sequence[0].load_dataset(), minari.load_dataset(sequence[0].dataset_id)[1]
    np.testing.assert_array_equal(data.next_observations[4:], minari_episode.observations[1:])
    result = run(Linear(), sequence, isolate=False, **FAST_RUN_OPTIONS)
    assert result.sequence.tasks[1].references.normalize(-250) == 0.5
    assert np.isfinite(result.per)
    assert "not the current version of a standard one" in "".join(validate_results(result)[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": np.zeros((4, 3), np.float32)}, r"observations of shape \(4, 3\)"),
        ({"actions": np.zeros((4, 2), np.float32)}, r"actions of shape \(4, 2\)"),
        ({"observations": np.full((5, 3), 1e300)}, "observations that are not finite"),
        ({"rewards": np.array([0, np.nan, 0, 0])}, "rewards that are not finite"),
        ({"truncations": np.zeros(4, bool)}, "last step"),
        ({"terminations": np.arange(4) == 1}, "last step"),
    ],
)
def test_run_with_invalid_external_dataset_raises_before_learning(write_minari_dataset, changes, message):
    with pytest.raises(DatasetError, match=f"Episode 1 of external/swing-v0.*{message}"):
        run(
            make_stub_agent(lambda *_: 1 / 0),
            custom_sequence("swings", [write_minari_dataset(**changes)]),
            **FAST_RUN_OPTIONS,
        )


def test_datasets_commands_verify_an_external_dataset_and_do_not_export_it(write_minari_dataset, cli, tmp_path):
    dataset_id = write_minari_dataset()["dataset"]
    (tmp_path / "swings.toml").write_text(f'[[tasks]]\ndataset = "{dataset_id}"')
    assert cli("datasets", "verify", "swings.toml")[1].startswith(f"{dataset_id} ok ")
    exit_code, _, errors = cli("datasets", "export", "swings.toml", "--to", "data.zip")
    assert (exit_code, (tmp_path / "data.zip").exists()) == (1, False)
    assert f"(external; copy the Minari directory):\n  {dataset_id}" in errors


def test_external_task_with_mismatched_spaces_raises(write_minari_dataset):
    with pytest.raises(UsageError, match=r"tasks\[1\].*share their spaces"):
        custom_sequence("mixed", [write_minari_dataset(), {"env": "corl_bench/AntDir-v0"}])
    with pytest.raises(DatasetError, match="must match"):
        custom_sequence("wrong", [{"dataset": "external/swing-v0", "env": "CartPole-v1"}])[0].load_dataset()


def test_external_task_with_unregistered_entry_point_never_calls_it(write_minari_dataset, tmp_path):
    task, marker_path = write_minari_dataset(), tmp_path / "marker"

    def replace_entry_point(metadata):
        spec = {**json.loads(metadata["env_spec"]), "entry_point": "os:mkdir", "kwargs": {"path": str(marker_path)}}
        metadata["env_spec"] = metadata["eval_env_spec"] = json.dumps(spec)

    edit_metadata(task["dataset"], replace_entry_point)
    with pytest.raises(UsageError, match="never run implicitly"):
        custom_sequence("swings", [task])
    sequence = custom_sequence("swings", [{**task, "env": "Pendulum-v1"}])
    assert len(sequence[0].load_dataset()) == 8
    edit_metadata(task["dataset"], lambda metadata: metadata.pop("action_space"))
    with pytest.raises(DatasetError, match="does not state its spaces"):
        sequence[0].load_dataset()
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env_spec": "[1]"}, "invalid env_spec"),
        ({"total_steps": 7}, "has 8 steps; its metadata says 7"),
        ({"total_episodes": 3}, "cannot be read: KeyError"),
        ({"action_space": '{"type": "Graph"}'}, "cannot be read: NotImplementedError"),
        ({"ref_min_score": "low"}, "ref_min_score 'low'"),
    ],
)
def test_references_with_invalid_metadata_raise_dataset_error(write_minari_dataset, changes, message):
    task = write_minari_dataset()
    edit_metadata(task["dataset"], lambda metadata: metadata.update(changes))
    with pytest.raises(DatasetError, match=message):
        custom_sequence("swings", [task])[0].references  # noqa: B018


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": np.full((4, 1), 3, np.float32)}, r"action value 3, and the env's action space is Box\(-2"),
        ({"observations": np.full((5, 3), 5, np.float32)}, "observation value 5"),
    ],
)
def test_load_dataset_with_values_outside_env_bounds_raises_unless_not_strict(write_minari_dataset, changes, message):
    task = write_minari_dataset(**changes)
    with pytest.raises(DatasetError, match=message):
        custom_sequence("swings", [task])[0].load_dataset()
    assert len(custom_sequence("swings", [{**task, "strict": False}])[0].load_dataset()) == 8
