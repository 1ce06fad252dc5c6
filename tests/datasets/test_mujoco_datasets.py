import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import minari
import numpy as np
import pytest
from support import make_small_sequence
from threadpoolctl import threadpool_info, threadpool_limits

from corl_bench import DatasetError, make_sequence
from corl_bench.data import store
from corl_bench.workers.supervisor import run_isolated
from corl_datasets import kernels
from corl_datasets.mujoco.source import SacSource

SEQUENCE_NAMES = ("ant-dir", "walker-par", "cheetah-vel")


@pytest.mark.parametrize(("name", "quality"), [("ant-dir", "M"), ("walker-par", "M-R"), ("cheetah-vel", "E")])
@pytest.mark.slow
def test_built_dataset_read_by_minari_equals_the_loaded_data_and_replays(name, quality):
    task = make_small_sequence(name, quality)[1]
    data = task.load_dataset()
    minari_dataset = minari.load_dataset(task.dataset_id)
    assert len(data) == minari_dataset.total_steps == 1000
    assert task.dataset_id in minari.list_local_datasets()
    env = minari_dataset.recover_environment()
    assert (env.spec.id, env.spec.kwargs) == (task.env_id, task.env_kwargs)
    seeds = [metadata["seed"] for metadata in minari_dataset.storage.get_episode_metadata(range(len(minari_dataset)))]
    assert len(set(seeds)) == len(seeds)
    for episode, seed, bounds in zip(minari_dataset.iterate_episodes(), seeds, data.episode_bounds, strict=True):
        first_observation = env.reset(seed=seed)[0]
        observations, rewards, terminations, *_ = zip(*map(env.step, episode.actions), strict=True)
        np.testing.assert_array_equal([first_observation, *observations], episode.observations)
        np.testing.assert_array_equal(rewards, episode.rewards)
        np.testing.assert_array_equal(terminations, episode.terminations)
        rows = data[slice(*bounds)]
        expected = episode.observations[:-1], episode.actions, np.float32(rewards), episode.observations[1:]
        np.testing.assert_equal(tuple(rows), (*expected, episode.terminations, episode.truncations))


def test_medium_random_dataset_has_half_of_its_transitions_from_the_random_policy():
    task = make_small_sequence("walker-par", "M-R")[1]
    data = task.load_dataset()
    lengths = np.diff(data.episode_bounds)[:, 0]
    magnitudes = np.array([np.abs(data.actions[start:stop]).mean() for start, stop in data.episode_bounds])
    assert lengths[(magnitudes < 0.6) & (lengths < 60)].sum() == pytest.approx(500, abs=60)


@pytest.mark.parametrize("thread_count", [1, 2])
def test_rebuild_with_any_thread_count_gives_the_same_hash(own_datasets, sequence, thread_count):
    original_hash = sequence[0].prepare(progress=False)
    with threadpool_limits(thread_count):
        sequence[0].prepare(rebuild=True, progress=False)
    assert sequence[0].prepare(progress=False) == original_hash != sequence[1].prepare(progress=False)


requires_avx2 = pytest.mark.skipif(not kernels.has_avx2(), reason="Kernels are selected only on processors with AVX2.")


@requires_avx2
@pytest.mark.parametrize(
    "variables",
    [
        {"OPENBLAS_CORETYPE": "Sandybridge", "OPENBLAS_NUM_THREADS": "2"},
        {"NPY_ENABLE_CPU_FEATURES": "X86_V2", "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA"},
    ],
)
@pytest.mark.slow
def test_build_with_other_kernels_in_the_calling_process_gives_the_same_hash(sequence, tmp_path, variables):
    script = "import support; print(support.make_small_sequence()[0].prepare())"
    environment = {**os.environ, **variables, "MINARI_DATASETS_PATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == sequence[0].prepare(progress=False)


@requires_avx2
def test_build_environment_loads_haswell_blas_and_no_numpy_target_above_avx2(monkeypatch):
    def inspect_kernels(progress):
        libraries = {f"{info['architecture']} {info['num_threads']}" for info in threadpool_info()}
        return {"blas": [*libraries], "numpy": np.show_config(mode="dicts")["SIMD Extensions"]["found"]}

    monkeypatch.setenv("NPY_DISABLE_CPU_FEATURES", "X86_V3")
    environment = kernels.make_build_environment()
    assert "X86_V4" in environment["NPY_DISABLE_CPU_FEATURES"].split()
    assert run_isolated(inspect_kernels, environment=environment) == {"blas": ["Haswell 1"], "numpy": ["X86_V3"]}


def test_build_environment_without_avx2_only_limits_threads(monkeypatch):
    monkeypatch.setattr(kernels, "has_avx2", lambda: False)
    monkeypatch.setenv("OPENBLAS_CORETYPE", "ARMV8")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "8")
    changes = dict(kernels.make_build_environment().items() - os.environ.items())
    assert changes["OPENBLAS_NUM_THREADS"] == "1"
    assert all(name.endswith("_NUM_THREADS") for name in changes)


def test_write_dataset_reports_increasing_row_counts_up_to_the_total(sequence, tmp_path):
    reports = []
    SacSource(rows=400).write_dataset(sequence[0], tmp_path, lambda *report: reports.append(report))
    assert reports == [(200, 400), (400, 400)]


def test_write_dataset_with_killed_build_process_raises_dataset_error(sequence, tmp_path):
    class KilledSource(SacSource):
        def load_policy(self, task, policy_name, rng):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(DatasetError, match="build process was killed by SIGTERM while building small/cheetah-vel-0"):
        KilledSource(rows=400).write_dataset(sequence[0], tmp_path, lambda completed, total: None)


@pytest.mark.slow
def test_concurrent_loads_build_the_dataset_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", "my données")
    script = "import support; print(support.make_small_sequence()[0].load_dataset().rewards.sum())"
    command = [sys.executable, "-c", script]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(8)]
    outputs, logs = zip(*(process.communicate() for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0] * 8
    assert len(set(outputs)) == 1
    assert "".join(logs).count("Building") == 1


@pytest.mark.slow
def test_interrupted_build_leaves_no_partial_dataset(tmp_path, monkeypatch, sequence):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("corl_datasets.minari_format.write_minari", raise_interrupt)
        sequence[0].load_dataset()
    assert not store.is_built(sequence[0].dataset_id)
    assert minari.list_local_datasets() == {}
    assert len(sequence[0].load_dataset()) == 1000


@pytest.mark.parametrize("name", ["episodes.safetensors", "data/main_data.hdf5", "data/metadata.json", "manifest.json"])
@pytest.mark.parametrize("corruption", ["flip", "truncate", "delete"])
def test_load_dataset_with_corrupt_file_raises_with_the_rebuild_command(own_datasets, sequence, name, corruption):
    path = store.get_dataset_directory(sequence[0].dataset_id) / name
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content if corruption == "flip" else content[:100])
    if corruption == "delete":
        path.unlink()
    with pytest.raises(DatasetError, match=f"is damaged.*datasets build --force {sequence[0].dataset_id}"):
        sequence[0].load_dataset()


def test_load_dataset_built_with_different_env_kwargs_raises(sequence):
    with pytest.raises(DatasetError, match="another env"):
        replace(sequence[0], env_kwargs={"velocity": 9.0}).load_dataset()


def test_write_dataset_with_returns_that_disagree_with_the_card_raises(tmp_path, sequence):
    task = sequence[0]
    shutil.copytree(task.source.policy_directory / task.name, tmp_path / task.name)
    card = json.loads((tmp_path / task.name / "card.json").read_text())
    card["returns"]["medium"]["mean"] += 1000
    (tmp_path / task.name / "card.json").write_text(json.dumps(card))
    with pytest.raises(DatasetError, match="on its card"):
        SacSource(tmp_path, rows=1000).write_dataset(task, tmp_path, lambda completed, total: None)


@pytest.mark.parametrize(
    "task", [task for name in SEQUENCE_NAMES for task in make_sequence(name)], ids=lambda task: task.name
)
def test_shipped_medium_policy_scores_about_70_percent_and_outperforms_the_zero_action(task):
    references, medium = task.references, task.source.load_card(task).returns["medium"]
    assert 0.6 < references.normalize(medium.mean) < 0.8
    assert medium.mean - 5 * medium.std / medium.episodes**0.5 > references.do_nothing
