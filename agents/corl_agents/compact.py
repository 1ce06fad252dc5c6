"""A baseline with no RL and no sharing: one small network per task, which clones the best episodes."""

from copy import copy
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from corl_agents.backbones import BehaviorCloning
from corl_agents.budgeting import select_hidden_sizes
from corl_agents.continual import Continual
from corl_agents.mechanisms import FineTuning
from corl_agents.options import STRICT, collect_options, configure_parts, get_option_values
from corl_agents.quantization import Bits
from corl_agents.separate import LONG_SINGLE_TASK_TRAINING, Separate
from corl_agents.training import TrainingConfig
from corl_bench import Memory, Task
from corl_bench.core.agent import Track


@dataclass(frozen=True, config=STRICT)
class CompactCloningConfig:
    """The options of `CompactBC`. Those without a description are `TrainingConfig`'s."""

    max_width: PositiveInt = 256
    """The width of both hidden layers, if the budget allows it."""
    bits: Literal[8, 16] | None = None
    """Bits per stored weight. None is 16 if `max_width` fits at that size, and otherwise 8."""
    max_steps: PositiveInt = 6_000
    """Updates per task, if the task allows that many."""
    best_share: Annotated[float, Field(gt=0, le=1)] = 0.1
    return_margin: NonNegativeFloat | None = None
    batch_size: PositiveInt = 256
    actor_rate: PositiveFloat = 3e-3
    input_noise: NonNegativeFloat = 0.1
    compile: bool | None = None


_SHARED_OPTIONS = ("best_share", "return_margin", "batch_size", "actor_rate", "input_noise", "compile")
_DEFAULT_CONFIGS = {
    "paper": CompactCloningConfig(),
    "long": CompactCloningConfig(**{name: getattr(LONG_SINGLE_TASK_TRAINING, name) for name in _SHARED_OPTIONS}),
}


class CompactBC(Separate):
    """One network per task, cloned from the best episodes, and sized and quantised to fill the budget."""

    version = 1
    role = None

    def __init__(self, *, name: str = "compact-bc", **options: Any) -> None:
        self._standard_name, self._options = name, options
        self._select_config("paper")

    def configure_for_track(self, track: Track) -> Self:
        agent = copy(self)
        agent._select_config(track)
        return agent

    def _select_config(self, track: Track) -> None:
        parts, self.name = configure_parts({"config": _DEFAULT_CONFIGS[track]}, self._options, self._standard_name)
        self.config: CompactCloningConfig = parts["config"]
        options = {name: value for name, value in get_option_values(self.config).items() if name in _SHARED_OPTIONS}
        training = TrainingConfig(hidden=(self.config.max_width,) * 2, fit_budget=True, bfloat16=False, **options)
        self.task_agent = Continual(FineTuning(), backbone=BehaviorCloning(), training=training)

    def get_options(self) -> dict[str, Any]:
        return collect_options(self.config)

    def select_bits(self, task: Task) -> Bits:
        max_sizes = self.task_agent.training.hidden
        return self.config.bits or (16 if select_hidden_sizes(task, max_sizes, 16) == max_sizes else 8)

    def make_standalone_task(self, task: Task, memory: Memory) -> Task:
        return replace(super().make_standalone_task(task, memory), steps=min(task.steps, self.config.max_steps))
