"""An ensemble of one-step models of a task's dynamics."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.func import grad

from corl_agents.adam import Adam
from corl_agents.compilation.seed_batching import make_training_round
from corl_agents.networks import Params, clone, init_mlp, mlp
from corl_agents.transitions import Transitions, TransitionTensors, sample_rows, unpack_transitions

_MEMBER_COUNT, _BATCH_SIZE_PER_MEMBER, _LEARNING_RATE = 5, 128, 1e-3
_VALIDATION_INTERVAL, _MAX_VALIDATION_ROWS, _MIN_RELATIVE_IMPROVEMENT = 500, 2_000, 0.02


class DynamicsEnsemble:
    """Each member predicts the change of the standardised state, from its own initial weights and batches."""

    def __init__(self, tensors: TransitionTensors, hidden: tuple[int, ...], rng: torch.Generator) -> None:
        observation_size, action_size = tensors.column_sizes[:2]
        self.tensors, self.rng = tensors, rng
        self.params = init_mlp((observation_size + action_size, *hidden, observation_size), rng, members=_MEMBER_COUNT)
        self.optimizer = Adam(self.params, _LEARNING_RATE)
        rows = tensors.rows
        permutation = torch.randperm(len(rows), generator=rng, device=rng.device)
        validation_count = min(_MAX_VALIDATION_ROWS, len(rows) // 10 + 1)
        self._validation_batch = unpack_transitions(rows[permutation[:validation_count]], tensors.column_sizes)
        self._training_indices = permutation[min(validation_count, len(rows) - 1) :]

    def predict(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Return each member's next observations, as (member, batch, observation)."""
        return _predict(self.params, observations, actions)

    def sample_batches(self, *block_shape: int) -> list[Tensor]:
        """Return the argument of `train_step`, with the leading axes `block_shape`."""
        indices = sample_rows(self._training_indices, _BATCH_SIZE_PER_MEMBER, self.rng, (*block_shape, _MEMBER_COUNT))
        return [torch.embedding(self.tensors.rows, indices)]

    def train_step(self, rows: Tensor) -> tuple[()]:
        """Update each member on its own batch of `rows`."""
        self.optimizer.step(grad(_compute_loss)(self.params, unpack_transitions(rows, self.tensors.column_sizes)))
        return ()

    def compute_validation_loss(self) -> float:
        """Return the mean squared error on the rows that are held out from training."""
        return float(_compute_loss(self.params, self._validation_batch))


def fit_ensembles(
    ensembles: Sequence[DynamicsEnsemble], max_steps: int, *, compile: bool, bfloat16: bool = False
) -> None:
    """Train the ensembles of several seeds together, each until its own validation loss stops falling.

    Args:
        ensembles: One per seed.
        max_steps: The limit on the number of updates.
        compile, bfloat16: As in `CompiledStep`.
    """
    steps, samplers = [model.train_step for model in ensembles], [model.sample_batches for model in ensembles]
    run_round = make_training_round(steps, samplers, compile=compile, traceable=True, bfloat16=bfloat16)
    best_losses, final_params = dict.fromkeys(ensembles, torch.inf), {}
    for step in range(1, max_steps + 1):
        run_round()
        for model in list(best_losses) if step % _VALIDATION_INTERVAL == 0 else ():
            if (loss := model.compute_validation_loss()) > (1 - _MIN_RELATIVE_IMPROVEMENT) * best_losses.pop(model):
                final_params[model] = clone(model.params)  # The shared graph goes on updating the originals.
            else:
                best_losses[model] = loss
        if not best_losses:
            break
    for model, params in final_params.items():
        model.params = params


def _predict(params: Params, observations: Tensor, actions: Tensor) -> Tensor:
    return observations + mlp(params, torch.cat([observations, actions], dim=-1))


def _compute_loss(params: Params, batch: Transitions) -> Tensor:
    return (_predict(params, batch.observations, batch.actions) - batch.next_observations).square().mean()
