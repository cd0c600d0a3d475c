"""geoopt's Lorentz model: the hyperboloid ⟨x, x⟩ = −k in Minkowski space."""

import torch
from torch import Tensor

from ..base import KernelForm
from ..linalg import dot, largest, nonzero, widened
from .constant_curvature import ConstantCurvature, ConstantCurvatureSpace, over_root, shortened

ROUNDING = 3
"""Rounding moves ⟨x, y⟩ by up to this many times ε·x₀y₀. Once that exceeds k, geoopt's distance
can be NaN. So a step goes no further out: 8.1·√k in single precision, and 18.2·√k in double."""


def _lifted(spatial: Tensor, k: Tensor) -> Tensor:
    return torch.cat([(k + dot(spatial, spatial, 1)).sqrt(), spatial], -1)


def _largest_norm(k: Tensor) -> Tensor:
    return (k / (ROUNDING * torch.finfo(k.dtype).eps)).sqrt()


class LorentzSpace(ConstantCurvatureSpace):
    """Coordinates come from the boost that takes x to the origin, so the first is always zero."""

    def _boost(self, u: Tensor, sign: int) -> Tensor:
        """Return the spatial part of `u` after the boost from the origin to x, or back."""
        radius, time, spatial = self.k.sqrt(), self.x[..., :1], self.x[..., 1:]
        along = dot(spatial, u[..., 1:], 1) / (time + radius) + sign * u[..., :1]
        return torch.addcmul(u[..., 1:], spatial, along / radius)

    def used(self, c: Tensor) -> Tensor:
        return c[..., 1:]

    def padded(self, used: Tensor) -> Tensor:
        return torch.nn.functional.pad(used, (1, 0))

    def project(self, u: Tensor) -> Tensor:
        return self.padded(self.used(u))

    def coordinates(self, u: Tensor) -> Tensor:
        return self.padded(self._boost(u, -1))

    def vector(self, c: Tensor) -> Tensor:
        time = dot(self.x[..., 1:], self.used(c), 1) / self.k.sqrt()
        return torch.cat([time, self._boost(self.project(c), 1)], -1)

    def pullback(self, egrad: Tensor) -> Tensor:
        return self.padded(self._boost(egrad, 1))  # a boost is a symmetric matrix

    def retract(self, v: Tensor) -> Tensor:
        spatial, largest_norm = self.x[..., 1:], _largest_norm(self.k)
        limit = torch.maximum(largest_norm, dot(spatial, spatial, 1).sqrt().detach())
        # A step longer than the diameter would end at the limit too, if it did not overflow.
        v = shortened(self.project(v), 2 * self.k.sqrt() * (largest_norm / self.k.sqrt()).asinh())
        square = dot(v, v, 1) / self.k
        cosh = 1 + square / 2 * over_root(square / 4, torch.sinh, 1 / 6).square()
        moved = cosh * spatial + over_root(square, torch.sinh, 1 / 6) * self._boost(v, 1)
        return _lifted(shortened(moved, limit), self.k)

    def difference(self, y: Tensor) -> Tensor:
        # The difference of the first entries would be mostly their rounding errors.
        spatial = y[..., 1:] - self.x[..., 1:]
        time = dot(spatial, y[..., 1:] + self.x[..., 1:], 1) / (y[..., :1] + self.x[..., :1])
        sine = self.coordinates(torch.cat([time, spatial], -1))
        return sine * over_root(dot(sine, sine, 1) / self.k, torch.asinh, -1 / 6)

    def hessian_correction(self, egrad: Tensor, v: Tensor) -> Tensor:
        return dot(self.x, egrad, 1) / self.k * v


class Lorentz(ConstantCurvature):
    _space = LorentzSpace

    def _k(self, like: Tensor) -> Tensor:
        return self.base.k.to(like)

    @widened
    def projx(self, x: Tensor) -> Tensor:
        return _lifted(x[..., 1:], self._k(x))

    @widened
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        minkowski = dot(x[..., 1:], u[..., 1:], 1) - x[..., :1] * u[..., :1]
        return u + minkowski / self._k(x) * x

    def kernel_form(self, retraction: str | None = None) -> KernelForm | None:
        return KernelForm("lorentz") if self.base.k.numel() == 1 else None

    def to_chart(self, x: Tensor) -> Tensor:
        spatial = x[..., 1:]
        return x * over_root(dot(spatial, spatial, 1) / self._k(x), torch.asinh, -1 / 6)

    def from_chart(self, chart: Tensor) -> Tensor:
        k = self._k(chart)
        spatial = shortened(chart[..., 1:], k.sqrt() * (_largest_norm(k) / k.sqrt()).asinh())
        return _lifted(spatial * over_root(dot(spatial, spatial, 1) / k, torch.sinh, 1 / 6), k)

    def keep_valid(self, before: list[Tensor]) -> None:
        # geoopt trains k itself, which must stay positive.
        self.base.k.clamp_(min=before[0] / 2)

    def defect(self, x: Tensor) -> Tensor:
        time = self.projx(x)[..., :1]
        return largest(time - x[..., :1], 1) / nonzero(time)

    def _check_shape(self, shape: tuple[int, ...], name: str) -> tuple[bool, str | None]:
        if shape and shape[-1] < 2:
            return False, f"a point has one entry more than its dimension. Give {name} two or more."
        return super()._check_shape(shape, name)
