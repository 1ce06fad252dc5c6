"""Trainers, torch.nn oracles and datasets for the tests of corl_agents."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import corl_agents
from corl_agents.backbones import TD3BC
from corl_agents.guards import Start
from corl_agents.policies import export_policy, initialize_policy
from corl_agents.replay import ReplayData
from corl_agents.training import Trainer, TrainingConfig
from corl_bench import ReplayBuffer
from corl_bench.core.memory import dumps, loads
from support import make_random_dataset, make_task

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def make_trainer(mechanism, index=0, device="cpu", steps=10):
    """Return a trainer for task `index` of three, with five stored rows per earlier task."""
    task, rng = make_task(index=index, device=device, steps=steps), torch.Generator(device).manual_seed(0)
    stored_policy, buffer = None, ReplayBuffer(10**6)
    for old_index in range(index):
        policy = initialize_policy(stored_policy, make_task(index=old_index), (16, 16), rng)
        stored_policy = loads(dumps(export_policy(policy, old_index)))
        stored_policy["head_bias"][old_index] += old_index
        options = {"generator": rng, "device": device}
        buffer.add(old_index, {"observations": torch.randn(5, 3, **options), "actions": torch.rand(5, 2, **options)})
    guard = mechanism.start(Start(task, initialize_policy(stored_policy, task, (16, 16), rng), 3e-3, {}))
    config = TrainingConfig(hidden=(16, 16), batch_size=32)
    return Trainer(config, TD3BC(), guard, task, make_random_dataset(), ReplayData(buffer.tasks), rng)


def make_linear_layer(weight, bias):
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.load_state_dict({"weight": weight, "bias": bias[0]})
    return layer


def make_torch_module(params, member=0):
    """Return one member of an `init_mlp` ensemble with two hidden layers, as a torch.nn module."""
    hidden = [make_linear_layer(params[f"weight{i}"][member].T, params[f"bias{i}"][member]) for i in range(2)]
    head = make_linear_layer(params["head_weight"][member], params["head_bias"][member])
    return nn.Sequential(hidden[0], nn.ReLU(), hidden[1], nn.ReLU(), head)


def make_imitation_dataset(seed):
    """Return one-step episodes whose actions are a function of the state. The function depends on `seed`."""
    data = make_random_dataset(1000, length=1, seed=seed)
    actions = np.tanh(data.observations @ np.random.default_rng(seed).standard_normal((3, 2), dtype=np.float32))
    return replace(data, actions=actions)


def compute_errors_after_two_tasks(name, **options):
    """Return the agent's mean squared action error on each of two imitation tasks, after it learns both."""
    agent, memory = corl_agents.make(name, hidden=[32, 32], batch_size=64, alpha=0, **options), {}
    datasets = [make_imitation_dataset(seed) for seed in (1, 2)]
    for index, data in enumerate(datasets):
        memory = loads(dumps(agent.learn(make_task(index=index, steps=300), data, memory)))
    return [
        np.square(agent.policy(make_task(index=index), memory)(data.observations) - data.actions).mean()
        for index, data in enumerate(datasets)
    ]
