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
from .problems.objective import Objective
from .problems.variables import Variables
from .solvers.lanes import dot, norm
from .solvers.probes import probe, telling_direction
from .solvers.problem import Iterate, Problem
from .solvers.scales import Scales

_STEPS = np.logspace(-8, 0, 49)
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
    fun: Callable[..., Any], x: Any, manifold: Any, jac: Any = None, *, args: Any = ()
) -> Check:
    """Check the gradient of `fun` near `x`. The arguments are as for `minimize`."""
    with _at(fun, x, manifold, jac, None, args) as (here, v, scales):
        # Models are taken along the chord, so that the retraction is not on trial too.
        steps = _STEPS * scales.size
        trials = (here.along(v, t) for t in steps)
        errors = [y.cost - here.cost - dot(here.egrad, y.x - here.x) for y in trials]
        cure = "jac must return the Euclidean gradient: check its sign, scale and each term."
        return _judge("The gradient", steps, np.abs(errors), scales.worst_noise, 2, cure)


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
    with _at(fun, x, manifold, jac, hessp, args) as (here, v, scales):
        exact = here.problem.objective.hessian(here.x, autograd=True)
        product = None if exact is None else exact(here.each("vector", v))
        if exact is None or product is None:
            raise ValueError(
                "There is no Hessian to check. Pass hessp, or a tensor x without jac and a cost "
                "that torch can differentiate twice."
            )
        # The whole vector is compared, since ⟨v, Hv⟩ alone would miss an asymmetric error.
        steps, gradient = _STEPS * scales.size, here.problem.objective.gradient
        points = (here.retract(v, t) for t in steps)
        changes = (gradient(y) - here.egrad - cast(Tensor, exact(y - here.x)) for y in points)
        errors = np.array([norm(here.each("covector", change)) for change in changes])
        noise = (
            4 * scales.eps * (norm(here.pull) + norm(here.each("pullback", product)) * scales.size)
        )
        cure = "hessp must return the Euclidean Hessian times v, without the manifold's term."
        return _judge("The Hessian", steps, errors, noise, 2, cure)


def check_retraction(x: Any, manifold: Any) -> Check:
    """Check that a manifold's retraction starts at `x` with the velocity that it is given.

    To check your own, pass `CautiousManifold(manifold, retraction=...)`. `x` must be on the
    manifold, and the points that the retraction returns must be too.
    """
    with torch.no_grad(), np.errstate(all="ignore"):
        variables = Variables(x, manifold, batch=False, name="x")
        blocks = variables.blocks
        start = variables.each(lambda b, x: b.manifold.geometry.projx(x), blocks, variables.given)
        problem = Problem(Objective(lambda _: 0.0, variables))
        here = Iterate(problem, start, np.float64(0), torch.zeros_like(start))
        v, steps = -here.random_tangent(seed=0), _STEPS * Scales(here).size
        points = [here.retract(v, t) for t in steps]
        u = here.each("vector", v)
        errors = np.array([norm(y - start - t * u) for t, y in zip(steps, points, strict=True)])
        for block, y in zip(blocks, variables.split(points[-7]), strict=True):
            try:
                block.manifold.geometry.check(y, "The retraction is wrong: its result", "")
            except ValueError as error:
                return Check(False, np.nan, 2, str(error).strip(), steps, errors, slice(0, 0))
        cure = "It must satisfy R(x, t·v) = x + t·v + O(t²) for a tangent v."
        return _judge("The retraction", steps, errors, 4 * variables.eps * norm(start), 2, cure)


@contextmanager
def _at(
    fun: Callable[..., Any], x: Any, manifold: Any, jac: Any, hessp: Any, args: Any
) -> Iterator[tuple[Iterate, Tensor, Scales]]:
    """Yield the point, a tangent to move along, and the scales there."""
    with torch.no_grad(), np.errstate(all="ignore"):
        variables = Variables(x, manifold, batch=False, name="x")
        here = Problem(Objective(fun, variables, args, jac, hessp)).at(variables.start())
        if np.isnan(here.cost):
            raise ValueError("The cost or its gradient is not finite at x. Check at another point.")
        v, scales = telling_direction(here), Scales(here)
        scales.measured(np.True_, probe(here, np.True_, scales)[0])
        scales.locate(here)
        yield here, v, scales


def _judge(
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
