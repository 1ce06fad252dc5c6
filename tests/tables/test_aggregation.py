import pytest
from support import make_result
from support.table_results import edit_result, make_seed_results

from corl_bench import Budget, aggregate, leaderboard


def test_aggregate_of_two_sequences_matches_manual_calculation():
    results = [
        *make_seed_results("a", [4] * 5),
        *make_seed_results("a", [8] * 5, sequence="other"),
        *make_seed_results("partial", [10]),
    ]
    results += [*make_seed_results("b", [5] * 5), *make_seed_results("b", [2] * 5, sequence="other")]
    ((first, second),) = (comparison.agents for comparison in aggregate(results))
    assert (first.agent, first.iqm, first.interval) == ("a", pytest.approx(0.6), pytest.approx((0.6, 0.6)))
    assert (second.agent, first.improves_on) == ("b", {"b": 0.5})
    assert "IQM" in leaderboard(results)


def test_aggregate_with_one_provisional_setting_orders_agent_without_rank():
    results = [*make_seed_results("new", [5, 5, 5]), *make_seed_results("new", [5], sequence="other")]
    for sequence in ("toy", "other"):
        results += [
            *make_seed_results("a", [6, 7, 8], sequence=sequence),
            *make_seed_results("b", [1, 2, 7], sequence=sequence),
        ]
    (comparison,) = aggregate(results)
    assert [(score.agent, score.rank, score.provisional) for score in comparison.agents] == [
        ("a", 1, False),
        ("new", None, True),
        ("b", 2, False),
    ]
    new = comparison.agents[1]
    assert (new.iqm, new.interval) == (pytest.approx(0.5), None)
    assert dict(new.improves_on) == pytest.approx({"a": 0, "b": 2 / 3})
    assert "new" not in new.improves_on
    assert f"{7.5 / 9:.2f}" in leaderboard(results).partition("P(beats the next rank)")[2]


@pytest.mark.parametrize(
    "change",
    [
        lambda document: document["sequence"].update(version=1),
        lambda document: document["sequence"]["tasks"][0].update(name="variant"),
        lambda document: document["settings"].update(budget=Budget(10**7, 0, "1k")),
        lambda document: document.update(
            settings={**document["settings"], "episodes": 2},
            stages=[{**document["stages"][0], "episode_returns": [[2, 2]]}],
        ),
    ],
    ids=["version", "variant", "budget size", "episodes"],
)
def test_aggregate_with_two_tables_of_one_setting_counts_it_once(change):
    duplicates = [make_result([[2]]), edit_result(make_result([[2]]), change)]
    assert aggregate(duplicates) == []
    (comparison,) = aggregate([*duplicates, make_result([[8]], sequence="other")])
    assert comparison.agents[0].iqm == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("sequences_by_agent", "expected"),
    [
        ({"a": "xyz", "b": "xyz", "ablation": "xy"}, [(3, ["a", "b"]), (2, ["a", "ablation", "b"])]),
        ({"a": "wxy", "b": "xyz"}, [(2, ["a", "b"])]),
        ({"a": "wxyz", "b": "wx", "c": "yz"}, [(2, ["a", "b"]), (2, ["a", "c"])]),
        ({"a": "xy", "b": "x"}, [(2, ["a"])]),
    ],
)
def test_aggregate_with_agent_on_few_tables_narrows_no_other_comparison(sequences_by_agent, expected):
    results = [
        make_result([[1]], agent, sequence=name) for agent, names in sequences_by_agent.items() for name in names
    ]
    actual = [(item.title.count("-v0"), sorted(score.agent for score in item.agents)) for item in aggregate(results)]
    assert actual == expected
