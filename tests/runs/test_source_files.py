"""Following the imports of a user's package."""

import pytest

from corl_bench.runs.source_files import find_import_closure

FILES = {
    "__init__.py": "",
    "agent.py": "from . import parts\nimport numpy.linalg",
    "parts/__init__.py": "from ..common import RATE",
    "common.py": "RATE = 1",
    "plots.py": "import matplotlib",
}


@pytest.mark.parametrize(("whole_packages", "extra_modules"), [(False, set()), (True, {"closure_project.plots"})])
def test_import_closure_follows_relative_imports_and_skips_unrelated_modules(
    tmp_path, monkeypatch, whole_packages, extra_modules
):
    for name, source in FILES.items():
        (tmp_path / "closure_project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "closure_project" / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    closure = find_import_closure(["closure_project.agent"], (), whole_packages=whole_packages)
    reached = {f"closure_project{suffix}" for suffix in ("", ".agent", ".parts", ".common")}
    assert {name for name, path in closure.items() if path} == reached | extra_modules
    assert ("numpy" in closure, "matplotlib" in closure) == (True, whole_packages)
