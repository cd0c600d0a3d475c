"""Distances to an answer, and answers from LAPACK with more digits."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg

from .draws import Array, Draw, inner


def relative_error(x: Array, answer: Array) -> float:
    return float(np.linalg.norm(x - answer) / np.linalg.norm(answer))


def flat_error(x: Array, answer: Array) -> float:
    return float(np.linalg.norm(x - answer) / max(1.0, float(np.linalg.norm(answer))))


def up_to_phases(x: Array, answer: Array, axis: int = 0) -> float:
    overlap = (answer.conj() * x).sum(axis, keepdims=True)
    return relative_error(x, answer * np.exp(1j * np.angle(overlap)))


def up_to_basis(x: Array, answer: Array) -> float:
    u, _, vh = np.linalg.svd(answer.conj().T @ x)
    return relative_error(x, answer @ u @ vh)


def error_of_product(x: tuple[Array, Array], answer: tuple[Array, Array]) -> float:
    return relative_error(x[0] @ x[1].T, answer[0] @ answer[1].T)


def _residual(a: Array, x: Array, b: Array) -> Array:
    """Return a·x − b with about 20 more bits than float64 gives.

    The product of the leading 20 bits of each factor is exact, and the rest is small.
    """

    def leading(m: Array) -> Array:
        unit = 2.0 ** (math.frexp(np.abs(m).max())[1] - 20)
        return np.round(m / unit) * unit

    a1, x1 = leading(a), leading(x)
    return (a1 @ x1 - b) + (a1 @ (x - x1) + (a - a1) @ x)


def refined_solve(draw: Draw, a: Array, b: Array) -> tuple[Array, Array]:
    """Return the solution of a·x = b, and LAPACK's in the problem's precision."""
    factor = scipy.linalg.lu_factor(a)
    x = scipy.linalg.lu_solve(factor, b)
    for _ in range(3):
        x -= scipy.linalg.lu_solve(factor, _residual(a, x, b))
    return x, scipy.linalg.lu_solve(scipy.linalg.lu_factor(draw.working(a)), draw.working(b))


def refined_eigenvectors(
    draw: Draw, a: Array, p: int, b: Array | None = None
) -> tuple[Array, Array]:
    """Return all eigenvectors with the least p refined, and LAPACK's p in the problem's precision.

    Each refinement is first-order perturbation theory on an accurate residual.
    """
    values, vectors = scipy.linalg.eigh(a, b)
    lapack = vectors
    if draw.single:
        lapack = scipy.linalg.eigh(draw.working(a), b if b is None else draw.working(b))[1]
    x, least = vectors[:, :p], values[:p]
    for _ in range(3):
        parts = vectors.conj().T @ _residual(a, x, (x if b is None else b @ x) * least)
        gaps = least - values[:, None]
        np.fill_diagonal(gaps, np.inf)
        x, least = x + vectors @ (parts / gaps), least + parts.diagonal().real
    x = x / np.sqrt((x.conj() * (x if b is None else b @ x)).sum(0).real)
    return np.c_[x, vectors[:, p:]], lapack[:, :p]


def quadratic_form(draw: Draw, h: Array, b: Array) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return ½xᵀHx − bᵀx and its gradient."""
    h, b = draw.put(h), draw.put(b)
    return lambda x: inner(x, h @ x / 2 - b), lambda x: h @ x - b


def centred_form(
    draw: Draw, h: Array, answer: Array, slope: Array
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the quadratic with Hessian H and this slope at the answer, and its gradient."""
    h, a, g = draw.put(h), draw.put(answer), draw.put(slope)
    return lambda x: inner(x - a, h @ (x - a) / 2 + g), lambda x: h @ (x - a) + g
