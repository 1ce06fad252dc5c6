"""The standard sequences. Any change to a task or its data needs a new `version`."""

import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from corl_bench.core.agent import Track
from corl_bench.core.budget import Budget, count_transition_bytes
from corl_bench.errors import unknown_name
from corl_bench.sequences.spec import TaskSequence, TaskSpec

QUALITY_NAMES = {"M": "medium", "M-R": "medium-random", "E": "expert"}
_ANT_DIRECTIONS = (1.203361, 0.426631, 4.944775, 4.123865, 4.005662)
_CHEETAH_VELOCITIES = (1.875, 0.75, 2.7, 0.3, 1.35)
# Frozen draws of 1.5^u (damping: 1.3^u), each u from U(-3, 3).
_WALKER_PARAMETERS = (
    {
        "mass": [1.1261, 1.6879, 1.284, 1.1154, 0.8305, 1.4261, 0.8591],
        "inertia": [2.5937, 3.0895, 0.7531, 2.0334, 1.0728, 1.18, 2.8162],
        "friction": [0.3522, 0.3663, 0.3112, 2.2461, 1.9674, 2.46, 3.2039, 2.0705],
        "damping": [0.9412, 1.5552, 0.5483, 1.2464, 0.5704, 2.0137, 1.035, 0.8743, 0.6903],
    },
    {
        "mass": [0.8172, 1.7092, 0.2964, 0.6182, 0.4234, 0.3709, 0.4661],
        "inertia": [0.6868, 0.7779, 1.099, 0.8215, 1.5693, 0.4872, 2.509],
        "friction": [0.3167, 1.5139, 0.8178, 1.1535, 0.4169, 0.4798, 2.0785, 3.1242],
        "damping": [0.7455, 1.3536, 1.8085, 1.8611, 0.5204, 0.484, 0.5947, 1.8135, 0.5314],
    },
    {
        "mass": [0.8558, 0.3156, 1.1284, 0.8544, 0.8239, 0.6618, 0.4875],
        "inertia": [1.3366, 0.6142, 0.5671, 1.3427, 1.0735, 0.4111, 1.0336],
        "friction": [0.4641, 2.002, 2.3659, 0.9861, 2.3236, 0.3596, 1.0128, 0.3473],
        "damping": [0.893, 0.5299, 0.556, 1.1645, 0.6497, 0.5386, 0.6438, 0.7895, 0.9506],
    },
    {
        "mass": [1.1315, 1.6593, 0.6013, 1.0267, 2.6012, 2.6224, 0.4022],
        "inertia": [0.4906, 0.3358, 0.8659, 0.3186, 0.9003, 1.4374, 0.5834],
        "friction": [1.5354, 1.2474, 0.3141, 1.1539, 0.5567, 0.8134, 0.5906, 1.5998],
        "damping": [0.9105, 0.5827, 1.0728, 1.5547, 0.7373, 0.6455, 0.8383, 1.9876, 2.1155],
    },
    {
        "mass": [3.1149, 1.1218, 3.158, 1.6864, 1.6177, 0.5012, 3.1857],
        "inertia": [0.3008, 0.5483, 0.8533, 1.9732, 0.4793, 2.4184, 3.2414],
        "friction": [0.4414, 1.2672, 0.3028, 0.7589, 0.3299, 3.0372, 0.8561, 2.981],
        "damping": [1.5694, 1.78, 0.5978, 0.5122, 1.1719, 0.5929, 1.444, 0.8658, 1.0449],
    },
)


class TaskDefinition(NamedTuple):
    """A task's name and env, independent of dataset quality."""

    name: str
    env_id: str
    env_kwargs: dict[str, Any]


@dataclass(frozen=True)
class SequenceDefinition:
    """A sequence, independent of dataset quality. See `TaskSequence` and `TaskSpec` for the fields."""

    name: str
    description: str
    tasks: tuple[TaskDefinition, ...]
    qualities: tuple[str, ...]
    source_path: str
    steps: int
    episodes: int
    tiers: tuple[Budget, ...]
    standard_tier: str
    version: int = 0
    epsilon: float = 0.0
    normalized: bool = False
    track: Track = "paper"
    row_counts: dict[str, int] = field(default_factory=dict)
    """Quality -> transitions per dataset, where that is not the source's default."""


def make_vector_tiers(observation_size: int, action_size: int) -> tuple[Budget, ...]:
    """Return the named budgets for vector observations, which allow 0 to 10,000 transitions per task."""
    row_counts = {"0": 0, "100": 100, "1k": 1_000, "10k": 10_000}
    return tuple(
        Budget(128 * 1024, row_count * count_transition_bytes(observation_size, action_size), tier_name)
        for tier_name, row_count in row_counts.items()
    )


def _define_robot_tasks(name: str, robot: str, task_kwargs: list[dict[str, Any]]) -> tuple[TaskDefinition, ...]:
    env_id = f"corl_bench/{robot}-v0"
    return tuple(TaskDefinition(f"{name}-{index}", env_id, kwargs) for index, kwargs in enumerate(task_kwargs))


def _define_mujoco_sequence(
    name: str, description: str, robot: str, task_kwargs: list[dict[str, Any]], observation_size: int, action_size: int
) -> SequenceDefinition:
    return SequenceDefinition(
        name,
        description,
        tasks=_define_robot_tasks(name, robot, task_kwargs),
        qualities=("M", "M-R", "E"),
        source_path="corl_datasets.mujoco.source:SacSource",
        steps=30_000,
        episodes=50,
        tiers=make_vector_tiers(observation_size, action_size),
        standard_tier="1k",
    )


LONG_BUDGET = Budget(128 * 1024, 0, "128KiB")
_LONG_TASK_COUNT = 20


def _define_long_sequences(
    family: str, description: str, robot: str, task_kwargs: list[dict[str, Any]]
) -> list[SequenceDefinition]:
    """Return a long sequence, which has the even entries of `task_kwargs`, and its twin, which has the odd ones."""
    descriptions = {f"{family}-long": description, f"{family}-long-dev": "The same with other tasks, for tuning"}
    return [
        SequenceDefinition(
            name,
            descriptions[name],
            tasks=_define_robot_tasks(name, robot, task_kwargs[offset::2]),
            qualities=("M", "M-R"),
            source_path="corl_datasets.mujoco.family_source:FamilySource",
            row_counts={"M": 400, "M-R": 800},
            steps=1_000,
            episodes=10,
            tiers=(LONG_BUDGET,),
            standard_tier=LONG_BUDGET.name,
            track="long",
        )
        for offset, name in enumerate(descriptions)
    ]


def _list_even_directions(count: int) -> list[dict[str, Any]]:
    return [{"direction": round(2 * math.pi * (index + 0.5) / count, 6)} for index in range(count)]


def _draw_motor_gears(count: int) -> list[dict[str, Any]]:
    """Each motor is reversed with probability 1/4, and its torque is multiplied by a factor from U(1, 1.5)."""
    draw = random.Random(0).random  # Python guarantees this stream across releases.
    return [
        {"gear": [round((-1 if draw() < 0.25 else 1) * (1 + draw() / 2), 3) for _ in range(8)]} for _ in range(count)
    ]


ALE_GAME_IDS = {
    "pong": "pong",
    "breakout": "breakout",
    "atlantis": "atlantis",
    "demonattack": "demon_attack",
    "upndown": "up_n_down",
}
"""Task name -> ALE's ROM id."""


def define_atari_sequence(games: tuple[str, ...], action_count: int) -> SequenceDefinition:
    """Return the definition of a sequence of `games` that each have `action_count` actions."""
    teacher_bytes = 4 * (423_760 + 257 * (1 + action_count))  # The shared layers, and the dueling head.
    tier_bytes = {"1MiB": 2**20, "32MiB": 2**25, "1GiB": 2**30}
    return SequenceDefinition(
        "-".join(games),
        "Play two Atari games",
        tasks=tuple(
            TaskDefinition(game, "corl_bench/Atari-v0", {"game": ALE_GAME_IDS.get(game, game)}) for game in games
        ),
        qualities=("M", "M-R"),
        source_path="corl_datasets.atari.source:TeacherSource",
        steps=60_000,
        episodes=10,
        tiers=tuple(Budget(teacher_bytes * 11 // 10, size, tier_name) for tier_name, size in tier_bytes.items()),
        standard_tier="32MiB",
        epsilon=0.01,
        normalized=True,
    )


SEQUENCE_DEFINITIONS = {
    definition.name: definition
    for definition in (
        _define_mujoco_sequence(
            "ant-dir", "Run in a direction", "AntDir", [{"direction": angle} for angle in _ANT_DIRECTIONS], 27, 8
        ),
        _define_mujoco_sequence("walker-par", "Run with a changed body", "WalkerPar", list(_WALKER_PARAMETERS), 17, 6),
        _define_mujoco_sequence(
            "cheetah-vel", "Run at a speed", "CheetahVel", [{"velocity": speed} for speed in _CHEETAH_VELOCITIES], 20, 6
        ),
        define_atari_sequence(("pong", "upndown"), 6),
        define_atari_sequence(("atlantis", "breakout"), 4),
        define_atari_sequence(("demonattack", "upndown"), 6),
        *_define_long_sequences("ant-dir", "Run in a direction", "AntDir", _list_even_directions(2 * _LONG_TASK_COUNT)),
        *_define_long_sequences(
            "ant-motor", "Run with changed motors", "AntMotor", _draw_motor_gears(2 * _LONG_TASK_COUNT)
        ),
    )
}


def build_sequence(definition: SequenceDefinition, quality: str) -> TaskSequence:
    """Return the sequence that `definition` describes. Raises `UsageError` if it has no such `quality`."""
    quality = parse_quality(quality, definition.qualities)
    tasks = tuple(
        TaskSpec(
            name=task.name,
            quality=quality,
            env_id=task.env_id,
            env_kwargs=dict(task.env_kwargs),
            dataset_id=f"corl_bench/{task.name}/{QUALITY_NAMES[quality]}-v{definition.version}",
            source_path=definition.source_path,
            source_options={"rows": definition.row_counts[quality]} if definition.row_counts else {},
            epsilon=definition.epsilon,
        )
        for task in definition.tasks
    )
    return TaskSequence(
        definition.name,
        definition.version,
        quality,
        tasks,
        definition.steps,
        definition.episodes,
        definition.tiers,
        definition.standard_tier,
        definition.normalized,
        definition.track,
        shuffled=definition.track == "long",
    )


def normalize_sequence_name(name: str) -> str:
    """Return `name` stripped, in lower case, and with hyphens for underscores."""
    return name.strip().lower().replace("_", "-")


def is_standard_name(name: str) -> bool:
    """Return whether `name` denotes a standard sequence, with or without a task order in brackets."""
    return name.strip().lower().partition("[")[0] in SEQUENCE_DEFINITIONS


def parse_quality(quality: str, valid_qualities: Sequence[str]) -> str:
    """Return the entry of `valid_qualities` that `quality` names, by code ("M-R") or in full ("medium-random").

    Case and separators are ignored.

    Raises:
        UsageError: No entry matches.
    """

    def normalize_quality(text: str) -> str:
        return re.sub(r"[\s_-]", "", str(text)).lower()

    for code in valid_qualities:
        if normalize_quality(quality) in (normalize_quality(code), normalize_quality(QUALITY_NAMES[code])):
            return code
    raise unknown_name("quality", quality, [*valid_qualities, *(QUALITY_NAMES[code] for code in valid_qualities)])
