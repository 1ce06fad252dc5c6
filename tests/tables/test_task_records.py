import csv
import io

from support import make_result
from support.table_results import edit_result, make_long_result

from corl_bench import Budget, leaderboard, make_dataframe
from corl_bench.core.budget import UNLIMITED


def set_options(result, **options):
    return edit_result(result, lambda document: document["agent"].update(options=options))


def test_make_dataframe_has_one_row_per_run_and_task_in_learning_order():
    result = make_long_result([[10], [6, 8], [4, 9, 5]], "Mine[rank=2]", task_order=[2, 0, 1], full_matrix=False)
    result = set_options(result, rank=2, steps=7, hidden=[8, 8], optimizer={"rate": 0.5})
    frame = make_dataframe([result, make_result([[1]], "other", task_labels=False)], labels={"Mine": "Ours"})
    assert frame["task_labels"].tolist() == [False, True, True, True]
    assert frame["rank"].isna().tolist() == [True, False, False, False]
    frame = frame[frame["track"] == "long"]
    assert frame[["task_index", "task", "learned_return", "final_return"]].to_numpy().tolist() == [
        [0, "t2", 10, 4], [1, "t0", 8, 9], [2, "t1", 5, 5],
    ]  # fmt: skip
    columns = ["agent", "agent_name", "per", "steps", "option.steps", "rank", "hidden", "optimizer.rate"]
    assert frame[columns].drop_duplicates().to_numpy().tolist() == [
        ["Ours[rank=2]", "Mine", 6, 10, 7, 2, "[8, 8]", 0.5]
    ]


def test_long_csv_lists_an_upper_reference_once_under_its_own_budget():
    results = [make_result([[1]], "a"), make_result([[1]], "b", budget=Budget(500, 0, "0"))]
    text = leaderboard([*results, make_result([[1]], "multitask", budget=UNLIMITED)], "long-csv")
    records = [(record["agent"], record["budget"]) for record in csv.DictReader(io.StringIO(text))]
    assert sorted(records) == [("a", "1k"), ("b", "0"), ("multitask", "unlimited")]


def test_long_csv_with_formulas_in_options_escapes_header_and_value():
    result = set_options(make_result([[-1]]), **{"=name": "@value"})
    (record,) = csv.DictReader(io.StringIO(leaderboard(result, "long-csv")))
    assert (record["'=name"], record["final_return"]) == ("'@value", "-1.0")
