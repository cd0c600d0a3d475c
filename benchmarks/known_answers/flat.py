"""Families in flat space."""

import math
from typing import Any

import numpy as np
import scipy.linalg

import manifold_caution as mc

from .draws import Array, Draw, Instance, inner
from .references import (
    _residual,
    flat_error,
    quadratic_form,
    refined_eigenvectors,
    refined_solve,
    up_to_phases,
)


def quadratic(draw: Draw) -> Instance:
    """A linear system, as ½xᵀHx − bᵀx."""
    h = draw.hessian(n := draw.size)
    b = draw.round(h @ draw.normal(n))
    answer, lapack = refined_solve(draw, h, b)
    return Instance(
        mc.Euclidean(), *quadratic_form(draw, h, b), draw.normal(n), answer, flat_error, lapack
    )


def soft_absolute(draw: Draw) -> Instance:
    """Σ wᵢ(√(1 + yᵢ²) − 1) with y = Q(x − answer): convex, and nearly linear far away."""
    answer = draw.round(draw.normal(n := draw.size))
    q, w, a = draw.put(draw.axes(n)), draw.put(draw.spectrum(n)), draw.put(answer)

    def fun(x: Any) -> Any:
        squares = (q @ (x - a)) ** 2
        return inner(w, squares / (1 + (1 + squares) ** 0.5))

    def jac(x: Array) -> Array:
        y = q @ (x - a)
        return q.T @ (w * y / np.sqrt(1 + y * y))

    return Instance(mc.Euclidean(), fun, jac, draw.normal(n), answer, flat_error)


def double_well(draw: Draw) -> Instance:
    """½xᵀAx + ¼‖x‖⁴, where A has one negative eigenvalue λ. The answer is ±√−λ·v; 0 is a saddle."""
    n = max(3, draw.size)
    matrix = draw.hermitian(np.r_[-2, draw.spectrum(n - 1)], draw.axes(n))
    vectors, lapack = refined_eigenvectors(draw, matrix, 1)
    v, a = vectors[:, 0], draw.put(matrix)
    answer = v * math.sqrt(-v @ _residual(matrix, v, 0 * v))
    least = scipy.linalg.eigvalsh(draw.working(matrix))[0]
    origin = "random" if draw.origin == "random" else "saddle"
    return Instance(
        mc.Euclidean(),
        lambda x: inner(x, a @ x) / 2 + inner(x, x) ** 2 / 4,
        lambda x: a @ x + inner(x, x) * x,
        draw.normal(n) if origin == "random" else np.zeros(n),
        answer,
        up_to_phases,
        lapack[:, 0] * math.sqrt(-least),
        origin,
    )
