"""`compact-bc` and the quantisation of its networks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_random_dataset, make_task

import corl_agents
from corl_agents.networks import init_mlp
from corl_agents.quantization import dequantize_params, quantize_params
from corl_bench import Budget, UsageError, memory_bytes
from corl_bench.core.memory import dumps, loads


@given(st.integers(0, 100), st.sampled_from([0.0, 1e-6, 1.0, 300.0]))
def test_int8_weights_are_within_half_a_quantisation_step(seed, gain):
    params = {name: gain * value for name, value in init_mlp((5, 7, 7, 2), torch.Generator().manual_seed(seed)).items()}
    restored = dequantize_params(loads(dumps(quantize_params(params, 8))))
    for name, input_axis in {"weight0": 1, "weight1": 1, "head_weight": 2}.items():
        weights = params[name].numpy()
        step = np.abs(weights).max(input_axis, keepdims=True) / 127
        assert (np.abs(restored[name] - weights) <= 0.51 * step + 1e-7).all()


@settings(max_examples=10)
@given(st.integers(600, 30_000), st.integers(0, 2_000), st.integers(1, 4))
def test_learn_fits_the_budget_after_every_task_and_one_more_unit_would_not(base, per_task, task_count):
    budget, data = Budget(base, per_task), make_random_dataset(40)

    def measure_memories(agent, budget):
        memory = {}
        for index in range(task_count):
            memory = agent.learn(make_task(index=index, num_tasks=task_count, steps=1, budget=budget), data, memory)
            yield memory_bytes(memory, index + 1)

    agent = corl_agents.make("compact-bc")
    for learned_count, byte_count in enumerate(measure_memories(agent, budget), start=1):
        assert byte_count <= budget.get_limit_bytes(learned_count)
    config = agent.make_task_agent(make_task(num_tasks=task_count, budget=budget)).training
    wider = corl_agents.make("compact-bc", max_width=config.hidden[0] + 1, bits=config.bits)
    assert max(measure_memories(wider, Budget(10**7, 0))) > budget.get_limit_bytes(task_count)


def test_validate_refuses_a_budget_that_holds_no_network():
    with pytest.raises(UsageError, match="cannot fit 3 networks in 50 bytes"):
        corl_agents.make("compact-bc").validate(make_task(budget=Budget(50, 0)))


@pytest.mark.parametrize("bits", [8, 16])
def test_policy_clones_only_the_best_episodes_and_forgets_nothing(bits):
    agent, memory = corl_agents.make("compact-bc", max_width=16, bits=bits, best_share=0.25, actor_rate=0.02), {}
    data = make_random_dataset(400)
    is_best = np.arange(400) // 20 % 4 == 0
    for index, action in enumerate([0.5, -0.25]):
        actions = np.where(is_best[:, None], np.full_like(data.actions, action), data.actions)
        task_data = replace(data, actions=actions, rewards=is_best.astype(np.float32))
        memory = loads(dumps(agent.learn(make_task(index=index, steps=200), task_data, memory)))
    for index, action in enumerate([0.5, -0.25]):
        actions = agent.policy(make_task(index=index), memory)(data.observations)
        assert np.abs(actions - action).mean() < 0.03
