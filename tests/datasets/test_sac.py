import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from corl_agents.networks import mlp
from corl_bench import StorageError
from corl_datasets.mujoco import training
from corl_datasets.mujoco.policy import GaussianPolicy
from corl_datasets.mujoco.sac import SAC, sample_actions
from corl_datasets.mujoco.training import SacTrainer, has_plateaued


def test_sample_actions_matches_torch_distributions_and_the_numpy_policy():
    rng = torch.Generator().manual_seed(0)
    actor, states = SAC(4, 2, rng).actor.params, torch.randn(50, 4, generator=rng)
    noise = np.random.default_rng(0).standard_normal((50, 2), dtype=np.float32)
    actions, log_prob = sample_actions(actor, states, torch.tensor(noise))
    mean, log_std = mlp(actor, states)[0].chunk(2, dim=1)
    expected = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform()).log_prob(actions).sum(1)
    torch.testing.assert_close(log_prob, expected, atol=2e-3, rtol=0)
    policy = GaussianPolicy({name: value.numpy() for name, value in actor.items()}, np.random.default_rng(0))
    np.testing.assert_allclose(policy(states.numpy()), actions, atol=1e-5)


def test_sac_on_a_bandit_converges_to_the_optimal_action():
    rng = torch.Generator().manual_seed(0)
    sac, actions = SAC(1, 1, rng), 2 * torch.rand(500, 1, generator=rng) - 1
    states = torch.zeros(500, 1)
    replay = torch.cat([states, actions, -10 * (actions - 0.5).square(), states, states + 1], dim=1)
    for _ in range(200):
        sac.train_step(replay, torch.randint(500, (2, 64), generator=rng), torch.randn(3, 64, 1, generator=rng))
    assert float(sample_actions(sac.actor.params, states[:1], states[:1])[0]) == pytest.approx(0.5, abs=0.15)


def test_resumed_sac_training_equals_uninterrupted_training_and_rejects_another_seed(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "SEGMENT_UPDATES", 16)
    monkeypatch.setattr(training, "_WARM_UP_STEPS", 20)

    def train_sac(directory_name, update_count, seed=0):
        trainer = SacTrainer("corl_bench/WalkerPar-v0", {}, tmp_path / directory_name, seed)
        trainer.train(update_count)
        return trainer

    train_sac("interrupted", 16)
    resumed, uninterrupted = train_sac("interrupted", 48), train_sac("uninterrupted", 48)
    torch.testing.assert_close(resumed.sac.state_dict(), uninterrupted.sac.state_dict(), atol=0, rtol=0)
    assert resumed.curve == uninterrupted.curve != []
    with pytest.raises(StorageError, match="another task or seed"):
        train_sac("interrupted", 48, seed=1)


def test_has_plateaued_is_true_only_after_returns_stop_increasing():
    curve = [(step, min(step, 100_000) / 100) for step in range(0, 200_000, 500)]
    assert [has_plateaued(curve, step) for step in (50_000, 100_000, 120_000, 150_000)] == [False, False, False, True]
