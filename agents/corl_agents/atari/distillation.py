"""Q-distillation (Agliukov, Sviatov and Sukhov, 2022): one student imitates the teachers of all its games."""

from typing import Any, Literal

import gymnasium
import numpy as np
from pydantic.dataclasses import dataclass

from corl_agents.atari import state_buffer
from corl_agents.atari.codecs import CODECS, select_codec
from corl_agents.atari.dueling import HEAD_KEYS, GreedyPolicy, load_network, predict_q_values
from corl_agents.atari.student import (
    DistillationConfig,
    DistillationData,
    DistillationTrainer,
    Initialization,
    select_game_head,
)
from corl_agents.networks import Params
from corl_agents.options import STRICT, collect_options, configure_parts
from corl_bench import Dataset, Memory, Policy, Task, UsageError, memory_bytes
from corl_bench.core.frames import FrameStacks
from corl_bench.utils.arrays import Array
from corl_bench.utils.formatting import format_label


@dataclass(frozen=True, config=STRICT)
class BufferConfig:
    """The options that apply only to a student with a buffer."""

    keep: Literal["latest", "reservoir"] = "reservoir"
    codec: Literal["raw", "autoencoder", "zstd"] = "zstd"
    start: Literal["student", "teacher", "better"] = "better"
    """The initial weights for a later game: the incoming student's, the new teacher's, or the better in a trial."""
    early_stopping: bool = False
    """Whether the "autoencoder" codec trains until its validation error stops falling, or for a fixed step count."""


def validate_atari_task(task: Task) -> None:
    """Raise `UsageError` unless `task` has stacks of four 84x84 frames and discrete actions."""
    if task.observation_space.shape != (4, 84, 84) or not isinstance(task.action_space, gymnasium.spaces.Discrete):
        raise UsageError(
            "This agent plays Atari: it needs stacks of four 84x84 frames and discrete actions; the task has "
            f"observations of shape {task.observation_space.shape} and actions in {task.action_space}."
        )


def get_teacher(data: Dataset) -> tuple[dict[str, Array], Array]:
    """Return the teacher's weights and its Q-values per row, or raise `UsageError` if `data` has none."""
    if data.teacher_weights is None or data.teacher_q is None:
        raise UsageError("This agent needs a dataset with a teacher's weights and Q-values.")
    return data.teacher_weights, data.teacher_q


def _repeat_head(network: Memory, head_count: int) -> Memory:
    return {**network, **{name: np.stack([network[name]] * head_count) for name in HEAD_KEYS}}


class QDistill:
    """Q-distillation: a student imitates each new teacher and, on stored states, its own previous weights.

    Args:
        name: The agent's name in results, to which non-default options are appended.
        remembers: Whether the agent has a buffer. None is the class's default.
        options: The fields of `DistillationConfig` and, with a buffer, of `BufferConfig`.

    Raises:
        UsageError: if an option is unknown or its value is invalid.
    """

    version = 1
    _REMEMBERS_BY_DEFAULT = True
    _DEFAULT_CONFIG, _DEFAULT_BUFFER_CONFIG = DistillationConfig(), BufferConfig()

    def __init__(self, *, name: str = "q-distill", remembers: bool | None = None, **options: Any) -> None:
        remembers = self._REMEMBERS_BY_DEFAULT if remembers is None else bool(remembers)
        name = format_label(name, {} if remembers == self._REMEMBERS_BY_DEFAULT else {"remembers": remembers})
        standard_parts = {
            "imitation": self._DEFAULT_CONFIG,
            "keeping": self._DEFAULT_BUFFER_CONFIG if remembers else None,
        }
        parts, self.name = configure_parts(standard_parts, options, name)
        self.config, self.buffer_config = parts["imitation"], parts["keeping"]

    def get_options(self) -> dict[str, Any]:
        """Return the options that identify this agent's row."""
        return {"remembers": self.buffer_config is not None, **collect_options(self.config, self.buffer_config)}

    def validate(self, task: Task) -> None:
        """Raise `UsageError` if `task` is not an Atari game."""
        validate_atari_task(task)

    def learn(self, task: Task, data: Dataset, memory: Memory) -> Memory:
        """Distil the teacher of `data` into the student, and fill the rest of the budget with the game's states.

        Returns:
            A memory with the keys "student" and "buffers".

        Raises:
            UsageError: if `data` has no teacher, or `heads` is "per-game" and an old game has no buffer.
        """
        teacher, teacher_q = get_teacher(data)
        game = DistillationData(data.observations, teacher_q, float(np.abs(teacher_q.max(1)).mean()))
        student = self._distill(task, game, teacher, memory) if memory else load_network(_repeat_head(teacher, 1))
        new_memory = {"student": student, "buffers": memory.get("buffers", {})}
        free_bytes = task.budget_bytes - memory_bytes(new_memory)
        if self.buffer_config is not None and (buffer := self._fill_buffer(task, game, free_bytes)):
            new_memory["buffers"] = {**new_memory["buffers"], task.index: buffer}
        return new_memory

    def _distill(self, task: Task, new_game: DistillationData, teacher: Memory, memory: Memory) -> Params:
        student, old_games = dict(memory["student"]), []
        if self.config.heads == "per-game":
            if len(memory["buffers"]) < task.index:
                raise UsageError("heads='per-game' needs stored states for each head, but none fit in the budget.")
            student |= {name: np.concatenate([student[name], student[name][-1:]]) for name in HEAD_KEYS}
        for game_index, buffer in memory["buffers"].items():
            states = state_buffer.unpack_states(buffer, CODECS[self.buffer_config.codec])
            # The incoming student is the teacher of an old game.
            old_teacher = load_network(select_game_head(game_index, student), task.device)
            old_games.append(DistillationData(states, predict_q_values(old_teacher, states), float(buffer["value"])))
        initializations = {  # A game that the weights already play needs half as many states per batch as a new one.
            "student": Initialization(student, [1] * len(old_games) + [2]),
            "teacher": Initialization(_repeat_head(teacher, len(student["head.bias"])), [2] * len(old_games) + [1]),
        }
        # A game with no buffer is retained only in the student's weights.
        start = self.buffer_config.start if len(old_games) == task.index else "student"
        candidates = [candidate for name, candidate in initializations.items() if start in (name, "better")]
        return DistillationTrainer(self.config, task, [*old_games, new_game], student).train(candidates)

    def _fill_buffer(self, task: Task, game: DistillationData, capacity_bytes: int) -> Memory | None:
        states = game.states
        assert isinstance(states, FrameStacks)
        rng = np.random.default_rng(task.seed)
        order = np.arange(len(states))[::-1] if self.buffer_config.keep == "latest" else rng.permutation(len(states))
        codec = select_codec(self.buffer_config.codec, early_stopping=self.buffer_config.early_stopping)
        encode = codec.make_encoder(states.frames, task)

        def pack_prefix(count: int) -> Memory:
            return {**state_buffer.pack_states(states, order[:count], encode), "value": game.value_scale}

        return state_buffer.fill_capacity(pack_prefix, len(states), capacity_bytes)

    def policy(self, task: Task, memory: Memory) -> Policy:
        """Return the student's greedy policy, with the head for `task`, or without a task label, the last head."""
        game_index = task.num_tasks if task.index is None else task.index
        return GreedyPolicy(select_game_head(game_index, memory["student"]), task.device)


class QDistillPaper(QDistill):
    """Q-distillation with the paper's settings: uniform and equal batches, a constant rate, binary cross-entropy.

    It takes the arguments of `QDistill`, and differs only in their defaults.
    """

    _DEFAULT_CONFIG = DistillationConfig(
        loss="bce",
        temperature=1.0,  # The paper's softmax has no temperature.
        batch_size=16,
        rate_decay=False,
        sampling="uniform",
        uneven_batch=False,
        frame_differences=False,
        bfloat16=False,
    )
    _DEFAULT_BUFFER_CONFIG = BufferConfig(keep="latest", start="student", early_stopping=True)

    def __init__(self, *, name: str = "q-distill-paper", **options: Any) -> None:
        super().__init__(name=name, **options)


class QFineTune(QDistill):
    """Q-distillation with no buffer."""

    _REMEMBERS_BY_DEFAULT = False
