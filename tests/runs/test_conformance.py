import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import Linear, make_random_dataset, make_small_sequence, make_stub_agent, make_task

from corl_bench import check_agent
from corl_bench.runs.agent_loader import load_agent

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "agents" / "examples"


def get_failures(agent, **options):
    report = check_agent(agent, make_small_sequence(tasks=2), **options)
    failures = {check: text for check, (passed, text) in report.findings.items() if not passed}
    assert bool(report) == (not failures)
    return failures


@pytest.fixture
def load_example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    return lambda reference, **options: load_agent(reference, options, EXAMPLES_DIRECTORY)


@pytest.mark.parametrize(
    "reference",
    [
        "numpy_agent.py:Ridge",
        "torch_agent.py:Cloner",
        "jax_agent.py:JaxCloner",
        "decision_transformer.py:DecisionTransformer",
        "d3rlpy_agent.py:D3rlpy",
        "own_parts.py:all_three",
    ],
)
@pytest.mark.slow
def test_check_agent_passes_every_example(load_example, reference):
    assert get_failures(load_example(reference)) == {}


@pytest.mark.slow
def test_d3rlpy_adapter_keeps_every_transition_aligned(load_example):
    load_example("d3rlpy_agent.py:D3rlpy")
    from d3rlpy_agent import to_d3rlpy

    data = make_random_dataset(60)
    data = replace(data, terminations=np.arange(60) == 39, truncations=data.truncations & (np.arange(60) != 39))
    buffer = to_d3rlpy(data, make_task().action_space)
    assert buffer.transition_count == 60
    for row in range(60):
        transition = buffer.transition_picker(*buffer.buffer[row])
        np.testing.assert_equal((transition.observation, transition.action, transition.reward[0]), data[row][:3])
        assert transition.terminal == data.terminations[row]
        assert transition.terminal or (transition.next_observation == data.next_observations[row]).all()


@pytest.mark.parametrize(
    ("algorithm", "expected_keys"), [("TD3PlusBC", ["policy"]), ("BCQ", ["policy", "q_funcs", "vae_decoder"])]
)
def test_d3rlpy_adapter_stores_only_the_networks_that_act(load_example, algorithm, expected_keys):
    memory = load_example("d3rlpy_agent.py:D3rlpy", algorithm=algorithm).learn(
        make_task(steps=2), make_random_dataset(), {}
    )
    assert list(memory["weights"][0]) == expected_keys


class PolicyFromAttribute(Linear):
    def learn(self, task, data, memory):
        self.memory = super().learn(task, data, memory)
        return {}

    def policy(self, task, memory):
        return super().policy(task, self.memory)


class CallCountingAgent(Linear):
    calls = 0

    def learn(self, task, data, memory):
        CallCountingAgent.calls += 1
        return {**super().learn(task, data, memory), "calls": CallCountingAgent.calls}


@pytest.mark.parametrize(
    ("agent", "check", "expected_message"),
    [
        (make_stub_agent(lambda *_: None), "interface", "return its memory"),
        (make_stub_agent(act=lambda observations: np.zeros(6)), "shapes", "one per observation"),
        (make_stub_agent(lambda *_: {"all": np.zeros(10**5)}), "budget", 'pass budget="10k"'),
        (make_stub_agent(lambda *_: {"x": time.time()}), "determinism", "task.seed"),
        (PolicyFromAttribute(), "hidden state", "has no attribute 'memory'"),
        (CallCountingAgent(), "hidden state", "learn() depends"),
    ],
)
def test_check_agent_names_the_failed_check_and_its_fix(agent, check, expected_message):
    failures = get_failures(agent)
    assert list(failures) == [check]
    assert expected_message in failures[check]


def test_check_command_without_task_labels_fails_a_policy_that_needs_them(cli, small_data):
    code, output, _ = cli("check", f"{EXAMPLES_DIRECTORY}/numpy_agent.py:Ridge", "--no-task-labels")
    assert code == 1
    assert "KeyError: None" in output


def test_check_command_exits_with_1_on_a_failed_check(cli, small_data):
    code, output, _ = cli("check", f"{EXAMPLES_DIRECTORY}/numpy_agent.py:Ridge", "--budget", "0+0")
    assert code == 1
    assert "FAILED  budget" in output
    assert "ok      hidden state" in output
