"""The mechanisms, against brute force and their defining properties."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.optimize import minimize
from support import make_random_dataset, make_task
from support.agents import make_imitation_dataset, make_trainer

import corl_agents
from corl_agents.guards import Start
from corl_agents.mechanisms import AGEM, EWC, GEM, SI
from corl_agents.mechanisms.importance import compute_fisher_diagonal
from corl_agents.mechanisms.projection import project_onto_cone, project_onto_half_space
from corl_agents.networks import init_mlp, zeros_like
from corl_agents.policies import act, export_policy, initialize_policy
from corl_bench.core.memory import dumps, loads

small_integers = st.integers(-5, 5)


@given(arrays(np.float32, 5, elements=small_integers), arrays(np.float32, (3, 5), elements=small_integers))
def test_project_onto_cone_with_three_constraints_returns_the_nearest_feasible_vector(gradient, constraints):
    projected = project_onto_cone(torch.tensor(gradient), torch.tensor(constraints)).numpy()
    assert (constraints @ projected >= -0.02).all()
    feasible = {"type": "ineq", "fun": lambda x: constraints @ x}
    best = minimize(lambda x: np.square(x - gradient).sum(), np.zeros(5), constraints=feasible, tol=1e-9)
    assert np.square(projected - gradient).sum() <= best.fun + 0.01


@given(arrays(np.float32, 5, elements=small_integers), arrays(np.float32, 5, elements=small_integers))
def test_project_onto_half_space_equals_project_onto_cone_with_one_constraint(gradient, constraint):
    gradient, constraint = torch.tensor(gradient), torch.tensor(constraint)
    projected = project_onto_half_space(gradient, constraint)
    assert projected @ constraint >= -1e-4
    torch.testing.assert_close(projected, project_onto_cone(gradient, constraint[None]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("mechanism", [GEM(), AGEM()])
def test_projection_guard_with_a_conflicting_gradient_removes_the_conflict(mechanism):
    trainer = make_trainer(mechanism, index=2)
    replay = trainer.replay_sampler.unpack_batch(trainer.sample_batches()[0])
    replay_grads = torch.func.grad(lambda policy: replay.errors(policy).mean())(trainer.guard.policy)
    conflicting_grads = {name: 0.001 - value for name, value in replay_grads.items()}

    def compute_dot_product(grads):
        return sum((grads[name] * replay_grads[name]).sum() for name in grads)

    assert (
        compute_dot_product(conflicting_grads)
        < -1e-3
        < -1e-6
        < compute_dot_product(trainer.guard.adjust(conflicting_grads, replay))
    )


def follow_si_path(start, gradients, displacements):
    """Move the first three hidden biases along a given path. Return the guard and its last adjusted gradient."""
    guard = SI(strength=2.0, damping=0.25).start(start)
    for gradient, displacement in zip(gradients, displacements, strict=True):
        grads = zeros_like(guard.policy)
        grads["bias0"][0, 0] = torch.tensor(gradient)
        adjusted = guard.adjust(grads, None)
        guard.policy["bias0"][0, 0] += torch.tensor(displacement)
        guard.after_step(None, None, None)
    guard.finish(None)
    return guard, adjusted["bias0"][0, 0].tolist()


def test_si_importance_along_a_given_path_equals_the_path_integral():
    def make_start(index, saved_policy, memory):
        task = make_task(index=index)
        return Start(task, initialize_policy(saved_policy, task, (3,), torch.Generator().manual_seed(0)), 1e-3, memory)

    # Importance is max(-sum(gradient * displacement), 0) / (sum(displacement)^2 + damping):
    # (2 * 1 + 1 * 0.5) / (1.5^2 + 0.25) = 1; (1 * 0.5 + 2 * 0.5) / (0^2 + 0.25) = 6; and 0 where the loss rose.
    gradients, displacements = [[2.0, 1.0, 1.0], [1.0, -2.0, 1.0]], [[-1.0, -0.5, 0.5], [-0.5, 0.5, 0.5]]
    first, _ = follow_si_path(make_start(0, None, {}), gradients, displacements)
    assert first.memory["bias0"][0, 0].tolist() == pytest.approx([1, 6, 0], abs=1e-5)
    assert not first.memory["weight0"].any()

    # In the next task, the second step's gradient gains 2 * strength * importance * first displacement. The path
    # integral excludes that penalty, so the same path adds the same importance again.
    saved_policy = export_policy(first.policy, 0)
    second, adjusted = follow_si_path(make_start(1, saved_policy, first.memory), gradients, displacements)
    assert adjusted == pytest.approx([1 - 4 * 1 * 1, -2 - 4 * 6 * 0.5, 1], abs=1e-4)
    assert second.memory["bias0"][0, 0].tolist() == pytest.approx([2, 12, 0], abs=1e-4)


def test_fisher_diagonal_over_several_chunks_equals_a_per_state_loop():
    rng = torch.Generator().manual_seed(0)
    policy, states = init_mlp((3, 5, 5, 2), rng), torch.randn(20, 3, generator=rng)
    gradients = [torch.func.grad(lambda p, s=s, a=a: act(p, s[None])[0, a])(policy) for s in states for a in range(2)]
    expected = {name: torch.stack([gradient[name] ** 2 for gradient in gradients]).mean(0) for name in policy}
    torch.testing.assert_close(compute_fisher_diagonal(policy, states), expected)


@pytest.mark.parametrize("mechanism", [EWC(), SI()])
def test_elastic_guard_in_the_second_task_penalizes_every_tensor_except_the_new_head(mechanism):
    memory = loads(
        dumps(corl_agents.Continual(mechanism, hidden=(16, 16)).learn(make_task(steps=40), make_random_dataset(), {}))
    )
    task = make_task(index=1)
    policy = initialize_policy(memory["policy"], task, (16, 16), torch.Generator())
    guard = mechanism.start(Start(task, policy, 1e-3, memory["mechanism"]))
    for tensor in policy.values():
        tensor += 1
    penalty_grads = guard.adjust({name: torch.zeros_like(tensor) for name, tensor in policy.items()}, None)
    assert {name for name, gradient in penalty_grads.items() if gradient.sum() > 0} == set(policy) - {
        "head_weight",
        "head_bias",
    }


def test_packnet_after_later_tasks_returns_identical_actions_on_old_tasks():
    agent = corl_agents.make("packnet", hidden=[32, 32], batch_size=32, prune_share=0.75)
    states, memory, actions = make_random_dataset().observations, {}, []
    for index in range(3):
        memory = loads(dumps(agent.learn(make_task(index=index, steps=40), make_imitation_dataset(index), memory)))
        actions.append(agent.policy(make_task(index=index), memory)(states))
    for index in range(2):
        np.testing.assert_array_equal(agent.policy(make_task(index=index), memory)(states), actions[index])
    assert np.bincount(memory["mechanism"]["weight1"].ravel()).tolist() == [256, 192, 576]
