import json

from support import make_result
from support.table_results import edit_result, get_records, get_records_by_agent, make_seed_results

from corl_bench import Budget, leaderboard
from corl_bench.core.budget import UNLIMITED


def test_rows_with_duplicate_seed_average_each_seed_once_and_sort_by_per():
    results = [
        make_result([[2]], "a"),
        make_result([[2]], "a"),
        make_result([[8]], "a", seed=1),
        make_result([[6]], "b"),
    ]
    assert [(row["rank"], row["agent"], row["per"], row["seeds"]) for row in get_records(results)] == [
        (None, "b", 6, 1),
        (None, "a", 5, 2),
    ]


def test_rows_with_tuning_seeds_form_a_separate_unranked_row():
    results = [make_result([[seed]], seed=seed) for seed in (0, 1, 2, 100, 101, 102)]
    assert [(row["agent"], row["rank"], row["per"]) for row in get_records(results)] == [
        ("agent", 1, 1),
        ("agent (tuning seeds)", None, 101),
    ]


def test_row_with_minority_dataset_hashes_is_flagged():
    other_data_result = edit_result(
        make_result([[1]], "odd"), lambda document: document.update(dataset_sha256=["other"])
    )
    table = get_records_by_agent([*make_seed_results("usual", [1, 2]), other_data_result])
    assert (table["usual"]["has_other_data"], table["odd"]["has_other_data"]) == (False, True)


def test_row_of_joint_agent_is_unranked_in_the_table_of_every_budget():
    results = [make_result([[9]], "multitask", budget=UNLIMITED), *make_seed_results("a", [1, 2, 3])]
    results += make_seed_results("b", [2, 3, 4], budget=Budget(500, 0, "0"))
    table = [(row["budget"], row["agent"], row["rank"]) for row in json.loads(leaderboard(results, "json"))]
    assert table == [("0", "b", 1), ("0", "multitask", None), ("1k", "a", 1), ("1k", "multitask", None)]
