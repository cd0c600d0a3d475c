"""Tangent spaces under a metric other than the ambient one."""

from functools import cached_property

import torch
from torch import Tensor

from .linalg import (
    adjoint,
    autograd_adjoint,
    dot,
    from_real_view,
    largest,
    nonzero,
    portable_normal,
    real_view,
    unit,
)
from .space import TangentSpace

LONG_STEP = 1e-2
"""The share of the length scale above which a step's turning matters more than its rounding."""


class MetricSpace(TangentSpace):
    """What all spaces with coordinates of their own share. Lengths are in geodesic units."""

    has_length_scale = True

    @property
    def magnitudes(self) -> Tensor:
        return self.padded(torch.ones_like(self.used(self.x)))

    def pushforward(self, covector: Tensor) -> Tensor:
        return autograd_adjoint(self.coordinates, covector)

    def velocity(self, v: Tensor, there: TangentSpace) -> Tensor:
        # The first is exact for a straight line in the ambient space, the second for a parabola.
        straight = there.coordinates(self.vector(v))
        curved = 2 * there.coordinates(there.x - self.x) - straight
        return torch.where(largest(v, self.ndim) > LONG_STEP, curved, straight)


class GeodesicSpace(MetricSpace):
    """A space that retracts along geodesics, and whose `difference` is the logarithm."""

    has_householder_frame = True

    def restrict(self, c: Tensor) -> Tensor:
        return self.project(c)

    @property
    def follows_geodesics(self) -> bool:
        """False if another retraction was chosen."""
        return self.retraction in (None, "exp")

    def velocity(self, v: Tensor, there: TangentSpace) -> Tensor:
        if not self.follows_geodesics:
            return super().velocity(v, there)
        return torch.where(largest(v, self.ndim) > LONG_STEP, -there.difference(self.x), v)


class FramedSpace(MetricSpace):
    """The space of a user's manifold that has `to_frame` and `from_frame`."""

    def coordinates(self, u: Tensor) -> Tensor:
        return self.manifold.to_frame(self.x, self.manifold.proju(self.x, u))

    def vector(self, c: Tensor) -> Tensor:
        return self.manifold.from_frame(self.x, c)

    def pullback(self, egrad: Tensor) -> Tensor:
        return adjoint(self.vector, egrad)

    def _given_projection(self, u: Tensor) -> Tensor:
        return self.coordinates(self.vector(u))

    def carried_gradient(self, there: TangentSpace, egrad: Tensor) -> Tensor:
        gradient = there.vector(there.covector(egrad))
        return self.coordinates(self.manifold.transp(there.x, self.x, gradient))


class UnframedSpace(MetricSpace):
    """The space of a user's manifold that gives its metric by `inner` and `egrad2rgrad` alone.

    Coordinates are ambient vectors times one number for each point, which makes them orthonormal
    only on average. Treating them one by one would then depend on the axes, and could stall. So
    each point has one second moment and one vote.
    """

    def project(self, u: Tensor) -> Tensor:
        return self._given_projection(u)  # these coordinates do not say what is orthogonal

    @cached_property
    def _scale(self) -> Tensor:
        """The length in the metric of a typical tangent vector of Euclidean length 1."""
        noise = portable_normal(self.x.new_empty(self.x.shape[self.x.ndim - self.ndim :]), seed=0)
        typical = unit(self.project(noise.expand_as(self.x).clone()), self.ndim)
        square = self._inner(typical, typical)
        return torch.where(square > 0, square.sqrt(), 1)

    def _inner(self, u: Tensor, v: Tensor) -> Tensor:
        points = self.x.shape[: self.x.ndim - self.ndim]
        return self.manifold.inner(self.x, u, v).real.reshape(*points, *[1] * self.ndim)

    def coordinates(self, u: Tensor) -> Tensor:
        return u * self._scale

    def vector(self, c: Tensor) -> Tensor:
        return c / self._scale

    pullback, pushforward = vector, coordinates  # type: ignore[assignment]

    def sharp(self, covector: Tensor) -> Tensor:
        return self.coordinates(self.manifold.egrad2rgrad(self.x, self.pushforward(covector)))

    def squared_norm(self, v: Tensor) -> Tensor:
        return self._inner(self.vector(v), self.vector(v))

    def gradient_signs(self, u: Tensor, covector: Tensor) -> Tensor:
        return u * dot(unit(u, self.ndim), unit(covector, self.ndim), self.ndim).sign()

    def adapted(self, update: Tensor, second_moment: Tensor) -> Tensor:
        # Undo the division coordinate by coordinate, and keep only its effect on the length.
        moment = from_real_view(real_view(update) * real_view(second_moment).sqrt(), update)
        direction = self.project(unit(moment, self.ndim))
        ratio = dot(update, update, self.ndim) / nonzero(self.squared_norm(direction))
        return direction * ratio.sqrt().clamp_max(torch.finfo(ratio.dtype).max)

    def carried_gradient(self, there: TangentSpace, egrad: Tensor) -> Tensor:
        gradient = there.vector(there.sharp(there.covector(egrad)))
        carried = self.manifold.transp(there.x, self.x, gradient)
        with torch.enable_grad():
            w = torch.zeros_like(carried, requires_grad=True)
            slope = self._inner(carried, self.vector(self.project(w))).sum()
            return torch.autograd.grad(slope, w)[0]
