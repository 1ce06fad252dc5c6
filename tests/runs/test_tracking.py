"""Which loaded modules count as inputs."""

import sys
import types

from corl_bench.runs.tracking import InputTracker


def test_extension_module_in_a_compiler_cache_is_not_an_input(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    for name, directory in {"generated": "torchinductor_user", "cached": "cache", "handwritten": "project"}.items():
        module = types.ModuleType(name)
        module.__file__ = str(tmp_path / directory / f"{name}.so")
        monkeypatch.setitem(sys.modules, name, module)
    accesses = InputTracker(source_packages=()).collect_usage({}).accesses
    assert [access.module_name for access in accesses if access.target.startswith(str(tmp_path))] == ["handwritten"]
