import csv
import io
import sys

import pytest
from support import make_result
from support.table_results import (
    SPECIAL_CHARACTER_NAMES,
    make_special_character_results,
)

from corl_bench import Budget, leaderboard
from corl_bench.utils.formatting import slugify


def test_markdown_and_terminal_with_special_characters_escape_agent_names():
    result = make_result([[1]], "x|y <b>\n\x1b[2J")
    assert r"x\|y \<b\>" in leaderboard(result, "markdown")
    assert "\x1b" not in leaderboard(result)


def test_csv_and_slugs_with_special_characters_contain_no_formula_or_path():
    agents = {row["agent"] for row in csv.DictReader(io.StringIO(leaderboard(make_special_character_results(), "csv")))}
    assert agents >= {"'=1+1", *SPECIAL_CHARACTER_NAMES} - {"=1+1"}
    assert "=1+1" not in agents
    assert [slugify(name) for name in ("../x", "..", "a b/é")] == ["x", "unnamed", "a-b"]


def count_executed_lines(function):
    """Return the number of Python lines that `function` executes, which unlike its duration is deterministic."""
    line_count = 0

    def trace(frame, event, argument):
        nonlocal line_count
        line_count += event == "line"
        return trace

    previous_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous_trace)
    return line_count


RESULT_FACTORIES = {
    "agents": lambda index: make_result([[index]], f"a{index // 2}", sequence=f"s{index % 2}"),
    "sequences": lambda index: make_result([[index]], f"a{index % 2}", sequence=f"s{index // 2}"),
    "budgets": lambda index: make_result([[index]], budget=Budget(1000 + index, 0)),
    "table sets": lambda index: make_result([[index]], f"a{index // 2}", sequence=f"s{(index + 1) // 2}"),
}


@pytest.mark.parametrize("format", ["terminal", "latex", "json"])
@pytest.mark.parametrize("dimension", RESULT_FACTORIES)
def test_leaderboard_work_is_linear_in_result_count(dimension, format):
    def count_lines(result_count):
        results = [RESULT_FACTORIES[dimension](index) for index in range(result_count)]
        return count_executed_lines(lambda: leaderboard(results, format))

    count_lines(4)  # Triggers the deferred imports.
    assert count_lines(200) < 5.2 * count_lines(40)
