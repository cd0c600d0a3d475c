"""geoopt's Sphere with an `intersection` or a `complement`."""

import torch
from torch import Tensor

from ..base import PointMap
from ..linalg import dot, largest, unit
from ..space import EmbeddedSpace
from ..sphere import Sphere
from .base import Adapter

_SPHERE = Sphere()


class SubspaceSphereSpace(EmbeddedSpace):
    def hessian_correction(self, egrad: Tensor, v: Tensor) -> Tensor:
        return _SPHERE.at(self.x).hessian_correction(egrad, v)


class SubspaceSphere(Adapter):
    allows_complex = False

    _space = SubspaceSphereSpace

    def extra_repr(self) -> str:
        return "in a subspace"

    def _within(self, v: Tensor) -> Tensor:
        return v @ self.base.projector.to(v).mT

    def projx(self, x: Tensor) -> Tensor:
        return unit(self._within(x), 1)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return _SPHERE.proju(x, self._within(u))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self.projx(_SPHERE.expmap(x, u))

    def retractions(self) -> dict[str, PointMap]:
        return {"normalize": self.retr, "exp": self.expmap}

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return _SPHERE.logmap(x, y)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return _SPHERE.dist(x, y, keepdim=keepdim)

    def defect(self, x: Tensor) -> Tensor:
        return torch.maximum((dot(x, x, 1).sqrt() - 1).abs(), largest(x - self._within(x), 1))
