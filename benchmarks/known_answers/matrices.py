"""Families on rotations, and on matrices of a given sign, rank or norm."""

import math

import numpy as np
import scipy.linalg
import torch

import manifold_caution as mc

from .draws import Array, Draw, Instance, divide, inner, multiplier
from .references import centred_form, error_of_product, flat_error, refined_solve, relative_error


def rotations(draw: Draw) -> Instance:
    """Procrustes' problem, −⟨HA, X⟩ with H positive definite. The answer is the rotation A."""
    n = max(3, math.isqrt(draw.size))

    def proper(q: Array) -> Array:
        return q * np.r_[np.sign(np.linalg.det(q)), np.ones(n - 1)]

    # H gives up its last bits, so that its product with eighths is exact.
    unit = 16 * 2.0 ** math.frexp(draw.condition)[1] * float(np.finfo(draw.precision).eps)
    h, answer = np.round(draw.hessian(n) / unit) * unit, proper(draw.exact_axes(n))
    start = proper(draw.orthonormal(n, n))
    if draw.origin != "random":
        flipped = np.linalg.eigh(h)[1][:, slice(2) if draw.origin == "saddle" else slice(n % 2, n)]
        start = answer - 2 * flipped @ flipped.T @ answer
    u, _, vh = scipy.linalg.svd(draw.working(h @ answer))
    m = draw.put(h @ answer)
    return Instance(
        mc.Rotations(),
        lambda x: -inner(m, x),
        lambda x: -m,
        start,
        answer,
        relative_error,
        u @ vh,
        draw.origin,
    )


def _mild_positive(draw: Draw, n: int) -> Array:
    return draw.hermitian(draw.rng.uniform(0.5, 2, n), draw.orthonormal(n, n))


def likelihood(draw: Draw) -> Instance:
    """A Gaussian's tr(SX) − log det X, whose answer is S⁻¹."""
    n = max(2, math.isqrt(draw.size))
    matrix = draw.hermitian(draw.spectrum(n) / math.sqrt(draw.condition), draw.axes(n))
    answer, lapack = refined_solve(draw, matrix, np.eye(n))
    s, slogdet = draw.put(matrix), (torch if draw.gradient == "autograd" else np).linalg.slogdet
    return Instance(
        mc.PositiveDefinite(),
        lambda x: inner(s, x) - slogdet(x)[1],
        lambda x: s - divide(x, np.eye(n, dtype=x.dtype)).T,
        _mild_positive(draw, n),
        answer,
        relative_error,
        lapack,
    )


def riccati(draw: Draw) -> Instance:
    """tr(H(X − A)X⁻¹(X − A)), which is geodesically convex, and zero at A."""
    n = max(2, math.isqrt(draw.size))
    answer = _mild_positive(draw, n)
    h, a = draw.put(draw.hessian(n)), draw.put(answer)

    def jac(x: Array) -> Array:
        e = divide(x, x - a)
        return 2 * e @ h - e @ h @ e.T

    return Instance(
        mc.PositiveDefinite(),
        lambda x: inner((x - a) @ h, divide(x, x - a)),
        jac,
        _mild_positive(draw, n),
        answer,
        relative_error,
    )


def _singular(draw: Draw, n: int, values: Array) -> Array:
    """Return a matrix of n rows with these singular values."""
    return draw.round(draw.axes(n)[:, : len(values)] * values @ draw.axes(len(values)))


def fixed_rank(draw: Draw) -> Instance:
    """The nearest matrix of a rank. Those singular values, squared, span the condition number."""
    n, rank = draw.tall(draw.size // 2)
    m = min(n, rank + 4)
    values = np.r_[draw.spectrum(rank, 1 / 2)[::-1], np.linspace(0.5, 0.1, m - rank)]
    target = _singular(draw, n, values)

    def factors(matrix: Array, kept: Array) -> tuple[Array, Array]:
        u, s, vh = scipy.linalg.svd(matrix, full_matrices=False)
        return u[:, kept] * np.sqrt(s[kept]), vh[kept].T * np.sqrt(s[kept])

    origin = "random" if draw.origin == "random" else "saddle"
    start = draw.normal(n, rank), draw.normal(m, rank)
    b = draw.put(target)
    return Instance(
        mc.FixedRank(),
        lambda x: ((x[0] @ x[1].T - b) ** 2).sum() / 2,
        lambda x: ((x[0] @ x[1].T - b) @ x[1], (x[0] @ x[1].T - b).T @ x[0]),
        start if origin == "random" else factors(target, draw.columns(m, rank)),
        factors(target, np.arange(rank)),
        error_of_product,
        factors(draw.working(target), np.arange(rank)),
        origin,
    )


def weighted_rank(draw: Draw) -> Instance:
    """½‖H^½(LRᵀ − A)‖², where A has the rank exactly. In H^½L, it is an unweighted fit."""
    n, rank = draw.tall(draw.size // 2)
    left = draw.exact_axes(n)[:, :rank] * draw.rng.integers(4, 16, rank) / 4
    right = draw.exact_axes(n)[:, :rank]
    fun, jac = centred_form(draw, draw.hessian(n), left @ right.T, np.zeros((n, n)))
    return Instance(
        mc.FixedRank(),
        lambda x: fun(x[0] @ x[1].T),
        lambda x: (jac(x[0] @ x[1].T) @ x[1], jac(x[0] @ x[1].T).T @ x[0]),
        (draw.normal(n, rank), draw.normal(n, rank)),
        (left, right),
        error_of_product,
    )


def _spectral_start(draw: Draw, n: int, p: int, radius: float) -> Array:
    start = draw.normal(n, p)
    return start * (radius / np.linalg.norm(start, 2))


def spectral_sphere(draw: Draw) -> Instance:
    """The nearest point to a matrix with one singular value beyond the radius, so at no kink.

    Turning the singular vectors meets a curvature that grows with that value.
    """
    (n, p), radius = draw.tall(draw.size), draw.pick(1.0, 2.0)
    values = np.r_[1 + math.sqrt(draw.condition), np.linspace(0.7, 0.2, p - 1)]
    target = _singular(draw, n, radius * values)

    def clipped(matrix: Array) -> Array:
        u, s, vh = scipy.linalg.svd(matrix, full_matrices=False)
        return u * np.minimum(s, radius) @ vh

    return Instance(
        mc.SpectralSphere(radius),
        *centred_form(draw, np.eye(n), target, 0 * target),
        _spectral_start(draw, n, p, radius),
        clipped(target),
        relative_error,
        clipped(draw.working(target)),
    )


def spectral_kink(draw: Draw, ball: bool = False) -> Instance:
    """A convex quadratic whose slope at the answer presses some singular values to the radius.

    On the sphere, two or more are pressed. Any other stationary point would differ by rank one
    from the free minimiser, which has two singular values beyond the radius, so there is none.
    """
    (n, p), radius = draw.tall(draw.size), draw.pick(1.0, 2.0)
    pressed = int(draw.rng.integers(0 if ball else 2, p, endpoint=True))
    u, v = draw.exact_axes(n)[:, :p], draw.exact_axes(p)
    values = np.r_[np.ones(pressed), draw.rng.integers(2, 13, p - pressed) / 16]
    answer = radius * (u * values @ v.T)
    slope = -multiplier(draw) * u[:, :pressed] @ v[:, :pressed].T
    return Instance(
        mc.SpectralBall(radius) if ball else mc.SpectralSphere(radius),
        *centred_form(draw, draw.hessian(n), answer, slope),
        _spectral_start(draw, n, p, radius / 2 if ball else radius),
        answer,
        flat_error if ball else relative_error,
    )
