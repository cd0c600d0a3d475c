"""geoopt's Scaled: the same points, with every length multiplied by `scale`."""

from typing import Any

import geoopt
from torch import Tensor

from ..base import KernelForm, Manifold
from ..space import Memory, TangentSpace
from ..wrapper import WrappedManifold, WrappedSpace


class ScaledSpace(WrappedSpace):
    """The coordinates are those of the base, times the scale."""

    def __init__(self, manifold: Any, inner: TangentSpace) -> None:
        super().__init__(manifold, inner)
        self._scale = manifold.scale(inner.x)

    def coordinates(self, u: Tensor) -> Tensor:
        return self.inner.coordinates(u) * self._scale

    def vector(self, c: Tensor) -> Tensor:
        return self.inner.vector(c / self._scale)

    def pullback(self, egrad: Tensor) -> Tensor:
        return self.inner.pullback(egrad) / self._scale

    def pushforward(self, covector: Tensor) -> Tensor:
        return self.inner.pushforward(covector * self._scale)

    def covector(self, egrad: Tensor) -> Tensor:
        return self.inner.covector(egrad) / self._scale

    def stationarity(self, egrad: Tensor) -> Tensor:
        return self.inner.stationarity(egrad) / self._scale

    def retract(self, v: Tensor) -> Tensor:
        return self.inner.retract(v / self._scale)

    def projected_step(self, v: Tensor) -> Tensor:
        return self.inner.projected_step(v / self._scale)

    def neighbour(self, v: Tensor) -> Tensor:
        return self.inner.neighbour(v / self._scale)

    def difference(self, y: Tensor) -> Tensor:
        return self.inner.difference(y) * self._scale

    def velocity(self, v: Tensor, there: Any) -> Tensor:
        return self.inner.velocity(v / self._scale, self.inner.nearby(there.x)) * self._scale

    def hessian(self, egrad: Tensor, product: Tensor, v: Tensor) -> Tensor:
        return self.inner.hessian(egrad, product, v / self._scale) / self._scale

    @property
    def magnitudes(self) -> Tensor:
        return self.inner.magnitudes * self._scale

    def stencil(self, share: Tensor | float) -> tuple[Tensor, Tensor | None]:
        steps, inward = self.inner.stencil(share)
        return steps * self._scale, None if inward is None else inward * self._scale


class Scaled(WrappedManifold):
    """geoopt scales its tangent vectors too. Here they stay velocities, and the metric scales."""

    has_ambient_coordinates = False

    def __init__(self, base: geoopt.Scaled, geometry: Manifold) -> None:
        super().__init__()
        self.base = base
        self.wrap(geometry)

    def extra_repr(self) -> str:
        return repr(self.geometry)

    def scale(self, like: Tensor) -> Tensor:
        return self.base.scale.to(like.real, copy=True)

    def at(
        self, x: Tensor, retraction: str | None = None, memory: Memory | None = None
    ) -> TangentSpace:
        return ScaledSpace(self, self.geometry.at(x, retraction, memory))

    def kernel_form(self, retraction: str | None = None) -> KernelForm | None:
        return None

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self.geometry.dist(x, y, keepdim=keepdim) * self.scale(x)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self.geometry.dist2(x, y, keepdim=keepdim) * self.scale(x) ** 2

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False
    ) -> Tensor:
        return self.geometry.inner(x, u, v, keepdim=keepdim) * self.scale(x) ** 2

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.geometry.egrad2rgrad(x, u) / self.scale(x) ** 2
