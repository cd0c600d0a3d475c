"""Levenberg and Marquardt's method for a batch of small problems, with one wait an iteration.

Each problem has its own damping, which follows Nielsen's (1999) rule. All the algebra is dense, and
stays on the problems' device and in their dtype.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...manifolds.linalg import nonzero
from ...problems.point import Point, on_host
from ...problems.squares.batch import BatchOfSquares
from ...problems.tangents import pooled
from ..result import Outcome
from ..run import Run
from .separable import pools_by_columns
from .valleys import descend_valleys

FIRST_DAMPING, LEAST_DAMPING = 1e-4, 16
"""As shares of the diagonal. The second is in units of ε, and keeps a free gauge harmless."""
NEAR, SLOW = 1e-6, 1 / 10
"""Once the predicted decrease is the first share of the cost, it must fall by the second factor in
each step. If not, the residuals are large, and Newton's method is the quicker."""
PATIENCE = 25
"""After this many iterations, and at the end, look for a valley that the normal equations hide."""
MOST_ENTRIES = 2**27
"""The most in a batch's Jacobians: a GB."""


class Model(NamedTuple):
    """Gauss and Newton's model at the point `x`."""

    x: Tensor
    cost: Tensor
    rows: Tensor
    gradient: Tensor
    normal: Tensor

    def replaced(self, chosen: Tensor, other: "Model") -> "Model":
        pairs = zip(other, self, strict=True)
        return Model(
            *(new.where(chosen.view(-1, *[1] * (new.ndim - 1)), old) for new, old in pairs)
        )


def _model(objective: BatchOfSquares, x: Tensor) -> Model:
    here = objective.linearize(x)
    weighted = here.slopes if objective.loss.is_linear else here.slopes * here.weights[:, None]
    gradient, normal = (weighted @ here.residuals[..., None])[..., 0], weighted @ here.slopes.mT
    # A point at which the derivatives are not finite is of no use.
    cost = objective.total(here.residuals).to(x) + 0 * normal.sum((1, 2))
    return Model(x, cost, here.rows, gradient, normal)


def _solve(matrix: Tensor, damping: Tensor, b: Tensor) -> Tensor:
    """Return (matrix + diag(damping))⁻¹·b, or zero if rounding has made that indefinite."""
    factor, failed = torch.linalg.cholesky_ex(matrix + torch.diag_embed(damping))
    half = torch.linalg.solve_triangular(factor, b[..., None], upper=False)
    found = torch.linalg.solve_triangular(factor.mT, half, upper=True)[..., 0]
    return found.nan_to_num_(0, 0, 0) * (failed == 0)[:, None]


def _moved(objective: BatchOfSquares, model: Model, step: Tensor) -> Tensor:
    point = Point(objective.variables, model.x)
    move = (step[:, None] @ model.rows)[:, 0]
    return point.projected_step(move) if point.is_bounded else point.retract(move)


def _has_lost_digits(normal: Tensor, eps: float) -> bool:
    """Whether any of these normal equations has lost half of its digits."""
    factor, failed = torch.linalg.cholesky_ex(normal)
    pivots = factor.diagonal(dim1=1, dim2=2) ** 2 / normal.diagonal(dim1=1, dim2=2)
    return bool(((failed > 0)[:, None] | (pivots < eps**0.5)).any())


def _down_valleys(objective: BatchOfSquares, run: Run, here: Model) -> Model:
    if run.halted or (lower := descend_valleys(objective, here.x)) is here.x:
        return here
    there = _model(objective, lower)
    moves, step = there.cost < here.cost, (lower - here.x).norm(dim=1)
    here = here.replaced(moves, there)
    found = on_host(torch.stack([here.cost, here.gradient.norm(dim=1), step, moves]))
    run.advance(here.x, found[0], found[1], found[2], found[3] > 0)
    return here


def fits(objective: BatchOfSquares) -> bool:
    problems, width = objective.start.shape
    return problems * width * (objective.form.length + 2 * width) <= MOST_ENTRIES


def descend(objective: BatchOfSquares, run: Run, linear: list[int]) -> Tensor:
    """Iterate until no problem has more to gain, and return the points.

    The variables at the positions `linear` are not damped, and are solved for after each step.
    """
    x, tangents, eps = objective.start, objective.tangents, objective.eps
    by_columns = pools_by_columns(objective.variables, tangents.owners, tangents.pools, linear)
    pools = torch.from_numpy(by_columns if linear else tangents.pools).to(x.device)
    is_linear = torch.from_numpy(np.isin(tangents.owners, linear)).to(x.device)

    def settled(model: Model) -> Model:
        if not linear:
            return model
        block = model.normal * (is_linear & is_linear[:, None])
        diagonal = block.diagonal(dim1=1, dim2=2)
        damping = LEAST_DAMPING * eps * diagonal + (diagonal == 0)
        step = _solve(block, damping, -model.gradient * is_linear)
        return _model(objective, _moved(objective, model, step))

    here = _model(objective, x)
    run.start(*on_host(torch.stack([here.cost, here.gradient.norm(dim=1)])))
    here = settled(here) if run.maxiter else here
    scales, is_active = torch.zeros_like(here.gradient), here.cost.isfinite()
    damping, growth = torch.full_like(here.cost, FIRST_DAMPING), torch.full_like(here.cost, 2)
    last, goes_on = torch.full_like(here.cost, torch.inf), len(tangents) > 0
    rounds = itertools.count(1)
    while goes_on and run.nit.max() < run.maxiter and run.halt() is None:
        # The greatest so far, so that a variable that is losing its effect is still damped.
        scales = torch.maximum(
            scales * (not linear), pooled(here.normal.diagonal(dim1=1, dim2=2), pools)
        )
        shares = (damping[:, None] * ~is_linear).clamp_min(LEAST_DAMPING * eps)
        step = _solve(here.normal, shares * scales + (scales == 0), -here.gradient)
        step = step * is_active[:, None]
        image = (here.normal @ step[..., None])[..., 0]
        predicted = -((here.gradient + image / 2) * step).sum(1)
        there = settled(_model(objective, _moved(objective, here, step)))

        # The rounding of x moves the residuals by ε·size, and the cost with them.
        magnitudes = Point(objective.variables, here.x).magnitudes
        size = (scales * ((here.rows * magnitudes[:, None]) ** 2).sum(2)).sum(1).sqrt()
        noise = 8 * eps * (here.cost + size * here.cost.sqrt())
        ratio = ((here.cost - there.cost + noise) / nonzero(predicted + noise)).nan_to_num_(-1)
        moves = is_active & (ratio > 0) & (predicted > 0)
        damping = damping * torch.where(moves, (1 - (2 * ratio - 1) ** 3).clamp_min(0.1), growth)
        growth = torch.where(moves, 2, 2 * growth)

        # Steps that shrink this fast leave an error that is this share of the last one.
        contraction = torch.where(moves & (last < torch.inf), predicted / last, 1).clamp_max(1)
        is_done = (predicted * contraction <= (eps**0.75 * size) ** 2) & (predicted > 0)
        is_done |= (predicted < NEAR * here.cost) & (predicted > SLOW * last) & moves
        is_done |= ~(predicted > noise) & ~moves & ((damping > 1) | (predicted > 0))
        here, last = here.replaced(moves, there), predicted.where(moves, last)
        norm = here.gradient.norm(dim=1)
        is_active = is_active & ~is_done & ~(norm <= (run.tol or 0.0))

        found = on_host(torch.stack([here.cost, norm, step.norm(dim=1), moves, is_active]))
        run.last, goes_on = Outcome(here.x, found[0], found[1]), found[4].any()
        if found[3].any():
            run.advance(here.x, found[0], found[1], found[2], found[3] > 0)
        is_due = not goes_on or next(rounds) % PATIENCE == 0
        if is_due and run.nit.max() < run.maxiter and _has_lost_digits(here.normal, eps):
            here = _down_valleys(objective, run, here)
    return here.x
