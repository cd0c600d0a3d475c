"""Truncated conjugate gradients (Steihaug, 1983), for a problem too large for a dense Hessian."""

from typing import NamedTuple

import numpy as np

from ...problems.objective import PerProblem
from ..arrays import Vector, choose, dot, dots, namespace, norm, scaled, some, unit, where
from .chart import negligible_share
from .products import Hessian

FLAT_SHARE = 1e-3
"""A direction that leads to the boundary is left for the next step if it holds less than this share
of the gradient. It may be a symmetry, along which a long move would only undo the rest. The
first direction is always taken, or there would be no step."""


class Step(NamedTuple):
    """A step that lowers a quadratic model."""

    vector: Vector
    curvature: PerProblem
    """pᵀHp."""
    is_inside: PerProblem
    """Whether the radius did not limit it."""


class Solution(NamedTuple):
    step: Step
    residual: PerProblem
    """The least that was reached."""
    direction: Vector
    """The direction of least curvature that was met."""
    least_curvature: PerProblem
    products: int


def truncated_cg(
    hessian: Hessian,
    gradient: Vector,
    wanted: PerProblem,
    target: PerProblem,
    radius: PerProblem,
    limit: int,
    shift: PerProblem | None = None,
    error: PerProblem = 0.0,
) -> Solution:
    """Minimize gᵀp + ½·pᵀ(H + shift)p within `radius`, until the residual is under `target`.

    Along a symmetry the curvature is zero, and dividing by it magnifies the residual's `error`.
    So below that, the solve ends before it drifts by a length that matters.
    """
    chart, r = hessian.chart, hessian.chart.face(gradient)  # no step removes what is off the face
    p = d = hd = weakest = namespace(r).zeros_like(r)
    first = residual = norm(r)
    zero, count = np.zeros_like(first)[()], 0
    curvature, least, model, square, drift = zero + 1, zero + np.inf, zero, zero, zero
    along = zero
    active, is_inside = wanted & (first > 0), zero == 0
    most_drift = negligible_share(chart.eps) / 2
    while some(active) and count < limit:
        z, count = chart.precondition(r, shift is not None), count + 1
        # Explicit conjugation tolerates inexact products (Notay, 2000). Rounding leaves the face.
        along = dot(z, hd) if chart.is_preconditioned else along
        d = unit(chart.face(scaled(along / curvature, d) - z))
        hd = hessian.times(d, active)
        hd = hd if shift is None else hd + scaled(shift, d)
        slope, curvature, overlap = dots((r, d), (d, hd), (p, d))
        if some(is_weaker := active & (curvature < least)):
            least, weakest = where(is_weaker, curvature, least), choose(is_weaker, d, weakest)
        t, room = -slope / curvature, radius * radius - square
        leaves = active & ~((curvature > 0) & (t * (2 * overlap + t) < room))
        drift = drift + abs(t) * (residual <= error)
        is_still = ~active | (drift > most_drift)
        if some(leaves | is_still):
            to_boundary = np.copysign(np.sqrt(overlap * overlap + abs(room)), -slope) - overlap
            can_wait = (abs(slope) < FLAT_SHARE * first) & (count > 1)
            is_still = is_still | leaves & (can_wait | (radius == np.inf))
            t = where(is_still, 0.0, where(leaves, to_boundary, t))
            is_inside = is_inside & ~(leaves & ~is_still)
            active = active & ~leaves & ~is_still
            curvature, d = where(t == 0, 1.0, curvature), choose(t != 0, d)
        p, r = p + scaled(t, d), r + scaled(t, hd)
        model, square = model + t * t * curvature, square + t * (2 * overlap + t)
        size, along = dots((r, r), (r, hd))
        residual = where(size < residual * residual, size**0.5, residual)
        active = active & (residual > target)
    least = least if shift is None else least - shift
    return Solution(Step(p, model, is_inside), residual, weakest, least, count)
