import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from corl_agents.atari.dueling import GreedyPolicy, compute_q_values, init_network
from corl_datasets.atari import training
from corl_datasets.atari.dqn import (
    ACTION_GAP_WEIGHT,
    DISCOUNT,
    LAMBDA,
    MOTION_BASIS,
    compute_lambda_targets,
    sample_prioritized_rows,
)
from corl_datasets.atari.replay import FrameReplay
from corl_datasets.atari.teacher import TeacherPolicy


def test_lambda_targets_of_three_steps_equal_the_closed_form():
    q = np.array([[[1.0, 0], [2, 3], [4, 0], [9, 9]]])
    actions, rewards, dones = np.array([[0, 0, 0]]), np.array([[1.0, 0, 5]]), np.array([[False, False, True]])
    second_return = DISCOUNT * (LAMBDA * 5 + (1 - LAMBDA) * 4)
    first_return = 1 + DISCOUNT * (LAMBDA * second_return + (1 - LAMBDA) * 3)
    expected = [first_return, second_return - ACTION_GAP_WEIGHT * 1, 5]
    assert compute_lambda_targets(q, actions, rewards, dones)[0] == pytest.approx(expected)


@given(st.lists(st.floats(-3, 3), min_size=1, max_size=20), st.integers(0, 100))
def test_prioritized_sampling_favours_large_errors_and_is_unbiased_after_weighting(td_errors, seed):
    rows, weights = sample_prioritized_rows(np.array(td_errors), 20_000, np.random.default_rng(seed))
    np.testing.assert_allclose(np.bincount(rows, weights) / 20_000, 1 / len(td_errors), rtol=0.01)
    sample_counts = np.bincount(rows)[np.argsort(np.abs(td_errors))]
    assert (np.diff(sample_counts) >= -1).all()


def test_teacher_policy_resolves_a_float32_tie_in_float64_and_is_otherwise_greedy():
    network = init_network(6, torch.Generator().manual_seed(1))
    stacks = np.random.default_rng(0).integers(256, size=(6, 4, 84, 84), dtype=np.uint8)
    np.testing.assert_array_equal(TeacherPolicy(network)(stacks), GreedyPolicy(network)(stacks))
    network["head.weight"].zero_()
    network["head.bias"][:] = torch.tensor([100, 0, 0, 0, 1e-7, 0, 0])  # The state value absorbs action 3's advantage.
    policy = TeacherPolicy(network)
    policy.observe(np.zeros(6), np.arange(6) < 2)
    assert GreedyPolicy(network)(stacks).tolist() == [0] * 6
    assert policy(stacks).tolist() == [0, 0, 3, 3, 3, 3]


def test_teacher_motion_basis_equals_frame_differencing_and_is_invertible():
    rng = torch.Generator().manual_seed(0)
    params, frames = init_network(4, rng), 255 * torch.rand(2, 4, 84, 84, generator=rng)
    differences = torch.cat([4 * frames.diff(dim=1), frames[:, 3:]], dim=1)
    network = MOTION_BASIS.to_network(params)
    torch.testing.assert_close(compute_q_values(network, frames), compute_q_values(params, differences))
    torch.testing.assert_close(MOTION_BASIS.from_network(network), params)


def test_sampled_trajectories_are_consecutive_after_the_ring_buffer_wraps():
    replay = FrameReplay(1, 20)
    for step in range(1, 48):
        column = np.array([step])
        replay.add_step(np.full((1, 4, 84, 84), step, np.uint8), column % 10, column, column, column % 10 == 9)
    stacks, actions, _, _ = replay.sample_trajectories(50, 5, np.random.default_rng(0))
    steps = np.column_stack([actions, actions[:, -1] + 1]).ravel()
    assert (np.diff(actions) == 1).all()
    expected = [[(step - lag) * (lag <= step % 10) for lag in (3, 2, 1, 0)] for step in steps]
    assert stacks[:][:, :, 0, 0].tolist() == expected


@pytest.mark.slow
def test_resumed_dqn_training_equals_uninterrupted_training(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "SEGMENT_STEPS", 128)
    monkeypatch.setattr(training, "CACHE_INTERVAL", 64)
    monkeypatch.setattr(training, "REPLAY_CAPACITY", 200)
    monkeypatch.setattr(training, "_WARM_UP_STEPS", 128)
    monkeypatch.setattr(training, "_TRAJECTORY_LENGTH", 8)

    def train_dqn(directory_name, step_count):
        trainer = training.DqnTrainer("breakout", tmp_path / directory_name, seed=0)
        trainer.train(step_count)
        return trainer.dqn.state_dict()

    interrupted_state = train_dqn("interrupted", 128)
    resumed_state = train_dqn("interrupted", 256)
    torch.testing.assert_close(resumed_state, train_dqn("uninterrupted", 256), atol=0, rtol=0)
    assert not torch.equal(resumed_state["params.conv0.weight"], interrupted_state["params.conv0.weight"])
