"""The baseline selectors, against brute force."""

from dataclasses import replace

import numpy as np
import pytest
from support.agents import make_trainer

from corl_agents.mechanisms import FineTuning
from corl_agents.selectors import baselines
from corl_agents.selectors.mbes import MBES
from corl_agents.transitions import Transitions
from corl_bench import UsageError


@pytest.fixture(scope="module")
def learned():
    """A task with 20 episodes of 20 rows."""
    return make_trainer(FineTuning(), steps=60).train(dict)


def compute_row_score(name, learned, row):
    transition = Transitions(*(column[row : row + 1] for column in learned.transitions))
    match name:
        case "return":
            return transition.rewards.item()
        case "match":
            return -(learned.policy(transition.observations) - transition.actions).square().sum().item()
        case "model":
            predicted = learned.dynamics.predict(transition.observations, transition.actions).mean(0)
            return -(predicted - transition.next_observations).square().sum().item()
    return (learned.learner.td_errors(transition) ** 2).item()


@pytest.mark.parametrize("name", ["return", "match", "model", "surprise"])
def test_episode_selector_with_a_row_limit_equals_brute_force(learned, name):
    means = [np.mean([compute_row_score(name, learned, 20 * episode + t) for t in range(20)]) for episode in range(20)]
    first, second, third = np.argsort(means)[::-1][:3] * 20
    expected = [*range(first, first + 20), *range(second, second + 20), *range(third, third + 5)]
    assert getattr(baselines, f"select_by_{name}")(learned, 45).tolist() == expected


def test_coverage_with_a_fixed_radius_equals_brute_force(learned):
    states = learned.transitions.observations.numpy()
    neighbours = (np.linalg.norm(states[:, None] - states, axis=-1) < 1.1).sum(1)
    rows = baselines.Coverage(radius=1.1)(learned, 30)
    assert len(set(rows)) == 30
    assert neighbours[rows].tolist() == sorted(neighbours)[:30]


@pytest.mark.parametrize(
    ("selector", "method_name"), [(baselines.select_by_surprise, "td_errors"), (MBES(distance="q-feature"), "features")]
)
def test_selector_with_a_learner_that_lacks_its_method_raises_usage_error(learned, selector, method_name):
    with pytest.raises(UsageError, match=f"needs object to have the method {method_name}"):
        selector(replace(learned, learner=object()), 10)
