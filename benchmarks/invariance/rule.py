"""Is `success` true in any units? Run the solver on a sweep of problems and their transformations.

The rule was fixed before any run, and is not to be changed after one:

- The error is the largest, over the variables, of |x − answer| / max(1, |answer|), after removing
  any symmetry. Both are in that variable's natural unit, and from its natural origin.
- A result is right if its error is at most max(T, 100·L), and never if it is above 0.1. T is 1e-6
  in float64 and 1e-3 in float32. L is what the data allow, and is known before the run:
  - It is LAPACK's error in that precision, or 0 where it has no routine. A subproblem counts, such
    as the linear system on the known active set, or the residuals linearized at the answer.
  - For a smooth problem by differences, it is at least eps^(2/3)·S / μ. Here μ is the Lagrangian's
    least curvature at the answer, along the active constraints. S = |f| + ‖∇f‖ + ‖H‖ is the size
    of the cost's terms. For `least_squares`, which differences the residuals, S = ‖J‖·(‖r‖ + √μ).
- A run is solved if it claims success and is right. A false success claims it and is not right.
  Anything else is a failure, and so is an exception.
- A curve fit from a poor start may succeed at another strict local minimum, which is neither false
  nor solved. Newton's method from the result, in float64 with the exact Hessian, must converge to
  a point where that is positive definite, and the result must be right for that point.
- A problem is in reach if it is smooth, starts neither on a plateau nor from a poor guess at a
  curve, and has 100·L ≤ 0.1. What the solver did has no part in this.

Run: python -m benchmarks.invariance --stride 11 --list
"""

import math

import numpy as np
import scipy.linalg
import torch
from scipy.optimize import LinearConstraint
from torch.autograd.functional import hessian, jacobian

from .base import Array, Base

TOLERANCE = {"float64": 1e-6, "float32": 1e-3}
FACTOR = 100
CEILING = 0.1
ACTIVE = 1e-3  # far above rounding, and far below the least slack that a family leaves


def _sizes(base: Base, answer: Array) -> Array:
    return np.maximum(base.unit, abs(answer))


def error(base: Base, z: Array, answer: Array) -> float:
    if not np.isfinite(z).all():
        return math.inf
    return float((abs(base.fold(z) - base.fold(answer)) / _sizes(base, answer)).max())


def threshold(precision: str, limit: float) -> float:
    return min(CEILING, max(TOLERANCE[precision], FACTOR * limit))


def in_reach(base: Base, limit: float) -> bool:
    return base.smooth and base.near and FACTOR * limit <= CEILING


def strict_minimum(reference: Base, z: Array) -> Array | None:
    """Return where Newton's method converges to from z, if that is a strict local minimum."""
    for _ in range(30):
        point = torch.from_numpy(z)
        g, h = jacobian(reference.cost, point).numpy(), hessian(reference.cost, point).numpy()
        if not (np.isfinite(h).all() and np.isfinite(g).all() and (h.diagonal() > 0).all()):
            return None
        d = h.diagonal() ** -0.5
        values, vectors = np.linalg.eigh(d[:, None] * h * d)
        if abs(values).min() < 1e-13:  # singular, to rounding
            return None
        step = d * (vectors @ (vectors.T @ (d * g) / values))
        z = z - step
        if (abs(step) < 1e-9 * _sizes(reference, z)).all():
            return z if values[0] > 0 else None
    return None


def limit(reference: Base, answer: Array, precision: str, differenced: bool) -> float:
    """Return L."""
    by_lapack = _lapack_error(reference, answer, precision)
    if not (differenced and reference.smooth):
        return by_lapack
    return max(by_lapack, float(np.finfo(precision).eps) ** (2 / 3) * _spread(reference, answer))


def _held(base: Base, answer: Array) -> Array:
    low, high = base.bounds or (-np.inf, np.inf)
    return (answer == low) | (answer == high)


def _lapack_error(reference: Base, answer: Array, precision: str) -> float:
    if not reference.residuals:
        return 0.0 if reference.lapack is None else error(reference, reference.lapack, answer)
    free, point, solution = ~_held(reference, answer), torch.from_numpy(answer), answer.copy()
    j = jacobian(reference.fun, point).numpy()[:, free]
    target = j @ answer[free] - reference.fun(point).numpy()
    q, r = scipy.linalg.qr(j.astype(precision), mode="economic")
    if not r.diagonal().all():
        return math.inf
    solution[free] = scipy.linalg.solve_triangular(r, q.T @ target.astype(precision))
    return error(reference, solution, answer)


def _spread(reference: Base, answer: Array) -> float:
    """Return S / μ, with each variable measured as its error is."""
    point, sizes = torch.from_numpy(answer), _sizes(reference, answer)
    g = jacobian(reference.cost, point).numpy()
    normals = np.eye(len(answer))[_held(reference, answer)]

    def active(z: torch.Tensor) -> torch.Tensor:
        parts = [torch.from_numpy(normals) @ z]
        for c in reference.constraints:
            values = torch.from_numpy(c.A) @ z if isinstance(c, LinearConstraint) else c.fun(z)
            at = values.numpy(force=True)
            parts.append(values[torch.from_numpy(np.minimum(at - c.lb, c.ub - at) < ACTIVE)])
        return torch.cat(parts)

    rows = jacobian(active, point).numpy() if len(active(point)) else normals
    multipliers = torch.from_numpy(np.linalg.lstsq(rows.T, g)[0])
    h = hessian(lambda z: reference.cost(z) - multipliers @ active(z), point).numpy()
    h, tangents = sizes[:, None] * h * sizes, scipy.linalg.null_space(rows * sizes)
    if not tangents.size:  # a vertex, which no error in a slope moves
        return 0.0
    least, cost = np.linalg.eigvalsh(tangents.T @ h @ tangents)[0], float(reference.cost(point))
    if least <= 0:
        return math.inf
    if reference.least_squares:
        j = jacobian(reference.fun, point).numpy() * sizes
        return float(np.linalg.norm(j, 2) * ((2 * cost) ** 0.5 + least**0.5) / least)
    return float((abs(cost) + np.linalg.norm(g * sizes) + np.linalg.norm(h, 2)) / least)


def at_another_minimum(reference: Base, z: Array, precision: str, differenced: bool) -> bool:
    """Return whether a fit from a poor start is right for some strict local minimum."""
    other = strict_minimum(reference, z) if reference.other_minima else None
    if other is None:
        return False
    allowed = threshold(precision, limit(reference, other, precision, differenced))
    return error(reference, z, other) <= allowed
