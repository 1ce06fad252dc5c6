"""Runs the code in the docs, on small data.

A block that starts with a comment naming a file is saved as that file. Other `python` blocks are run, and so are the
`corl-bench` lines of `sh` blocks.
"""

import re
import shlex
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("leaderboard/*.md"), ROOT / "datasets/README.md"]
)


def find_code_blocks(page):
    return re.findall(r"^```(python|sh|toml)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.mark.slow
@parametrize_pages([page for page in PAGES if find_code_blocks(page)])
def test_code_blocks_on_small_data_run_without_error(page, cli, small_data, monkeypatch):
    monkeypatch.delitem(sys.modules, "my_agent", raising=False)
    namespace = {"__name__": "__main__"}
    for language, code in find_code_blocks(page):
        if file_comment := re.match(r"# (\w+\.\w+)\n", code):
            Path(file_comment[1]).write_text(code)
        elif language == "python":
            exec(code, namespace)
        for line in code.splitlines() if language == "sh" else ():
            if line.startswith("corl-bench"):
                exit_code, _, stderr = cli(*shlex.split(line, comments=True)[1:])
                assert exit_code == 0, f"{line}\n{stderr}"


@parametrize_pages(PAGES)
def test_relative_links_point_to_existing_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
