"""The quadratic subproblem: minimize gᵀu + ½uᵀHu subject to the linearized rows.

The equalities are eliminated by a singular value decomposition, which drops those that repeat
others. DAQP's dual active-set method (Arnström, Bemporad and Axehill, 2022) does the rest.
"""

from typing import NamedTuple

import daqp
import numpy as np
import scipy.linalg

from .model import Array, Model

EPS = float(np.finfo(float).eps)
QP_TOLERANCE = 1e3 * EPS
"""DAQP's tolerance on a problem of unit size: the rounding of a sum of a thousand terms."""
RANK_MARGIN = 10
"""A singular value counts if it is this many times the error of the gradients."""


class Step(NamedTuple):
    """A solution, with multipliers such that g + H·step = Σ λᵢ·∇cᵢ."""

    step: Array
    multipliers: Array


class Face:
    """Some rows held as equalities: their least-norm solutions and their null space."""

    def __init__(self, model: Model, held: Array) -> None:
        self.held = held & (model.units > 0)
        self.units = model.units[self.held]
        left, singular, right = np.linalg.svd(model.jacobian[self.held] / self.units[:, None])
        errors = model.gradient_noise[self.held] / self.units
        # A row that is barely above its noise must not take the accurate ones down with it.
        errors = np.minimum(errors, model.problem.gradient_eps**0.5)
        floors = RANK_MARGIN * (errors @ abs(left[:, : len(singular)]) + model.problem.gradient_eps)
        rank = int(np.cumprod(singular > floors).sum())
        self.null_space = right[rank:].T
        self._inverse = right[:rank].T / singular[:rank] @ left[:, :rank].T

    def restoration(self, values: Array) -> Array:
        """Return the shortest step that brings the held rows nearest to zero."""
        return self._inverse @ (-values[self.held] / self.units)

    def multipliers(self, gradient: Array) -> Array:
        multipliers = np.zeros(len(self.held))
        multipliers[self.held] = gradient @ self._inverse / self.units
        return multipliers

    def minimizer(self, hessian: Array, gradient: Array, values: Array) -> Step:
        step, z = self.restoration(values), self.null_space
        step = step - z @ np.linalg.solve(z.T @ hessian @ z, z.T @ (gradient + hessian @ step))
        return Step(step, self.multipliers(gradient + hessian @ step))


def solve(model: Model, hessian: Array, gradient: Array, values: Array) -> Step | None:
    """Solve the subproblem for rows with these `values`. Return None if they are inconsistent."""
    is_equality = model.problem.is_equality
    try:
        face = Face(model, is_equality)
        start, z = face.restoration(values), face.null_space
        rest = ~is_equality & (model.units > 0)
        rows = model.jacobian[rest] / model.units[rest, None]
        slack = values[rest] / model.units[rest] + rows @ start
        # A row in the span of the equalities is settled by them, and is checked at the end.
        movable = np.linalg.norm(rows @ z, axis=1) > RANK_MARGIN * model.problem.gradient_eps
        rest[rest] = movable
        reduced = z.T @ hessian @ z, z.T @ (gradient + hessian @ start), rows[movable] @ z
        found = _inequality_qp(*reduced, slack[movable])
        if found is None:  # two rows that face each other may be a rounding error apart
            allowance = (model.noise[rest] / model.units[rest]) + EPS * abs(slack[movable])
            found = _inequality_qp(*reduced, slack[movable] + allowance)
        if found is None:
            return None
        step, multipliers = start + z @ found.step, np.zeros(len(values))
        multipliers[rest] = found.multipliers / model.units[rest]
        multipliers += face.multipliers(gradient + hessian @ step - multipliers @ model.jacobian)
        candidates = [Step(step, multipliers)]
        if found.multipliers.any():
            # A dual method's error is relative to the unconstrained step, which may be huge.
            polished = Face(model, is_equality | (multipliers > 0)).minimizer(
                hessian, gradient, values
            )
            if (polished.multipliers[~is_equality] < 0).any():
                polished = Step(polished.step, multipliers)
            candidates.insert(0, polished)
    except np.linalg.LinAlgError:
        return None
    for candidate in candidates:
        if _is_consistent(model, values, candidate.step):
            return candidate
    return None


def _is_consistent(model: Model, values: Array, step: Array) -> bool:
    """Return whether the step meets the linearized rows, to half the digits of its length."""
    left = np.linalg.norm(model.distances(values + model.jacobian @ step))
    # Rows that repeat each other share their noise.
    noise = np.linalg.norm((model.noise / model.units)[(model.units > 0) & (values <= model.noise)])
    return bool(left <= model.problem.gradient_eps**0.5 * np.linalg.norm(step) + noise + EPS**2)


def solve_elastic(model: Model, hessian: Array, values: Array, prices: Array) -> Step | None:
    """Solve the subproblem with each constraint free to be violated, at a price for each unit.

    This is the Sℓ1QP subproblem of Nocedal and Wright, section 18.5. Bounds still hold.
    """
    problem, usable = model.problem, model.units > 0
    units, count = model.units[usable], len(model.gradient)
    rows, slack = model.jacobian[usable] / units[:, None], values[usable] / units
    elastic, twice = ~problem.is_bound[usable], problem.is_equality[usable]
    give = np.eye(len(rows))[:, elastic]
    linear = (prices[usable] * units)[elastic]
    # DAQP needs curvature in the slacks too. This doubles a price at the present violation.
    quadratic = linear / np.maximum(abs(slack[elastic]), 1)
    found = _inequality_qp(
        scipy.linalg.block_diag(hessian, np.diag(quadratic)),
        np.r_[model.gradient, linear],
        np.block(
            [
                [rows, give],
                [-rows[twice], give[twice]],
                [np.zeros((len(linear), count)), give[elastic]],
            ]
        ),
        np.r_[slack, -slack[twice], np.zeros(len(linear))],
    )
    if found is None:
        return None
    net = found.multipliers[: len(rows)].copy()
    net[twice] -= found.multipliers[len(rows) : len(rows) + twice.sum()]
    multipliers = np.zeros(len(values))
    multipliers[usable] = net / units
    return Step(found.step[:count], multipliers)


def _inequality_qp(hessian: Array, gradient: Array, rows: Array, slack: Array) -> Step | None:
    """Minimize gᵀu + ½uᵀHu subject to slack + rows·u ≥ 0.

    DAQP's tolerances are absolute, so it is given the same problem with H = I, rows of norm 1
    and a solution of about that size.
    """
    try:
        whitening = np.linalg.inv(np.linalg.cholesky(hessian)).T
    except np.linalg.LinAlgError:
        return None
    gradient, rows = gradient @ whitening, rows @ whitening
    norms = np.linalg.norm(rows, axis=1)
    rows, slack = rows / norms[:, None], slack / norms
    if (slack >= rows @ gradient).all():
        return Step(whitening @ -gradient, np.zeros(len(rows)))
    size = max(np.linalg.norm(gradient), -slack.min())
    if not np.isfinite(size):
        return None
    step, _, flag, info = daqp.solve(
        np.eye(len(gradient)),
        gradient / size,
        np.ascontiguousarray(-rows),
        np.minimum(slack / size, 1 / EPS),
        primal_tol=QP_TOLERANCE,
    )
    if flag != 1:
        return None
    return Step(whitening @ step * size, np.maximum(info["lam"], 0) * size / norms)
