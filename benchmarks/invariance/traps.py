"""Families in which a point that is no minimum looks like one. Each has one minimiser."""

from typing import Any

import numpy as np
from scipy.optimize import LinearConstraint, NonlinearConstraint

from .base import Base, Draw, library, up_to_sign


def plateau(draw: Draw) -> Base:
    """A start at which the cost underflows or is flat to rounding, in all variables or in some."""
    answer = draw.eighths(-1, 1, n := min(draw.size, 5))
    a, far = draw.put(answer), draw.signs(n) * draw.rng.uniform(1, 1.5, n)
    some = draw.rng.permutation(n) < draw.rng.integers(1, n)
    partly = answer + far * np.where(some, 30, 0.5)

    def well(z: Any) -> Any:
        return -library(z).exp(-((z - a) ** 2).sum())

    def wells(z: Any) -> Any:
        return -library(z).exp(-((z - a) ** 2)).sum()

    def saturated(z: Any) -> Any:
        return library(z).tanh(z) - library(z).tanh(a)

    return draw.turn(
        Base("underflow", well, answer + 30 * far, answer, near=False),
        Base("rounding", lambda z: 1 + well(z), answer + 7 * far / n**0.5, answer, near=False),
        Base("some underflow", wells, partly, answer, near=False),
        Base("some saturated", saturated, partly, answer, residuals=True, near=False),
    )


def kink(draw: Draw) -> Base:
    """A convex cost with a kink at the answer, where 0 is well inside its subdifferential."""
    n = draw.size
    answer = draw.eighths(0.25, 2, n) * draw.signs(n) * (draw.rng.permutation(n) >= n // 2)
    subgradient = np.where(answer == 0, draw.rng.uniform(-0.7, 0.7, n), np.sign(answer))
    rows = draw.round(draw.normal(3 * n, n))
    gaps = np.r_[np.zeros(n // 2), draw.signs(3 * n - n // 2)]
    shares = np.where(gaps == 0, draw.rng.uniform(0.25, 0.75, 3 * n), gaps > 0)
    faces = rows[: n // 2 + 1] - rows[: n // 2 + 1].mean(0)
    hessian = draw.hermitian(draw.spectrum(n, 1 / 3), draw.axes(n))
    data = answer, subgradient, rows, gaps, rows.T @ shares, faces, hessian
    a, s, x, gap, pull, f, h = map(draw.put, data)

    def lasso(z: Any) -> Any:
        return (z - a) @ (h @ (z - a) / 2 - s) + abs(z).sum()

    def hinge(z: Any) -> Any:
        return (z - a) @ ((z - a) / 2 + pull) + (gap - x @ (z - a)).clip(min=0).sum()

    def largest(z: Any) -> Any:
        return (z - a) @ h @ (z - a) / 2 + (f @ (z - a)).max()

    def absolute(z: Any) -> Any:
        return abs(x @ (z - a)).sum()

    fun = draw.turn(lasso, hinge, largest, absolute)
    return Base(fun.__name__, fun, draw.pick(np.zeros(n), draw.normal(n)), answer, smooth=False)


def corner(draw: Draw) -> Base:
    """A start at a vertex with no slope, from which the way down leaves several bounds at once."""
    order = draw.rng.permutation(n := max(3, draw.size))
    i, j, depth = int(order[0]), int(order[1]), draw.rng.uniform(2.5, 4)
    zeros, ones, answer = np.zeros(n), np.ones(n), np.isin(np.arange(n), (i, j)).astype(float)
    others, weights = draw.put(1 - answer), 2.0 ** draw.rng.integers(-1, 2, 3)

    def pair(z: Any) -> Any:
        return z @ z - depth * z[i] * z[j] + 10 * z[i] * (others @ z)

    return draw.turn(
        Base("pair in bounds", pair, zeros, answer, bounds=(zeros, ones)),
        Base("pair in rows", pair, zeros, answer, constraints=(LinearConstraint(np.eye(n), 0, 1),)),
        Base(
            "product",
            lambda z: -z.prod(),
            np.zeros(3),
            1 / weights,
            bounds=(np.zeros(3), np.full(3, np.inf)),
            constraints=(LinearConstraint([weights], ub=3),),
        ),
    )


def third_order(draw: Draw) -> Base:
    """u³/3 + u⁴/4 along one axis and a bowl along the rest, from the saddle or from above it."""
    axes, saddle = draw.exact_axes(n := draw.size) * draw.signs(n), draw.eighths(-1, 1, n)
    q, s, w = map(draw.put, (axes, saddle, draw.spectrum(n - 1, 0.5)))

    def fun(z: Any) -> Any:
        u = q @ (z - s)
        return u[0] ** 3 / 3 + u[0] ** 4 / 4 + w @ u[1:] ** 2 / 2

    form, start = draw.turn(("on it", saddle), ("above it", saddle + axes.sum(0)))
    return Base(form, fun, start, saddle - axes[0])


def rank_one(draw: Draw) -> Base:
    """A rank-one fit with a ridge of ¼, from zeros. The answer is the SVD's."""
    p = max(2, draw.size // 2)
    matrix = draw.round(draw.orthonormal(p, p) * np.geomspace(3, 0.5, p) @ draw.orthonormal(p, p))
    u, values, vt = np.linalg.svd(matrix)
    answer, m = (values[0] - 1 / 4) ** 0.5 * np.r_[u[:, 0], vt[0]], draw.put(matrix)

    def fun(z: Any) -> Any:
        return library(z).concatenate([(z[:p, None] * z[p:] - m).ravel(), z / 2])

    facts = {"fold": up_to_sign(answer), "residuals": True, "summed": draw.pick(True, False)}
    return Base("rank one", fun, np.zeros(2 * p), answer, **facts)


def hilltop(draw: Draw) -> Base:
    """The residuals z² − c and z/8, from their maximum at 0."""
    c = draw.put(heights := draw.eighths(0.5, 2, draw.size))

    def fun(z: Any) -> Any:
        return library(z).concatenate([z**2 - c, z / 8])

    facts = {"fold": np.abs, "residuals": True, "summed": draw.pick(True, False)}
    return Base("hilltop", fun, np.zeros(draw.size), (heights - 1 / 128) ** 0.5, **facts)


def twins(draw: Draw) -> Base:
    """Pairs of numbers from their sums and their sums of squares, starting all equal."""
    p = draw.size // 2
    a = draw.put(answer := np.stack([draw.eighths(-1.5, -0.5, p), draw.eighths(0.5, 1.5, p)]))

    def fun(z: Any) -> Any:
        return library(z).concatenate([(z.reshape(2, p) ** k - a**k).sum(0) for k in (1, 2)])

    def fold(z: Any) -> Any:
        return np.sort(z.reshape(2, p), axis=0).ravel()

    facts = {"fold": fold, "residuals": True, "summed": draw.pick(True, False)}
    return Base("twins", fun, np.ones(2 * p), answer.ravel(), **facts)


def rayleigh(draw: Draw) -> Base:
    """zᵀAz under ‖z‖² = n, from ones, which is an eigenvector but not the least."""
    n = max(3, draw.size)
    axes = np.linalg.qr(np.c_[np.ones(n), draw.normal(n, n - 1)])[0]
    matrix = draw.hermitian(np.roll(np.arange(1.0, n + 1), draw.pick(1, -1)), axes)
    answer, a = n**0.5 * np.linalg.eigh(matrix)[1][:, 0], draw.put(matrix)
    sphere = NonlinearConstraint(lambda z: (z @ z).reshape(1), n, n)
    facts = {"fold": up_to_sign(answer), "constraints": (sphere,)}
    return Base("rayleigh", lambda z: z @ a @ z, np.ones(n), answer, **facts)


def symmetric(draw: Draw) -> Base:
    return draw.turn(rank_one, hilltop, twins, rayleigh)(draw)
