"""A cost on a product of manifolds (`Problem`), and everything known at one point (`Iterate`)."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..caution import CautiousStep
from ..manifolds import TangentSpace, linalg
from ..problems.objective import Differentiable
from .lanes import Lanes, dot, full, norm, pick, scaled, some, to_host, where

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
    """A point with its cost and gradient. Vectors are flat, and in the spaces' coordinates.

    Attributes:
        cost: NaN wherever the cost or its gradient is not finite.
        egrad: The Euclidean gradient.
        covector: g⊥, whose dot product with a tangent vector is the slope along it. It is zero at
            an optimum on a kink too.
        gradient: The Riemannian gradient.
    """

    def __init__(self, problem: Problem, x: Tensor, cost: Lanes, egrad: Tensor) -> None:
        self.problem, self.variables, self.x, self.egrad = problem, problem.variables, x, egrad
        self._settle()
        self.cost = where((abs(cost) < np.inf) & (self.grad_norm < np.inf), cost, _NAN)

    def _settle(self) -> None:
        self.covector = self.each("stationarity", self.egrad)
        self.gradient = self.sharp(self.covector)
        self.grad_norm = np.sqrt(abs(dot(self.covector, self.gradient)))
        self.x_norm, self.egrad_norm = norm(self.x), norm(self.egrad)

    @cached_property
    def spaces(self) -> list[TangentSpace]:
        return self.variables.spaces(self.x)

    @cached_property
    def steps(self) -> list[CautiousStep]:
        pairs = zip(self.spaces, self.variables.blocks, strict=True)
        return [
            CautiousStep(space, block.mask, self.variables.batch_dims) for space, block in pairs
        ]

    def each(self, method: str, *flats: Tensor) -> Tensor:
        """Call a method of each variable's tangent space."""
        return self.variables.each(lambda s, *v: getattr(s, method)(*v), self.spaces, *flats)

    @cached_property
    def pull(self) -> Tensor:
        """The whole gradient in coordinates, of which `covector` is the tangent part."""
        return self.each("pullback", self.egrad)

    @cached_property
    def kinks(self) -> Lanes | None:
        """Whether each problem is at a kink, or None if all its manifolds are smooth."""
        found = [kinks for space in self.spaces if (kinks := space.kinks()) is not None]
        rows = [kinks.reshape(*self.variables.lanes, -1) for kinks in found]
        return torch.cat(rows, -1).any(-1).numpy(force=True)[()] if rows else None

    def magnitudes(self) -> list[tuple[Lanes, bool]]:
        """Return each variable's size, and whether that is a true scale."""
        lanes = self.variables.lanes
        return [
            (norm(linalg.real_view(s.magnitudes).reshape(*lanes, -1)), s.has_length_scale)
            for s in self.spaces
        ]

    def pull_norm(self) -> Lanes:
        return norm(self.pull)

    def project(self, v: Tensor) -> Tensor:
        return self.each("project", v)

    def face(self, v: Tensor) -> Tensor:
        """Project on the linear space in which the Hessian acts."""
        return self.each("face", v, self.egrad)

    def restrict(self, c: Tensor) -> Tensor:
        """Drop the part of a covector that no tangent vector sees."""
        return self.each("restrict", c)

    def sharp(self, c: Tensor) -> Tensor:
        return self.each("sharp", c)

    def length(self, v: Tensor) -> Lanes:
        """Return the norm of a tangent vector in the metric."""
        plain = norm(v)
        parts = self.variables.split(scaled(where(plain > 0, 1 / plain, 1.0), v))
        squares = (s.squared_norm(part) for s, part in zip(self.spaces, parts, strict=True))
        lanes = self.variables.lanes
        return plain * np.sqrt(abs(sum(to_host(s.reshape(*lanes, -1).sum(-1)) for s in squares)))

    def slope_at(self, there: "Iterate", d: Tensor, t: Lanes) -> Lanes:
        """Return the slope of the cost where the retraction's curve along `d` reaches `there`."""
        velocity = self.variables.each(
            lambda pair, v: pair[0].velocity(v, pair[1]),
            list(zip(self.spaces, there.spaces, strict=True)),
            scaled(t, d),
        )
        return where(t > 0, dot(there.covector, velocity) / t, dot(there.covector, d))

    def precondition(self, c: Tensor) -> Tensor:
        """Turn a covector into a vector, by the metric and then the user's preconditioner."""
        given, variables = self.problem.preconditioner, self.variables
        if given is None:
            return self.sharp(c)
        v = self.each("vector", self.sharp(self.restrict(c)))
        output = given(variables.to_user(self.x), variables.to_user(v))
        output = variables.from_user(output, "The preconditioner's result")
        return self.project(self.each("coordinates", output))

    @cached_property
    def uphill(self) -> Tensor:
        """The preconditioned gradient."""
        return self.precondition(self.covector)

    def cautious(self, update: Tensor) -> Tensor:
        """Return the tangent direction that the masks make of `update`."""
        if not self.problem.masked:
            return self.project(update)
        return self.variables.each(CautiousStep.direction, self.steps, update, self.egrad)

    def kept_share(self) -> Lanes:
        """Return the share of coordinates that the masks kept of the last update from here."""
        counts = [step.counts for step in self.steps if step.counts is not None]
        if not counts:
            return full(self.variables.lanes, 1.0)
        kept, voters = to_host(torch.stack(counts).sum(0))
        return where(voters > 0, kept / voters, 1.0)

    def retract(self, v: Tensor, t: Lanes = 1.0) -> Tensor:
        """Return the point reached along t·v. Where t is 0, that is exactly this one."""
        v, still = scaled(t, v), t == 0
        if some(still):
            v = pick(still, torch.zeros_like(v), v)
        return pick(still, self.x, self.each("retract", v))

    def along(self, v: Tensor, t: Lanes) -> "Iterate":
        """Evaluate the point reached along t·v."""
        return self.problem.at(self.retract(v, t))

    def rise_by_slopes(self, there: "Iterate", v: Tensor) -> Lanes:
        """Estimate the change in cost over the step `v`, from the slopes at its two ends.

        This still tells two points apart once their costs differ only by rounding.
        """
        return dot(self.covector + there.covector, v) / 2

    def since(self, before: "Iterate") -> "Secant":
        # Frames vary smoothly, so coordinates are carried from point to point as they are.
        s, y = before.each("difference", self.x), self.covector - before.covector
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
            product = None if exact is None else exact(self.each("vector", v))
            # Second derivatives of norms and eigenvalues can be NaN where the cost is smooth.
            if product is None or (
                autograd and some(np.isnan(dot(product, v)) & (self.cost == self.cost))
            ):
                h = where((length := self.length(v)) > 0, width / length, 1.0)
                product = scaled(1 / h, objective.gradient(self.retract(v, h)) - self.egrad)
            return self._bent(product, v)

        return apply

    def _bent(self, product: Tensor, v: Tensor) -> Tensor:
        return self.each("hessian", self.egrad, product, v)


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
