import pytest
from support import make_result
from support.table_results import get_records, get_records_by_agent, make_seed_results

from corl_bench import Budget, leaderboard


def test_ranking_with_insignificant_lead_sets_lead_is_noise():
    table = get_records_by_agent(
        [*make_seed_results("a", [9, 9.1, 9.2]), *make_seed_results("b", [3, 5, 7]), *make_seed_results("c", [2, 5, 6])]
    )
    assert [row["lead_is_noise"] for row in table.values()] == [True, True, False]
    assert not get_records_by_agent([*make_seed_results("a", [9, 9.1, 9.2]), *make_seed_results("b", [4, 5, 6])])["a"][
        "lead_is_noise"
    ]


@pytest.mark.parametrize("change", [{"steps": 11}, {"budget": Budget(10**7, 0, "1k")}, {"sequence": "other"}])
def test_results_with_other_steps_budget_or_sequence_are_ranked_separately(change):
    results = [make_result([[1]], seed=seed, **options) for options in ({}, change) for seed in range(3)]
    assert [row["rank"] for row in get_records(results)] == [1, 1]


@pytest.fixture(scope="module")
def mixed_seed_results():
    results = [
        *make_seed_results("one", [9]),
        *make_seed_results("first", [7, 7.1, 7.2]),
        *make_seed_results("two", [7, 7]),
    ]
    return [
        *results,
        *make_seed_results("last", [1, 2, 3]),
        *make_seed_results("multitask", [8]),
        *make_seed_results("x", [5], isolate=False),
    ]


def test_row_below_three_seeds_keeps_position_without_rank_or_significance(mixed_seed_results):
    columns = ("agent", "rank", "provisional", "lead_is_noise")
    table = get_records_by_agent(mixed_seed_results)
    assert [tuple(row[column] for column in columns) for row in table.values()] == [
        ("one", None, True, None),
        ("first", 1, False, False),
        ("two", None, True, None),
        ("last", 2, False, False),
        ("multitask", None, False, None),
        ("x (not isolated)", None, False, None),
    ]
    assert [name for name, row in table.items() if row["per_low"] is not None] == ["first", "last"]


@pytest.mark.parametrize(
    ("format", "mark"), [("terminal", "prov."), ("markdown", "prov."), ("latex", r"{\ast}"), ("csv", ",True,,")]
)
def test_leaderboard_marks_only_provisional_rows(mixed_seed_results, format, mark):
    lines = leaderboard(mixed_seed_results, format).splitlines()
    marked_lines = [line for line in lines if mark in line and "provisional" not in line]
    assert [("one" in line, "two" in line, "textit" in line) for line in marked_lines] == [
        (True, False, False),
        (False, True, False),
    ]
