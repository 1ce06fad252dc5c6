import json
from dataclasses import replace
from pathlib import Path

import pytest
from support import make_result

import corl_agents
from corl_bench import Result, leaderboard, load_results
from corl_bench.results.schema import Inputs
from corl_bench.runs.fingerprint import AgentFingerprint
from corl_bench.sequences.catalog import SEQUENCE_DEFINITIONS
from corl_bench.sweeps.grid import Sweep
from corl_bench.tables.shipped import get_reference_directory
from corl_bench.tables.validation import validate_results
from leaderboard.pages.queries import build_shipped_tables, load_shipped_results

LEADERBOARD_DIRECTORY = Path(__file__).parents[2] / "leaderboard"


def test_validation_of_the_shipped_results_finds_no_problem_and_loads_them_once(monkeypatch):
    monkeypatch.setattr("corl_bench.tables.validation.get_reference_directory", lambda: pytest.fail("loaded twice"))
    count, problems = validate_results(LEADERBOARD_DIRECTORY / "results")
    assert (count, problems) == (len(list(LEADERBOARD_DIRECTORY.glob("results/**/result.json"))), [])


def test_validation_of_a_dev_sequence_names_the_sequence_to_submit(shipped_result, monkeypatch):
    definition = replace(SEQUENCE_DEFINITIONS["cheetah-vel"], name="cheetah-vel-dev")
    monkeypatch.setitem(SEQUENCE_DEFINITIONS, definition.name, definition)
    sequence = shipped_result.sequence.model_copy(update={"name": definition.name})
    (problem,) = validate_results(shipped_result.model_copy(update={"sequence": sequence}))[1]
    assert problem.endswith("is for tuning. Submit results of cheetah-vel.")


@pytest.fixture(autouse=True)
def _cache_shipped_results(monkeypatch):
    def load_cached(source):
        return load_shipped_results("results") if source == get_reference_directory() else load_results(source)

    monkeypatch.setattr("corl_bench.tables.shipped.load_results", load_cached)


def load_shipped_oer(budget):
    results = map(Result.load, LEADERBOARD_DIRECTORY.glob("results/cheetah-vel-v0/M-R/oer-*/seed-0/result.json"))
    return next(result for result in results if (result.agent.name, result.settings.budget.name) == ("oer", budget))


@pytest.fixture
def shipped_result():
    return load_shipped_oer("1k")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 9}, "seeds must be"),
        ({"seed": 100}, "tuning seed"),
        ({"steps": 40_000}, "standard is 30,000"),
        ({"isolate": False}, "isolate"),
    ],
)
def test_validation_of_a_result_that_breaks_a_rule_names_the_rule(shipped_result, change, message):
    settings = shipped_result.settings.model_copy(update=change)
    (problem,) = validate_results(shipped_result.model_copy(update={"settings": settings}))[1]
    assert message in problem


@pytest.mark.parametrize(("budget", "table_count"), [("1k", 1), ("100", 2)])
def test_leaderboard_with_reference_adds_results_for_the_given_and_standard_budgets(budget, table_count):
    user_result = load_shipped_oer(budget).model_copy(update={"agent": make_result([[1]], "mine").agent})
    table = leaderboard(user_result, reference=True)
    assert all(name in table for name in ("mine", "finetune", "multitask"))
    assert table.count("30,000 steps") == table.count(" oer ") == table_count


def make_next_seed(shipped_result, **changes):
    """Return a result of the current `oer` with the first seed that the shipped row lacks."""
    (row,) = (row for row in json.loads(leaderboard(shipped_result, "json", reference=True)) if row["agent"] == "oer")
    agent = AgentFingerprint.from_agent(corl_agents.make("oer")).record
    settings = shipped_result.settings.model_copy(update={"seed": row["seeds"]})
    return shipped_result.model_copy(update={"agent": agent, "settings": settings, "inputs": Inputs(), **changes})


def test_new_seed_of_a_reference_agent_joins_the_shipped_row_and_is_valid(shipped_result):
    result = make_next_seed(shipped_result)
    rows = json.loads(leaderboard(result, "json", reference=True))
    assert [row["seeds"] for row in rows if row["agent"] == "oer"] == [result.settings.seed + 1]
    assert validate_results(result) == (1, [])


@pytest.mark.parametrize(
    ("changes", "label"),
    [({"versions": {"mujoco": "3.3.7"}}, "oer (MuJoCo 3)"), ({"dataset_sha256": ["other"] * 5}, "oer (other data)")],
)
def test_new_seed_under_other_conditions_has_its_own_row_and_is_invalid(shipped_result, changes, label):
    result = make_next_seed(shipped_result, **changes)
    assert {row["agent"]: row["seeds"] for row in json.loads(leaderboard(result, "json", reference=True))}[label] == 1
    assert "different datasets or major versions" in validate_results([shipped_result, result])[1][0]


def test_validation_of_a_result_with_too_many_reported_steps_names_the_step(shipped_result):
    stages = [stage.model_copy(update={"max_reported_step": 30_001}) for stage in shipped_result.stages]
    (problem,) = validate_results(shipped_result.model_copy(update={"stages": stages}))[1]
    assert "reported step 30,001" in problem


def test_leaderboard_of_the_shipped_results_has_no_hash_in_a_label():
    assert not [row.agent for table in build_shipped_tables() for row in table.rows if "#" in row.agent]


def test_sweep_that_extends_results_skips_their_seeds(shipped_result):
    plan = {"agents": ["oer", {"agent": "oer", "options": {"alpha": 1}}], "sequences": "cheetah-vel", "seeds": [0, 1]}
    requests = Sweep.read({**plan, "qualities": "M-R", "curves": 3}).exclude_existing([shipped_result]).runs
    assert [request.title.replace(" on cheetah-vel M-R, seed", "") for request in requests] == [
        "oer[alpha=1.0] 0",
        "oer 1",
        "oer[alpha=1.0] 1",
    ]
