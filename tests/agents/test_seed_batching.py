"""The reference agents' `learn_batch`, against `learn` on each seed."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import make_random_dataset, make_task
from support.agents import make_trainer, needs_cuda

import corl_agents
from corl_agents import dynamics
from corl_agents.compilation import seed_batching
from corl_agents.compilation.seed_batching import BatchedStep
from corl_agents.compilation.step import CompiledStep
from corl_agents.mechanisms import DualCloning
from corl_agents.transitions import TransitionTensors
from corl_bench.core.agent import can_learn_batch
from corl_bench.core.budget import UNLIMITED
from corl_bench.core.memory import dumps, loads

SMALL_OPTIONS = {"hidden": [16, 16], "batch_size": 16}


@pytest.fixture
def uncompiled_graphs(monkeypatch):
    """Seeds are batched as in a compiled run, but the stacked graph runs eagerly."""
    monkeypatch.setattr(CompiledStep, "_compile_and_call", lambda self, *args: self._step(*args))


@pytest.fixture
def single_round_blocks(uncompiled_graphs, monkeypatch):
    """A batched seed then draws the same random numbers as a single one."""
    monkeypatch.setattr(seed_batching, "_ROUNDS_PER_BLOCK", 1)


def learn_two_tasks(agent, seeds, *, steps=12, device="cpu", diverging_seed=None):
    memories = [{} for _ in seeds]
    for index in range(2):
        tasks = [make_task(index=index, steps=steps, seed=seed, budget=UNLIMITED, device=device) for seed in seeds]
        data = [make_random_dataset(100 + 20 * seed, seed=seed + index) for seed in seeds]
        if diverging_seed is not None:
            dataset = data[position := seeds.index(diverging_seed)]
            data[position] = replace(dataset, rewards=np.full(len(dataset), 3e38, np.float32))
        if len(seeds) == 1:
            memories = [agent.learn(tasks[0], data[0], memories[0])]
        else:
            memories = agent.learn_batch(tasks, data, memories)
        memories = [loads(dumps(memory)) for memory in memories]
    return memories


@pytest.mark.parametrize(
    ("name", "track"),
    [
        *((name, "paper") for name in ("oer", "anchor", "random+gem", "random+agem", "si", "packnet", "multitask")),
        *((name, "long") for name in ("anchor-shared", "er", "ewc", "separate")),
    ],
)
def test_learn_batch_as_one_graph_equals_learn_on_each_seed(name, track, single_round_blocks):
    agent = corl_agents.make(name, compile=True, bits=32, **SMALL_OPTIONS).configure_for_track(track)
    expected = [learn_two_tasks(agent, [seed])[0] for seed in (0, 1)]
    torch.testing.assert_close(learn_two_tasks(agent, [0, 1]), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["oer", "finetune", "compact-bc"])
def test_eager_learn_batch_is_identical_to_learn(name):
    agent = corl_agents.make(name, **({"max_width": 8} if name == "compact-bc" else SMALL_OPTIONS))
    assert can_learn_batch(agent)
    assert dumps(learn_two_tasks(agent, [0, 1])[1]) == dumps(learn_two_tasks(agent, [1])[0])


@pytest.mark.parametrize("name", ["oer", "anchor"])
def test_batched_seed_is_unaffected_by_other_seeds_even_if_one_diverges(name, uncompiled_graphs):
    agent = corl_agents.make(name, compile=True, **SMALL_OPTIONS)
    expected = learn_two_tasks(agent, [0, 1], steps=56)[1]
    agent_memories = learn_two_tasks(agent, [1, 2, 3], steps=56, diverging_seed=2)
    torch.testing.assert_close(agent_memories[0], expected, atol=1e-4, rtol=0)
    assert np.isnan(agent_memories[1]["policy"]["weight1"]).all()


def test_batched_ensembles_each_stop_at_their_own_step(single_round_blocks, monkeypatch):
    monkeypatch.setattr(dynamics, "_VALIDATION_INTERVAL", 5)

    def make_ensemble(losses):
        tensors = TransitionTensors(make_task(), make_random_dataset())
        ensemble = dynamics.DynamicsEnsemble(tensors, (8,), torch.Generator().manual_seed(len(losses)))
        ensemble.compute_validation_loss = iter(losses).__next__
        return ensemble

    batched, single = ([make_ensemble([2, 2]), make_ensemble([4, 3, 2, 2])] for _ in range(2))
    for ensembles in (batched, single[:1], single[1:]):
        dynamics.fit_ensembles(ensembles, 100, compile=True)
    torch.testing.assert_close([model.params for model in batched], [model.params for model in single])


def test_batched_step_with_different_operations_raises():
    with pytest.raises(ValueError, match="differ in operations"):
        BatchedStep([lambda x: (x + 1,), lambda x: (x + 2,)], compile=False)(torch.zeros(2, 3))


@pytest.mark.slow
def test_compiled_batched_step_updates_each_seed_state_and_reads_shared_state():
    totals, rate = [torch.zeros(3), torch.ones(3)], torch.tensor(1.0)
    step = BatchedStep([lambda x, total=total: (total.add_(rate * x).sum(),) for total in totals], compile=True)
    for value in range(4):
        rate.fill_(value)
        (sums,) = step(torch.tensor([[1.0] * 3, [2.0] * 3]))
    assert step.stacked_step.is_compiled
    assert ([total.tolist() for total in totals], sums.tolist()) == ([[6] * 3, [13] * 3], [18, 39])


@needs_cuda
def test_compiled_batched_update_on_cuda_equals_the_eager_updates():
    eager, batched = ([make_trainer(DualCloning(), 1, "cuda") for _ in range(2)] for _ in range(2))
    step = BatchedStep([trainer.train_step for trainer in batched], compile=True)
    for _ in range(6):
        arguments = eager[0].sample_batches(2)
        expected = [trainer.train_step(*(arg[index] for arg in arguments)) for index, trainer in enumerate(eager)]
        torch.testing.assert_close(torch.stack(step(*arguments)).T.cpu(), torch.tensor(expected), atol=1e-4, rtol=1e-4)
    assert step.stacked_step.is_compiled
    for trainer, expected_trainer in zip(batched, eager, strict=True):
        torch.testing.assert_close(trainer.guard.policy, expected_trainer.guard.policy, atol=1e-4, rtol=0)
