"""The backbone, the samplers and the training step, against torch.nn and hand-computed values."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import make_random_dataset, make_task
from support.agents import (
    make_linear_layer,
    make_torch_module,
    make_trainer,
)
from torch import nn

import corl_agents
from corl_agents.backbones import TD3BC
from corl_agents.mechanisms import DualCloning
from corl_agents.networks import init_mlp, q_values
from corl_agents.replay import TransitionSampler
from corl_agents.transitions import Transitions, TransitionTensors, filter_top_episodes
from corl_bench.core.memory import dumps, loads


def apply_gradient_step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def test_train_step_with_dual_cloning_equals_a_torch_nn_implementation():
    trainer = make_trainer(DualCloning(replay_weight=3.0), index=2)
    policy, mse = trainer.guard.policy, nn.functional.mse_loss
    mu, pi = make_torch_module(policy), make_torch_module(policy)
    old_heads = nn.ModuleList(
        make_linear_layer(policy["old_head_weight"][j], policy["old_head_bias"][j]) for j in range(2)
    )
    critics = nn.ModuleList(make_torch_module(trainer.learners[0].critics, member) for member in range(2))
    target_mu, target_critics = copy.deepcopy((mu, critics))
    mu_adam, critic_adam = torch.optim.Adam(mu.parameters(), 3e-3), torch.optim.Adam(critics.parameters(), 1e-3)
    pi_adam = torch.optim.Adam([*pi.parameters(), *old_heads.parameters()], 3e-3)
    for _ in range(8):
        replay_rows, rows, noise = trainer.sample_batches()
        rows[::3, -1] = 1  # Some terminal rows.
        trainer.train_step(replay_rows, rows, noise)
        for batch_rows, epsilon in zip(rows.chunk(2), noise.chunk(2), strict=True):
            states, actions, rewards, next_states, done = batch_rows.split([3, 2, 1, 3, 1], dim=1)
            with torch.no_grad():
                next_actions = (target_mu(next_states).tanh() + (0.2 * epsilon).clamp(-0.5, 0.5)).clamp(-1, 1)
                td_target = rewards + 0.99 * (1 - done) * torch.min(
                    *(q(torch.cat([next_states, next_actions], 1)) for q in target_critics)
                )
            apply_gradient_step(critic_adam, sum(mse(q(torch.cat([states, actions], 1)), td_target) for q in critics))
        mu_actions = mu(states).tanh()
        value = critics[0](torch.cat([states, mu_actions], 1))
        apply_gradient_step(mu_adam, -2.5 / value.abs().mean().item() * value.mean() + mse(mu_actions, actions))
        for target_network, online_network in ((target_mu, mu), (target_critics, critics)):
            for target, source in zip(target_network.parameters(), online_network.parameters(), strict=True):
                target.data.lerp_(source.data, 0.005)
        old_states, old_actions, task_one_hot = replay_rows.split([3, 2, 2], dim=1)
        replay_actions = torch.stack(
            [old_heads[j](pi[:-1](x)).tanh() for j, x in zip(task_one_hot.argmax(1), old_states, strict=True)]
        )
        apply_gradient_step(
            pi_adam, mse(pi(states).tanh(), mu_actions.detach()) + 3.0 * 2 / 3 * mse(replay_actions, old_actions)
        )

    pairs = [
        (trainer.guard.trained, 0, mu),
        (policy, 0, pi),
        (trainer.learners[0].target_critics, 1, target_critics[1]),
    ]
    for params, member, expected in pairs:
        torch.testing.assert_close(
            make_torch_module(params, member).state_dict(), expected.state_dict(), atol=2e-5, rtol=0
        )
    torch.testing.assert_close(policy["old_head_weight"][1], old_heads[1].weight.data, atol=2e-5, rtol=0)


@pytest.mark.parametrize("max_shift", [0.1, 1e6])
def test_actor_loss_with_stable_has_the_td3bc_gradient_limited_by_max_shift(max_shift):
    batch, rng = TransitionTensors(make_task(), make_random_dataset()).transitions, torch.Generator().manual_seed(0)
    learner = TD3BC(stable=True, alpha=10, max_shift=max_shift).start({}, (3, 2, 16, 16), rng)
    actions = torch.rand(batch.actions.shape, generator=rng)

    def compute_value_loss(actions):
        value = q_values(learner.critics, batch.observations, actions, layer_norm=True)[0]
        return -10 * value.mean() / value.abs().mean().detach()

    cloning_gradient = torch.func.grad(nn.functional.mse_loss)(actions, batch.actions)
    value_gradient = torch.func.grad(compute_value_loss)(actions)
    assert value_gradient.norm() > 0.1 * cloning_gradient.norm()
    expected = cloning_gradient + value_gradient * min(1, max_shift * cloning_gradient.norm() / value_gradient.norm())
    torch.testing.assert_close(torch.func.grad(learner.actor_loss)(actions, batch), expected)


def test_td_errors_with_lagging_targets_equal_a_torch_nn_computation():
    rng = torch.Generator().manual_seed(0)
    actor = init_mlp((3, 16, 16, 2), rng)
    learner = TD3BC(discount=0.9).start(actor, (3, 2, 16, 16), rng)
    target_actor, target_critics = (
        make_torch_module(actor),
        [make_torch_module(learner.critics, member) for member in range(2)],
    )
    for tensor in (*actor.values(), *learner.critics.values()):  # The target networks keep the initial weights.
        tensor.add_(0.2 * torch.randn(tensor.shape, generator=rng))
    states, actions, next_states = (torch.randn(200, size, generator=rng) for size in (3, 2, 3))
    rewards, terminations = torch.randn(200, generator=rng), (torch.arange(200) % 3 == 0).float()

    with torch.no_grad():
        next_inputs = torch.cat([next_states, target_actor(next_states).tanh()], dim=1)
        next_values = torch.minimum(*(critic(next_inputs)[:, 0] for critic in target_critics))
        values = make_torch_module(learner.critics)(torch.cat([states, actions], dim=1))[:, 0]
    expected = torch.where(terminations == 1, rewards, rewards + 0.9 * next_values) - values
    actual = learner.td_errors(Transitions(states, actions, rewards, next_states, terminations))
    torch.testing.assert_close(actual, expected)


def test_filter_top_episodes_with_a_partial_episode_ends_it_at_the_row_limit():
    data = make_random_dataset()
    top_episodes = filter_top_episodes(data, 0.125)
    assert np.diff(top_episodes.episode_bounds)[:, 0].tolist() == [20, 20, 10]
    np.testing.assert_allclose(top_episodes.episode_returns[:2], np.sort(data.episode_returns)[:-3:-1])


def test_transition_sampler_with_unfiltered_rows_puts_top_rows_in_the_actor_batch_only():
    rows = TransitionSampler(torch.ones(5, 1), 8, unfiltered_rows=torch.zeros(5, 1)).sample_batches(torch.Generator())
    assert [batch.mean() for batch in rows.chunk(2)] == [0, 0.75]


def test_stable_backbone_with_two_behavior_policies_imitates_the_better_one():
    data = make_random_dataset(1000, length=1)
    signs = np.sign(data.actions[:, :1])
    data = replace(data, actions=np.repeat(0.8 * signs, 2, axis=1), rewards=signs[:, 0])

    def compute_mean_action(stable):
        agent, task = corl_agents.make("finetune", hidden=[16], alpha=0, stable=stable), make_task(steps=300)
        return agent.policy(task, loads(dumps(agent.learn(task, data, {}))))(data.observations).mean()

    assert compute_mean_action(False) == pytest.approx(0, abs=0.1)
    assert compute_mean_action(True) == pytest.approx(0.6, abs=0.1)
