"""Matrices whose largest singular value is bounded."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .base import options_repr, parse_radius
from .closed_set import ConvexSet
from .linalg import largest, orthonormalize, spectral_norm, widened
from .matrix_functions import singular_function
from .space import Memory, TangentSpace
from .spectral_cone import SpectralCone, rounding_width
from .spectral_steps import BallSteps


def uniform_contractions(shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
    """Return matrices that are uniform in the spectral ball of radius 1."""
    # A corner of a uniform orthogonal matrix is, if that has the right order.
    rows, columns = max(shape[-2:]), min(shape[-2:])
    order = rows + columns + (not dtype.is_complex)
    noise = torch.randn(*shape[:-2], order, columns, dtype=dtype, device=device)
    corner = orthonormalize(noise)[..., :rows, :]
    return corner if shape[-2] == rows else corner.mT


class SpectralBallSpace(SpectralCone):
    @cached_property
    def cluster(self) -> Tensor:
        return self.svd[1] >= self.manifold.radius * (1 - rounding_width(self.x))

    def kinks(self) -> Tensor:
        return self.cluster[..., :1, None]

    def stencil(self, share: Tensor | float) -> tuple[Tensor, Tensor | None]:
        step = share * self.svd[1][..., :1, None].clamp_min(min(self.manifold.radius, 1))
        return step.expand(self.x.shape), self.x * (largest(step, 2) / -self.manifold.radius)


class SpectralBall(ConvexSet):
    """Matrices, real or complex, whose largest singular value is at most `radius`.

    A linear layer with such a weight has the Lipschitz constant `radius`, or less. Off the CPU, a
    large weight may exceed the radius by 2e-3 of it.
    """

    is_described_by_repr = True
    ndim = 2
    tolerance = 2e-3  # steps by matrix products hold σ₁ to about 1e-3
    defect_name = "σ₁ / radius − 1"

    _space = SpectralBallSpace

    def __init__(self, radius: float = 1.0) -> None:
        super().__init__()
        self.radius: float = parse_radius(radius, optional=False)

    def extra_repr(self) -> str:
        return options_repr(self.radius)

    @widened
    def projx(self, x: Tensor) -> Tensor:
        # Rebuilt from its SVD, a matrix inside would get rounding noise where it has zeros.
        inside = (
            torch.linalg.matrix_norm(x.detach().nan_to_num(0, 0, 0), 2, keepdim=True) <= self.radius
        )
        clipped = singular_function(x, self._clipped, scale=lambda s: s.clamp_min(self.radius))
        return torch.where(inside, x, clipped)

    def stepping_at(self, x: Tensor, retraction: str | None, memory: Memory) -> TangentSpace:
        at = partial(BallSteps, self) if type(self) is SpectralBall else self.at
        return at(x, retraction, memory)

    def _clipped(self, s: Tensor) -> tuple[Tensor, Tensor]:
        return s.clamp_max(self.radius), (s <= self.radius).to(s)

    def defect(self, x: Tensor) -> Tensor:
        return (spectral_norm(x) / self.radius - 1).clamp_min(0)

    def _sample(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        return self.radius * uniform_contractions(shape, dtype, device)
