"""Selects a teacher from a finished DQN run."""

from pathlib import Path

from corl_agents.atari.dueling import GreedyPolicy
from corl_bench import TaskSpec
from corl_datasets.atari.publishing import import_teacher
from corl_datasets.atari.teacher import load_weights
from corl_datasets.atari.training import SEGMENT_STEPS, DqnTrainer
from corl_datasets.cards import REFERENCE_EPISODES, Card, evaluate_returns
from corl_datasets.curves import downsample_curve
from corl_datasets.reference_policies import count_actions

_CANDIDATE_COUNT, _VALIDATION_EPISODES = 3, 10


def export_best_teacher(task: TaskSpec, trainer: DqnTrainer, directory: Path) -> Card:
    """Write the best checkpoint of `trainer` and the card of `task` into `directory`, and return the card.

    The training curve selects candidates, and validation episodes select among them. Separate episodes give the
    card's returns.

    Raises:
        DatasetError: The best checkpoint does not outperform the random policy.
    """
    step_count, curve = trainer.step_count, downsample_curve(trainer.curve, SEGMENT_STEPS, trainer.step_count)

    def compute_validation_return(step: int) -> float:
        policy = GreedyPolicy(load_weights(trainer.get_checkpoint_path(step), count_actions(task)))
        return evaluate_returns(task, policy, "trial", _VALIDATION_EPISODES).mean

    # The curve omits a checkpoint whose episodes are longer than a segment, so the last one is always a candidate.
    candidates = dict.fromkeys([*sorted(curve, key=curve.__getitem__)[-_CANDIDATE_COUNT:], step_count])
    step = max(candidates, key=compute_validation_return)
    returns = import_teacher(task, trainer.get_checkpoint_path(step), directory, REFERENCE_EPISODES)
    card = Card(seed=trainer.seed, trained_for=step_count, checkpoints={"teacher": step}, returns=returns, curve=curve)
    card.save(directory)
    return card
