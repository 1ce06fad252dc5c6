"""GEM and A-GEM: project the actor's gradient so that the cloning loss on the replayed pairs does not increase."""

from typing import Any

import numpy as np
import torch
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.func import grad

from corl_agents.guards import Guard, Replay, Start
from corl_agents.networks import Params
from corl_agents.options import STRICT

_EPSILON = 1e-30
_RIDGE = 1e-6


def project_onto_half_space(gradient: Tensor, constraint: Tensor) -> Tensor:
    """Return the vector nearest `gradient` whose dot product with `constraint`, which may be zero, is non-negative."""
    conflict = (gradient * constraint).sum().clamp(max=0)
    return gradient - conflict / (constraint.square().sum() + _EPSILON) * constraint


def project_onto_cone(gradient: Tensor, constraints: Tensor) -> Tensor:
    """Return the vector nearest `gradient` whose dot product with every row of `constraints` is non-negative."""
    directions = constraints / (constraints.square().sum(1, keepdim=True) + _EPSILON).sqrt()
    gram_matrix = (directions[:, None] * directions).sum(-1)
    multipliers = _solve_dual(gram_matrix, (directions * gradient).sum(1))
    return torch.as_tensor(gradient + (multipliers[:, None] * directions).sum(0))


@torch.library.custom_op("corl_agents::solve_dual", mutates_args=())
def _solve_dual(gram_matrix: Tensor, dot_products: Tensor) -> Tensor:
    """Return the v >= 0 that minimises v'Gv / 2 + d'v. As a custom operator, it can call SciPy in a compiled step."""
    if not (dot_products < 0).any() or not gram_matrix.isfinite().all():
        return torch.zeros_like(dot_products)
    from scipy.optimize import nnls

    eigenvalues, eigenvectors = np.linalg.eigh(gram_matrix.double().cpu().numpy())
    roots = np.sqrt(eigenvalues.clip(0) + _RIDGE)
    solution, _ = nnls((eigenvectors * roots).T, -(eigenvectors.T @ dot_products.double().cpu().numpy()) / roots)
    return dot_products.new_tensor(solution)


_solve_dual.register_fake(lambda gram_matrix, dot_products: torch.empty_like(dot_products))


@_solve_dual.register_vmap
def _solve_dual_per_seed(
    info: Any, axes: tuple[int, int], gram_matrices: Tensor, products: Tensor
) -> tuple[Tensor, int]:
    problems = zip(gram_matrices.unbind(axes[0]), products.unbind(axes[1]), strict=True)
    return torch.stack([_solve_dual(*problem) for problem in problems]), 0


def _flatten(params: Params) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in params.values()])


def _unflatten(vector: Tensor, template: Params) -> Params:
    chunks = torch.split(vector, [tensor.numel() for tensor in template.values()])
    return {name: chunk.view_as(template[name]) for name, chunk in zip(template, chunks, strict=True)}


@dataclass(frozen=True, config=STRICT)
class AGEM:
    """A-GEM: one constraint, from a batch over all old tasks (Chaudhry et al., 2019)."""

    def start(self, start: Start) -> Guard:
        return _AGEMGuard(start.policy)


class _AGEMGuard(Guard):
    traceable = True

    def adjust(self, grads: Params, replay: Replay) -> Params:
        constraint = grad(lambda policy: replay.errors(policy).mean())(self.policy)
        return _unflatten(project_onto_half_space(_flatten(grads), _flatten(constraint)), grads)


@dataclass(frozen=True, config=STRICT)
class GEM:
    """Gradient episodic memory: one constraint per old task (Lopez-Paz and Ranzato, 2017)."""

    def start(self, start: Start) -> Guard:
        return _GEMGuard(start.policy)


class _GEMGuard(Guard):
    traceable = True

    def adjust(self, grads: Params, replay: Replay) -> Params:
        compute_masked_gradient = grad(lambda policy, mask: (replay.errors(policy) * mask).mean())
        task_masks = replay.task_one_hot.unbind(1)
        constraints = torch.stack([_flatten(compute_masked_gradient(self.policy, mask)) for mask in task_masks])
        return _unflatten(project_onto_cone(_flatten(grads), constraints), grads)
