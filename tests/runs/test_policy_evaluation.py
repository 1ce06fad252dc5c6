import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import FAST_RUN_OPTIONS, make_stub_agent

import corl_bench
from corl_bench import UsageError, evaluate_policy, run

pytestmark = pytest.mark.usefixtures("short_episodes")


def act_with_noise(observations):
    return np.sin(observations[:, :6]) + np.random.normal(size=(len(observations), 6)) + torch.randn(6).numpy()


def test_evaluate_policy_on_a_shuffled_sequence_equals_run_and_restores_the_generators(sequence):
    def get_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    shuffled = replace(sequence, shuffled=True, episodes=2)
    result = run(make_stub_agent(act=act_with_noise), shuffled, seed=1, full_matrix=False, isolate=False, steps=1)
    assert result.task_order != [0, 1, 2]
    states = get_states()
    returns = [evaluate_policy(act_with_noise, shuffled, index, seed=1) for index in (2, 1, 0)]
    assert returns[::-1] == result.stages[-1].episode_returns
    assert get_states() == states


@pytest.mark.parametrize(
    ("policy", "index", "message"), [(abs, 3, "from 0 to 2"), (abs, -1, "from 0 to 2"), (None, 0, "a function")]
)
def test_evaluate_policy_with_an_invalid_argument_raises_usage_error(sequence, policy, index, message):
    with pytest.raises(UsageError, match=message):
        evaluate_policy(policy, sequence, index)


@pytest.mark.parametrize("is_long", [False, True])
def test_training_loop_in_the_docs_gives_the_scores_of_run(sequence, monkeypatch, is_long):
    class Ridge:
        def learn(self, task, data, memory):
            states, actions = data.observations, data.actions
            return {"xx": memory.get("xx", 0) + states.T @ states, "xy": memory.get("xy", 0) + states.T @ actions}

        def policy(self, task, memory):
            weights = np.linalg.solve(memory["xx"] + np.eye(len(memory["xx"])), memory["xy"])
            return lambda observations: observations @ weights

    sequence = replace(sequence, episodes=2, shuffled=is_long, normalized=is_long)
    monkeypatch.setattr(corl_bench, "make_sequence", lambda *_: sequence)
    page = (Path(__file__).parents[2] / "docs/your-agent.md").read_text(encoding="utf-8")
    code, namespace = re.search(r"(?s)## Your own training loop.*?```python\n(.*?)```", page)[1], {}
    exec(code, namespace)
    result = run(Ridge(), sequence, seed=namespace["seed"], isolate=False, **FAST_RUN_OPTIONS)
    np.testing.assert_array_equal(namespace["scores"], result.scores)
    assert len(code.splitlines()) <= 20
