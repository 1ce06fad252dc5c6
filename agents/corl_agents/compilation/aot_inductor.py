"""Compiles a traced step for the CPU with AOTInductor, into a cached shared library that runs without Python."""

import hashlib
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, fx
from torch._inductor import aoti_compile_and_package, aoti_load_package
from torch._inductor.runtime.cache_dir_utils import cache_dir

from corl_bench.utils.files import acquire_lock

_OPTIONS = {"compile_threads": 1, "cpp.enable_floating_point_contract_flag": "fast"}


def compile_for_cpu(
    module: fx.GraphModule, args: Sequence[Tensor], state: Sequence[Tensor]
) -> Callable[..., Sequence[Tensor]]:
    """Return `module(*args, *state)` as a compiled function of `args`."""
    inputs = [*args, *state]
    # The library is specific to the processor's features and the thread count, and a cluster may share one cache.
    features = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    machine = features, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads(), torch.__version__
    key = hashlib.sha256(repr((module.code, get_layouts(inputs), machine, _OPTIONS)).encode()).hexdigest()[:32]
    path = _get_cache_directory() / f"{key}.pt2"
    with acquire_lock(path.with_suffix(".lock")):
        if not _is_valid_archive(path):
            _build_package(module, inputs, path)
        # The model's `__call__` would flatten every state tensor as a pytree on each call.
        run_model = aoti_load_package(str(path), run_single_threaded=True).loader.boxed_run
    return lambda *args: run_model([*args, *state])


def _build_package(module: fx.GraphModule, inputs: list[Tensor], path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as directory, warnings.catch_warnings(action="ignore"):
        program = torch.export.export(module, tuple(tensor.clone() for tensor in inputs))
        temporary_path = Path(directory, path.name)
        aoti_compile_and_package(program, package_path=str(temporary_path), inductor_configs=dict(_OPTIONS))
        temporary_path.replace(path)


def _get_cache_directory() -> Path:
    directory = Path(cache_dir(), "corl_agents")
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def _is_valid_archive(path: Path) -> bool:
    """Verify the archive's checksums, which PyTorch's loader does not do."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # A flipped bit in a header can raise almost anything.
        return False


def get_layouts(tensors: Sequence[Tensor]) -> list[object]:
    """Return the shape, stride and dtype of each tensor, on which a compiled graph is specialised."""
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
