"""The probability simplex."""

from typing import Any

import torch
from torch import Tensor

from .base import takes_no_size
from .closed_set import ConeSpace, ConvexSet
from .linalg import largest, widened


def _threshold(y: Tensor, bounded: Tensor, total: float) -> Tensor:
    """Return the τ at which y − τ, with its `bounded` entries cut off at zero, sums to `total`.

    This is the sorting method of Held, Wolfe and Crowder, with the free entries sorted first.
    """
    order = torch.where(bounded, y, torch.inf).argsort(dim=-1, descending=True)
    ranked, counts = y.gather(-1, order), torch.ones_like(y).cumsum(-1)
    means = (ranked.cumsum(-1) - total) / counts
    kept = ((ranked > means) | ~bounded.gather(-1, order)).sum(-1, keepdim=True).clamp_min(1)
    return means.gather(-1, kept - 1)


class SimplexSpace(ConeSpace):
    has_length_scale = True

    def kinks(self) -> Tensor:
        return (self.x <= 0).any(-1, keepdim=True)

    def project(self, u: Tensor) -> Tensor:
        empty = self.x <= 0
        shifted = u + _threshold(-u, empty, 0.0)
        return shifted * ~(empty & (shifted > 0))

    def hold(self, v: Tensor, egrad: Tensor | None) -> Tensor:
        free = self.x > 0
        if egrad is not None:
            free = free | (egrad + _threshold(-egrad, ~free, 0.0) <= 0)
        return (v - (v * free).sum(-1, keepdim=True) / free.sum(-1, keepdim=True)) * free

    def descent(self, masked: Tensor, egrad: Tensor) -> Tensor:
        # Holding again changes nothing but the rounding error that the shift puts on held entries.
        return self.hold(super().descent(masked, egrad), egrad)

    def hessian_correction(self, egrad: Tensor, v: Tensor) -> Tensor:
        return torch.zeros_like(v)

    def stencil(self, share: Tensor | float) -> tuple[Tensor, Tensor | None]:
        steps = super().stencil(share)[0]
        return steps, -largest(steps, 1) * self.x


class Simplex(ConvexSet):
    """Vectors along the last axis that are non-negative and sum to 1. A zero entry is exact."""

    is_described_by_repr = True
    allows_complex = False

    _space = SimplexSpace

    @takes_no_size
    def __init__(self) -> None:
        super().__init__()

    @widened
    def projx(self, x: Tensor) -> Tensor:
        top = x.amax(-1, keepdim=True).detach()
        # A shift changes nothing, and keeps the 1 from being lost beside large entries.
        y = x - torch.where(top.abs() > 2, top, 0)
        threshold = _threshold(y, torch.ones_like(y, dtype=torch.bool), 1.0)
        # A sum that rounding has left just short of 1 must not lift the zeros.
        short = threshold.abs() <= 4 * torch.finfo(x.dtype).eps
        return (y - threshold).clamp_min(0) * ~(short & (x <= 0) & (top.abs() <= 2))

    def _sample(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        gaps = torch.empty(shape, dtype=dtype, device=device).exponential_()
        return gaps / gaps.sum(-1, keepdim=True)
