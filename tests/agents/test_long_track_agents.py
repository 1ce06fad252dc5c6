"""The reference agents with their long-track defaults, and the parts that those add."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_random_dataset, make_task

import corl_agents
from corl_agents.budgeting import shrink_buffers
from corl_agents.transitions import filter_top_episodes
from corl_bench import Budget, UsageError, make_sequence, memory_bytes
from corl_bench.core.budget import UNLIMITED
from corl_bench.core.memory import dumps, loads

SMALL_OPTIONS = {"hidden": [32, 32], "batch_size": 32, "replay_batch_size": 32, "actor_rate": 0.01}


def make_long_agent(name, **options):
    return corl_agents.make(name, **options).configure_for_track("long")


def learn_tasks(agent, datasets, **task_options):
    memory, task_labels = {}, task_options.pop("task_labels", True)
    for index, data in enumerate(datasets):
        sizes = data.observations.shape[1], data.actions.shape[1]
        task = make_task(*sizes, index=index, num_tasks=len(datasets), seed=index, **task_options)
        memory = loads(dumps(agent.learn(replace(task, task_labels=task_labels), data, memory)))
        assert memory_bytes(memory, index + 1) <= task.budget_bytes
    return memory


def make_conflicting_datasets():
    """Two tasks with the same states, opposite actions and opposite rewards."""
    data = make_random_dataset(200, length=200)
    return [
        replace(data, actions=sign * np.tanh(data.observations[:, :2]), rewards=sign * data.observations[:, 0])
        for sign in (1, -1)
    ]


@pytest.mark.parametrize(("name", "min_fraction"), [("er", 0.98), ("separate", 0.95), ("packnet", 0.75)])
def test_default_agent_on_twenty_ant_sized_tasks_fills_the_budget_without_exceeding_it(name, min_fraction):
    sequence = make_sequence("ant-dir-long")
    datasets = [make_random_dataset(200, 27, 8, length=200)] * len(sequence)
    memory = learn_tasks(make_long_agent(name), datasets, steps=1, budget=sequence.budget())
    assert memory_bytes(memory, len(datasets)) > min_fraction * 128 * 1024


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(100, 2_000))
def test_shrink_buffers_gives_every_task_the_largest_common_limit(row_counts, limit_bytes):
    buffers = {index: {"observations": np.zeros((count, 5), np.float16)} for index, count in enumerate(row_counts)}
    task = make_task(index=len(row_counts) - 1, budget=Budget(limit_bytes, 0))
    shrunk = shrink_buffers({"weights": np.zeros(100, np.uint8), "replay": buffers}, task)["replay"]
    row_limit = max(n for n in range(41) if 100 + 10 * sum(min(n, count) for count in row_counts) <= limit_bytes)
    expected_counts = [min(row_limit, count) for count in row_counts] if row_limit else []
    assert [len(buffer["observations"]) for buffer in shrunk.values()] == expected_counts


@pytest.mark.parametrize(("sign", "expected_returns"), [(1, [100, 60]), (-1, [-10])])
def test_filter_top_episodes_with_a_margin_drops_the_episodes_far_below_the_best(sign, expected_returns):
    data = replace(make_random_dataset(80), rewards=sign * np.repeat([3.0, 0.5, 5.0, 2.0], 20))
    assert filter_top_episodes(data, 1.0, return_margin=0.5).episode_returns.tolist() == expected_returns


@pytest.mark.parametrize(("name", "forgets"), [("finetune", True), ("anchor-shared", False)])
def test_embedding_agent_on_conflicting_tasks_forgets_the_first_only_without_replay(name, forgets):
    agent, datasets = make_long_agent(name, **SMALL_OPTIONS), make_conflicting_datasets()
    memory = learn_tasks(agent, datasets, steps=250, budget=UNLIMITED)
    errors = [
        np.abs(agent.policy(make_task(index=index), memory)(data.observations) - data.actions).mean()
        for index, data in enumerate(datasets)
    ]
    assert errors[1] < 0.25
    assert errors[0] > 0.6 if forgets else errors[0] < 0.25


def test_anchor_shared_without_labels_infers_each_episodes_task_from_its_rewards():
    agent, datasets = make_long_agent("anchor-shared", **SMALL_OPTIONS), make_conflicting_datasets()
    memory = learn_tasks(agent, datasets, steps=20, task_labels=False)
    policy = agent.policy(replace(make_task(), index=None), memory)
    for state in datasets[0].observations[:30]:
        actions = policy(np.stack([state, state]))
        policy.observe(np.array([state[0], -state[0]]), np.zeros(2, bool))
    expected = [agent.policy(make_task(index=index), memory)(state[None])[0] for index in range(2)]
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    np.testing.assert_allclose(actions, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["finetune", "packnet", "compact-bc"])
def test_policy_without_a_label_is_that_of_the_last_task(name):
    agent, datasets = make_long_agent(name), make_conflicting_datasets()
    memory, observations = learn_tasks(agent, datasets, steps=2, budget=Budget(2**17, 0)), datasets[0].observations
    actions = [agent.policy(replace(make_task(), index=index), memory)(observations) for index in (None, 1, 0)]
    assert np.array_equal(actions[0], actions[1])
    assert not np.array_equal(actions[0], actions[2])


def test_packnet_on_the_long_track_gives_every_task_the_same_number_of_weights():
    memory = learn_tasks(make_long_agent("packnet", hidden=[20, 20]), [make_random_dataset()] * 4, steps=4)
    assert np.bincount(memory["mechanism"]["weight1"].ravel()) == pytest.approx([100] * 4, abs=1)


def test_name_lists_the_options_that_differ_from_the_tracks_defaults():
    agent = corl_agents.make("er", backbone="bc", bits=32)
    assert (agent.name, agent.configure_for_track("long").name) == ("er[backbone=BehaviorCloning]", "er[bits=32]")
    with pytest.raises(UsageError, match="Unknown backbone"):
        corl_agents.make("er", backbone="iql")
