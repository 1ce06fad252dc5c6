"""Builds results for the tests of tables and reports, and reads the leaderboard's JSON records."""

import json

from corl_bench import Budget, Result, leaderboard
from support import make_result

SPECIAL_CHARACTER_NAMES = ["<b>", "a_b&c", "x|y", "=1+1", "../x", r"$\bad{%#^~", "[1]*"]


def get_records(source):
    return json.loads(leaderboard(source, "json"))


def get_records_by_agent(source):
    return {row["agent"]: row for row in get_records(source)}


def make_seed_results(name, values, **options):
    """Return one single-task result per seed, with the returns `values`."""
    return [make_result([[value]], name, seed=seed, **options) for seed, value in enumerate(values)]


def edit_result(result, edit):
    """Return a copy of `result` after `edit` has modified its JSON document in place."""
    document = result.model_dump()
    edit(document)
    return Result.model_validate(document)


def make_long_result(returns, name="agent", *, task_order=None, full_matrix=True, **options):
    """Return a long-track result. Without `full_matrix`, only the diagonal and last row of `returns` are kept."""

    def convert(document):
        document["sequence"]["track"], document["task_order"] = "long", task_order
        document["settings"]["full_matrix"] = full_matrix
        for index, stage in enumerate([] if full_matrix else document["stages"][:-1]):
            stage["episode_returns"][:index] = [[]] * index

    options = {"sequence": "toy-long", "budget": Budget(128 * 1024, 0, "128KiB"), **options}
    return edit_result(make_result(returns, name, **options), convert)


def make_two_point_result(name, midpoint_return, final_return):
    def add_curve(document):
        document["stages"][0]["curve"] = [{"step": 5, "episode_returns": [[midpoint_return]]}]

    return edit_result(make_result([[final_return]], name, curves=2), add_curve)


def make_special_character_results():
    """Return results whose agent and sequence names need escaping in every format."""
    results = [make_result([[1], [i, 2]], name, sequence="s_&<i>") for i, name in enumerate(SPECIAL_CHARACTER_NAMES)]
    return [*results, *make_seed_results("five", [1, 2, 3, 4, 5]), make_two_point_result("separate", 1, 2)]
