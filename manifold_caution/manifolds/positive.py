"""Positive numbers, with the logarithmic metric."""

import math
from typing import Any

import torch
from torch import Tensor

from .base import Manifold, PointMap, takes_no_size
from .linalg import widened
from .metric import GeodesicSpace


def _grown(x: Tensor, logarithm: Tensor) -> Tensor:
    """Return x·exp(logarithm), within the positive numbers of this precision."""
    info = torch.finfo(x.dtype)
    limit = -0.5 * math.log(info.eps)  # as on `PositiveDefinite`
    # Zero times an infinite step is NaN, which must show.
    return (x * logarithm.clamp(-limit, limit).exp()).clamp(info.tiny, info.max) + 0 * logarithm


class PositiveSpace(GeodesicSpace):
    """The coordinates of u are u / x, which is the change in log x."""

    def coordinates(self, u: Tensor) -> Tensor:
        return u / self.x

    def vector(self, c: Tensor) -> Tensor:
        return c * self.x

    pullback, pushforward = vector, coordinates  # type: ignore[assignment]

    def project(self, u: Tensor) -> Tensor:
        return u

    def retract(self, v: Tensor) -> Tensor:
        return _grown(self.x, v) if self.follows_geodesics else super().retract(v)

    @property
    def follows_geodesics(self) -> bool:
        return type(self.manifold).retr is Positive.retr

    def difference(self, y: Tensor) -> Tensor:
        return (y / self.x).log()

    def hessian_correction(self, egrad: Tensor, v: Tensor) -> Tensor:
        return v * self.pullback(egrad)


class Positive(Manifold):
    """Tensors whose entries are all positive, such as scales, rates and variances.

    The metric is that of log x. It measures relative change, so a run is the same at any scale, and
    zero is infinitely far away. If an entry may be zero, use `Box(0)`.
    """

    is_described_by_repr = True
    ndim = 0
    allows_complex = False
    defect_name = "inf for an entry ≤ 0"

    _space = PositiveSpace

    @takes_no_size
    def __init__(self) -> None:
        super().__init__()

    def projx(self, x: Tensor) -> Tensor:
        """Return |x|. The set is open, so a number outside it has no nearest point."""
        return x.abs()

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u

    @widened
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """Follow the geodesic, but no further than the precision can hold."""
        return _grown(x, u / x)

    @widened
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return x * (u / x).exp()

    @widened
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return x * (y / x).log()

    @widened
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return (y / x).log().abs()

    def retractions(self) -> dict[str, PointMap]:
        return {"exp": self.retr}

    def rounded(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.clamp(torch.finfo(dtype).tiny, torch.finfo(dtype).max).to(dtype)

    def defect(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, 0 * x, torch.inf)

    def check_start(self, x: Tensor, name: str, retraction: str | None = None) -> None:
        if (x == 0).any():
            raise ValueError(
                f"{name} has an entry that is zero, which is infinitely far from any point of "
                "Positive(). Start from positive values, or allow zero with Box(0)."
            )

    def _sample(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device).exp()
