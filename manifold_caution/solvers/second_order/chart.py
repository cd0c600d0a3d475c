"""The cost near a point, as a function of a step whose coordinates are each in their own unit."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...problems.objective import PerProblem
from ..arrays import Vector, host, namespace, norm

AIM, ROUNDING_UNITS = 1e-8, 32
"""A step is negligible below the first share of a variable's size. It is √ε in double precision,
within which a cost cannot tell points apart. In single precision it is the second times ε."""
ACCEPTED = 16
"""Where no step can gain any more, this many times √ε will do, or 2e-4 if that is less."""


def underflow(eps: float) -> float:
    """Return the change in cost below which numbers of this precision lose their digits."""
    return 1e-300 if eps < 1e-10 else 1e-36


def negligible_share(eps: float) -> float:
    return max(AIM, ROUNDING_UNITS * eps)


def vanishing_share(eps: float) -> float:
    """Return the share of the distance that an entry has come, under which it counts as zero."""
    return max(1e-15, eps**1.25)


def accepted_share(eps: float) -> float:
    return min(ACCEPTED * eps**0.5, 2e-4)


@dataclass(frozen=True)
class Entries:
    """The coordinates that are entries of flat variables. All lengths are in their units."""

    index: np.ndarray
    size: Vector
    heading: Vector
    """Each one less its start. Unlike its size, this does not depend on the origin."""
    zero: Vector
    """The size under which each counts as zero."""
    room: tuple[Vector, Vector]
    """How far each may rise, and fall, before it meets a bound."""
    one: Vector
    """The number 1. It is only ever a reason to doubt a point that has no other length."""

    @cached_property
    def travelled(self) -> Vector:
        return abs(self.heading)

    def tolerances(self, eps: float) -> Vector:
        """Return the longest move of each that is negligible."""
        xp, zero = namespace(self.size), self.zero
        aim = negligible_share(eps) * xp.minimum(self.size, self.travelled)
        return xp.where(self.size <= zero, 2 * zero, xp.maximum(aim, 2 * eps * self.size))


class Chart(ABC):
    """All that the certificate knows of a problem. A step of 1 changes a variable altogether.

    Attributes:
        cost, gradient: At the point. The gradient is zero off the `face`.
        whole_gradient: With the part that constraints cancel, whose rounding remains.
        eps: The precision of the cost.
        entries: The flat coordinates, or None if there are none.
        curved: 1 for each other coordinate and 0 for those, or None if there are no others.
        cost_error, gradient_errors: What a differenced cost knows of its own errors.
    """

    cost: PerProblem
    gradient: Vector
    whole_gradient: Vector
    eps: float
    entries: Entries | None
    curved: Vector | float | None
    cost_error: PerProblem = 0.0
    gradient_errors: Vector | None = None
    is_bounded = is_preconditioned = False

    @abstractmethod
    def face(self, v: Vector, holds_all: bool = False) -> Vector:
        """Project on the moves that keep the bounds which the gradient presses, or all bounds."""

    @abstractmethod
    def cone(self, v: Vector) -> Vector:
        """Project on those moves of the face that cross no bound."""

    @abstractmethod
    def value(self, v: Vector) -> PerProblem:
        """Return the cost at the feasible point that a step reaches, or NaN."""

    @abstractmethod
    def sample(self, v: Vector) -> tuple[PerProblem, Vector]:
        """Return the cost after a short step on the face, and the change in the gradient."""

    @abstractmethod
    def nudge(self, shares: Vector) -> Vector:
        """Return the step that changes each number of the point by about its share."""

    def is_free(self, axis: Vector) -> PerProblem:
        """Whether no constraint holds this entry."""
        return norm(self.face(axis) - axis) < 1e-3

    def change(self, v: Vector) -> Vector:
        """Return the change in the gradient over a short step on the face."""
        return self.sample(v)[1]

    def exact_product(self, v: Vector) -> Vector | None:
        """Return the Hessian's product with `v`, if that can be had without differences."""
        return None

    def precondition(self, covector: Vector, is_shifted: bool) -> Vector:
        return covector

    @cached_property
    def gradient_norm(self) -> PerProblem:
        return norm(self.gradient)

    @cached_property
    def tolerances(self) -> Vector:
        assert self.entries is not None
        return self.entries.tolerances(self.eps)

    @cached_property
    def least_tolerance(self) -> PerProblem:
        """A length under which a step in any direction is negligible."""
        least = np.inf if self.curved is None else negligible_share(self.eps)
        if self.entries is None:
            return np.float64(least)
        return np.minimum(least, host(namespace(self.gradient).amin(self.tolerances, -1)))

    def is_negligible(self, v: Vector, is_final: bool = False) -> PerProblem:
        """Whether a step is within the tolerance, which is wider if no more can be gained."""
        share = accepted_share(self.eps) if is_final else negligible_share(self.eps)
        is_short = np.True_ if self.curved is None else norm(v * self.curved) <= share
        if (entries := self.entries) is None:
            return is_short
        xp, allowed = namespace(v), self.tolerances
        if is_final:
            lengths = xp.maximum(entries.travelled, entries.size).clip(max=1) / 4
            allowed = xp.maximum(allowed, share * lengths).clip(min=ROUNDING_UNITS * self.eps)
        return is_short & (host(xp.amax(abs(v[..., entries.index]) - allowed, -1)) <= 0)
