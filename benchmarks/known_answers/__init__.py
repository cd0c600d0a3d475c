"""A seeded sweep of problems whose answers are known without our solver.

`problem(index)` builds one, for an index in `range(COUNT)`. Consecutive indices cycle through the
families, whose number is prime, so that any stride but its multiples is a fair slice.

Each problem has one local minimiser, up to the symmetry that its distance removes. The answer is
that of the data as rounded to the problem's precision. It is either exact by construction, or
LAPACK's in float64, refined with accurate residuals where the conditioning calls for it.

Some costs are written in x − answer. LAPACK's subproblem then has a zero right-hand side, so its
distance counts as 0. `benchmarks.success` has the rule that judges a result.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .convex import ball, box, simplex
from .draws import Draw, Instance, Problem, for_each, in_double, real_entries
from .eigenvectors import generalized_stiefel, grassmann, product, sphere, sphere_rows, stiefel
from .flat import double_well, quadratic, soft_absolute
from .hyperbolic_space import hyperbolic
from .matrices import (
    fixed_rank,
    likelihood,
    riccati,
    rotations,
    spectral_kink,
    spectral_sphere,
    weighted_rank,
)

FAMILIES: dict[str, Callable[[Draw], Instance]] = {
    "quadratic": quadratic,
    "soft-absolute": soft_absolute,
    "double-well": double_well,
    "sphere": sphere,
    "complex-sphere": partial(sphere, complex_=True),
    "sphere-rows": sphere_rows,
    "stiefel": stiefel,
    "grassmann": grassmann,
    "generalized-stiefel": generalized_stiefel,
    "product": product,
    "rotations": rotations,
    "positive-likelihood": likelihood,
    "positive-riccati": riccati,
    "fixed-rank": fixed_rank,
    "weighted-rank": weighted_rank,
    "spectral-sphere": spectral_sphere,
    "spectral-kink": spectral_kink,
    "spectral-ball": partial(spectral_kink, ball=True),
    "ball": ball,
    "box": box,
    "simplex": simplex,
    "lorentz": hyperbolic,
    "poincare": partial(hyperbolic, poincare=True),
}
COUNT = 90 * len(FAMILIES)


def family(index: int) -> str:
    return list(FAMILIES)[index % len(FAMILIES)]


def problem(index: int) -> Problem:
    """Build one problem of the sweep, from its index alone."""
    if not 0 <= index < COUNT:
        raise IndexError(f"The problems are numbered from 0 to {COUNT - 1}, not {index}.")
    draw = Draw(index)
    built = FAMILIES[family(index)](draw)

    def fun(x: Any) -> Any:
        return draw.scale * (built.fun(x) + draw.offset)

    def jac(x: Any) -> Any:
        return for_each(lambda part: draw.scale * part, built.jac(x))

    def distance(x: Any) -> float:
        x = for_each(in_double, x)
        return built.distance(x, built.answer) if np.isfinite(real_entries(x)).all() else math.inf

    description = (
        f"{family(index)}, {draw.precision}, {real_entries(built.start).size} coordinates, "
        f"κ {draw.condition:.0e} {'clustered' if draw.clustered else 'spread'} "
        f"{'rotated' if draw.rotated else 'aligned'}, scale {draw.scale:g}, "
        f"offset {draw.offset:g}, {built.origin} start, {draw.gradient}"
    )
    return Problem(
        index,
        family(index),
        description,
        draw.precision,
        fun,
        for_each(draw.put, built.start),
        built.manifold,
        jac if draw.gradient == "jac" else None,
        built.answer,
        distance,
        0.0 if built.lapack is None else distance(built.lapack),
    )
