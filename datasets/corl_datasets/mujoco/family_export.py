"""Selects a family's policy from a finished SAC run, and evaluates the reference returns of its tasks."""

from pathlib import Path
from statistics import fmean

from corl_bench import make_sequence
from corl_bench.sequences.catalog import SEQUENCE_DEFINITIONS
from corl_bench.utils.files import write_atomically
from corl_datasets.cards import REFERENCE_EPISODES, Card, evaluate_returns
from corl_datasets.curves import compute_mean_return, downsample_curve
from corl_datasets.mujoco.families import TASK_FAMILIES
from corl_datasets.mujoco.family_source import POLICY_FILE, FamilySource, load_family_policy
from corl_datasets.mujoco.training import CHECKPOINT_INTERVAL, SacTrainer

_CANDIDATE_COUNT, _VALIDATION_EPISODES, _SMOOTHING_RADIUS = 6, 3, 3_000


def export_family_policy(family_name: str, trainer: SacTrainer, policy_directory: Path) -> Card:
    """Write the best checkpoint of `trainer`, its card and its tasks' cards into `policy_directory / family_name`.

    The last quarter of the training curve selects candidates, and episodes of the tuning sequence select among them.

    Returns:
        The policy's card. Its `returns` are those of the mean action on each task of the sequence `family_name`.
    """
    directory, tuning_sequence = policy_directory / family_name, make_sequence(f"{family_name}-long-dev")

    def compute_training_return(step: int) -> float:
        return compute_mean_return(trainer.curve, step - _SMOOTHING_RADIUS, step + _SMOOTHING_RADIUS)

    def compute_validation_return(step: int) -> float:
        path = trainer.get_checkpoint_path(step)
        return fmean(
            evaluate_returns(task, load_family_policy(path, task), "trial", _VALIDATION_EPISODES).mean
            for task in tuning_sequence
        )

    steps = range(trainer.update_count, trainer.update_count * 3 // 4, -CHECKPOINT_INTERVAL)
    best_step = max(sorted(steps, key=compute_training_return)[-_CANDIDATE_COUNT:], key=compute_validation_return)
    write_atomically(directory / POLICY_FILE, trainer.get_checkpoint_path(best_step).read_bytes())
    source = FamilySource(policy_directory)
    for name, definition in SEQUENCE_DEFINITIONS.items():
        if definition.track == "long" and TASK_FAMILIES[definition.tasks[0].env_id].name == family_name:
            for task in make_sequence(name):
                source.write_card(task)
    returns = {
        task.name: evaluate_returns(task, source.load_policy(task, "expert", None), "reference", REFERENCE_EPISODES)
        for task in make_sequence(family_name)
    }
    card = Card(
        seed=trainer.seed,
        trained_for=trainer.update_count,
        checkpoints={"policy": best_step},
        returns=returns,
        curve=downsample_curve(trainer.curve, 10 * CHECKPOINT_INTERVAL, trainer.update_count),
    )
    card.save(directory)
    return card
