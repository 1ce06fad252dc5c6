"""Picks a teacher among checkpoints and measures it, for the shipped games and for a user's own."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from corl_agents.atari.dueling import GreedyPolicy
from corl_bench import DatasetError, TaskSequence, TaskSpec, UsageError
from corl_bench.data import store
from corl_bench.sequences.catalog import build_sequence, define_atari_sequence
from corl_bench.utils.files import compute_file_sha256, write_atomically
from corl_datasets.atari.source import TEACHER_FILE
from corl_datasets.atari.teacher import load_weights
from corl_datasets.atari.training import SEGMENT, DqnTraining, checkpoint_path
from corl_datasets.cards import CARD_FILE, Card, Returns, measure
from corl_datasets.curves import summarize
from corl_datasets.reference_policies import action_count, idle_policy, uniform_policy

_SHORTLIST, _TRIAL_EPISODES, _REFERENCE_EPISODES = 3, 10, 100


def publish(task: TaskSpec, training: DqnTraining, folder: Path) -> Card:
    """Write the best checkpoint and its card into `folder`.

    The training curve draws up a shortlist, trial episodes choose, and fresh episodes give the published score.
    """
    curve, actions = summarize(training.curve, SEGMENT, training.steps), action_count(task)

    def trial(at: int) -> float:
        teacher = GreedyPolicy(load_weights(checkpoint_path(training.folder, at), actions))
        return measure(task, teacher, "trial", _TRIAL_EPISODES).mean

    # The curve is blind to a checkpoint whose games outlast a segment, so the last one is always tried.
    best = max(dict.fromkeys([*sorted(curve, key=curve.__getitem__)[-_SHORTLIST:], training.steps]), key=trial)
    returns = _adopt(task, checkpoint_path(training.folder, best), folder, _REFERENCE_EPISODES)
    card = Card(
        seed=training.seed, trained_for=training.steps, checkpoints={"teacher": best}, returns=returns, curve=curve
    )
    card.save(folder)
    return card


def _adopt(task: TaskSpec, weights: Path, folder: Path, episodes: int) -> dict[str, Returns]:
    teacher = GreedyPolicy(load_weights(weights, action_count(task)))
    returns = {
        "random": measure(task, uniform_policy(task, np.random.default_rng(0)), "reference", episodes),
        "do_nothing": measure(task, idle_policy(task), "reference", max(episodes // 10, 2)),
        "teacher": measure(task, teacher, "reference", episodes),
    }
    if returns["teacher"].mean <= returns["random"].mean:
        raise DatasetError(
            f"{weights} scores {returns['teacher'].mean:g} on {task.name}, and random play {returns['random'].mean:g}. "
            "Is it the teacher of another game?"
        )
    write_atomically(folder / TEACHER_FILE, weights.read_bytes())
    return returns


def pair_from_teachers(
    teachers: Mapping[str, str | os.PathLike[str]], quality: str = "M", *, episodes: int = 20
) -> TaskSequence:
    """A sequence of the games named, in that order, with data from your own teachers' weight files.

    Each teacher is scored once, over `episodes`. The sequence and its datasets are named after the weights' hashes,
    so that they never mix with the standard ones.
    """
    games, files = tuple(teachers), [Path(path).expanduser() for path in teachers.values()]
    counts = {task.name: action_count(task) for task in build_sequence(define_atari_sequence(games, 0), quality)}
    if len(set(counts.values())) != 1:
        raise UsageError(f"The games of a sequence must have the same number of actions; these have {counts}.")
    actions = counts[games[0]]
    for file in files:
        load_weights(file, actions)
    sequence = build_sequence(define_atari_sequence(games, actions), quality)
    hashes = [compute_file_sha256(file)[:8] for file in files]
    tasks = tuple(_with_teacher(*each, episodes) for each in zip(sequence, files, hashes, strict=True))
    return replace(sequence, name=_name(games, hashes), tasks=tasks)


def _name(games: Sequence[str], hashes: Sequence[str]) -> str:
    return "-".join(f"{game}@{sha}" for game, sha in zip(games, hashes, strict=True))


def _with_teacher(task: TaskSpec, weights: Path, sha: str, episodes: int) -> TaskSpec:
    policies = store.get_policy_directory() / sha
    if not (policies / task.name / CARD_FILE).exists():
        Card(returns=_adopt(task, weights, policies / task.name, episodes)).save(policies / task.name)
    dataset_id = task.dataset_id.replace(f"/{task.name}/", f"/{task.name}-{sha}/")
    return replace(task, dataset_id=dataset_id, source_options={"policies": str(policies)})
