import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import minari
import numpy as np
import pytest
import torch
from support import FAST_RUN_OPTIONS, make_stub_agent
from support.atari import make_atari_sequence, write_card, write_untrained_teacher

import corl_agents
from corl_agents.atari.dueling import init_network, load_network, predict_q_values
from corl_bench import DatasetError, UsageError, make_sequence, memory_bytes, run
from corl_bench.core.frames import compress_frames
from corl_bench.data import archive, store
from corl_bench.data.episodes import Episodes, hash_pixel_episodes
from corl_bench.sequences.catalog import define_atari_sequence
from corl_bench.utils.files import compute_file_sha256
from corl_datasets.atari.publishing import pair_from_teachers
from corl_datasets.atari.teacher import save_weights
from corl_datasets.cards import ReturnStatistics

RELEASED_ARCHIVE = Path(__file__).parents[1] / "released" / "0.1.0" / "datasets-format-1.zip"


@pytest.fixture
def pair(tmp_path):
    return make_atari_sequence(tmp_path, rows=200)


@pytest.fixture
def released_tasks(tmp_path, monkeypatch):
    """The Breakout and Cheetah tasks whose datasets are in RELEASED_ARCHIVE, with an empty dataset root."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    weights = {name: torch.zeros_like(value) for name, value in init_network(4, torch.Generator()).items()}
    weights["head.bias"][2] = 1
    save_weights(tmp_path / "breakout" / "teacher.safetensors", weights)
    write_card(tmp_path / "breakout")
    breakout = make_sequence("atlantis-breakout", "M-R")[1]
    env_kwargs, source_options = {**breakout.env_kwargs, "max_episode_steps": 10}, {"policies": tmp_path, "rows": 30}
    return (
        replace(breakout, env_kwargs=env_kwargs, source_options=source_options),
        replace(make_sequence("cheetah-vel", "M")[0], source_options={"rows": 20}),
    )


def get_arrays_path(task):
    return store.get_dataset_directory(task.dataset_id) / store.ARRAYS_FILE


@pytest.mark.slow
def test_built_dataset_replays_losslessly_and_contains_teacher_q_values(pair):
    task = pair[1]
    data, minari_dataset = task.load_dataset(), minari.load_dataset(task.dataset_id)
    env, episodes = minari_dataset.recover_environment(), minari_dataset.iterate_episodes()
    seeds = [metadata["seed"] for metadata in minari_dataset.storage.get_episode_metadata(range(len(minari_dataset)))]
    for episode, seed, (start, stop) in zip(episodes, seeds, data.episode_bounds, strict=True):
        replayed = [env.reset(seed=seed)[0], *(env.step(action)[0] for action in episode.actions)]
        np.testing.assert_array_equal(episode.observations, replayed)
        np.testing.assert_array_equal(data.observations[start:stop], replayed[:-1])
        np.testing.assert_array_equal(data.next_observations[start:stop], replayed[1:])
        np.testing.assert_array_equal(data.teacher_q[start:stop], episode.infos["teacher_q"][:-1])
    expected_q = predict_q_values(load_network(data.teacher_weights), data.observations)
    np.testing.assert_allclose(data.teacher_q, expected_q, atol=1e-4)
    # The teacher generated half of the rows, and a quarter of the random actions match it.
    assert 0.5 < (data.teacher_q.argmax(1) == data.actions).mean() < 0.75
    task.source.verify_dataset(task, store.get_dataset_directory(task.dataset_id))
    with pytest.raises(UsageError, match="Index the rows"):
        np.asarray(data.observations)


@pytest.mark.slow
def test_import_format_1_archive_gives_readable_datasets_with_the_hash_of_a_new_build(released_tasks):
    breakout, cheetah = released_tasks
    hashes = dict(archive.import_datasets(RELEASED_ARCHIVE))
    assert hashes == {task.dataset_id: task.prepare(progress=False) for task in released_tasks}
    assert hashes[cheetah.dataset_id] == compute_file_sha256(get_arrays_path(cheetah))
    assert hashes[breakout.dataset_id] == "5bed3bad9fc7f94234c60e707d1b6293fe8eb8491cdc5e55b5562ae74a1c840e"
    assert [len(task.load_dataset()) for task in released_tasks] == [30, 20]
    breakout.source.verify_dataset(breakout, store.get_dataset_directory(breakout.dataset_id))
    assert breakout.prepare(rebuild=True, progress=False) == hashes[breakout.dataset_id]


@pytest.mark.slow
def test_pixel_hash_ignores_compression_and_q_rounding_and_covers_every_other_array(pair, tmp_path, monkeypatch):
    def hash_episodes(**changes):
        replace(episodes, **changes).save(tmp_path / "episodes")
        return hash_pixel_episodes(tmp_path / "episodes")

    def change_last_element(array):
        changed = array.copy()
        changed.flat[-1] = not changed.flat[-1]
        return changed

    expected_hash, path = pair[0].prepare(progress=False), get_arrays_path(pair[0])
    episodes = Episodes.load(path)
    monkeypatch.setattr("corl_bench.core.frames._FRAMES_PER_CHUNK", 7)
    monkeypatch.setattr("corl_bench.data.episodes.compress_frames", partial(compress_frames, level=1))
    assert hash_episodes() == expected_hash
    assert compute_file_sha256(tmp_path / "episodes") != compute_file_sha256(path)
    assert hash_episodes(teacher_q=np.nextafter(episodes.teacher_q, 0)) == expected_hash
    for name in ("states", "actions", "rewards", "seeds", "lengths", "terminated"):
        assert hash_episodes(**{name: change_last_element(getattr(episodes, name))}) != expected_hash
    weights = {name: change_last_element(array) for name, array in episodes.teacher_weights.items()}
    assert hash_episodes(teacher_weights=weights) != expected_hash


def test_prepare_caches_the_pixel_hash_and_tolerates_a_corrupt_or_unwritable_cache(released_tasks, monkeypatch):
    breakout = released_tasks[0]
    expected_hash = dict(archive.import_datasets(RELEASED_ARCHIVE))[breakout.dataset_id]
    with monkeypatch.context() as patch:
        patch.setattr(store, "hash_pixel_episodes", lambda path: pytest.fail("The frames were decompressed again."))
        assert breakout.prepare(progress=False) == expected_hash
    (cache_path,) = (store.get_root_directory() / ".corl_bench_hashes").iterdir()
    cache_path.write_text(expected_hash[:10])
    assert breakout.prepare(progress=False) == expected_hash
    shutil.rmtree(cache_path.parent)
    cache_path.parent.touch()
    assert breakout.prepare(progress=False) == expected_hash


@pytest.mark.parametrize("action_count", [4, 6])
def test_atari_base_budget_is_110_percent_of_one_teacher(action_count):
    teacher = init_network(action_count, torch.Generator())
    assert define_atari_sequence(("pong",), action_count).tiers[0].base == memory_bytes(teacher) * 11 // 10


@pytest.mark.slow
def test_atari_run_normalises_returns_before_computing_per(pair, tmp_path):
    # A short episode can return 0, so the random return must be nonzero for normalisation to change the score.
    write_card(tmp_path / "atlantis", random_return=-10, teacher_return=30)
    write_card(tmp_path / "breakout", random_return=-3, teacher_return=2)
    result = run(corl_agents.make("offline-dqn"), pair, budget="unlimited", isolate=False, **FAST_RUN_OPTIONS)
    atlantis_return, breakout_return = result.returns[-1]
    assert result.per == pytest.approx(((atlantis_return + 10) / 40 + (breakout_return + 3) / 5) / 2)
    assert result.per != pytest.approx(result.returns[-1].mean())


def test_pair_from_teachers_with_invalid_weights_raises(tmp_path):
    paths = {count: write_untrained_teacher(tmp_path / str(count), count) for count in (4, 6)}
    with pytest.raises(UsageError, match="same number of actions"):
        pair_from_teachers({"pong": paths[6], "breakout": paths[4]})
    with pytest.raises(DatasetError, match=r"not a teacher for a game with 4 actions: head\.bias is \(7,\)"):
        pair_from_teachers({"breakout": paths[6]})
    (tmp_path / "teacher.pt").write_bytes(b"not safetensors")
    with pytest.raises(DatasetError, match="not a readable safetensors"):
        pair_from_teachers({"pong": tmp_path / "teacher.pt"})


def test_pair_from_teachers_rejects_a_teacher_below_random_and_names_others_by_hash(tmp_path, monkeypatch):
    mean_returns = iter([5, 0, 4, 5, 0, 9, 5, 0, 8])  # Random, zero-action and teacher policy, for three evaluations.
    monkeypatch.setattr(
        "corl_datasets.atari.publishing.evaluate_returns",
        lambda *_: ReturnStatistics.from_returns([next(mean_returns)] * 2),
    )
    paths = [write_untrained_teacher(tmp_path / str(seed), 4, seed) for seed in (0, 1)]
    with pytest.raises(DatasetError, match="teacher of another game"):
        pair_from_teachers({"breakout": paths[0]})
    first, second, first_repeated = (pair_from_teachers({"breakout": paths[i]}) for i in (0, 1, 0))
    assert first == first_repeated
    assert first.name != second.name
    assert first[0].dataset_id != second[0].dataset_id
    assert (first[0].references.expert, second[0].references.expert) == (9, 8)


def test_build_with_insufficient_disk_space_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    with pytest.raises(DatasetError, match=r"needs up to 286 MiB.*977 KiB free"):
        run(make_stub_agent(), make_atari_sequence(tmp_path, 200_000))
