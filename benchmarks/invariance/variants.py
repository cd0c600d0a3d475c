"""The sweep: each base problem in z, posed to the solver in x = origin + scale·z.

A base problem runs as it is, in random units from 1e-12 to 1e12, and in those units with its origin
moved until the last place of x is about T/64 of its natural unit. Each runs by autograd and by
differences, except that large ones take `jac` in place of differences. Half of the base problems
have their cost rescaled too, in float32 by little enough to keep the gradient in range.

Scales and origins have 8 significant bits. Bounds and symmetric starts, which are eighths, then
transform without rounding, so every variant has exactly the same answer.

Consecutive indices cycle through the families, whose number is prime, and then the variants. So a
stride is a fair slice if it is a multiple of neither 2, 3 nor that number.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint

import manifold_caution as mc

from . import constrained, flat, rule, squares, traps
from .base import Array, Base, Draw

FAMILIES: dict[str, Callable[[Draw], Base]] = {
    "quadratic": flat.quadratic,
    "soft-absolute": flat.soft_absolute,
    "double-well": flat.double_well,
    "valley": flat.valley,
    "large": flat.large,
    "box": constrained.box,
    "bounds": partial(constrained.program, bounded=True),
    "entropy": constrained.entropy,
    "equalities": partial(constrained.program, equalities=True),
    "inequalities": partial(constrained.program, inequalities=True),
    "linear-program": constrained.linear_program,
    "mixed": partial(constrained.program, equalities=True, inequalities=True, bounded=True),
    "linear-squares": squares.linear,
    "valley-squares": partial(flat.valley, summed=False),
    "box-squares": squares.boxed,
    "curve-fit": squares.curve_fit,
    "regression": squares.regression,
    "poor-start": partial(squares.curve_fit, near=False),
    "plateau": traps.plateau,
    "kink": traps.kink,
    "corner": traps.corner,
    "third-order": traps.third_order,
    "symmetric": traps.symmetric,
}
FRAMES = ("as it is", "units", "origin")
VARIANTS = tuple(f"{f}, {g}" for g in ("autograd", "differences", "jac") for f in FRAMES)
RUNS = 2 * len(FRAMES)  # of each base problem
COUNT = 11 * RUNS * len(FAMILIES)
MAX_TIME = 20


@dataclass(frozen=True)
class Problem:
    """One variant of a base problem: the call to the solver, and what judges its result."""

    index: int
    description: str
    precision: str
    differenced: bool
    fun: Callable[[Any], Any]
    x0: Any
    manifold: Any
    keywords: dict[str, Any]  # any of `jac`, `bounds` and `constraints`
    scale: Array
    origin: Array
    base: Base  # on float64 tensors, in z
    limit: float  # the rule's L

    @property
    def threshold(self) -> float:
        return rule.threshold(self.precision, self.limit)

    @property
    def in_reach(self) -> bool:
        return rule.in_reach(self.base, self.limit)

    def natural(self, x: Any) -> Array:
        """Return z, in float64."""
        x = x.numpy(force=True) if isinstance(x, torch.Tensor) else np.asarray(x)
        return (x.astype(float) - self.origin) / self.scale

    def error(self, x: Any) -> float:
        return rule.error(self.base, self.natural(x), self.base.answer)

    def solve(self, **settings: Any) -> Any:
        """Call `minimize` or `least_squares`, with any more of its arguments."""
        solver = mc.least_squares if self.base.least_squares else mc.minimize
        options = {"max_time": MAX_TIME, **settings.pop("options", {})}
        return solver(self.fun, self.x0, self.manifold, options=options, **self.keywords | settings)


def family(index: int) -> str:
    return list(FAMILIES)[index % len(FAMILIES)]


def variant(index: int) -> str:
    place = index // len(FAMILIES) % RUNS
    return VARIANTS[place + len(FRAMES) * (family(index) == "large" and place >= len(FRAMES))]


def _build(index: int, gradient: str) -> tuple[Draw, Base]:
    draw = Draw(index % len(FAMILIES), index // (RUNS * len(FAMILIES)), gradient)
    return draw, FAMILIES[family(index)](draw)


def _eight_bits(a: Array) -> Array:
    mantissa, exponent = np.frexp(a)
    return np.ldexp(np.round(256 * mantissa), exponent - 8)


def _frame(draw: Draw, base: Base, frame: str) -> tuple[Array, Array, float]:
    """Return the variables' scales and origins, and the cost's factor."""
    n, decades = len(base.start), 3 if draw.single else 12
    factor = draw.pick(1.0, 10 ** draw.rng.uniform(-decades, decades))
    scale = _eight_bits(10 ** draw.rng.uniform(-12, 12, n)) if frame != "as it is" else np.ones(n)
    far = rule.TOLERANCE[draw.precision] / 64 / float(np.finfo(draw.precision).eps)
    shift = _eight_bits(far * base.unit * draw.signs(n) * draw.rng.uniform(1, 1.4, n))
    return scale, scale * shift * (frame == "origin"), factor


def problem(index: int) -> Problem:
    """Build one run of the sweep, from its index alone."""
    if not 0 <= index < COUNT:
        raise IndexError(f"The problems are numbered from 0 to {COUNT - 1}, not {index}.")
    frame, gradient = variant(index).split(", ")
    (draw, base), (_, reference) = _build(index, gradient), _build(index, "reference")
    if reference.rough:
        reference = replace(reference, answer=rule.strict_minimum(reference, reference.answer))
    scale, origin, factor = _frame(draw, base, frame)
    s, o = draw.put(scale), draw.put(origin)

    def in_x(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return np.errstate(all="ignore")(lambda x: function((x - o) / s))

    def constraint(c: Any) -> Any:
        if not isinstance(c, LinearConstraint):
            return NonlinearConstraint(in_x(c.fun), c.lb, c.ub)
        if frame != "origin":
            return LinearConstraint(c.A / scale, c.lb, c.ub)
        rows = draw.put(c.A)  # moving the origin into the limits would round the answer away
        return NonlinearConstraint(in_x(lambda z: rows @ z), c.lb, c.ub)

    fun = in_x(lambda z: factor**0.5 * base.fun(z) if base.least_squares else factor * base.cost(z))
    manifold: Any = mc.Euclidean()
    keywords: dict[str, Any] = {}
    if gradient == "jac":
        keywords["jac"] = in_x(lambda z: factor * base.jac(z) / s)
    if base.constraints:
        keywords["constraints"] = [constraint(c) for c in base.constraints]
    if base.bounds:
        low, high = (origin + scale * bound for bound in base.bounds)
        if base.box or base.least_squares:
            manifold = mc.Box(low, high)
        else:
            keywords["bounds"] = Bounds(low, high)

    description = (
        f"{family(index)} {draw.number} ({base.form}), {draw.precision}, {len(scale)} variables, "
        f"{'least_squares' if base.least_squares else 'minimize'}, cost × {factor:.0e}, "
        f"{variant(index)}"
    )
    differenced = gradient == "differences"
    limit = rule.limit(reference, reference.answer, draw.precision, differenced)
    call = fun, draw.put(origin + scale * base.start), manifold, keywords
    return Problem(
        index, description, draw.precision, differenced, *call, scale, origin, reference, limit
    )
