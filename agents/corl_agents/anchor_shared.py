"""One network with a task embedding, held in place by noisy anchors."""

from typing import Any

from corl_agents.backbones import BehaviorCloning
from corl_agents.continual import LONG_TRAINING, Continual
from corl_agents.learned import LearnedTask
from corl_agents.mechanisms import Cloning
from corl_agents.quantization import dequantize_params
from corl_agents.selectors.baselines import select_randomly
from corl_agents.storage import CentroidStorage
from corl_agents.task_inference import InferringPolicy, fit_task_model
from corl_bench import Memory, Policy, Task, UsageError


class AnchorShared(Continual):
    """One cloned network with a task embedding, replaying noisy stored states. It can infer an unlabelled task."""

    def __init__(self, *, name: str = "anchor-shared", **options: Any) -> None:
        parts = {
            "mechanism": Cloning(replay_weight=0.5),
            "selector": select_randomly,
            "backbone": BehaviorCloning(),
            "storage": CentroidStorage(states=100, noise=0.5),
            "training": LONG_TRAINING,
        }
        self._configure(name, parts, options)

    def validate(self, task: Task) -> None:
        """Raise `UsageError` if the spaces are unsupported, or the options rule out inferring an unlabelled task."""
        super().validate(task)
        if not (task.task_labels or (self.training.embedding_size and self.training.shared_normalizer)):
            raise UsageError(f"Without task labels, {self.name} needs embedding_size > 0 and shared_normalizer=true.")

    def _make_extra_memory(self, learned: LearnedTask, previous_memory: Memory) -> Memory:
        if learned.task.task_labels:
            return {}
        return {"task_models": [*previous_memory.get("task_models", []), fit_task_model(learned.transitions)]}

    def policy(self, task: Task, memory: Memory) -> Policy:
        """Return the policy of `task`, or without a task label, one that infers the task in each episode."""
        if task.index is not None or "task_models" not in memory:  # A learning curve's snapshot has no models.
            return super().policy(task, memory)
        return InferringPolicy(
            dequantize_params(memory["policy"]), memory["task_models"], memory["normalizers"][0], task
        )
