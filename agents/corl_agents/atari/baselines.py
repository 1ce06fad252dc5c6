"""The baselines for Q-distillation."""

from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.func import grad_and_value

from corl_agents.adam import Adam
from corl_agents.atari.distillation import get_teacher, validate_atari_task
from corl_agents.atari.dueling import GreedyPolicy, compute_q_values, load_network, to_pixels
from corl_agents.compilation.precision import get_matmul_dtype
from corl_agents.compilation.step import CompiledStep, Outputs, should_compile
from corl_agents.networks import Params, clone, polyak
from corl_agents.options import STRICT, collect_options, configure_parts, require_unlimited_budget
from corl_agents.reporting import is_report_due
from corl_bench import Dataset, Memory, Policy, Task
from corl_bench.core.frames import FrameStacks, compress_frames, decompress_frames


class SeparateTeachers:
    """Stores each game's teacher unchanged. It has no options."""

    version = 1
    role = "independent"

    def __init__(self, *, name: str = "separate", **options: Any) -> None:
        self.name = configure_parts({}, options, name)[1]

    def get_options(self) -> dict[str, Any]:
        """Return no options."""
        return {}

    def validate(self, task: Task) -> None:
        """Raise `UsageError` if `task` is not an Atari game."""
        validate_atari_task(task)

    def learn(self, task: Task, data: Dataset, memory: Memory) -> Memory:
        """Return `memory` with the teacher of `data` under `task.index`."""
        return {**memory, task.index: get_teacher(data)[0]}

    def policy(self, task: Task, memory: Memory) -> Policy:
        """Return the greedy policy of the teacher of `task`, or without a task label, of the last one."""
        return GreedyPolicy(memory[max(memory) if task.index is None else task.index], task.device)


@dataclass(frozen=True, config=STRICT)
class OfflineDQNConfig:
    """The options of `OfflineDQN`."""

    batch_size: PositiveInt = 12
    """Transitions per game."""
    rate: PositiveFloat = 6.25e-5
    discount: Annotated[float, Field(ge=0, le=1)] = 0.99
    target_every: PositiveInt = 1_000
    compile: bool | None = None


class OfflineDQN:
    """DQN on the datasets of all games so far, initialised from the first teacher. It needs the unlimited budget."""

    version = 1

    def __init__(self, *, name: str = "offline-dqn", **options: Any) -> None:
        parts, self.name = configure_parts({"config": OfflineDQNConfig()}, options, name)
        self.config = parts["config"]

    def get_options(self) -> dict[str, Any]:
        """Return the options that identify this agent's row."""
        return collect_options(self.config)

    def validate(self, task: Task) -> None:
        """Raise `UsageError` if `task` is not an Atari game or its budget is limited."""
        validate_atari_task(task)
        require_unlimited_budget(self.name, task)

    def learn(self, task: Task, data: Dataset, memory: Memory) -> Memory:
        """Train on `data` and the stored datasets, and return the network with all the datasets."""
        stored_datasets = memory.get("datasets", [])
        if memory:
            network = self._train(task, memory["network"], [*map(_decompress_dataset, stored_datasets), data])
        else:
            network = load_network(get_teacher(data)[0])
        return {"network": network, "datasets": [*stored_datasets, _compress_dataset(data)]}

    def _train(self, task: Task, weights: Memory, datasets: list[Dataset]) -> Params:
        config, rng, dtype = self.config, np.random.default_rng(task.seed), get_matmul_dtype(task.device)
        params = load_network(weights, task.device)
        target, optimizer = clone(params), Adam(params, config.rate, epsilon=1.5e-4)

        def update(pixels: Tensor, next_pixels: Tensor, actions: Tensor, rewards: Tensor, done: Tensor) -> Outputs:
            td_target = rewards.sign() + config.discount * ~done * compute_q_values(target, next_pixels).amax(1)

            def compute_loss(params: Params) -> Tensor:
                action_values = compute_q_values(params, pixels).gather(1, actions[:, None])[:, 0]
                return torch.nn.functional.huber_loss(action_values, td_target)

            grads, loss = grad_and_value(compute_loss)(params)
            optimizer.step(grads)
            return (loss,)

        train_step = CompiledStep(update, compile=should_compile(config.compile, task.steps), traceable=True)
        for step in range(1, task.steps + 1):
            batches = [data.sample(config.batch_size, rng) for data in datasets]
            states, actions, rewards, next_states, terminations, _ = map(np.concatenate, zip(*batches, strict=True))
            columns = (torch.tensor(column, device=task.device) for column in (actions, rewards, terminations))
            (loss,) = train_step(*(to_pixels(stacks, task.device, dtype) for stacks in (states, next_states)), *columns)
            if step % config.target_every == 0:
                polyak(target, params, 1.0)
            if is_report_due(step, task.steps):
                task.report(step, {"network": params}, loss=loss)
        return params

    def policy(self, task: Task, memory: Memory) -> Policy:
        """Return the greedy policy of the network that all games share."""
        return GreedyPolicy(memory["network"], task.device)


_UNCOMPRESSED_COLUMNS = ("actions", "rewards", "terminations", "truncations")


def _compress_dataset(data: Dataset) -> Memory:
    states: Any = data.observations
    columns = {name: getattr(data, name) for name in _UNCOMPRESSED_COLUMNS}
    indices = {"newest": states.newest_indices, "history": states.history_lengths}
    return {"frames": compress_frames(states.frames), **indices, **columns}


def _decompress_dataset(stored: Memory) -> Dataset:
    frames, newest, history = decompress_frames(stored["frames"]), stored["newest"], stored["history"]
    states: dict[str, Any] = {
        "observations": FrameStacks(frames, newest, history),
        "next_observations": FrameStacks(frames, newest + 1, history + 1),
    }
    return Dataset(**states, **{name: stored[name] for name in _UNCOMPRESSED_COLUMNS})
