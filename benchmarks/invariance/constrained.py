"""Families with bounds or constraints. Each is convex in some chart, so it has one minimum.

The answer, the active set and the multipliers come first. The cost's slope at the answer is then
what the KKT conditions require.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import LinearConstraint, NonlinearConstraint

from .. import known_answers
from .base import Array, Base, Draw, library, warp
from .flat import adopt


def bounds_around(draw: Draw, answer: Array, active: int) -> tuple[tuple[Array, Array], Array]:
    """Return bounds, of which so many hold the answer, and their multipliers. Some are infinite."""
    n = len(answer)
    side = draw.signs(n) * (draw.rng.permutation(n) < active)
    below, above = (
        np.where(draw.rng.random(n) < 1 / 4, np.inf, draw.eighths(0.25, 2, n)) for _ in range(2)
    )
    bounds = answer - np.where(side > 0, 0, below), answer + np.where(side < 0, 0, above)
    return bounds, side * draw.rng.uniform(0.25, 2, n)


def box(draw: Draw) -> Base:
    ones = np.ones(draw.size)
    return replace(adopt("quadratic", known_answers.box(draw)), bounds=(-ones, ones), box=True)


def entropy(draw: Draw) -> Base:
    """A relative entropy and a quadratic, which is not defined far beyond its bounds."""
    answer = draw.eighths(0.25, 2, n := draw.size)
    (low, high), slope = bounds_around(draw, answer, draw.rng.integers(n))
    a, g, h = draw.put(answer), draw.put(slope), draw.put(draw.hessian(n) / 8)

    def fun(z: Any) -> Any:
        return (z * library(z).log(z / a) + (z - a) * (h @ (z - a) / 2 + g - 1)).sum()

    bounds = np.maximum(low, 1 / 8), high
    return Base("entropy", fun, draw.rng.uniform(0, 3, n).clip(*bounds), answer, bounds=bounds)


def program(
    draw: Draw,
    equalities: bool = False,
    inequalities: bool = False,
    bounded: bool = False,
    linear: bool = False,
) -> Base:
    """A convex cost under linear constraints, in z − answer or in its `warp`.

    Curved inequalities are balls in the warped chart. A linear cost has its answer at a vertex.
    """
    draw.size = n = max(draw.size, equalities + inequalities + bounded + 1)
    answer, curved = draw.eighths(-2, 2, n), not linear and draw.turn(True, False, True)
    kinds = np.array([equalities, inequalities, bounded], dtype=int)
    active = n if linear else draw.rng.integers(kinds.sum(), n)
    equal, tight, held = kinds + draw.rng.multinomial(active - kinds.sum(), kinds / kinds.sum())
    bounds, slope = bounds_around(draw, answer, held)

    loose = draw.rng.integers(1, n, endpoint=True) if inequalities else 0
    rows = draw.normal(equal + tight + loose, n) / n**0.5
    rows[: equal + tight, slope == 0] /= 4  # and an orthogonal part keeps them independent
    rows[: equal + tight, slope == 0] += draw.orthonormal(n - held, n - held)[: equal + tight]
    rows = draw.round(rows)
    multipliers = np.r_[draw.signs(equal), np.ones(tight), np.zeros(loose)]
    slope = slope + rows.T @ (multipliers * draw.rng.uniform(0.25, 2, len(rows)))
    low = np.r_[np.zeros(equal + tight), -draw.rng.uniform(0.25, 2, loose)]
    high = np.r_[np.zeros(equal), np.full(tight + loose, np.inf)]

    bend = np.r_[np.zeros(equal), draw.rng.uniform(0, 0.25, tight + loose)]
    a, g, j, b, q, w = map(draw.put, (answer, slope, rows, bend, draw.axes(n), draw.spectrum(n)))

    def fun(z: Any) -> Any:
        u = warp(z - a) if curved else z - a
        squares = (q @ u) ** 2
        bowl = w @ (squares / 4 + squares / (1 + (1 + squares) ** 0.5) / 2)
        return g @ u if linear else g @ u + bowl

    def limits(z: Any) -> Any:
        u = warp(z - a)
        return j @ u - b * (u @ u)

    constraint = LinearConstraint(rows, low + rows @ answer, high + rows @ answer)
    if curved:
        constraint = NonlinearConstraint(limits, low, high)
    start = answer + draw.normal(n)
    return Base(
        f"{'curved' if curved else 'straight'}, active {equal} + {tight} + {held}",
        fun,
        start.clip(*bounds) if bounded else start,
        answer,
        bounds=bounds if bounded else None,
        constraints=(constraint,) if len(rows) else (),
    )


def linear_program(draw: Draw) -> Base:
    equalities, bounded = draw.turn((False, False), (False, True), (True, True))
    return program(draw, equalities, inequalities=True, bounded=bounded, linear=True)
