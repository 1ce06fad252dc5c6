"""A small Atari pair with untrained teachers."""

from dataclasses import replace

import torch

from corl_agents.atari.dueling import init_network
from corl_bench.sequences.catalog import build_sequence, define_atari_sequence
from corl_datasets.atari.teacher import save_weights
from corl_datasets.cards import Card, ReturnStatistics


def write_untrained_teacher(path, action_count, seed=0):
    """Write a teacher to `path` and return `path`. Its actions depend on the frames, which is all that tests need."""
    weights = init_network(action_count, torch.Generator().manual_seed(seed))
    weights["head.weight"] *= 10
    save_weights(path, weights)
    return path


def write_card(directory, *, random_return=0, teacher_return=10):
    """Write a card whose standard deviations are so large that every build agrees with it."""
    means = {"random": random_return, "do_nothing": 0, "teacher": teacher_return}
    returns = {name: ReturnStatistics(mean=mean, std=1e4, episodes=2) for name, mean in means.items()}
    Card(returns=returns).save(directory)


def make_atari_sequence(directory, rows):
    """Return Atlantis and Breakout with 60 steps per episode and `rows` per dataset. Teachers go in `directory`."""
    sequence, tasks = build_sequence(define_atari_sequence(("atlantis", "breakout"), 4), "M-R"), []
    for seed, task in enumerate(sequence):
        write_untrained_teacher(directory / task.name / "teacher.safetensors", 4, seed)
        write_card(directory / task.name, teacher_return=10 + seed)
        options, kwargs = {"policies": str(directory), "rows": rows}, {**task.env_kwargs, "max_episode_steps": 60}
        tasks.append(replace(task, dataset_id=f"{task.dataset_id}{rows}", env_kwargs=kwargs, source_options=options))
    return replace(sequence, tasks=tuple(tasks))
