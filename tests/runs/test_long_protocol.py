"""Task orders per seed, sparse evaluation and hidden task labels."""

from dataclasses import replace

import numpy as np
import pytest
from support import FAST_RUN_OPTIONS, Linear

from corl_bench import Result, SavedRun, leaderboard, make_sequence, run
from corl_bench.runs.spec import RunSpec, SerializedAgent, resolve_settings
from corl_bench.tables.ranking import build_tables

RUN_OPTIONS = {**FAST_RUN_OPTIONS, "episodes": 1, "isolate": False}


@pytest.fixture(scope="module")
def long_sequence(sequence):
    return replace(sequence, track="long", shuffled=True)


@pytest.fixture(scope="module")
def sparse_run(long_sequence, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    return directory, run(Linear(), long_sequence, seed=4, curves=2, out=directory, **RUN_OPTIONS)


def test_task_order_is_a_fixed_permutation_per_seed_unless_an_order_is_given():
    orders = [make_sequence("ant-dir-long").get_task_order(seed) for seed in range(5)]
    assert all(sorted(order) == list(range(20)) for order in orders)
    assert len(set(map(tuple, orders))) == 5
    assert orders[0][:6] == [2, 12, 16, 15, 10, 9]
    assert make_sequence("ant-dir-long", order=range(20)).get_task_order(3) == list(range(20))


def test_sparse_run_has_the_scores_of_a_full_run_in_the_same_explicit_order(sparse_run, sequence):
    _, sparse = sparse_run
    assert sparse.task_order == [1, 2, 0]
    reordered = replace(sequence, tasks=tuple(sequence[index] for index in sparse.task_order))
    full = run(Linear(), reordered, seed=4, **RUN_OPTIONS)
    assert np.isnan(sparse.returns[1, 0]) and np.isfinite(full.returns[1, 0])
    assert (sparse.normalized_per, sparse.normalized_bwt) == (full.normalized_per, full.normalized_bwt)


@pytest.mark.slow
def test_saved_run_evaluates_the_tasks_in_the_runs_order(sparse_run, long_sequence):
    directory, result = sparse_run
    assert SavedRun(directory, Linear(), long_sequence).evaluate() == result.stages[-1].episode_returns


def test_seeds_with_different_orders_share_a_row_and_hidden_labels_have_their_own_table(sparse_run, long_sequence):
    _, result = sparse_run
    other_seed = run(Linear(), long_sequence, seed=2, **RUN_OPTIONS)
    assert other_seed.task_order != result.task_order
    unlabelled = result.model_copy(update={"settings": result.settings.model_copy(update={"task_labels": False})})
    tables = build_tables([result, other_seed, unlabelled])
    assert {table.key.task_labels: [len(row.results) for row in table.rows] for table in tables} == {
        True: [2],
        False: [1],
    }
    assert "no task labels" in leaderboard(unlabelled)


def test_task_without_a_label_is_the_same_for_every_index(long_sequence):
    spec = RunSpec(
        SerializedAgent.from_agent(Linear()), long_sequence, resolve_settings(long_sequence, task_labels=False)
    )
    first, second = (spec.make_task(index, "policy 0") for index in range(2))
    assert first == second and first.index is None
    assert np.array_equal(first.action_space.sample(), second.action_space.sample())
    assert spec.make_task(1, "learn").index == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"task_order": [0, 0, 1]}, "every task once"), ({"full_matrix": True}, "should have")],
)
def test_result_that_contradicts_its_order_or_settings_is_invalid(sparse_run, changes, message):
    document = sparse_run[1].model_dump()
    (document if "task_order" in changes else document["settings"]).update(changes)
    with pytest.raises(ValueError, match=message):
        Result.model_validate(document)
