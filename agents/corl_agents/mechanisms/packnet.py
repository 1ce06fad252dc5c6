"""PackNet (Mallya and Lazebnik, 2018): each task prunes the shared layers, and freezes the remaining weights."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from corl_agents.guards import Guard, Replay, Start
from corl_agents.networks import clone
from corl_agents.options import STRICT
from corl_agents.policies import get_task_keys, select_head
from corl_bench import Memory, UsageError

_NO_OWNER = 255


@dataclass(frozen=True, config=STRICT)
class PackNet:
    """Assigns each shared weight to one task. Its memory holds the index of each weight's owner, as a byte."""

    prune_share: Annotated[float, Field(ge=0, lt=1)] | None = 0.9
    """The fraction of a task's trainable weights that is pruned, except in the last. None gives all tasks as many."""
    prune_at: Annotated[float, Field(gt=0, lt=1)] = 0.7
    """The fraction of the steps before pruning. The other steps retrain the remaining weights."""

    def start(self, start: Start) -> Guard:
        if start.task.num_tasks > _NO_OWNER:
            raise UsageError(f"PackNet supports at most {_NO_OWNER} tasks, not {start.task.num_tasks}.")
        return _PackNetGuard(start, self)

    def restrict(self, policy: Memory, owners: Memory, task_index: int) -> Memory:
        """Return `policy` as it was at the end of task `task_index`: the weights that later tasks own are zero."""
        return {**policy, **{name: np.where(owners[name] <= task_index, policy[name], 0) for name in owners}}


class _PackNetGuard(Guard):
    traceable = True

    def __init__(self, start: Start, config: PackNet) -> None:
        super().__init__(start.policy)
        self.config, self.index = config, start.task.index
        self.must_prune = self.index < start.task.num_tasks - 1
        even_share = 1 - 1 / (start.task.num_tasks - self.index)
        self.prune_share = even_share if config.prune_share is None else config.prune_share
        task_keys = get_task_keys(self.policy)
        self.frozen = clone({name: value for name, value in select_head(self.policy).items() if name not in task_keys})
        # Biases are not partitioned, so only the first task trains them.
        self.trainable = {
            name: torch.full_like(value, self.index == 0, dtype=torch.bool) for name, value in self.frozen.items()
        }
        for name in self.frozen:
            if "weight" in name:
                owners = torch.tensor(start.memory[name] if start.memory else _NO_OWNER, dtype=torch.uint8)
                owners = owners.to(start.task.device).expand_as(self.frozen[name])
                self.trainable[name].copy_(owners == _NO_OWNER)
                self.memory[name] = owners.masked_fill(owners == _NO_OWNER, self.index)

    def before_round(self, progress: float) -> None:
        if not self.must_prune or progress < self.config.prune_at:
            return
        self.must_prune = False
        for name, owners in self.memory.items():
            trainable = self.trainable[name]
            magnitudes = self.policy[name].abs().masked_fill(~trainable, torch.inf).flatten()
            pruned = magnitudes.argsort(stable=True)[: int(self.prune_share * int(trainable.sum()))]
            for tensor, value in (trainable, 0), (owners, _NO_OWNER), (self.frozen[name], 0), (self.policy[name], 0):
                tensor.view(-1)[pruned] = value

    def after_step(self, observations: Tensor, actions: Tensor, replay: Replay) -> None:
        # The values are restored, since Adam's momentum would change a weight even with a masked gradient.
        for name, frozen in self.frozen.items():
            self.policy[name].copy_(torch.where(self.trainable[name], self.policy[name], frozen))

    def finish(self, observations: Tensor) -> None:
        self.before_round(1.0)  # A task of very few steps has not pruned yet.
