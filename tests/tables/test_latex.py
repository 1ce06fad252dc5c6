import shutil
import subprocess

import pytest
from support import make_result
from support.table_results import make_long_result, make_seed_results, make_special_character_results

from corl_bench import leaderboard


def test_latex_with_two_sequences_escapes_names_and_fills_missing_columns():
    text = leaderboard(make_special_character_results(), "latex")
    assert r"a\_b\&c & ${\ast}{1.5}$ & ${0.0}$ & 0 & 1 & -- & -- & -- & -- \\" in text
    assert r"\textless{}b\textgreater{}" in text


def test_latex_shows_half_width_and_bolds_rows_not_significantly_below_the_best():
    scores = {"best": [8, 9, 10], "close": [5, 8, 11], "behind": [1, 2, 3], "provisional": [20], "multitask": [30] * 3}
    text = leaderboard([run for name, values in scores.items() for run in make_seed_results(name, values)], "latex")
    rows = [line.split(" & ") for line in text.splitlines() if line.count(" & ") == 5]
    assert [cells[1] for cells in rows if "mathbf" in cells[2]] == ["best", "close"]
    # t(2) = 4.303 and the standard error is 1 / √3.
    assert r"best & $\mathbf{9.0}{\scriptstyle\,\pm2.5}$" in text


def test_latex_bolds_the_lowest_bwt():
    results = [
        make_result([[9], [9 - drop - seed / 10, 0]], name, seed=seed)
        for name, drop in (("keeps", 0), ("forgets", 5))
        for seed in range(3)
    ]
    rows = [line.split(" & ") for line in leaderboard(results, "latex").splitlines() if line.count(" & ") == 5]
    assert [cells[1] for cells in rows if "mathbf" in cells[3]] == ["keeps"]


def test_latex_without_task_labels_has_its_own_float_and_caption():
    text = leaderboard([make_long_result([[1]], task_labels=False), make_long_result([[7]])], "latex")
    floats = text.split(r"\begin{table*}")[1:]
    assert [("no task labels" in item, r"{\ast}{1.0}" in item) for item in floats] == [(False, False), (True, True)]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_latex_with_special_characters_compiles(tmp_path, packages):
    body = leaderboard(make_special_character_results(), "latex", labels={"five": "Ours (λ=1) …"})
    (tmp_path / "t.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}{chr(10)}{body}\end{{document}}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "t.tex"], cwd=tmp_path, check=True)
