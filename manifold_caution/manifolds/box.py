"""Entries between bounds."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._arguments import as_tensor
from .closed_set import ConeSpace, ConvexSet


class BoxSpace(ConeSpace):
    has_householder_frame = True

    @cached_property
    def _active(self) -> tuple[Tensor, Tensor]:
        low, high = self.manifold.bounds(self.x)
        return self.x <= low, self.x >= high

    def kinks(self) -> Tensor:
        return self._active[0] | self._active[1]

    def _blocks(self, u: Tensor) -> Tensor:
        """Return where subtracting `u` would cross a bound, or where both bounds are one."""
        at_low, at_high = self._active
        return (at_low & (u > 0)) | (at_high & (u < 0)) | (at_low & at_high)

    def project(self, u: Tensor) -> Tensor:
        return u * ~self._blocks(u)

    def hold(self, v: Tensor, egrad: Tensor | None) -> Tensor:
        return v * ~(self.kinks() if egrad is None else self._blocks(egrad))

    def hessian_correction(self, egrad: Tensor, v: Tensor) -> Tensor:
        return torch.zeros_like(v)

    def stencil(self, share: Tensor | float) -> tuple[Tensor, Tensor | None]:
        low, high = self.manifold.bounds(self.x)
        # The longest step is four times these, and goes away from the nearer bound.
        steps = torch.minimum(super().stencil(share)[0], (high - low) / 8)
        return steps, -steps * (high - self.x < 4 * steps)


class Box(ConvexSet):
    """Real tensors with low ≤ x ≤ high in every entry. An entry at its bound is exactly there.

    Args:
        low: A number, or an array that broadcasts to the shape of the point or the weight. None
            or −inf for no bound.
        high: The same for the upper bound.
    """

    ndim = 0
    allows_complex = False
    is_entrywise = True
    defect_name = "relative distance past a bound"

    _space = BoxSpace

    def __init__(self, low: Any = None, high: Any = None) -> None:
        super().__init__()
        # Not buffers, which a model's half() would round and its state dict would list.
        self.low, self.high = _bound(low, -math.inf, "low"), _bound(high, math.inf, "high")
        try:
            fits = (self.low <= self.high) & (self.low < math.inf) & (self.high > -math.inf)
        except RuntimeError:
            raise ValueError(
                f"low and high must broadcast, but have the shapes {tuple(self.low.shape)} and "
                f"{tuple(self.high.shape)}."
            ) from None
        if not fits.all():
            raise ValueError(f"{self!r} is empty. Each entry needs low ≤ high, without NaN.")

    def extra_repr(self) -> str:
        shown = (
            b.tolist() if b.numel() <= 6 else f"<{tuple(b.shape)}>" for b in (self.low, self.high)
        )
        return ", ".join(map(str, shown))

    def bounds(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return both bounds in the dtype, and on the device, of `like`."""
        return self.low.to(like.dtype).to(like.device), self.high.to(like.dtype).to(like.device)

    def projx(self, x: Tensor) -> Tensor:
        # An infinite entry comes of an overflow, which clamping would hide.
        return x.clamp(*self.bounds(x)) + 0 * x.detach()

    def _sample(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        noise = torch.randn(shape, dtype=dtype, device=device)
        low, high = self.bounds(noise)
        one_sided = torch.where(low.isfinite(), low + noise.abs(), high - noise.abs())
        unbounded = torch.where(low.isfinite() | high.isfinite(), one_sided, noise)
        uniform = low + (high - low) * torch.rand_like(noise)
        return self.projx(torch.where(uniform.isfinite(), uniform, unbounded))

    def _check_shape(self, shape: tuple[int, ...], name: str) -> tuple[bool, str | None]:
        bounds = tuple(torch.broadcast_shapes(self.low.shape, self.high.shape))
        pairs = zip(reversed(bounds), reversed(shape), strict=False)
        if len(bounds) > len(shape) or any(ours not in (1, theirs) for ours, theirs in pairs):
            return False, f"the bounds have shape {bounds}, which must broadcast to that of {name}."
        return True, None


def _bound(value: Any, default: float, name: str) -> Tensor:
    if isinstance(value, list | tuple):
        value = [default if entry is None else entry for entry in value]
    bound = as_tensor(default if value is None else value, name)
    if bound.is_complex():
        raise TypeError(f"{name} must be real.")
    return bound.detach().to("cpu").to(torch.float64, copy=True)
