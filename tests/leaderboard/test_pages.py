import re

import pytest
from support.table_results import make_long_result

from corl_bench import Budget
from corl_bench.core.budget import UNLIMITED
from corl_bench.tables.ranking import build_tables
from leaderboard.pages import figures, long_track, queries
from leaderboard.pages.__main__ import find_stale_pages, main
from leaderboard.pages.queries import select_results, specify_agent
from leaderboard.pages.rankings import render_pages
from leaderboard.pages.summaries import compare_precisions


def test_check_of_the_committed_docs_finds_no_stale_table(monkeypatch):
    monkeypatch.setattr("sys.argv", ["pages", "--check"])
    with pytest.raises(SystemExit) as exit_info:
        main()
    assert exit_info.value.code == 0


def test_find_stale_pages_with_an_outdated_table_replaces_only_the_table(tmp_path):
    (tmp_path / "README.md").write_text("Before\n<!-- table: large_buffers -->\noutdated\n<!-- end -->\nAfter")
    text = find_stale_pages(tmp_path)[tmp_path / "README.md"]
    assert text.startswith("Before\n") and text.endswith("\nAfter")
    assert "| `oer` |" in text and "outdated" not in text


@pytest.mark.parametrize("replay_weight", [0.3, 1, 3])
def test_select_results_with_an_option_returns_only_results_with_its_value(replay_weight):
    results = select_results(specify_agent("oer", replay_weight=replay_weight))
    assert {(result.agent.options["replay_weight"], result.settings.budget.name) for result in results} == {
        (replay_weight, "1k")
    }


@pytest.mark.parametrize("changes", [{"version": 0}, {"options": {"discount": 0.5}}])
def test_select_results_with_the_same_name_and_another_version_or_option_returns_nothing(changes):
    assert select_results(specify_agent("oer").model_copy(update=changes)) == []


@pytest.mark.parametrize(
    ("precisions", "expected_differences"),
    [
        (("bfloat16", "float32"), [3]),
        (("float32", "bfloat16"), [3]),
        (("unknown", "float32"), []),
        (("bfloat16", "unknown"), []),
        (("float32", "float32"), []),
    ],
)
def test_compare_precisions_pairs_only_results_that_record_both_precisions(precisions, expected_differences):
    result = select_results("oer")[0]
    results = [
        result.model_copy(update={"provenance": result.provenance.model_copy(update={"precision": precision})})
        for precision in precisions
    ]
    differences = compare_precisions(results, lambda run: {"bfloat16": 5, "float32": 2}[run.provenance.precision])
    assert list(differences.values()) == expected_differences


@pytest.fixture
def long_tables(monkeypatch):
    """Replaces the shipped results with long-track ones."""
    rows = [
        ("er", 4, {}),
        ("er[rows=1]", 3, {}),
        ("own[rows=1]", 3, {}),
        ("er", 2, {"task_labels": False}),
        ("ewc", 1, {"budget": Budget(1000, 0, "small")}),
        ("separate", 5, {}),
        ("separate", 6, {"budget": UNLIMITED}),
    ]
    results = [
        make_long_result([[0], [score + seed] * 2], name, seed=seed, sequence=sequence, **options)
        for name, score, options in rows
        for sequence in ("ant-dir-long", "walker-par-long")
        for seed in range(3)
    ]
    tables = build_tables(results)
    monkeypatch.setattr(queries, "build_shipped_tables", lambda: tables)
    monkeypatch.setattr(queries, "get_standard_budget", lambda name: results[0].settings.budget)
    return tables


def test_render_pages_puts_legend_and_rankings_first_and_ablations_and_budgets_apart(long_tables):
    pages = render_pages(long_tables)
    assert re.findall(r"^#{2,3} (.*)", pages["README.md"], re.MULTILINE)[:5] == [
        "Legend", "Overall rankings", "Long track", "Long track, no task labels", "Contents",
    ]  # fmt: skip
    labels = (r" er\[rows", r" own\[rows", " ewc ")
    assert {name: [label in text for label in labels] for name, text in pages.items()} == {
        "README.md": [False, True, False],
        "ablations.md": [True, False, False],
        "budgets.md": [False, False, True],
    }


def test_long_track_tables_separate_budgets_and_task_labels(long_tables):
    assert long_track.TABLES["long_leaderboard"]().splitlines()[2:5] == [
        "| `separate` (unlimited) | 0.70 ± 0.25 | 0.70 ± 0.25 | 3 |",
        "| `separate` | 0.60 ± 0.25 | 0.60 ± 0.25 | 3 |",
        "| `er` | 0.50 ± 0.25 | 0.50 ± 0.25 | 3 |",
    ]
    assert "| `er` | 0.30 ± 0.25 |" in long_track.TABLES["long_without_labels"]()


def test_render_figures_with_long_results_adds_the_long_track_figure(long_tables, monkeypatch):
    monkeypatch.setattr(figures, "encode_figure", lambda figure, extension: [axes.get_title() for axes in figure.axes])
    assert dict(figures.render_figures())["long-track.png"] == ["ant-dir-long-v0 M", "walker-par-long-v0 M"]


def test_select_results_leaves_out_the_long_track(monkeypatch):
    agent = specify_agent("multitask")
    result = make_long_result([[1]], budget=UNLIMITED).model_copy(update={"agent": agent})
    monkeypatch.setattr(queries, "_group_by_label", lambda directory: {agent.label: [result]})
    assert select_results(agent) == []


def test_headroom_table_compares_multitask_with_the_best_network_per_task(monkeypatch):
    scores = {"multitask": 9, "anchor-shared": 8, "compact-bc": 5, "separate": 4, "finetune": 2}
    results = [
        make_long_result([[0], [score + seed / 4] * 2], name, seed=seed, sequence="ant-dir-long")
        for name, score in scores.items()
        for seed in range(3)
    ]
    monkeypatch.setattr(long_track, "select_long_tables", lambda: build_tables(results))
    cells = [line.split(" | ")[-1].removesuffix(" |") for line in long_track.render_headroom().splitlines()[2:]]
    assert cells == ["0.40 ± 0.00", "0.70 ± 0.00", "0.83 ± 0.06", "75%"]
