"""Selects the expert and the medium policy from a finished SAC run, and evaluates the task's reference returns."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from corl_bench import DatasetError, Policy, TaskSpec
from corl_bench.utils.files import write_atomically
from corl_datasets.cards import REFERENCE_EPISODES, Card, evaluate_returns
from corl_datasets.curves import compute_mean_return, downsample_curve
from corl_datasets.mujoco.policy import GaussianPolicy
from corl_datasets.mujoco.training import CHECKPOINT_INTERVAL, SacTrainer
from corl_datasets.reference_policies import make_uniform_policy, make_zero_policy

MEDIUM_SCORE = 0.7
MEDIUM_MARGIN = 0.2
"""The medium policy must close this fraction of the gap between the zero-action policy and the expert."""
_CANDIDATE_COUNT, _VALIDATION_EPISODES, _SMOOTHING_RADIUS = 8, 20, 2_000


def export_best_checkpoints(task: TaskSpec, trainer: SacTrainer, directory: Path) -> Card:
    """Write `medium.safetensors`, `expert.safetensors` and the card of `task` into `directory`, and return the card.

    The training curve of `trainer` selects candidates, and validation episodes select among them. Separate episodes
    give the card's returns, so that these have no selection bias.

    Raises:
        DatasetError: The expert does not outperform the random policy, or the medium policy the zero-action policy.
    """
    rng, radius = np.random.default_rng(trainer.seed), _SMOOTHING_RADIUS
    steps = range(CHECKPOINT_INTERVAL, trainer.update_count + 1, CHECKPOINT_INTERVAL)
    smoothed_returns = {step: compute_mean_return(trainer.curve, step - radius, step + radius) for step in steps}

    def load_policy(step: int, *, stochastic: bool) -> Policy:
        return GaussianPolicy.load(trainer.get_checkpoint_path(step), rng if stochastic else None)

    def select_checkpoint(cost: Callable[[float], float], *, stochastic: bool) -> int:
        def compute_validation_cost(step: int) -> float:
            policy = load_policy(step, stochastic=stochastic)
            return cost(evaluate_returns(task, policy, "trial", _VALIDATION_EPISODES).mean)

        candidates = sorted(steps, key=lambda step: cost(smoothed_returns[step]))[:_CANDIDATE_COUNT]
        return min(candidates, key=compute_validation_cost)

    expert_step = select_checkpoint(lambda mean: -mean, stochastic=False)
    policies = {
        "random": make_uniform_policy(task, rng),
        "do_nothing": make_zero_policy(task),
        "expert": load_policy(expert_step, stochastic=True),
        "expert_mean_action": load_policy(expert_step, stochastic=False),
    }
    returns = {name: evaluate_returns(task, policies[name], "reference", REFERENCE_EPISODES) for name in policies}
    random, do_nothing, expert = (returns[name].mean for name in ("random", "do_nothing", "expert_mean_action"))
    minimum, scale = do_nothing + MEDIUM_MARGIN * (expert - do_nothing), expert - random
    target_return = max(random + MEDIUM_SCORE * scale, minimum)
    medium_step = select_checkpoint(lambda mean: abs(mean - target_return) + scale * (mean < minimum), stochastic=True)
    medium_policy = load_policy(medium_step, stochastic=True)
    returns["medium"] = evaluate_returns(task, medium_policy, "reference", REFERENCE_EPISODES)
    if expert <= random or returns["medium"].mean <= do_nothing:
        raise DatasetError(
            f"After {trainer.update_count:,} updates, no policy for {task.name} outperforms both the zero action "
            f"(return {do_nothing:.0f}) and random actions ({random:.0f}). Train for more updates, or change the seed."
        )

    checkpoints, update_count = {"medium": medium_step, "expert": expert_step}, trainer.update_count
    for name, step in checkpoints.items():
        write_atomically(directory / f"{name}.safetensors", trainer.get_checkpoint_path(step).read_bytes())
    curve = downsample_curve(trainer.curve, 5 * CHECKPOINT_INTERVAL, update_count)
    card = Card(seed=trainer.seed, trained_for=update_count, checkpoints=checkpoints, returns=returns, curve=curve)
    card.save(directory)
    return card
