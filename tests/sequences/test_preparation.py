import os
from dataclasses import replace

import numpy as np
import pytest
from support import wait_until

from corl_bench import DatasetError, make_sequence
from corl_bench.data import store
from corl_bench.data.episodes import Episode, Episodes
from corl_bench.sequences.preparation import count_builders, prepare_datasets


def make_concurrent_tasks(directory, *, fail_in_worker):
    """Two tasks whose builds finish only if both are running. A dataset's reward is its task's index."""
    from corl_bench.sequences.generated import GeneratedDatasetSource

    parent_pid = os.getpid()

    class ConcurrentSource(GeneratedDatasetSource):
        def write_dataset(self, task, dataset_directory, progress):
            (directory / f"started-{task.name}").touch()
            wait_until(lambda: len(list(directory.glob("started-*"))) == 2)
            if fail_in_worker and os.getpid() != parent_pid:
                os._exit(3)
            episode = Episode(0, np.zeros((2, 1)), np.zeros((1, 1)), np.array([float(task.name[-1])]), True)
            Episodes.concatenate([episode]).save(dataset_directory / store.ARRAYS_FILE)

    return [replace(task, source_instance=ConcurrentSource()) for task in make_sequence("cheetah-vel").tasks[:2]]


@pytest.fixture
def _two_cores(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)


@pytest.mark.usefixtures("_two_cores")
def test_prepare_datasets_builds_concurrently_and_returns_hashes_in_task_order(tmp_path):
    first, second = make_concurrent_tasks(tmp_path, fail_in_worker=False)
    hashes = prepare_datasets([second, first, second], progress=False)
    assert hashes == [second.prepare(), first.prepare(), second.prepare()]
    assert [task.load_dataset().rewards[0] for task in (first, second)] == [0, 1]


@pytest.mark.usefixtures("_two_cores")
def test_prepare_datasets_with_dying_worker_raises_dataset_error_and_keeps_the_other_dataset(tmp_path):
    tasks = make_concurrent_tasks(tmp_path, fail_in_worker=True)
    with pytest.raises(DatasetError, match="exited with code 3") as error:
        prepare_datasets(tasks, progress=False)
    assert "agent" not in str(error.value)
    assert sorted(store.is_built(task.dataset_id) for task in tasks) == [False, True]


@pytest.mark.parametrize(
    ("name", "core_count", "expected"),
    [("ant-dir", 1, 1), ("ant-dir", 2, 3), ("ant-dir", 64, 5), ("pong-upndown", 8, 1)],
)
def test_count_builders_is_limited_by_tasks_cores_and_memory(name, core_count, expected):
    assert count_builders(make_sequence(name).tasks, core_count, memory_bytes=2**32) == expected
