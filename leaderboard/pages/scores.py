"""Scores indexed by setting and seed, and arithmetic on the runs that they have in common."""

from collections.abc import Collection, Iterable
from statistics import fmean
from typing import NamedTuple


class Setting(NamedTuple):
    sequence: str
    quality: str


class RunKey(NamedTuple):
    setting: Setting
    seed: int


type Scores = dict[RunKey, float]

MUJOCO_SEQUENCES = ("ant-dir", "walker-par", "cheetah-vel")
MIXED_SETTINGS = [Setting(sequence, "M-R") for sequence in MUJOCO_SEQUENCES]
MEDIUM_SETTINGS = [Setting(sequence, "M") for sequence in MUJOCO_SEQUENCES]
MUJOCO_SETTINGS = MIXED_SETTINGS + MEDIUM_SETTINGS


def select_settings(scores: Scores, settings: Collection[Setting]) -> Scores:
    """Return the entries of `scores` whose setting is in `settings`."""
    return {key: score for key, score in scores.items() if key.setting in settings}


def subtract_paired(scores: Scores, other_scores: Scores) -> Scores:
    """Return `scores` minus `other_scores`, for the keys that both have."""
    return {key: score - other_scores[key] for key, score in scores.items() if key in other_scores}


def average_paired(samples: Iterable[Scores]) -> Scores:
    """Return the mean over `samples`, which is not empty, for the keys that all of them have."""
    first, *others = samples
    common_keys = [key for key in first if all(key in sample for sample in others)]
    return {key: fmean(sample[key] for sample in (first, *others)) for key in common_keys}
