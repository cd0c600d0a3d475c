"""What the models of hyperbolic space share. With a common frame, they give the same run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base import PointMap
from ..linalg import dot, length, nonzero, widened
from ..metric import GeodesicSpace
from ..space import Memory
from .base import Adapter


def over_root(z: Tensor, function: Callable[[Tensor], Tensor], slope: float) -> Tensor:
    """Return function(√|z|) / √|z|, smoothly through z = 0, where it is 1 + slope·z."""
    small = z.abs() < torch.finfo(z.dtype).eps ** 0.5
    root = torch.where(small, 0.25, z.abs()).sqrt()
    return torch.where(small, 1 + slope * z, function(root) / root)


def shortened(v: Tensor, limit: Tensor) -> Tensor:
    """Cut each vector to the length `limit`."""
    return v * (limit.square() / nonzero(dot(v, v, 1)).clamp_min(limit.square())).sqrt()


class ConstantCurvatureSpace(GeodesicSpace):
    """It keeps geoopt's `k` as it is now, so that a step which also trains `k` sees one value."""

    def __init__(
        self, manifold: Any, x: Tensor, retraction: str | None = None, memory: Memory | None = None
    ) -> None:
        super().__init__(manifold, x, retraction, memory)
        self.k: Tensor = manifold.base.k.to(x, copy=True)


class ConstantCurvature(Adapter):
    """When the curvature is learnt, each point keeps its direction and distance from the origin."""

    allows_complex = False

    @widened
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        space = self._at(x)
        return space.retract(space.coordinates(u))

    retr = expmap

    def retractions(self) -> dict[str, PointMap]:
        return {"exp": self.expmap}

    @widened
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        space = self._at(x)
        return space.vector(space.difference(y))

    @widened
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self._per_point(length(self._at(x).difference(y), 1), keepdim)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.base.transp(x, y, v)

    def _sample(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        noise = torch.randn(shape, dtype=dtype, device=device)
        return self.from_chart(noise / shape[-1] ** 0.5).detach()
