"""Solve a batch of symmetric systems that may be indefinite, singular and in any units.

Each function also returns the share of each right-hand side that no solution explains.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..manifolds.linalg import dot, eigh, nonzero, seeded_normal, sym
from ..problems.point import wide
from ..problems.tangents import pooled

Operator = Callable[[Tensor], Tensor]

BALANCINGS, PROBES = 12, 4
"""Each of Ruiz's rounds halves the logarithm of the rows' spread."""
STEPS_PER_UNKNOWN, LEAST_STEPS = 10, 1000
"""Rounding makes Lanczos's method take more steps than the system has unknowns."""


def _balanced(row_squares: Operator, like: Tensor, pools: np.ndarray) -> Tensor:
    """Return the d for which diag(d)·K·diag(d) has rows of about one norm, given their squares."""
    scales, index = torch.ones_like(like), torch.from_numpy(pools).to(like.device)
    for _ in range(BALANCINGS):
        squares = pooled(row_squares(scales), index)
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
    rows, eps = rows.movedim(0, -2), torch.finfo(b.dtype).eps

    def measured(rows: Tensor, length: float = 1.0) -> Tensor:
        images = torch.stack([times(length * row) for row in rows.unbind(-2)], -2)
        return wide(images) @ wide(rows).mT / length

    def scaled(d: Tensor) -> Tensor:
        return matrix * d[..., None] * d[..., None, :]

    matrix = measured(rows)
    d = _balanced(lambda d: scaled(d).square().sum(-1), matrix[..., 0], pools)
    values, vectors = eigh(scaled(d))
    rows, greatest = (
        vectors.mT * d[..., None, :] @ wide(rows),
        nonzero(values.abs().amax(-1, keepdim=True)),
    )
    parts, is_null = (rows @ wide(b)[..., None])[..., 0], torch.zeros_like(values, dtype=torch.bool)
    left = parts * is_null
    if (values.abs() < eps**0.5 * greatest).any():
        # The stiff directions' rounding has blurred the weak ones, so measure along each alone. Two
        # lengths round differently, which shows how much of a curvature is only rounding.
        lengths = values.abs().maximum(eps * greatest).rsqrt()
        rows = (rows * lengths[..., None]).to(b)
        first, second = measured(rows), measured(rows, 1.37)
        values, vectors = eigh(sym(first + second) / 2)
        noise = ((first - second) @ vectors).norm(dim=-2)
        is_null = values.abs() <= (10 * noise).clamp_min(1000 * eps)
        left, rows = (parts[..., None, :] @ vectors)[..., 0, :] * is_null, vectors.mT @ wide(rows)
    moves = torch.where(is_null, 0, (rows @ wide(b)[..., None])[..., 0] / values)
    return (moves[..., None, :] @ rows)[..., 0, :].to(b), left.norm(dim=-1) / nonzero(
        parts.norm(dim=-1)
    )


def solve_iteratively(
    times: Operator, b: Tensor, restrict: Operator, pools: np.ndarray, given: Operator | None
) -> tuple[Tensor, Tensor]:
    """Solve on the subspace of `restrict`, with a `given` preconditioner or else with scales."""

    def row_squares(d: Tensor) -> Tensor:
        probes = (restrict(d * seeded_normal(b, seed).sign()) for seed in range(PROBES))
        return torch.stack([wide(d * times(z)).square() for z in probes]).mean(0)

    if given is None:
        d = _balanced(row_squares, b, pools)
        return _minres(times, b, lambda r: restrict(d * d * restrict(r)))
    return _minres(times, b, lambda r: restrict(given(restrict(r))))


def _minres(times: Operator, b: Tensor, precondition: Operator) -> tuple[Tensor, Tensor]:
    """Paige and Saunders's (1975) method: Lanczos's recurrence, and a QR of its tridiagonal."""
    eps = torch.finfo(b.dtype).eps
    r, z = b, precondition(b)
    beta = first = residual = dot(r, z, 1).abs().sqrt()
    x = u_before = w = w_before = torch.zeros_like(b)
    zero, is_active = torch.zeros_like(beta), beta > 0
    cosine, sine, next_above, next_far, norm = zero - 1, zero, zero, zero, zero
    for _ in range(max(STEPS_PER_UNKNOWN * b.shape[-1], LEAST_STEPS)):
        if not is_active.any():
            break
        u, v = ((part / beta).where(is_active, 0) for part in (r, z))
        r = times(v) - beta * u_before
        alpha = dot(v, r, 1)
        r, u_before = r - alpha * u, u
        beta = dot(r, z := precondition(r), 1).abs().sqrt()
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
