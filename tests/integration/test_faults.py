"""A disk that is full or read-only, a damaged compile cache, and libraries that are too old."""

import errno
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import FAST_RUN_OPTIONS, Linear, make_stub_agent

from corl_agents.compilation.step import CompiledStep
from corl_bench import AgentError, BudgetExceeded, StorageError, run
from corl_bench.data import store
from corl_bench.utils.files import write_atomically


def test_failed_atomic_write_keeps_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("make_small_sequence('cheetah-vel', 'E')[2].load_dataset()", "DatasetError: Cannot write small/cheetah-vel-2"),
        (
            "corl_bench.run(make_stub_agent(lambda *_: {'x': np.ones(9000)}), "
            "make_small_sequence(), out='runs', **FAST_RUN_OPTIONS)",
            "too large",
        ),
    ],
)
def test_file_size_limit_gives_a_message_and_no_partial_files(own_datasets, tmp_path, call, message):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"

    command = [sys.executable, "-B", "-c", f"{limit}; from support import *; {call}"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert message in process.stderr.splitlines()[-1]
    assert not [*tmp_path.rglob("*.tmp"), *tmp_path.rglob("*.new"), *tmp_path.rglob("memory-*")]


def test_run_into_a_path_that_is_a_file_raises_storage_error(sequence, tmp_path):
    (tmp_path / "runs").touch()
    with pytest.raises(StorageError, match="Cannot keep runs in"):
        run(Linear(), sequence, out=tmp_path / "runs", **FAST_RUN_OPTIONS)


def run_counting_step():
    total = torch.zeros(2)
    update = CompiledStep(lambda x: (total.add_(x).sum(),), traceable=True)
    assert [float(update(torch.ones(2))[0]) for _ in range(3)] == [2, 4, 6]
    return update


@pytest.mark.slow
def test_damaged_compile_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "café"))
    assert run_counting_step().is_compiled
    (library,) = tmp_path.rglob("corl_agents/*.pt2")
    intact = library.read_bytes()
    flipped = bytearray(intact)
    flipped[intact.index(b"\x7fELF") + 9] ^= 1  # Padding: the library would still load.
    for damaged in (intact[:-1000], flipped):
        library.write_bytes(damaged)
        assert run_counting_step().is_compiled
        assert library.read_bytes() != damaged


@pytest.mark.parametrize(("directory", "cause"), [("file/cache", "Not a directory"), ("my cache", "the space in")])
@pytest.mark.slow
def test_unusable_compile_cache_falls_back_to_eager_with_a_warning(tmp_path, monkeypatch, directory, cause):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / directory))
    with pytest.warns(UserWarning, match=f"without compilation.*{cause}.*{directory}"):
        assert not run_counting_step().is_compiled


def test_import_under_gymnasium_1_0_names_the_fix():
    script = "import gymnasium; del gymnasium.vector.AutoresetMode; import corl_bench"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install "gymnasium>=1.1"' in process.stderr.splitlines()[-1]


def test_run_on_built_datasets_writes_nothing_to_the_store(own_datasets, sequence):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in store.get_root_directory().rglob("*")}

    before = get_modification_times()
    run(Linear(), sequence, isolate=False, **FAST_RUN_OPTIONS)
    assert get_modification_times() == before


@pytest.mark.parametrize(
    ("memory", "error", "message"),
    [
        (lambda: np.array([{}]), AgentError, "x has dtype object"),
        (lambda: np.zeros(2**30, np.uint8), BudgetExceeded, r"1(\.0+)? GiB"),
    ],
)
def test_invalid_or_oversized_memory_is_not_written(sequence, tmp_path, memory, error, message):
    with pytest.raises(error, match=message):
        run(make_stub_agent(lambda *_: {"x": memory()}), sequence, out=tmp_path, **FAST_RUN_OPTIONS)
    assert not list(tmp_path.rglob("*.safetensors"))
