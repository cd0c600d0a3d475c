"""Slope checks: a right derivative makes a Taylor model's error fall at a known rate."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import plots
from .manifolds.linalg import seeded_normal
from .problems.objective import Objective
from .problems.point import Point
from .problems.variables import Variables

_STEPS = np.logspace(-8, 0, 49)
_LONG_STEP = -7
"""The place of 0.1 among them, where leaving the manifold shows clearly."""
_WINDOW = 5
"""The slope is fitted to this many of the shortest steps whose error is clear of rounding."""


@dataclass(frozen=True, eq=False)
class Check:
    """The verdict of a slope check. It is true if `ok` is.

    Attributes:
        ok: Whether the error falls as fast as it should.
        slope: The measured slope of log error against log step, or inf if all error is rounding.
        expected: The least slope that a right answer gives.
        message: The verdict in words, with the likely cause if it is bad.
        steps: The step lengths tried.
        errors: The model's error at each.
    """

    ok: bool
    slope: float
    expected: int
    message: str
    steps: NDArray[np.float64] = field(repr=False)
    errors: NDArray[np.float64] = field(repr=False)
    _fitted: slice = field(repr=False)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.message

    def plot(self) -> Any:
        """Draw the error against the step, and return the matplotlib figure."""
        title = self.message.split(". ")[0]
        return plots.slope(
            self.steps, self.errors, self.expected, self._fitted, title.replace(": ", ":\n")
        )


def check_gradient(
    fun: Callable[..., Any],
    x: Any,
    manifold: Any,
    jac: Any = None,
    *,
    args: Any = (),
    riemannian: bool = False,
) -> Check:
    """Check the gradient of `fun` near `x`. The arguments are as for `minimize`."""
    with _at(fun, x, manifold, args, jac, None, riemannian) as line:
        # Models are taken along the chord, so that the retraction is not on trial too. A
        # Riemannian gradient has no normal part, so it errs at second order as the model does.
        changes = [line.objective.value(y) - line.cost for y in line.points]
        slopes = [float(line.egrad @ (y - line.x)) for y in line.points]
        errors = abs(np.subtract(changes, slopes))
        terms = abs(line.cost) + _norm(line.egrad) * _norm(line.x) + line.curvature * line.size**2
        kind = "Riemannian" if riemannian else "Euclidean"
        cure = f"jac must return the {kind} gradient: check its sign, scale and each term."
        return _fit_slope(
            "The gradient", line.steps, errors, 4 * line.objective.eps * terms, 2, cure
        )


def check_hessian(
    fun: Callable[..., Any],
    x: Any,
    manifold: Any,
    jac: Any = None,
    hessp: Any = None,
    *,
    args: Any = (),
) -> Check:
    """Check Hessian products near `x`, against the change in the gradient.

    The arguments are as for `minimize`. It needs `hessp` or a torch cost, and a right gradient.
    """
    with _at(fun, x, manifold, args, jac, hessp, False) as line:
        here, exact = line.here, line.objective.hessian(line.x)
        product = None if exact is None else exact(here.vector(line.v))
        if exact is None or product is None:
            raise ValueError(
                "There is no Hessian to check. Pass hessp, or a tensor x without jac and a cost "
                "that torch can differentiate twice."
            )
        # The whole vector is compared, since ⟨v, Hv⟩ alone would miss an asymmetric error.
        gradient = line.objective.gradient
        changes = (gradient(y) - line.egrad - cast(Tensor, exact(y - line.x)) for y in line.points)
        errors = np.array([_norm(here.covector(change)) for change in changes])
        egrad_norm, product_norm = (_norm(here.pullback(v)) for v in (line.egrad, product))
        steps, noise = line.steps, 4 * line.objective.eps * (egrad_norm + product_norm * line.size)
        cure = "hessp must return the Euclidean Hessian times v, without the manifold's term."
        return _fit_slope("The Hessian", steps, errors, noise, 2, cure)


def check_retraction(x: Any, manifold: Any) -> Check:
    """Check that a manifold's retraction starts at `x` with the velocity that it is given.

    Run it first on a manifold of your own: it fails too if `proju` gives vectors that are not
    tangent. For a retraction alone, pass `CautiousManifold(manifold, retraction=...)`. `x` is
    first moved to the manifold. Use float64, at an ordinary point away from any edge.
    """
    with torch.no_grad(), np.errstate(all="ignore"):
        variables = Variables(x, manifold, batch=False, name="x")
        blocks = variables.blocks
        for block, part in zip(blocks, variables.split(variables.given), strict=True):
            block.manifold.check_definition(part, block.name)
        start = variables.each(lambda b, x: b.manifold.geometry.projx(x), blocks, variables.given)
        line = _Line(Objective(lambda _: 0.0, variables, jac="2-point"), start, 0.0, 0 * start)
        steps, points, u = line.steps, line.points, line.here.vector(line.v)
        errors = np.array([_norm(y - start - t * u) for t, y in zip(steps, points, strict=True)])
        for block, y in zip(blocks, variables.split(points[_LONG_STEP]), strict=True):
            try:
                block.manifold.geometry.check(y, "The retraction is wrong: its result", "")
            except ValueError as error:
                return Check(False, np.nan, 2, str(error).strip(), steps, errors, slice(0, 0))
        cure = (
            "It must satisfy R(x, t·v) = x + t·v + O(t²) for a tangent v. If it does, then proju "
            "gives vectors that are not tangent."
        )
        return _fit_slope(
            "The retraction", steps, errors, 4 * variables.eps * _norm(start), 2, cure
        )


def _norm(v: Tensor) -> float:
    return float(v.double().norm())


class _Line:
    """Points ever further from `x`, along a tangent that is part random and part downhill."""

    def __init__(self, objective: Objective, x: Tensor, cost: float, egrad: Tensor) -> None:
        self.objective, self.x, self.cost, self.egrad = objective, x, cost, egrad
        self.here = here = Point(objective.variables, x)
        parts = here.project(seeded_normal(x, seed=1)), here.covector(egrad)
        noise, gradient = (v / float(here.length(v) or 1) for v in parts)
        self.v = -here.project(noise + gradient / 2)
        self.size = float(np.linalg.norm(here.sizes())) or 1.0
        self.steps = _STEPS * self.size
        self.points = [here.retract(t * self.v).to(x) for t in self.steps]

    @property
    def curvature(self) -> float:
        """How fast the gradient changes. It betrays large terms in a cost that is near zero."""
        middle = len(self.steps) // 2
        change = self.objective.gradient(self.points[middle]) - self.egrad
        return float(np.nan_to_num(_norm(self.here.pullback(change)) / self.steps[middle]))


@contextmanager
def _at(fun: Callable[..., Any], x: Any, manifold: Any, *derivatives: Any) -> Iterator[_Line]:
    with torch.no_grad(), np.errstate(all="ignore"):
        variables = Variables(x, manifold, batch=False, name="x")
        objective, start = Objective(fun, variables, *derivatives), variables.start()
        cost, egrad = objective.value_and_gradient(start)
        if not (np.isfinite(cost) and egrad.isfinite().all()):
            raise ValueError("The cost or its gradient is not finite at x. Check at another point.")
        yield _Line(objective, start, cost, egrad)


def _fit_slope(
    subject: str, steps: NDArray, errors: NDArray, noise: float, expected: int, cure: str
) -> Check:
    clear = errors > 10 * noise
    starts = [i for i in range(len(steps) - _WINDOW + 1) if clear[i : i + _WINDOW].all()]
    if not starts:
        exact = bool(np.isfinite(errors).sum() >= _WINDOW)
        verdict = (
            "is right: its error is all rounding." if exact else "gives values that are not finite."
        )
        return Check(
            exact,
            np.inf if exact else np.nan,
            expected,
            f"{subject} {verdict}",
            steps,
            errors,
            slice(0, 0),
        )
    fitted = slice(starts[0], starts[0] + _WINDOW)
    slope = float(np.polyfit(np.log(steps[fitted]), np.log(errors[fitted]), 1)[0])
    ok = slope > expected - 0.5
    verdict = f"is {'right' if ok else 'wrong'}: the slope is {slope:.2f}, for {expected} expected."
    return Check(
        ok, slope, expected, f"{subject} {verdict}" + f" {cure}" * (not ok), steps, errors, fitted
    )
