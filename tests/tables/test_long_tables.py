import json

import pytest
from support import make_result
from support.table_results import get_records, make_long_result

from corl_bench import aggregate, leaderboard
from corl_bench.core.budget import UNLIMITED
from corl_bench.tables.ranking import build_tables

RETURNS = [[10], [6, 8], [4, 9, 5]]


def test_unlimited_independent_agent_is_an_unranked_reference_beside_its_budgeted_row():
    results = [make_long_result([[5]], "separate", seed=seed) for seed in range(3)]
    results += [make_long_result([[9]], name, budget=UNLIMITED) for name in ("separate", "multitask")]
    assert [(row["agent"], row["rank"], row["provisional"], row["budget"]) for row in get_records(results)] == [
        ("separate", 1, False, "128KiB"),
        ("multitask", None, False, "128KiB"),
        ("separate (unlimited)", None, False, "128KiB"),
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_row_with_sparse_and_full_runs_of_one_seed_keeps_the_full_one(order):
    duplicates = [make_long_result(RETURNS, full_matrix=False), make_long_result(RETURNS)][::order]
    (table,) = build_tables([*duplicates, make_long_result(RETURNS, seed=1, full_matrix=False, task_order=[2, 0, 1])])
    (row,) = table.rows
    assert [result.settings.full_matrix for result in row.results] == [True, False]
    assert (row.compute_mean("per"), row.compute_mean("bwt")) == (6, 2.5)


def test_aggregate_never_mixes_tracks_dev_sequences_or_task_labels():
    results = [make_long_result([[1]], sequence=name) for name in ("x-long", "y-long")]
    results += [make_long_result([[2]], sequence=name) for name in ("x-long-dev", "y-long-dev[1,0]")]
    results += [make_long_result([[3]], sequence=name, task_labels=False) for name in ("x-long", "y-long")]
    results += [make_result([[4]], sequence=name, budget=results[0].settings.budget) for name in "xy"]
    actual = [
        (item.track, item.task_labels, "no task labels" in item.title, round(10 * item.agents[0].iqm, 6))
        for item in aggregate(results)
    ]
    assert actual == [
        ("paper", True, False, 4), ("long", True, False, 1), ("long", False, True, 3), ("long", True, False, 2),
    ]  # fmt: skip


def test_leaderboard_with_reference_adds_only_results_with_the_same_task_labels(tmp_path, monkeypatch):
    for name, task_labels in (("labelled", True), ("unlabelled", False)):
        make_long_result([[1]], name, task_labels=task_labels).save(tmp_path / f"{name}.json")
    monkeypatch.setattr("corl_bench.tables.shipped.get_reference_directory", lambda: tmp_path)
    records = json.loads(leaderboard(make_long_result([[2]], task_labels=False), "json", reference=True))
    assert [(row["agent"], row["track"], row["task_labels"]) for row in records] == [
        ("agent", "long", False),
        ("unlabelled", "long", False),
    ]
