"""Solve a batch of symmetric systems that may be indefinite, singular and in any units.

Each function also returns the share of each right-hand side that no solution explains.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..manifolds.linalg import eigh, nonzero, seeded_normal
from ..problems.tangents import pooled

Operator = Callable[[Tensor], Tensor]

BALANCINGS, PROBES = 12, 4
"""Each of Ruiz's rounds halves the logarithm of the rows' spread."""
STEPS_PER_UNKNOWN, LEAST_STEPS = 10, 1000
"""Rounding makes Lanczos's method take more steps than the system has unknowns."""


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _balanced(row_squares: Operator, like: Tensor, pools: np.ndarray) -> Tensor:
    """Return the d for which diag(d)·K·diag(d) has rows of about one norm, given their squares."""
    scales, index = torch.ones_like(like), torch.from_numpy(pools).to(like.device)
    for _ in range(BALANCINGS):
        squares = pooled(row_squares(scales).double(), index)
        factors = torch.where(squares > 0, squares**-0.25, 1).to(like)
        scales = scales * factors
        if not (factors.log().abs() > 1).any():
            break
    return scales


def solve_densely(
    times: Operator, b: Tensor, rows: Tensor, pools: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Solve in the span of the `rows`, which lie along the first axis, by a pseudoinverse."""
    if not len(rows):
        return 0 * b, 0 * b[..., 0]
    images, rows = torch.stack([times(row) for row in rows], -2), rows.movedim(0, -2)
    matrix, b = images @ rows.mT, (rows @ b[..., None])[..., 0]

    def scaled(d: Tensor) -> Tensor:
        return matrix * d[..., None] * d[..., None, :]

    d = _balanced(lambda d: scaled(d).double().square().sum(-1), b, pools)
    values, vectors = eigh(scaled(d))
    # Along a gauge the curvature is as small as the gradient that the solver has left.
    is_null = values.abs() <= torch.finfo(b.dtype).eps ** 0.75 * values.abs().amax(-1, keepdim=True)
    parts = ((d * b)[..., None, :] @ vectors)[..., 0, :]
    y = d * (vectors @ torch.where(is_null, 0, parts / values)[..., None])[..., 0]
    left = (parts * is_null).norm(dim=-1) / nonzero(parts.norm(dim=-1))
    return (y[..., None, :] @ rows)[..., 0, :], left


def solve_iteratively(
    times: Operator, b: Tensor, restrict: Operator, pools: np.ndarray, given: Operator | None
) -> tuple[Tensor, Tensor]:
    """Solve on the subspace of `restrict`, with a `given` preconditioner or else with scales."""

    def row_squares(d: Tensor) -> Tensor:
        probes = (restrict(d * seeded_normal(b, seed).sign()) for seed in range(PROBES))
        return torch.stack([(d * times(z)).double().square() for z in probes]).mean(0)

    if given is None:
        d = _balanced(row_squares, b, pools)
        return _minres(times, b, lambda r: restrict(d * d * restrict(r)))
    return _minres(times, b, lambda r: restrict(given(restrict(r))))


def _minres(times: Operator, b: Tensor, precondition: Operator) -> tuple[Tensor, Tensor]:
    """Paige and Saunders's (1975) method: Lanczos's recurrence, and a QR of its tridiagonal."""
    eps = torch.finfo(b.dtype).eps
    r, z = b, precondition(b)
    beta = first = residual = _dot(r, z).abs().sqrt()
    x = u_before = w = w_before = torch.zeros_like(b)
    zero, is_active = torch.zeros_like(beta), beta > 0
    cosine, sine, next_above, next_far, norm = zero - 1, zero, zero, zero, zero
    for _ in range(max(STEPS_PER_UNKNOWN * b.shape[-1], LEAST_STEPS)):
        if not is_active.any():
            break
        u, v = ((part / beta).where(is_active, 0) for part in (r, z))
        r = times(v) - beta * u_before
        alpha = _dot(v, r)
        r, u_before = r - alpha * u, u
        beta = _dot(r, z := precondition(r)).abs().sqrt()
        # The last rotation, applied to the new column.
        above, far = cosine * next_above + sine * alpha, next_far
        diagonal = sine * next_above - cosine * alpha
        next_above, next_far = -cosine * beta, sine * beta
        norm = torch.maximum(norm, torch.hypot(alpha, beta))
        # If K maps the residual to nearly nothing, the rest of b lies in its null space.
        is_active = is_active & (torch.hypot(diagonal, next_above) > eps**0.6 * norm)
        gamma = nonzero(torch.hypot(diagonal, beta))
        cosine, sine = diagonal / gamma, beta / gamma
        w, w_before = ((v - far * w_before - above * w) / gamma).where(is_active, 0), w
        x, residual = x + cosine * residual * w, (sine * residual).where(is_active, residual)
        is_active = is_active & (residual > eps**0.7 * first) & (beta > 0)
    return x, (residual / nonzero(first))[..., 0]
