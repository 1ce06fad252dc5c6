"""Q-distillation in corl_bench and in a plain PyTorch loop. workloads.py defines a workload.

Both learn the second game of a pair, and are timed from the decoding of the stored states to the last update.
"""

import copy
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np
import torch
from torch import nn
from workloads import make_learn_workload, make_workload

import corl_agents
from corl_agents.atari import state_buffer
from corl_agents.atari.codecs import CODECS
from corl_agents.atari.dueling import load_network, predict_q_values
from corl_agents.atari.student import DistillationConfig, select_game_head
from corl_bench import Budget, Task, make_sequence
from corl_bench.core.memory import dumps, loads


@dataclass(frozen=True)
class WorkloadConfig:
    """The pair of games and the size of a timed round."""

    sequence_name: str = "pong-upndown"
    batch_size: int = DistillationConfig().batch_size
    fraction: float = 1 / 150
    """A round trains on this fraction of a standard run's samples, and decodes and labels as much of its states."""

    @property
    def update_count(self):
        sample_count = make_sequence(self.sequence_name).steps * DistillationConfig().batch_size
        return round(self.fraction * sample_count / self.batch_size)

    def __str__(self):
        return f"{self.sequence_name}, {self.batch_size} states per game"


def prepare_second_task(config):
    """Return the agent, its memory of the first game, and the second game's task and data."""
    pair = make_sequence(config.sequence_name)
    first_data, second_data = (spec.load_dataset() for spec in pair)
    env = pair[0].make_env()
    agent = corl_agents.make("q-distill", batch_size=config.batch_size, start="student", compile=True)
    task = Task(0, 2, env.observation_space, env.action_space, config.update_count, 0, pair.budget("1MiB"))
    memory, rows = agent.learn(task, first_data, {}), np.arange(int(config.fraction * len(first_data)))
    memory["buffers"][0] |= state_buffer.pack_states(
        first_data.observations, rows, CODECS["zstd"].make_encoder(first_data.observations.frames, task)
    )
    return agent, loads(dumps(memory)), replace(task, index=1, budget=Budget(0, 0)), second_data


def decode_stored_states(memory):
    """Return the first game's frame stacks in `memory`."""
    return state_buffer.unpack_states(memory["buffers"][0], CODECS["zstd"])


def make_corl_bench_workload(config):
    """Return q-distill's updates. Tracing has a constant cost and is excluded; decoding and labelling are timed."""
    agent, memory, task, data = prepare_second_task(config)
    previous_network = load_network(select_game_head(0, memory["student"]))
    label_states = make_workload(lambda: predict_q_values(previous_network, decode_stored_states(memory)))
    train = make_learn_workload(agent, task, data, memory)
    return lambda update_count: label_states(1) + train(update_count)


class DuelingNetwork(nn.Module):
    """The teachers' architecture as a PyTorch module."""

    def __init__(self, action_count):
        super().__init__()
        self.conv0, self.conv1, self.conv2 = nn.Conv2d(4, 16, 8, 4), nn.Conv2d(16, 32, 4, 2), nn.Conv2d(32, 32, 3)
        self.hidden, self.norm, self.head = nn.Linear(1568, 256), nn.LayerNorm(256), nn.Linear(256, 1 + action_count)

    def forward(self, stacks):
        x = torch.from_numpy(stacks).float() / 255
        x = self.conv2(self.conv1(self.conv0(x).relu()).relu()).relu()
        outputs = self.head(self.norm(self.hidden(x.movedim(1, 3).flatten(1))).relu())
        return outputs[:, :1] + outputs[:, 1:] - outputs[:, 1:].mean(1, keepdim=True)


def make_pytorch_workload(config):
    """Return float32 updates with `torch.optim.Adam`. As in the paper, the previous network labels each batch."""
    _, memory, task, data = prepare_second_task(config)
    defaults, rng, replay_count = DistillationConfig(), np.random.default_rng(0), round(config.batch_size * 2 / 3)
    previous_network, weights = DuelingNetwork(task.action_space.n), select_game_head(0, memory["student"])
    previous_network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})

    def train(update_count):
        start_time = perf_counter()
        stored_states, student = decode_stored_states(memory), copy.deepcopy(previous_network)
        optimizer = torch.optim.Adam(student.parameters(), defaults.rate)
        for _ in range(update_count):
            replayed = stored_states[rng.integers(len(stored_states), size=replay_count)]
            rows = rng.integers(len(data), size=2 * config.batch_size - replay_count)
            with torch.no_grad():
                labels = torch.cat([previous_network(replayed), torch.tensor(data.teacher_q[rows])])
                target_probabilities = (labels / defaults.temperature).softmax(1)
            q = student(np.concatenate([replayed, data.observations[rows]]))
            log_probabilities = (q / defaults.temperature).log_softmax(1)
            loss = nn.functional.kl_div(log_probabilities, target_probabilities, reduction="batchmean")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return perf_counter() - start_time

    return train
