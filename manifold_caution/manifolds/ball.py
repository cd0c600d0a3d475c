"""The closed Euclidean ball."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .base import options_repr, parse_ndim, parse_radius
from .closed_set import ConeSpace, ConvexSet
from .linalg import dot, largest, length, nonzero, unit, widened
from .space import with_length

BOUNDARY = 8
"""A point within this many ε of the radius is on the boundary. Normalising errs by up to 4."""


class BallSpace(ConeSpace):
    @cached_property
    def _normal(self) -> Tensor:
        """The outward unit normal on the boundary, and zero inside."""
        return unit(self.x, self.ndim) * self.kinks()

    def kinks(self) -> Tensor:
        inner = self.manifold.radius * (1 - BOUNDARY * torch.finfo(self.x.dtype).eps)
        return dot(self.x, self.x, self.ndim).sqrt() >= inner

    def resized(self, v: Tensor, share: float) -> Tensor:
        return with_length(v, length(v, self.ndim), share * self.manifold.radius)

    def _outward(self, v: Tensor) -> Tensor:
        return dot(self._normal, v, self.ndim)

    def project(self, u: Tensor) -> Tensor:
        return u - self._normal * self._outward(u).clamp_max(0)

    def hold(self, v: Tensor, egrad: Tensor | None) -> Tensor:
        pressed = True if egrad is None else self._outward(egrad) < 0
        return v - self._normal * (self._outward(v) * pressed)

    def hessian_correction(self, egrad: Tensor, v: Tensor) -> Tensor:
        return v * (self._outward(egrad).clamp_max(0) / -self.manifold.radius)

    def stencil(self, share: Tensor | float) -> tuple[Tensor, Tensor | None]:
        steps = share * self.x.abs().clamp_min(min(self.manifold.radius, 1))
        return steps, self.x * (largest(steps, self.ndim) / -self.manifold.radius)


class Ball(ConvexSet):
    """Tensors, real or complex, whose last `ndim` axes have a Euclidean norm of at most `radius`.

    On a weight's rows, this is the max-norm constraint.
    """

    is_described_by_repr = True

    defect_name = "‖x‖ / radius − 1"

    _space = BallSpace

    def __init__(self, radius: float = 1.0, ndim: int = 1) -> None:
        super().__init__()
        self.radius: float = parse_radius(radius, optional=False)
        self.ndim = parse_ndim(ndim)

    def extra_repr(self) -> str:
        return options_repr(self.radius, self.ndim)

    @widened
    def projx(self, x: Tensor) -> Tensor:
        inside = dot(x, x, self.ndim).sqrt() <= self.radius
        # The direction of a point inside is not used, and at zero its derivative would be NaN.
        return torch.where(inside, x, unit(torch.where(inside, 1, x), self.ndim) * self.radius)

    def defect(self, x: Tensor) -> Tensor:
        return (dot(x, x, self.ndim).sqrt() / self.radius - 1).clamp_min(0)

    def _sample(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        directions = unit(torch.randn(shape, dtype=dtype, device=device), self.ndim)
        dimension = math.prod(shape[-self.ndim :]) * (1 + dtype.is_complex)
        volumes = nonzero(torch.rand_like(largest(directions, self.ndim)))
        return directions * (self.radius * volumes ** (1 / dimension))
