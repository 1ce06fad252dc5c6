import os
import shutil
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MUJOCO_GL", "disable")  # Otherwise each import of MuJoCo starts a process to find GLFW.

import pytest
from hypothesis import settings
from support import make_small_sequence

from corl_bench.cli import main
from corl_bench.data import store

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _test_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(tmp_path_factory.mktemp("datasets")))
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def sequence(_test_environment):
    sequence = make_small_sequence()
    for task in sequence:
        task.prepare(progress=False)
    return sequence


@pytest.fixture
def own_datasets(sequence, tmp_path, monkeypatch):
    """A copy of the small datasets that a test may damage."""
    shutil.copytree(store.get_root_directory(), tmp_path / "datasets")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


@pytest.fixture
def small_data(monkeypatch, sequence):
    """Makes the standard MuJoCo sequences small, also for workers."""
    from dataclasses import replace

    from corl_bench.sequences.catalog import SEQUENCE_DEFINITIONS

    for name in ("ant-dir", "walker-par", "cheetah-vel"):
        definition = SEQUENCE_DEFINITIONS[name]
        small = replace(
            definition, tasks=definition.tasks[:2], source_path="support:make_small_source", steps=10, episodes=2
        )
        monkeypatch.setitem(SEQUENCE_DEFINITIONS, name, small)


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs `corl-bench` in this process, in an empty directory. Returns (exit code, output, error output)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run_command(*arguments):
        monkeypatch.setattr("sys.argv", ["corl-bench", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return (exit_info.value.code, *capsys.readouterr())

    return run_command
