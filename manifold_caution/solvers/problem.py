"""A cost on a product of manifolds (`Problem`), and everything known at one point (`Iterate`)."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..caution import CautiousPoint
from ..manifolds import linalg
from .lanes import Lanes, dot, full, norm, pick, plus, scaled, some, to_host, where
from .objective import Differentiable

_NAN = np.float64("nan")


class Problem:
    def __init__(self, objective: Differentiable, preconditioner: Callable | None = None) -> None:
        self.objective, self.variables = objective, objective.variables
        self.preconditioner = preconditioner
        self.masked = any(block.mask is not None for block in self.variables.blocks)

    def at(self, x: Tensor) -> "Iterate":
        return self.iterate(x, *self.objective.value_and_gradient(x))

    def iterate(self, x: Tensor, cost: Lanes, egrad: Tensor) -> "Iterate":
        return Iterate(self, x, cost, egrad)


class Iterate:
    """A point with its cost and gradient. Vectors are flat, and cover all the variables.

    Attributes:
        cost: NaN wherever the cost or its gradient is not finite.
        egrad: The Euclidean gradient.
        covector: g⊥, whose dot product with a tangent vector is the slope along it. On a manifold
            with kinks it is the gradient mapping, which is zero at an optimum on a kink too.
        gradient: The Riemannian gradient.
    """

    def __init__(self, problem: Problem, x: Tensor, cost: Lanes, egrad: Tensor) -> None:
        self.problem, self.variables, self.x, self.egrad = problem, problem.variables, x, egrad
        self._settle()
        self.cost = where((abs(cost) < np.inf) & (self.grad_norm < np.inf), cost, _NAN)

    def _settle(self) -> None:
        mapping = _gradient_mapping if self.variables.kinked else CautiousPoint.covector
        self.covector = self._each(mapping, self.egrad)
        self.gradient = self.sharp(self.covector)
        self.grad_norm = np.sqrt(abs(dot(self.covector, self.gradient)))
        self.x_norm, self.egrad_norm = norm(self.x), norm(self.egrad)

    @cached_property
    def points(self) -> list[CautiousPoint]:
        variables = self.variables
        return [
            CautiousPoint(block.manifold, part, block.mask, variables.batch_dims)
            for block, part in zip(variables.blocks, variables.split(self.x), strict=True)
        ]

    def _each(self, function: Callable[..., Tensor], *flats: Tensor) -> Tensor:
        return self.variables.each(function, self.points, *flats)

    def project(self, v: Tensor) -> Tensor:
        return self._each(CautiousPoint.project, v)

    def restrict(self, c: Tensor) -> Tensor:
        """Drop the part of a covector that no tangent vector sees."""
        return self._each(CautiousPoint.covector, c)

    def sharp(self, c: Tensor) -> Tensor:
        return c if self.variables.ambient_metric else self._each(CautiousPoint.sharp, c)

    def length(self, v: Tensor) -> Lanes:
        """Return the norm of a tangent vector in the metric."""
        if self.variables.ambient_metric:
            return norm(v)
        return np.sqrt(abs(dot(v, self._each(lambda p, v: p.manifold.flat(p.x, v), v))))

    def precondition(self, c: Tensor) -> Tensor:
        """Turn a covector into a vector, by the metric and then the user's preconditioner."""
        given, variables = self.problem.preconditioner, self.variables
        if given is None and variables.ambient_metric:
            return c
        v = self.sharp(self.restrict(c))
        if given is None:
            return v
        output = given(variables.to_user(self.x), variables.to_user(v))
        return self.project(variables.from_user(output, "The preconditioner's result"))

    @cached_property
    def uphill(self) -> Tensor:
        """The preconditioned gradient."""
        return self.precondition(self.covector)

    def cautious(self, update: Tensor) -> Tensor:
        """Return the tangent direction that the masks make of `update`."""
        if not self.problem.masked:
            return self.project(update)
        known = () if self.variables.kinked else (self.covector,)
        return self._each(CautiousPoint.direction, update, self.egrad, *known)

    def kept_share(self) -> Lanes:
        """Return the share of coordinates that the masks kept of the last update from here."""
        counts = [point.counts for point in self.points if point.counts is not None]
        if not counts:
            return full(self.variables.lanes, 1.0)
        kept, voters = to_host(torch.stack(counts).sum(0))
        return where(voters > 0, kept / voters, 1.0)

    def retract(self, v: Tensor, t: Lanes = 1.0) -> Tensor:
        """Return the point reached along t·v. Where t is 0, that is exactly this one."""
        v, still = scaled(t, v), t == 0
        if some(still):
            v = pick(still, torch.zeros_like(v), v)
        return pick(still, self.x, self._each(CautiousPoint.retract, v))

    def along(self, v: Tensor, t: Lanes) -> "Iterate":
        """Evaluate the point reached along t·v."""
        return self.problem.at(self.retract(v, t))

    def rise_by_slopes(self, there: "Iterate", v: Tensor) -> Lanes:
        """Estimate the change in cost over the step `v`, from the slopes at its two ends.

        This still tells two points apart once their costs differ only by rounding.
        """
        return dot(self.covector + there.covector, v) / 2

    def since(self, before: "Iterate") -> "Secant":
        s, y = self.x - before.x, self.covector - before.covector
        # With the ambient metric the normal parts are of second order, and need no transport.
        if not self.variables.ambient_metric:
            s, y = self.project(s), self.restrict(y)
        return Secant(before, self, s, y, self.length(s), dot(s, y), abs(dot(y, self.sharp(y))))

    def merged(self, flags: Lanes, other: "Iterate") -> "Iterate":
        """Return `other` for the flagged problems, and this for the rest."""
        if not some(flags) or not some(~flags):
            return other if some(flags) else self
        x, egrad = pick(flags, other.x, self.x), pick(flags, other.egrad, self.egrad)
        return self.problem.iterate(x, where(flags, other.cost, self.cost), egrad)

    def random_tangent(self, seed: int) -> Tensor:
        """Return a tangent vector of length 1. Problems in a batch draw the same numbers."""
        noise = linalg.seeded_normal(self.x[(0,) * self.variables.batch_dims], seed)
        v = self.project(noise.expand_as(self.x).contiguous())
        length = self.length(v)
        return scaled(where(length > 0, 1 / length, 0.0), v)

    def hessian(self, width: Lanes, autograd: bool = True) -> Callable[[Tensor], Tensor]:
        """Return the map from a tangent vector to the Riemannian Hessian along it, a covector.

        Without an exact product, it differences gradients over the length `width`.
        """
        objective = self.problem.objective
        exact = objective.hessian(self.x, autograd)

        def apply(v: Tensor) -> Tensor:
            product = None if exact is None else exact(v)
            # Second derivatives of norms and eigenvalues can be NaN where the cost is smooth.
            if product is None or (
                autograd and some(np.isnan(dot(product, v)) & (self.cost == self.cost))
            ):
                h = where((length := self.length(v)) > 0, width / length, 1.0)
                # So short a step leaves the manifold by no more than rounding does.
                product = scaled(1 / h, objective.gradient(plus(self.x, h, v)) - self.egrad)
            return self._bent(product, v)

        return apply

    def _bent(self, product: Tensor, v: Tensor) -> Tensor:
        return self._each(CautiousPoint.hessian, self.egrad, product, v)


class Secant:
    """The step `s` that was taken, and the change `y` that it made to the gradient."""

    def __init__(
        self,
        before: Iterate,
        after: Iterate,
        s: Tensor,
        y: Tensor,
        length: Lanes,
        sy: Lanes,
        yy: Lanes,
    ) -> None:
        self.before, self.after, self.s, self.y = before, after, s, y
        self.length, self.sy, self.yy = length, sy, yy
        self.moved, self.curvature = length > 0, sy / (length * length)

    @property
    def inverse_curvature(self) -> Lanes:
        """sᵀy / yᵀMy for the preconditioner M: the step that suits the preconditioned gradient."""
        if self.after.problem.preconditioner is None:
            return self.sy / self.yy
        return self.sy / dot(self.y, self.after.precondition(self.y))


def _gradient_mapping(point: CautiousPoint, g: Tensor) -> Tensor:
    """Return (x − nearest(x − t·g)) / t, which tends to g⊥ with t but also sees nearby kinks."""
    if not point.manifold.kinked:
        return point.covector(g)
    x, ndim = point.x, point.manifold.ndim
    if point.manifold.projection is not None:
        g = point.covector(g)
    # The step is long enough to stand clear of rounding, and too short to reach another face.
    reach = torch.finfo(x.dtype).eps ** 0.25 * linalg.dot(x, x, ndim).sqrt()
    direction = linalg.unit(g, ndim)
    strength = linalg.dot(direction, g, ndim)
    return (x - point.manifold.geometry.projx(x - reach * direction)) * (strength / reach)
