"""Whole MuJoCo agents: forgetting, memory size, storage and names."""

from dataclasses import replace

import numpy as np
import pytest
from support import FAST_RUN_OPTIONS, make_random_dataset, make_small_sequence, make_task
from support.agents import compute_errors_after_two_tasks

import corl_agents
from corl_agents.registry import AGENTS
from corl_bench import UsageError, memory_bytes, run
from corl_bench.core.memory import dumps, loads


@pytest.mark.parametrize("name", ["oer", "er", "separate"])
def test_agent_after_two_imitation_tasks_has_low_error_on_both(name):
    assert max(compute_errors_after_two_tasks(name)) < 0.02


@pytest.mark.parametrize(
    ("name", "options"),
    [("anchor", {"best_share": 1}), ("transition-replay", {}), ("multitask", {}), ("ewc", {"strength": 1000})],
)
def test_agent_after_two_imitation_tasks_has_low_error_on_the_first(name, options):
    assert compute_errors_after_two_tasks(name, **options)[0] < 0.03


def test_finetune_after_two_imitation_tasks_forgets_the_first():
    old, new = compute_errors_after_two_tasks("finetune")
    assert new < 0.02 < 0.1 < old


@pytest.mark.parametrize("name", ["oer", "er", "finetune", "separate"])
def test_agent_memory_over_five_tasks_fits_the_standard_budget(name):
    budget, agent, memory = make_small_sequence("walker-par").budget(), corl_agents.make(name), {}
    for index in range(5):
        task = make_task(17, 6, index=index, num_tasks=5, steps=2, budget=budget)
        memory = loads(dumps(agent.learn(task, make_random_dataset(1200, 17, 6), memory)))
        assert memory_bytes(memory) <= task.budget_bytes
    if name in ("oer", "er"):
        assert [len(buffer["actions"]) for buffer in memory["replay"].values()] == [1000] * 5


ATARI_AGENTS = {"q-distill", "q-distill-paper", "offline-dqn"}
MUJOCO_AGENTS = sorted({AGENTS[name]().name for name in AGENTS} - ATARI_AGENTS - {"multitask"})


@pytest.mark.parametrize(
    "name", [name for name in MUJOCO_AGENTS if "+" not in name or "dbc" in name or "random" in name]
)
def test_agent_memory_over_two_tasks_fits_the_standard_budget(name):
    budget, agent, memory = make_small_sequence("walker-par").budget(), corl_agents.make(name), {}
    for index in range(2):
        task = make_task(17, 6, index=index, num_tasks=5, steps=4, budget=budget)
        memory = loads(dumps(agent.learn(task, make_random_dataset(1200, 17, 6), memory)))
        assert memory_bytes(memory) <= task.budget_bytes
        assert np.isfinite(agent.policy(replace(task, index=0), memory)(np.ones((2, 17), np.float32))).all()


@pytest.mark.parametrize(
    ("name", "states", "actions"), [("ant-dir", 27, 8), ("walker-par", 17, 6), ("cheetah-vel", 20, 6)]
)
def test_anchor_over_five_tasks_fits_the_zero_budget_with_a_fiftieth_of_the_oer_buffer(name, states, actions):
    agent, memory = corl_agents.Anchor(), {}
    for index in range(5):
        task = make_task(
            states, actions, index=index, num_tasks=5, steps=2, budget=make_small_sequence(name).budget("0")
        )
        memory = loads(dumps(agent.learn(task, make_random_dataset(400, states, actions), memory)))
    assert memory_bytes(memory) <= task.budget_bytes
    assert 0 < 50 * memory_bytes(memory["replay"]) <= 5 * 1000 * 4 * (states + actions)


def test_oer_run_with_the_zero_budget_is_deterministic(sequence):
    first, second = (run(corl_agents.OER(), sequence, budget="0", isolate=False, **FAST_RUN_OPTIONS) for _ in range(2))
    np.testing.assert_array_equal(first.returns, second.returns)


def test_state_action_storage_stores_policy_actions_unless_stored_actions_is_logged():
    data, task = make_random_dataset(), make_task()
    agent = corl_agents.make("er", buffer_rows=9)
    memory = loads(dumps(agent.learn(task, data, {})))
    buffer, normalizer = memory["replay"][0], memory["normalizers"][0]
    states = buffer["observations"] * normalizer["std"] + normalizer["mean"]
    np.testing.assert_allclose(buffer["actions"], agent.policy(task, memory)(states), atol=1e-5)
    logged = corl_agents.make("er", buffer_rows=9, stored_actions="logged").learn(task, data, {})
    assert np.isin(logged["replay"][0]["actions"], data.actions).all()


@pytest.mark.parametrize("states", [2, 30, 1000])
def test_centroid_storage_with_clustered_states_stores_the_cluster_means(states):
    data = make_random_dataset()
    clusters = np.repeat(np.sign(data.observations[:, :1]), 3, axis=1) + 0.05 * data.observations
    memory = corl_agents.Anchor(states=states, best_share=1).learn(
        make_task(), replace(data, observations=clusters), {}
    )
    normalizer = memory["normalizers"][0]
    centroids = memory["replay"][0]["observations"] * normalizer["std"] + normalizer["mean"]
    assert len(centroids) == min(states, len(data))
    nearest = np.linalg.norm(clusters[:, None] - centroids, axis=-1).argmin(1)
    for index in set(nearest):
        np.testing.assert_allclose(centroids[index], clusters[nearest == index].mean(0), atol=0.01)


def test_agent_name_with_options_lists_only_the_non_default_ones():
    assert corl_agents.make("OER", replay_weight=1, compile=False).name == "oer"
    assert corl_agents.OER(replay_weight=0.3, hidden=[64, 64]).name == "oer[hidden=(64, 64), replay_weight=0.3]"


def test_make_with_an_aliased_pairing_returns_the_standard_name():
    assert [corl_agents.make(name).name for name in ("mbes+dbc", "random+bc", "mbes+ewc", "reward+gem")] == [
        "oer",
        "er",
        "ewc",
        "reward+gem",
    ]


def test_multitask_with_a_limited_budget_raises_usage_error():
    with pytest.raises(UsageError, match='budget="unlimited"'):
        corl_agents.make("multitask").validate(make_task())
