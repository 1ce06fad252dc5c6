"""The training loop of the MuJoCo agents."""

import functools
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.func import grad

from corl_agents.adam import Adam, compute_cosine_decay
from corl_agents.backbones import Backbone
from corl_agents.compilation.seed_batching import make_training_round
from corl_agents.compilation.step import is_traceable, should_compile
from corl_agents.dynamics import DynamicsEnsemble, fit_ensembles
from corl_agents.guards import Guard
from corl_agents.learned import LearnedTask
from corl_agents.networks import Params
from corl_agents.options import STRICT
from corl_agents.policies import act, get_space_sizes, select_head
from corl_agents.quantization import Bits
from corl_agents.replay import ReplayData, ReplaySampler, TransitionSampler
from corl_agents.reporting import is_report_due
from corl_agents.transitions import TransitionTensors, filter_top_episodes, sample_rows, unpack_transitions
from corl_bench import Dataset, Memory, Task

_DYNAMICS_STEP_DIVISOR = 6
"""The dynamics model gets at most a sixth of the task's steps: 5,000 in a standard run."""


@dataclass(frozen=True, config=STRICT)
class TrainingConfig:
    """The options of the training loop."""

    hidden: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (128, 128)
    """The hidden layer widths of every network."""
    batch_size: PositiveInt = 256
    replay_batch_size: PositiveInt | None = None
    """State-action pairs per round, over all old tasks. None is `batch_size`."""
    actor_rate: PositiveFloat = 3e-3
    stable: bool = False
    """The actor oversamples the top episodes, with cosine learning-rate decay. `TD3BC` has the same option."""
    best_share: Annotated[float, Field(gt=0, le=1)] = 0.4
    """With `stable` or the cloning backbone: the fraction of the rows that counts as the top episodes."""
    return_margin: NonNegativeFloat | None = None
    """If set, a top episode's return is also within this fraction of the best return."""
    input_noise: NonNegativeFloat = 0.1
    """With the cloning backbone: the standard deviation of the noise on the standardised observations."""
    embedding_size: NonNegativeInt = 0
    """The length of each task's embedding at the input of one shared network. 0 gives each task a head instead."""
    shared_normalizer: bool = False
    """Whether every task standardises observations as the first one does."""
    equal_task_weights: bool = False
    """Whether a replay weight of 1 weighs each old task like the current one. Otherwise it is divided by the tasks."""
    bits: Bits = 32
    """Bits per stored weight. Below 32, the buffer and the mechanism's state have 16 bits per number."""
    fit_budget: bool = False
    """Whether the buffers of all tasks, or `Separate`'s networks, shrink by equal amounts to fit the budget."""
    compile: bool | None = None
    """None compiles runs of 1,000 steps or more."""
    bfloat16: bool = True
    """Compiled updates multiply matrices in bfloat16 if the device supports it. All else stays float32."""


class Trainer:
    """Trains `guard.trained` on one task with the backbone's losses and the guard's hooks.

    A round is two critic updates and one actor update, and counts two steps.

    Args:
        config: The training options.
        backbone: Creates a learner for the task, and one per transition sampler in `replay_data`.
        guard: Holds the policy, which is updated in place.
        task: The task to learn.
        data: The task's dataset.
        replay_data: The old tasks' data.
        rng: The generator for initial weights, batches and noise.
        normalizer: The observations' `mean` and `std`. None computes them from `data`.
    """

    steps_per_round = 2

    def __init__(
        self,
        config: TrainingConfig,
        backbone: Backbone,
        guard: Guard,
        task: Task,
        data: Dataset,
        replay_data: ReplayData,
        rng: torch.Generator,
        normalizer: Memory | None = None,
    ) -> None:
        self.config, self.guard, self.task, self.rng = config, guard, task, rng
        self.replay_data = replay_data
        self.data = filter_top_episodes(data, config.best_share, config.return_margin) if self.is_stable else data
        self.tensors = TransitionTensors(task, self.data, normalizer)
        self.replay_sampler = ReplaySampler(replay_data.pairs, task, equal_task_weights=config.equal_task_weights)
        unfiltered_rows = self.tensors.pack_dataset(data) if config.stable else None
        current_sampler = TransitionSampler(self.tensors.rows, config.batch_size, unfiltered_rows=unfiltered_rows)
        self.samplers = [current_sampler, *replay_data.transition_samplers]
        actors = (select_head(guard.trained, sampler.old_task_index) for sampler in self.samplers)
        self.learners = [backbone.start(actor, (*get_space_sizes(task), *config.hidden), rng) for actor in actors]
        self.optimizer = Adam(guard.trained, config.actor_rate)

    @property
    def is_stable(self) -> bool:
        """Whether the actor prefers the top episodes, and its learning rate decays."""
        return self.config.stable

    def train_step(self, replay_rows: Tensor, *rows_and_noise: Tensor) -> tuple[Tensor, Tensor]:
        """Run one round on the output of `sample_batches`. Return the current task's last critic and actor losses."""
        replay, batches, critic_losses = self.replay_sampler.unpack_batch(replay_rows), [], []
        count = self.steps_per_round
        for learner, rows, noise in zip(self.learners, rows_and_noise[::2], rows_and_noise[1::2], strict=True):
            for batch_rows, batch_noise in zip(rows.chunk(count), noise.chunk(count), strict=True):
                batch = unpack_transitions(batch_rows, self.tensors.column_sizes)
                critic_loss = learner.update_critic(batch, batch_noise)
            batches.append(batch)
            critic_losses.append(critic_loss)

        def compute_loss(trained: Params) -> tuple[Tensor | float, tuple[Tensor, Tensor]]:
            total_loss, losses_and_actions = self.guard.penalty(trained, replay), []
            for sampler, learner, batch in zip(self.samplers, self.learners, batches, strict=True):
                actions = act(select_head(trained, sampler.old_task_index), batch.observations)
                losses_and_actions.append((learner.actor_loss(actions, batch), actions))
                total_loss = total_loss + sampler.loss_weight * losses_and_actions[-1][0]
            return total_loss, losses_and_actions[0]

        grads, (actor_loss, actions) = grad(compute_loss, has_aux=True)(self.guard.trained)
        self.optimizer.step(self.guard.adjust(grads, replay))
        self.guard.after_step(batches[0].observations, actions, replay)
        for sampler, learner in zip(self.samplers, self.learners, strict=True):
            learner.end_round(select_head(self.guard.trained, sampler.old_task_index))
        return critic_losses[0], actor_loss

    def sample_batches(self, *block_shape: int) -> list[Tensor]:
        """Return the arguments of `train_step`: the replay rows, then the rows and the noise of each sampler.

        Sampling is outside the step, so that compiled and eager runs get the same batches. Each argument has the
        leading axes `block_shape`.
        """
        batch_size = self.config.replay_batch_size or self.config.batch_size
        arguments = [self.replay_sampler.sample_batch(batch_size, self.rng, block_shape)]
        for sampler in self.samplers:
            rows = sampler.sample_batches(self.rng, block_shape)
            arguments += [rows, self._sample_noise(*rows.shape[:-1], self.tensors.column_sizes[1])]
        return arguments

    def _sample_noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.rng, device=self.rng.device)

    def train(self, make_snapshot: Callable[[], Memory]) -> LearnedTask:
        """Run `task.steps` steps, and return the selector's input. Each report carries `make_snapshot()`."""
        return train_seeds([self], [make_snapshot])[0]


class CloningTrainer(Trainer):
    """The trainer of `BehaviorCloning`. A round is one actor update, on top episodes with noisy observations."""

    steps_per_round = 1
    is_stable = True

    def sample_batches(self, *block_shape: int) -> list[Tensor]:
        config, rng, arguments, observation_size = self.config, self.rng, [], self.tensors.column_sizes[0]
        for sampler in self.samplers:
            noise = self._sample_noise(*block_shape, sampler.batch_size, observation_size)
            rows = sample_rows(sampler.rows, sampler.batch_size, rng, block_shape)
            rows[..., :observation_size].add_(noise, alpha=config.input_noise)
            arguments += [rows, noise]
        batch_size = config.replay_batch_size or config.batch_size
        if not self.replay_data.pairs:
            shape = *block_shape, batch_size, sum(self.replay_sampler.column_sizes)
            return [torch.zeros(shape, device=rng.device), *arguments]
        replay_rows = self.replay_sampler.sample_batch(batch_size, rng, block_shape)
        if not self.replay_data.is_augmented:
            noise = self._sample_noise(*block_shape, batch_size, observation_size)
            replay_rows[..., :observation_size].add_(noise, alpha=config.input_noise)
        return [replay_rows, *arguments]


def train_seeds(trainers: Sequence[Trainer], snapshot_factories: Sequence[Callable[[], Memory]]) -> list[LearnedTask]:
    """Do what `Trainer.train` does for `trainers` that differ only in their seed: as one graph, if that compiles."""
    first = trainers[0]
    config, steps_per_round = first.config, first.steps_per_round
    traceable = all(map(is_traceable, (*first.learners, first.guard)))
    compile = should_compile(config.compile, first.task.steps)
    if len(trainers) > 1 and not (compile and traceable):
        return [trainer.train(factory) for trainer, factory in zip(trainers, snapshot_factories, strict=True)]
    learning_rate, round_count = first.optimizer.learning_rate, first.task.steps // steps_per_round
    if first.is_stable:
        for trainer in trainers:
            for optimizer in (trainer.optimizer, *trainer.guard.optimizers):
                optimizer.learning_rate = learning_rate
    steps, samplers = [trainer.train_step for trainer in trainers], [trainer.sample_batches for trainer in trainers]
    run_round = make_training_round(steps, samplers, compile=compile, traceable=traceable, bfloat16=config.bfloat16)
    for round_index in range(round_count):
        if first.is_stable:
            learning_rate.fill_(config.actor_rate * compute_cosine_decay(round_index, round_count))
        for trainer in trainers:
            trainer.guard.before_round(round_index / round_count)
        critic_losses, actor_losses = run_round()
        if is_report_due(round_index + 1, round_count):
            for index, (trainer, make_snapshot) in enumerate(zip(trainers, snapshot_factories, strict=True)):
                losses = {"critic_loss": critic_losses[index]} if steps_per_round > 1 else {}
                step = steps_per_round * (round_index + 1)
                trainer.task.report(step, make_snapshot(), **losses, actor_loss=actor_losses[index])

    @functools.cache
    def fit_dynamics() -> list[DynamicsEnsemble]:
        ensembles = [DynamicsEnsemble(trainer.tensors, config.hidden, trainer.rng) for trainer in trainers]
        fit_ensembles(ensembles, first.task.steps // _DYNAMICS_STEP_DIVISOR, compile=compile, bfloat16=config.bfloat16)
        return ensembles

    def finish_task(index: int, trainer: Trainer) -> LearnedTask:
        task, transitions, guard = trainer.task, trainer.tensors.transitions, trainer.guard
        guard.finish(transitions.observations)
        learner, rng = trainer.learners[0], np.random.default_rng(task.seed)
        return LearnedTask(task, trainer.data, transitions, guard.policy, learner, lambda: fit_dynamics()[index], rng)

    return list(starmap(finish_task, enumerate(trainers)))
