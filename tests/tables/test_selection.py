import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_result
from support.table_results import make_seed_results, make_two_point_result

from corl_bench import Budget, UsageError, aggregate, leaderboard
from corl_bench.core.budget import UNLIMITED
from corl_bench.tables.formats import FORMATS
from corl_bench.utils.formatting import format_label, get_base_name, split_outside_brackets

NAMES = ["Mine", "Mine[a=1, b=(2, 3)]", "Mine[a=2]", "Miner", "other"]
RESULTS = [make_result([[9 - index]], name) for index, name in enumerate(NAMES)]


def get_column(source, column="agent", **options):
    return [record[column] for record in json.loads(leaderboard(source, "json", **options))]


@pytest.mark.parametrize(
    ("agents", "expected"),
    [
        ("Mine", NAMES[:3]),
        ("Mine[]", ["Mine"]),
        ("other, Mine[a=1,b=(2,3)],", [NAMES[1], "other"]),
        (["Miner", "Mine[a=2]"], ["Mine[a=2]", "Miner"]),
    ],
)
def test_leaderboard_with_agents_keeps_the_named_rows(agents, expected):
    assert get_column(RESULTS, agents=agents) == expected


def test_leaderboard_with_agents_takes_a_shipped_variant_only_by_its_whole_label(tmp_path, monkeypatch):
    for index, result in enumerate(RESULTS[:3]):
        result.save(tmp_path / f"{index}.json")
    monkeypatch.setattr("corl_bench.tables.shipped.get_reference_directory", lambda: tmp_path)
    assert get_column(RESULTS[-1], reference=True, agents="Mine,Mine[a=2]") == ["Mine", "Mine[a=2]"]


def test_leaderboard_with_agents_ranks_them_among_themselves_and_keeps_the_transfer_baseline():
    results = [*make_seed_results("a", [7, 8, 9]), *make_seed_results("b", [1, 2, 3])]
    assert get_column(results, "rank", agents="b") == [1]
    results = [make_two_point_result("separate", 2, 6), make_two_point_result("quick", 6, 8)]
    assert get_column(results, "forward_transfer", agents="quick") == [pytest.approx(0.5)]


@pytest.mark.parametrize(("agents", "expected"), [("a,multitask", ["a", "multitask"]), ("multitask", ["multitask"])])
def test_leaderboard_with_agents_lists_an_upper_reference_once(agents, expected):
    results = [make_result([[1]], "a"), make_result([[1]], "b", budget=Budget(500, 0))]
    assert get_column([*results, make_result([[1]], "multitask", budget=UNLIMITED)], agents=agents) == expected


def test_leaderboard_with_labels_replaces_the_longest_matching_prefix():
    results = [*RESULTS, make_result([[0]], "Mine", isolate=False)]
    assert get_column(results, labels={"Mine": "Ours", "Mine[a=2]": "Wide"}) == [
        "Ours", "Ours[a=1, b=(2, 3)]", "Wide", "Miner", "other", "Ours (not isolated)",
    ]  # fmt: skip


@pytest.mark.parametrize("format", FORMATS)
def test_leaderboard_in_every_format_applies_agents_and_labels(format):
    text = leaderboard(RESULTS, format, agents="other", labels={"other": "Renamed"})
    assert "Renamed" in text and "Mine" not in text


def test_aggregate_applies_agents_and_labels():
    results = [make_result([[1]], name, sequence=sequence) for name in "abc" for sequence in "xy"]
    (comparison,) = aggregate(results, agents=["a", "b"], labels={"a": "A"})
    assert [score.agent for score in comparison.agents] == ["A", "b"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--agents", "othr"], "Unknown agent 'othr'. Did you mean 'other'"),
        (["--agents", ","], "at least one agent"),
        (["--label", "othr=x"], "Unknown label 'othr'"),
        (["--label", "other= "], "non-empty"),
        (["--label", "Mine[a=2]"], "OLD=NEW"),
        (["--label", "other=a", "--label", "other=b"], "once"),
        (["--label", "other=Miner"], "2 rows of toy-v0 M would have the label 'Miner'"),
    ],
)
def test_leaderboard_command_with_invalid_selection_names_the_cause(cli, tmp_path, arguments, message):
    for index, result in enumerate(RESULTS[2:]):
        result.save(tmp_path / "runs" / f"{index}.json")
    exit_code, output, errors = cli("leaderboard", *arguments)
    assert (exit_code, output) == (2, "")
    assert message in errors


def test_leaderboard_with_empty_agents_raises_usage_error():
    with pytest.raises(UsageError, match="at least one"):
        leaderboard(RESULTS, agents=[])


def test_leaderboard_command_with_ascii_output_prints_selected_rows_as_utf8(cli, tmp_path, monkeypatch):
    RESULTS[1].save(tmp_path / "runs" / "result.json")
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout", stdout)
        assert cli("leaderboard", "--agents", NAMES[1], "--label", f"{NAMES[1]}=Ours (λ=1)")[0] == 0
    assert " Ours (λ=1) " in stdout.buffer.getvalue().decode()


OPTIONS = st.dictionaries(st.sampled_from("abc"), st.integers() | st.lists(st.integers(), max_size=3))


@given(st.lists(st.tuples(st.sampled_from(["Mine", "mbes+bc"]), OPTIONS), min_size=1))
def test_split_outside_brackets_of_joined_labels_returns_each_label(agents):
    labels = [format_label(name, options) for name, options in agents]
    assert split_outside_brackets(",".join(labels), ",") == labels
    assert list(map(get_base_name, labels)) == [name for name, _ in agents]
