"""Smooth families with no bounds or constraints."""

from dataclasses import replace
from typing import Any

from .. import known_answers
from .base import Base, Draw, library, up_to_sign


def adopt(form: str, built: known_answers.Instance) -> Base:
    return Base(form, built.fun, built.start, built.answer, jac=built.jac, lapack=built.lapack)


def quadratic(draw: Draw) -> Base:
    return adopt("quadratic", known_answers.quadratic(draw))


def soft_absolute(draw: Draw) -> Base:
    return adopt("soft absolute", known_answers.soft_absolute(draw))


def double_well(draw: Draw) -> Base:
    built = known_answers.double_well(draw)
    return replace(adopt(f"{built.origin} start", built), fold=up_to_sign(built.answer))


def large(draw: Draw) -> Base:
    """The three above, with 100 to 1000 variables."""
    draw.size, draw.condition = int(10 ** draw.rng.uniform(2, 3)), draw.condition**0.5
    return draw.turn(quadratic, soft_absolute, double_well)(draw)


def valley(draw: Draw, summed: bool = True) -> Base:
    """A steep valley along parabolas, as Rosenbrock's is, or along a sphere."""
    steep, pairs = 3 * draw.condition**0.25, draw.size // 2
    answer = draw.round(draw.signs(2 * pairs) * draw.rng.uniform(0.5, 1.5, 2 * pairs))
    a = draw.put(answer)

    def parabolas(z: Any) -> Any:
        u, v = z[:pairs], z[pairs:]
        floor = a[pairs:] + (u - a[:pairs]) * (u + a[:pairs])
        return library(z).concatenate([u - a[:pairs], steep * (v - floor)])

    def sphere(z: Any) -> Any:
        return library(z).concatenate([z - a, steep * ((z - a) * (z + a)).sum().reshape(1)])

    fun, start = draw.turn(parabolas, sphere), draw.normal(2 * pairs) / 2 - answer
    return Base(fun.__name__, fun, start, answer, residuals=True, summed=summed)
