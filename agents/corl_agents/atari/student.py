"""Trains a student network to match the action distributions of given Q-values."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.func import grad_and_value

from corl_agents.adam import Adam, compute_cosine_decay
from corl_agents.atari import dueling
from corl_agents.atari.dueling import HEAD_KEYS, load_network, predict_q_values, to_pixels
from corl_agents.atari.motion import FrameBasis, MotionBasis
from corl_agents.compilation.precision import get_matmul_dtype
from corl_agents.compilation.step import CompiledStep, should_compile
from corl_agents.networks import Params
from corl_agents.options import STRICT
from corl_agents.reporting import is_report_due
from corl_bench import Memory, Task
from corl_bench.utils.arrays import Array

_TRIAL_STEP_DIVISOR = 20
"""The trial of one initialisation takes a twentieth of the task's steps."""
_VALIDATION_FRACTION, _VALIDATION_STATE_COUNT = 0.1, 2_000
_EPSILON = 1e-6

LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mse": lambda log_p, target: (log_p.exp() - target).square(),
    "kl": lambda log_p, target: torch.xlogy(target, target) - target * log_p,
    "bce": lambda log_p, target: -target * log_p - (1 - target) * torch.log(1 + _EPSILON - log_p.exp()),
}
"""Elementwise losses between the student's log-probabilities and the target probabilities."""


@dataclass(frozen=True, config=STRICT)
class DistillationConfig:
    """The options of the student's training."""

    loss: Literal["mse", "kl", "bce"] = "kl"
    targets: Literal["softmax", "argmax"] = "softmax"
    temperature: PositiveFloat = 0.05
    """Divides the Q-values of both teacher and student before the softmax."""
    heads: Literal["shared", "per-game"] = "shared"
    batch_size: PositiveInt = 12
    """States per game, on average."""
    rate: PositiveFloat = 6.25e-4
    """The initial learning rate."""
    rate_decay: bool = True
    """Whether the learning rate has a cosine decay to zero. Otherwise it is constant."""
    sampling: Literal["regret", "uniform"] = "regret"
    """The distribution of a game's states in a batch. See `compute_sampling_cdf` for "regret"."""
    uneven_batch: bool = True
    """Whether batches follow `Initialization.batch_proportions`. Otherwise each game has `batch_size` states."""
    frame_differences: bool = True
    """Whether the first layer is trained in the frame-difference basis of `MotionBasis`."""
    bfloat16: bool = True
    """Whether the large matrix products use bfloat16 on a device that supports it."""
    compile: bool | None = None


class DistillationData(NamedTuple):
    """The states of one game, and the teacher's Q-values for them."""

    states: Any
    q_values: Array
    value_scale: float
    """The mean magnitude of the teacher's state values, which makes regrets comparable between games."""


class Initialization(NamedTuple):
    """Initial weights of the student, and the batch composition to train them with."""

    weights: Memory
    batch_proportions: Sequence[int]
    """The relative number of rows per game."""


def select_game_head(game_index: int, student: Memory) -> Memory:
    """Return the single-head network for a game. `student` has either one shared head or one per game."""
    return {**student, **{name: student[name][min(game_index, len(student[name]) - 1)] for name in HEAD_KEYS}}


def compute_sampling_cdf(q_values: Array) -> Array:
    """Return the CDF for sampling states in proportion to the expected regret of a random action.

    After VIPER (Bastani, Pu and Solar-Lezama, 2018). In most states, all actions have similar values.
    """
    totals: Array = np.cumsum(q_values.max(1) - q_values.mean(1) + _EPSILON, dtype=np.float64)
    return np.asarray(totals / totals[-1])


class DistillationTrainer:
    """Distils the Q-values of all `games` into a student whose tensors have the shapes of `weights`."""

    def __init__(
        self, config: DistillationConfig, task: Task, games: Sequence[DistillationData], weights: Memory
    ) -> None:
        self.config, self.task, self.games = config, task, games
        self.dtype = get_matmul_dtype(task.device) if config.bfloat16 else torch.float32
        self.basis = MotionBasis(task.device) if config.frame_differences else FrameBasis()
        self.params = self.basis.from_network(load_network(weights, task.device))
        self.optimizer = Adam(self.params, config.rate)
        self.targets = [self._compute_target_probabilities(game.q_values) for game in games]
        self.train_step = CompiledStep(self._update, compile=should_compile(config.compile, task.steps), traceable=True)
        self.rng, self.completed_steps = np.random.default_rng(task.seed), 0

    def train(self, candidates: Sequence[Initialization]) -> Params:
        """Run `task.steps` steps, and return the weights. Of several `candidates`, a short trial selects the best."""
        trials = list(map(self._run_trial, candidates)) if len(candidates) > 1 else [(0.0, candidates[0])]
        self._train_from(min(trials, key=lambda trial: trial[0])[1], self.task.steps - self.completed_steps)
        return self._export_weights()

    def _export_weights(self) -> Params:
        return load_network(self.basis.to_network(self.params), self.task.device)

    def _run_trial(self, candidate: Initialization) -> tuple[float, Initialization]:
        """Return the relative regret on validation states, summed over games, and `candidate` with trained weights."""
        self._train_from(candidate, self.task.steps // _TRIAL_STEP_DIVISOR, _VALIDATION_FRACTION)
        weights, regret = self._export_weights(), 0.0
        for game_index, (states, q_values, value_scale) in enumerate(self.games):
            first_row = (1 - _VALIDATION_FRACTION) * len(q_values)
            rows = np.unique(np.linspace(first_row, len(q_values) - 1, _VALIDATION_STATE_COUNT, dtype=int))
            actions = predict_q_values(select_game_head(game_index, weights), states[rows]).argmax(1)
            regret += float((q_values[rows].max(1) - q_values[rows, actions]).mean()) / (value_scale + _EPSILON)
        return regret, candidate._replace(weights=weights)

    def _train_from(self, initialization: Initialization, step_count: int, validation_fraction: float = 0.0) -> None:
        config, task, (weights, proportions) = self.config, self.task, initialization
        for tensor in self.optimizer.state_dict().values():
            tensor.zero_()  # In place, so that one compiled step serves every initialisation.
        for name, tensor in self.basis.from_network(load_network(weights, task.device)).items():
            self.params[name].copy_(tensor)
        proportions = proportions if config.uneven_batch else [1] * len(self.games)
        boundaries = np.cumsum([0, *proportions]) / sum(proportions) * config.batch_size * len(self.games)
        sizes = np.diff(boundaries.round().astype(int)).clip(min=1)
        head_indices = torch.tensor(np.repeat(np.arange(len(sizes)), sizes), device=task.device)
        head_indices = head_indices.clamp(max=len(self.params["head.bias"]) - 1)
        cdfs = [self._compute_cdf(q[: max(int((1 - validation_fraction) * len(q)), 1)]) for _, q, _ in self.games]
        for step in range(step_count):
            rate_multiplier = compute_cosine_decay(step, step_count) if config.rate_decay else 1.0
            self.optimizer.learning_rate.fill_(config.rate * rate_multiplier)
            samples = [cdf.searchsorted(self.rng.random(size)) for cdf, size in zip(cdfs, sizes, strict=True)]
            stacks = np.concatenate([game.states[rows] for game, rows in zip(self.games, samples, strict=True)])
            targets = torch.cat([target[rows] for target, rows in zip(self.targets, samples, strict=True)])
            (loss,) = self.train_step(to_pixels(stacks, task.device, self.dtype), targets, head_indices)
            self.completed_steps += 1
            if is_report_due(self.completed_steps, task.steps):
                task.report(self.completed_steps, {"student": self._export_weights()}, loss=loss)

    def _compute_cdf(self, q_values: Array) -> Array:
        if self.config.sampling == "regret":
            return compute_sampling_cdf(q_values)
        return np.arange(1, len(q_values) + 1) / len(q_values)

    def _compute_target_probabilities(self, q_values: Array) -> Tensor:
        logits = torch.tensor(q_values, device=self.task.device) / self.config.temperature
        if self.config.targets == "softmax":
            return logits.softmax(1)
        return torch.nn.functional.one_hot(logits.argmax(1), q_values.shape[1]).float()

    def _update(self, pixels: Tensor, targets: Tensor, head_indices: Tensor) -> tuple[Tensor]:
        def compute_loss(params: Params) -> Tensor:
            hidden = dueling.compute_hidden_layer(self.basis.to_network(params), pixels)
            heads = enumerate(zip(*(params[name] for name in HEAD_KEYS), strict=True))
            q = torch.stack([(head_indices == i)[:, None] * dueling.apply_head(hidden, *head) for i, head in heads])
            return LOSSES[self.config.loss]((q.sum(0) / self.config.temperature).log_softmax(1), targets).sum(1).mean()

        grads, loss = grad_and_value(compute_loss)(self.params)
        self.optimizer.step(grads)
        return (loss,)
