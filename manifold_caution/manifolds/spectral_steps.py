"""An optimizer's step under a bound on σ₁. A solver needs every digit, and keeps the tangent cone.

Near a tie, that cone changes abruptly from step to step, and an adaptive rule stalls. So the rule
is fed the gradient mapping, and the retraction does the rest. A large matrix on an accelerator
takes neither a factorization nor a wait.
"""

from functools import cached_property

import torch
from torch import Tensor

from .householder import HouseholderFrame, pair_frame
from .linalg import eigh, is_wide, length, nonzero, tall
from .newton_schulz import Shortening, clipped, is_accelerated, leading_vector, norm_bound

LARGEST_FACTORIZED = 128
"""Up to this shorter side, a factorization is quick on any device."""
WELL_SCALED = 2.0
"""Within this factor of the radius, the Gram matrix gives the nearest point to every digit."""
TRIAL_STEP = 0.02
"""In radii. Singular values this near the bound count as on it, if the gradient presses them."""
TIE_WIDTH = 1e-3
"""Singular values within this share of the largest count as tied with it."""
SLACK = 5e-4
"""The share by which products may leave σ₁ too large. To rescale for less, which is their rounding,
would act as a weight decay."""


def steps_by_products(x: Tensor) -> bool:
    return is_accelerated(x) and min(x.shape[-2:]) > LARGEST_FACTORIZED


def _spectrum(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ascending singular values of `tall(x)`, and its right singular vectors.

    This costs half an SVD, and only the large values are accurate.
    """
    squares, vectors = eigh(tall(x).mH @ tall(x))
    return squares.clamp_min(0).sqrt().unsqueeze(-2), vectors


class BallSteps(Shortening):
    """Any direction is taken, and the retraction clips what has crossed the bound."""

    _always_active = 0
    """How many singular values are on the bound at every point."""

    @cached_property
    def radius(self) -> Tensor | float:
        return self.manifold.radius

    @cached_property
    def _own_spectrum(self) -> tuple[Tensor, Tensor]:
        return _spectrum(self.x)

    def project(self, u: Tensor) -> Tensor:
        return u

    def covector(self, egrad: Tensor) -> Tensor:
        """Return the gradient mapping (x − nearest(x − t·g)) / t, which is zero at a minimum."""
        if steps_by_products(self.x):
            y, per_step = self._trial(egrad)
            return y.sub_(self._nearest(y.clone(), TRIAL_STEP)[0]).mul_(per_step).add_(egrad)
        near = self._own_spectrum[0] > self.radius * (1 - TRIAL_STEP)
        if not (is_kinked := near.sum(-1, keepdim=True) > self._always_active).any():
            return self.project(egrad)
        y, per_step = self._trial(egrad)
        return torch.where(is_kinked, egrad + self._cut(y)[0] * per_step, self.project(egrad))

    def _cut(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return y − nearest(y) at the radius 1, and the largest singular value."""
        values, vectors = _spectrum(y)
        shares = (1 - 1 / values).clamp_min(0)
        if self._always_active:
            shares[..., -1] = 1 - 1 / values[..., -1]
        cut = tall(y) @ (vectors * shares @ vectors.mH)
        return cut.mT if is_wide(y) else cut, values[..., -1]

    def _trial(self, egrad: Tensor) -> tuple[Tensor, Tensor]:
        """Return x − t·g at the radius 1, and the gradient's size for each unit of that step."""
        per_step = norm_bound(egrad) / TRIAL_STEP
        return (self.x / self.radius).addcdiv_(egrad, nonzero(per_step), value=-1), per_step

    def retract(self, v: Tensor) -> Tensor:
        if not steps_by_products(self.x):
            cut, top = self._cut((y := self.x + v) / self.radius)
            if (top < WELL_SCALED).all() and (top > self._always_active / WELL_SCALED).all():
                return y - cut * self.radius
            return self._by_svd(y)
        y, top = self._nearest(*self.end_of(v))
        if self._always_active:
            self.memory["singular_vector"] = top.squeeze(-1)
        return y.mul_(self.radius)

    def _by_svd(self, y: Tensor) -> Tensor:
        return self.manifold.projx(y)

    def _nearest(self, y: Tensor, step: Tensor | float) -> tuple[Tensor, Tensor]:
        """Return the nearest point at the radius 1, in place, and its leading vector."""
        top = leading_vector(y := clipped(y, step))
        value = length(image := tall(y) @ top, 2)
        if self._always_active:
            tall(y).addcmul_(image * (1 / value - 1).clamp_min_(0), top.mH)
        return y.div_((value - SLACK).clamp_min_(1)), top

    def hessian(self, egrad: Tensor, product: Tensor, v: Tensor) -> Tensor:
        """By products, leave out the boundary's curvature, which takes every singular value."""
        if steps_by_products(self.x):
            return self.project(product)
        return self.manifold.at(self.x).hessian(egrad, product, v)


class SphereSteps(BallSteps):
    """Directions keep the leading singular value, and the retraction takes care of any ties."""

    has_householder_frame = True
    _always_active = 1

    @cached_property
    def _leading(self) -> tuple[Tensor, Tensor, Tensor]:
        """The leading left and right singular vectors, as columns, and their value."""
        if not steps_by_products(self.x):
            v = self._own_spectrum[1][..., -1:]
        elif self.manifold.radius and "singular_vector" in self.memory:
            v = self.memory["singular_vector"].unsqueeze(-1)  # which the last retraction left
        else:  # a radius must not be measured by a vector that may be stale
            v = leading_vector(self.x)
        value = length(q := tall(self.x) @ v, 2)
        q = q / nonzero(value)
        return (v, q, value) if is_wide(self.x) else (q, v, value)

    @cached_property
    def radius(self) -> Tensor | float:
        error = self.manifold.tolerance * steps_by_products(self.x)
        return self.manifold.radius or self.remembered("radius", self._leading[2], error)

    def project(self, u: Tensor) -> Tensor:
        q, v, value = self._leading
        along = q.mT @ u @ v
        if not steps_by_products(self.x):  # at a tie, rounding would choose the pair
            along = along * (
                (self._own_spectrum[0] > value * (1 - TIE_WIDTH)).sum(-1, keepdim=True) < 2
            )
        return torch.addcmul(u, q * along, v.mT, value=-1)

    def _by_svd(self, y: Tensor) -> Tensor:
        return self.manifold.nearest(y, self.radius)

    @cached_property
    def householder_frame(self) -> HouseholderFrame:
        return pair_frame(*(vector.squeeze(-1) for vector in self._leading[:2]))


class RescaledSteps(SphereSteps):
    """The "rescale" retraction by products. It takes no account of ties."""

    frame_projects = True

    def covector(self, egrad: Tensor) -> Tensor:
        # A distributed checkpoint loads only the state that a step at the rate 0 has made.
        self.memory["singular_vector"] = self._leading[not is_wide(self.x)].squeeze(-1)
        return self.project(egrad)

    def retract(self, v: Tensor) -> Tensor:
        y = self.x + v
        y /= torch.linalg.vector_norm(y, torch.inf, (-2, -1), keepdim=True)
        top = leading_vector(y)
        self.memory["singular_vector"] = top.squeeze(-1)
        return y.mul_(self.radius / length(tall(y) @ top, 2))
