"""Every reference agent learns on a CUDA device, and on the CPU as a check of the tests themselves.

test_compilation.py compares the compiled and eager steps on CUDA.
"""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from golden.atari_data import ACTION_COUNT, make_atari_dataset
from support import FAST_RUN_OPTIONS, make_random_dataset, make_small_sequence, make_task
from support.agents import needs_cuda
from support.atari import make_atari_sequence

import corl_agents
from corl_agents.registry import SELECTORS
from corl_bench import Task, run
from corl_bench.core.budget import UNLIMITED
from corl_bench.core.memory import dumps, loads

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


_OTHER_AGENTS = ["anchor", "er", "random+gem", "random+agem", "ewc", "si", "packnet", "transition-replay", "multitask"]


@on_each_device
@pytest.mark.parametrize("name", [*(f"{selector}+dbc" for selector in SELECTORS), *_OTHER_AGENTS, "separate"])
def test_mujoco_agent_on_each_of_two_tasks_learns_the_logged_actions(name, device):
    options = {"hidden": [32], "batch_size": 32, "actor_rate": 0.01, "alpha": 0.0}
    if name == "packnet":
        options["prune_share"] = 0.5
    if name == "anchor" or name.endswith("+dbc"):
        options["replay_weight"] = 0.1  # Replay slows the second task, and it has only 100 steps.
    agent, memory = corl_agents.make(name, **options), {}
    for index in range(2):
        task = make_task(index=index, num_tasks=2, steps=100, budget=UNLIMITED, device=device)
        data = make_random_dataset(seed=index)
        data = replace(data, actions=np.tanh(data.observations[:, index : index + 2]))
        memory = loads(dumps(agent.learn(task, data, memory)))
        actions = np.asarray(agent.policy(task, memory)(data.observations))
        assert np.square(actions - data.actions).mean() < 0.3 * data.actions.var()


@on_each_device
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("q-distill", {"start": "student"}),
        ("q-distill", {"start": "student", "codec": "autoencoder"}),
        ("offline-dqn", {"rate": 1e-3}),
    ],
)
def test_atari_agent_on_a_second_game_learns_its_best_action(name, options, device):
    spaces = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8), gymnasium.spaces.Discrete(ACTION_COUNT)
    first, second = (Task(index, 2, *spaces, 20, index, UNLIMITED, device) for index in range(2))
    agent, data = corl_agents.make(name, batch_size=6, **options), make_atari_dataset(1)
    memory = loads(dumps(agent.learn(first, make_atari_dataset(0), {})))

    # The best action is the one that the incoming network takes least often.
    best_action = np.bincount(agent.policy(first, memory)(data.observations[:]), minlength=ACTION_COUNT).argmin()
    q_values = np.float32(np.arange(ACTION_COUNT) == best_action)
    data = replace(data, rewards=2 * q_values[data.actions] - 1, teacher_q=np.tile(q_values, (len(data), 1)))
    memory = loads(dumps(agent.learn(second, data, memory)))
    assert (agent.policy(second, memory)(data.observations[:]) == best_action).mean() > 0.75


def compute_memory_hashes(agent, sequence, **settings):
    result = run(agent, sequence, device="cuda", budget="unlimited", **FAST_RUN_OPTIONS, **settings)
    return [stage.memory_sha256 for stage in result.stages]


@needs_cuda
def test_atari_run_on_cuda_depends_on_its_seed(tmp_path):
    agent, sequence = corl_agents.make("q-distill"), make_atari_sequence(tmp_path, rows=200)
    first, second = (compute_memory_hashes(agent, sequence, isolate=False, seed=seed) for seed in range(2))
    assert first[-1] != second[-1]


@needs_cuda
def test_compiled_run_in_workers_with_one_seed_repeats_exactly():
    agent, sequence = corl_agents.make("oer", compile=True), make_small_sequence(tasks=2)
    first, repeated, other_seed = (compute_memory_hashes(agent, sequence, seed=seed) for seed in (0, 0, 1))
    assert first == repeated != other_seed
