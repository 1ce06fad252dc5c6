"""One network per task."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

from corl_agents.budgeting import select_hidden_sizes
from corl_agents.compilation.step import PRELOAD_MODULES
from corl_agents.continual import LONG_TRAINING, Continual
from corl_agents.mechanisms import FineTuning
from corl_agents.quantization import Bits
from corl_bench import Dataset, Memory, Policy, Task, UsageError
from corl_bench.core.agent import Track

LONG_SINGLE_TASK_TRAINING = replace(LONG_TRAINING, embedding_size=0, batch_size=128)


class Separate:
    """One network per task, trained from scratch. It cannot forget, but its memory grows with each task."""

    version: int | None = 1
    role: str | None = "independent"
    preload_modules = PRELOAD_MODULES

    def __init__(self, *, name: str = "separate", **options: Any) -> None:
        long_parts = {"training": LONG_SINGLE_TASK_TRAINING}
        self.task_agent = Continual.from_parts({"mechanism": FineTuning()}, long_parts, name=name, **options)
        self.name = self.task_agent.name
        if self.task_agent.version is None:
            self.version = None

    def configure_for_track(self, track: Track) -> Self:
        """Return a copy whose unspecified options have their defaults for `track`."""
        agent = copy(self)
        agent.task_agent = self.task_agent.configure_for_track(track)
        agent.name = self.name if track == "paper" else agent.task_agent.name
        return agent

    def get_options(self) -> dict[str, Any]:
        """Return the options of the agent that learns each task."""
        return self.task_agent.get_options()

    def validate(self, task: Task) -> None:
        """Raise `UsageError` if the agent does not support `task`, or cannot fit its networks in the budget."""
        self.make_task_agent(task).validate(task)

    def make_task_agent(self, task: Task) -> Continual:
        """Return the agent that learns `task`, whose network is narrowed to fit the budget if `fit_budget` is set.

        Raises:
            UsageError: The spaces are unsupported, or not even a width of 1 fits.
        """
        agent, config = copy(self.task_agent), self.task_agent.training
        if config.fit_budget:
            bits = self.select_bits(task)
            if (hidden := select_hidden_sizes(task, config.hidden, bits, config.embedding_size)) is None:
                limit_bytes = task.budget.get_limit_bytes(task.num_tasks)
                raise UsageError(f"{self.name} cannot fit {task.num_tasks} networks in {limit_bytes:,} bytes.")
            agent.training = replace(config, hidden=hidden, bits=bits)
        return agent

    def select_bits(self, task: Task) -> Bits:
        """Return the bits per stored weight."""
        return self.task_agent.training.bits

    def learn(self, task: Task, data: Dataset, memory: Memory) -> Memory:
        """Train a new network on `data`, and return `memory` with that network under `task.index`."""
        new_memory = self.make_task_agent(task).learn(self.make_standalone_task(task, memory), data, {})
        return {**memory, task.index: new_memory}

    def learn_batch(self, tasks: Sequence[Task], data: Sequence[Dataset], memories: Sequence[Memory]) -> list[Memory]:
        """Return what `learn` returns for each seed."""
        standalone_tasks = list(map(self.make_standalone_task, tasks, memories, strict=True))
        new_memories = self.make_task_agent(tasks[0]).learn_batch(standalone_tasks, data, [{} for _ in tasks])
        return [{**old, tasks[0].index: new} for old, new in zip(memories, new_memories, strict=True)]

    def make_standalone_task(self, task: Task, memory: Memory) -> Task:
        """Return `task` as the first of a sequence. Its snapshots are added to `memory`."""

        def forward_report(step: int, snapshot: Memory | None, metrics: dict[str, float]) -> None:
            task.report(step, {**memory, task.index: snapshot}, **metrics)

        return replace(task, index=0, report_callback=forward_report)

    def policy(self, task: Task, memory: Memory) -> Policy:
        """Return the policy that was trained on `task`, or without a task label, the one that was trained last."""
        return self.task_agent.policy(replace(task, index=0), memory[max(memory) if task.index is None else task.index])
