"""Model-based experience selection, against brute force and a system with known dynamics."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import make_task
from support.agents import make_torch_module, make_trainer

from corl_agents.dynamics import DynamicsEnsemble, fit_ensembles
from corl_agents.mechanisms import FineTuning
from corl_agents.selectors.mbes import MBES
from corl_agents.transitions import TransitionTensors
from corl_bench import Dataset

EPISODE_LENGTH = 15


@pytest.fixture(scope="module")
def point_mass():
    """Random walks from the origin, s' = s + a / 10, and a policy that moves towards (0.4, 0.4)."""
    rng = np.random.default_rng(0)
    actions = rng.uniform(-1, 1, (300, EPISODE_LENGTH, 2)).astype(np.float32)
    next_states = np.cumsum(actions / 10, axis=1) + rng.normal(0, 0.01, (300, 1, 2)).astype(np.float32)
    columns = [column.reshape(-1, 2) for column in (next_states - actions / 10, actions, next_states)]
    truncations = np.arange(300 * EPISODE_LENGTH) % EPISODE_LENGTH == EPISODE_LENGTH - 1
    data = Dataset(
        *columns[:2], np.zeros(len(truncations), np.float32), columns[2], np.zeros_like(truncations), truncations
    )
    tensors = TransitionTensors(make_task(2, 2), data)
    dynamics = DynamicsEnsemble(tensors, (32, 32), torch.Generator().manual_seed(0))
    fit_ensembles([dynamics], 300, compile=False)
    mean, std = (torch.tensor(tensors.normalizer[name]) for name in ("mean", "std"))

    def policy(states):
        return (2 * (0.4 - (states * std + mean))).clamp(-1, 1)

    return lambda data=data: SimpleNamespace(
        data=data, transitions=tensors.transitions, dynamics=dynamics, policy=policy, rng=np.random.default_rng(0)
    )


def test_mbes_on_a_point_mass_selects_rows_nearer_the_true_rollout_than_random_rows(point_mass):
    learned, rollout = point_mass(), [np.zeros(2)]
    for _ in range(EPISODE_LENGTH - 1):
        rollout.append(rollout[-1] + (2 * (0.4 - rollout[-1])).clip(-1, 1) / 10)

    def compute_mean_distance(rows):
        return np.linalg.norm(learned.data.observations[rows, None] - rollout, axis=-1).min(1).mean()

    assert compute_mean_distance(MBES()(learned, 60)) < 0.5 * compute_mean_distance(
        learned.rng.permutation(len(learned.data))[:60]
    )


def test_mbes_with_one_rollout_equals_brute_force(point_mass):
    learned = point_mass()
    rows, states = MBES(variance_gate=1e9)(learned, EPISODE_LENGTH).tolist(), learned.transitions.observations
    assert rows[0] % EPISODE_LENGTH == 0
    for i in range(1, EPISODE_LENGTH):
        state = states[rows[i - 1]][None]
        distances = (states - learned.dynamics.predict(state, learned.policy(state)).mean(0)).norm(dim=1)
        distances[rows[:i]] = torch.inf
        assert distances[rows[i]] < distances.min() + 1e-3


def test_mbes_with_q_feature_distance_takes_the_nearest_row_in_the_critics_last_hidden_layer():
    learned = make_trainer(FineTuning(), steps=60).train(dict)
    rng = torch.Generator().manual_seed(0)
    for tensor in learned.learner.critics.values():  # So that the critic differs from its target network.
        tensor.add_(0.3 * torch.randn(tensor.shape, generator=rng))
    rows = MBES(variance_gate=1e9, distance="q-feature")(learned, 20).tolist()
    actor, hidden_layers = make_torch_module(learned.policy_params), make_torch_module(learned.learner.critics)[:-1]

    @torch.no_grad()
    def compute_features(states):
        return hidden_layers(torch.cat([states, actor(states).tanh()], dim=1))

    states, nearest_in_state_space = learned.transitions.observations, rows[:1]
    for step in range(1, 20):
        state = states[rows[step - 1]][None]
        predicted = learned.dynamics.predict(state, actor(state).tanh().detach()).mean(0)
        distances = (compute_features(states) - compute_features(predicted)).norm(dim=1)
        state_distances = (states - predicted).norm(dim=1)
        distances[rows[:step]] = state_distances[rows[:step]] = torch.inf
        assert distances[rows[step]] < distances.min() + 1e-4
        nearest_in_state_space.append(int(state_distances.argmin()))
    assert rows != nearest_in_state_space


def test_mbes_with_a_zero_variance_gate_returns_logged_episodes(point_mass):
    rollouts = MBES(variance_gate=0)(point_mass(), 3 * EPISODE_LENGTH).reshape(3, EPISODE_LENGTH)
    np.testing.assert_array_equal(rollouts % EPISODE_LENGTH, np.tile(np.arange(EPISODE_LENGTH), (3, 1)))
    assert (np.diff(rollouts) == 1).all()


def test_mbes_after_a_terminal_row_restarts_at_an_episode_start(point_mass):
    data = point_mass().data
    learned = point_mass(Dataset(*data[:][:4], np.arange(len(data)) % EPISODE_LENGTH == 2, data.truncations))
    rows = MBES(variance_gate=0)(learned, 20)
    after_terminals = rows[1:][learned.data.terminations[rows[:-1]]]
    assert len(after_terminals) and np.isin(after_terminals, learned.data.episode_bounds[:, 0]).all()


def test_mbes_with_capacity_above_the_row_count_returns_each_row_once(point_mass):
    learned = point_mass()
    assert sorted(MBES()(learned, 10**6)) == list(range(len(learned.data)))
