"""Families of least squares: linear ones, regressions and curve fits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .base import Array, Base, Draw, library, warp
from .constrained import bounds_around


def _design(draw: Draw) -> Array:
    n = draw.size
    return draw.round(draw.orthonormal(3 * n, n) * draw.spectrum(n, 0.5) @ draw.axes(n))


def _linear(draw: Draw, form: str, design: Array, y: Array, start: Array, **facts: Any) -> Base:
    a, b = draw.put(design), draw.put(y)
    answer = np.linalg.lstsq(draw.round(design), draw.round(y))[0]
    return Base(form, lambda z: a @ z - b, start, answer, residuals=True, rough=True, **facts)


def linear(draw: Draw) -> Base:
    design, noise = _design(draw), draw.turn(0, 0.01, 1)
    y = design @ draw.normal(draw.size) + noise * draw.normal(len(design))
    return _linear(draw, f"noise {noise}", design, y, draw.normal(draw.size))


def regression(draw: Draw) -> Base:
    """A float32 regression from zeros. A coefficient's unit is 1 over its column's spread."""
    draw.single, n = True, min(draw.size, 6)
    spread = np.r_[1, 10 ** draw.rng.uniform(-3, 3, n - 1)]
    offset = 10 ** draw.rng.uniform(0, 2, n - 1) * (draw.rng.permutation(n - 1) % 2 == 0)
    design = np.c_[np.ones(60), offset + draw.normal(60, n - 1)] * spread
    y = design @ (draw.normal(n) / spread) + draw.pick(0, 0.1) * draw.normal(60)
    summed = draw.turn(True, False)
    return _linear(draw, "columns", design, y, np.zeros(n), unit=1 / spread, summed=summed)


def boxed(draw: Draw) -> Base:
    """Residuals that are linear in z − answer or in its `warp`, with the slope that KKT asks."""
    design, answer = _design(draw), draw.eighths(-2, 2, n := draw.size)
    bounds, slope = bounds_around(draw, answer, draw.rng.integers(1, n))
    j, a, r = map(draw.put, (design, answer, np.linalg.lstsq(design.T, slope)[0]))
    form, chart = draw.turn(("straight", lambda d: d), ("curved", warp))
    start = (answer + draw.normal(n)).clip(*bounds)
    return Base(form, lambda z: j @ chart(z - a) + r, start, answer, bounds=bounds, residuals=True)


class Curve(NamedTuple):
    """A model of 0 ≤ t ≤ span, with typical parameters, their natural units and a poor start."""

    model: Callable[[Any, Any], Any]
    span: float
    typical: list[float]
    unit: list[float]
    poor: list[float]
    fold: Callable[[Array], Array] = np.asarray


def peak(p: Any, t: Any) -> Any:
    return p[0] * library(t).exp(-(((t - p[1]) / p[2]) ** 2) / 2)


def decay(p: Any, t: Any) -> Any:
    return p[0] * library(t).exp(-p[1] * t) + p[2]


def decays(p: Any, t: Any) -> Any:
    return p[0] * library(t).exp(-p[1] * t) + p[2] * library(t).exp(-p[3] * t)


def logistic(p: Any, t: Any) -> Any:
    return p[0] * (1 + library(t).tanh(p[1] * (t - p[2]))) / 2


def saturation(p: Any, t: Any) -> Any:
    return p[0] * t / (p[1] + t)


def wave(p: Any, t: Any) -> Any:
    return p[0] * library(t).sin(p[2] * t) + p[1] * library(t).cos(p[2] * t)


CURVES = (
    Curve(peak, 100, [4, 60, 3], [4, 3, 3], [1, 40, 1], lambda p: np.r_[p[:2], abs(p[2])]),
    Curve(decay, 50, [200, 0.1, 30], [200, 0.1, 30], [1, 3, 0]),
    Curve(
        decays,
        10,
        [3, 0.3, 5, 3],
        [3, 0.3, 5, 3],
        [1, 10, 1, 20],
        lambda p: p if p[1] < p[3] else np.roll(p, 2),
    ),
    Curve(logistic, 40, [70, 0.25, 20], [70, 0.25, 4], [1, 1, 1]),
    Curve(saturation, 2, [150, 0.2], [150, 0.2], [1, 30]),
    Curve(wave, 10, [2, 1, 2], [2, 2, 0.2], [1, 1, 0.7], lambda p: p * np.sign([p[2], 1, p[2]])),
)


def curve_fit(draw: Draw, near: bool = True) -> Base:
    """A fit to 80 points, from a third of a unit away or from a poor start."""
    curve = draw.turn(*CURVES)
    unit, times = np.array(curve.unit, dtype=float), np.linspace(0, curve.span, 80)
    truth = curve.typical + unit * draw.rng.uniform(-0.2, 0.2, n := len(unit))
    clean = curve.model(truth, times)
    t, y = draw.put(times), draw.put(clean + draw.pick(0, 0.01) * clean.std() * draw.normal(80))
    good, poor = truth + unit * draw.signs(n) / 3, curve.poor * draw.rng.uniform(0.7, 1.3, n)
    return Base(
        curve.model.__name__,
        lambda p: curve.model(p, t) - y,
        good if near else poor,
        truth,
        unit,
        curve.fold,
        residuals=True,
        summed=draw.pick(False, False, True),
        rough=True,
        other_minima=not near,
        near=near,
    )
