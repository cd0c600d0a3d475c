"""Any manifold with a chosen retraction, or with a user's functions in place of its own."""

import copy
from collections.abc import Callable, Hashable
from typing import Any, Self

import geoopt
import torch
from torch import Tensor

from .._arguments import require
from .base import KernelForm, Manifold, PointMap
from .foreign import adapt
from .linalg import adjoint
from .space import Memory, TangentSpace
from .spectral import SpectralSphere
from .wrapper import WrappedManifold, WrappedSpace


class RetractedSpace(WrappedSpace):
    """The manifold's tangent space, left by the user's retraction."""

    def retract(self, v: Tensor) -> Tensor:
        return self.manifold.retr(self.x, self.vector(v))

    projected_step, neighbour = TangentSpace.projected_step, TangentSpace.neighbour
    towards, decayed = TangentSpace.towards, TangentSpace.decayed


class ProjectedSpace(WrappedSpace):
    """The range of the user's projection, with the manifold's metric."""

    frame_projects = False

    def project(self, u: Tensor) -> Tensor:
        return self.coordinates(self.manifold.proju(self.x, self.vector(u)))

    def restrict(self, c: Tensor) -> Tensor:
        return adjoint(self.project, c)

    # What the manifold's space knows in closed form no longer holds.
    covector, stationarity = TangentSpace.covector, TangentSpace.stationarity
    descent, face, kinks = TangentSpace.descent, TangentSpace.face, TangentSpace.kinks
    hessian, hessian_correction = TangentSpace.hessian, TangentSpace.hessian_correction
    carried_gradient, stencil = TangentSpace.carried_gradient, TangentSpace.stencil
    projected_step, neighbour = TangentSpace.projected_step, TangentSpace.neighbour

    # A projection is a constraint, which cancels weight decay, unless the retraction asks for it.

    def decayed(self, point: Tensor, decay: float) -> Tensor:
        return self.inner.decayed(point, decay) if self.retraction == "decay" else point

    def towards(self, y: Tensor, share: float) -> Tensor:
        if self.retraction == "decay":
            return self.inner.towards(y, share)
        return TangentSpace.towards(self, y, share)


class Plugged(WrappedManifold):
    """One of our manifolds, geoopt's or a user's, seen through a projection and a retraction."""

    def __init__(
        self,
        manifold: geoopt.Manifold,
        projection: PointMap | None = None,
        retraction: str | PointMap | None = None,
    ) -> None:
        super().__init__()
        geometry, default_retraction = adapt(manifold)
        if isinstance(geometry, Plugged):
            projection = geometry.projection if projection is None else projection
            geometry, default_retraction = geometry.geometry, geometry.retraction
        fits = projection is None or callable(projection)
        require(fits, "projection", projection, "a function (x, v) -> tangent vector")
        retraction = default_retraction if retraction is None else retraction
        if retraction is not None and not callable(retraction):
            retraction = geometry.parse_retraction(retraction)
        self.manifold = manifold
        self.wrap(geometry)
        self.projection: PointMap | None = projection
        self.retraction: Any = retraction

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        geometry, _ = adapt(self.manifold)  # a pickle's may be from another release
        self.wrap(geometry.geometry if isinstance(geometry, Plugged) else geometry)

    @property
    def is_plugged(self) -> bool:
        """Whether a function of the user's replaces the projection or the retraction."""
        return self.projection is not None or callable(self.retraction)

    @property
    def _named_retraction(self) -> str | None:
        return None if callable(self.retraction) else self.retraction

    def at(
        self, x: Tensor, retraction: str | None = None, memory: Memory | None = None
    ) -> TangentSpace:
        return self._space_from(self.geometry.at, x, retraction, {} if memory is None else memory)

    def stepping_at(self, x: Tensor, retraction: str | None, memory: Memory) -> TangentSpace:
        at = self.geometry.at if self.is_plugged else self.geometry.stepping_at
        return self._space_from(at, x, retraction, memory)

    def _space_from(
        self, at: Callable[..., TangentSpace], x: Tensor, retraction: str | None, memory: Memory
    ) -> TangentSpace:
        space = at(x, retraction if self.retraction is None else self._named_retraction, memory)
        if callable(self.retraction):
            space = RetractedSpace(self, space)
        return space if self.projection is None else ProjectedSpace(self, space)

    @property
    def description(self) -> Hashable | None:
        if self.is_plugged or not self.geometry.description:
            return None
        return self.geometry.description, self.retraction

    def kernel_form(self, retraction: str | None = None) -> KernelForm | None:
        return None if self.is_plugged else self.geometry.kernel_form(self.retraction)

    def bind(self, point: Any, name: str) -> tuple[Self, Tensor]:
        geometry, tensor = self.geometry.bind(point, name)
        if geometry is self.geometry:
            return self, tensor
        if self.is_plugged:
            raise TypeError(f"{self.geometry!r} takes no projection or retraction but its own.")
        bound = copy.copy(self)
        bound.wrap(geometry)
        return bound, tensor

    def projx(self, x: Tensor) -> Tensor:
        x = self.geometry.projx(x)
        # The user's retraction may define a smaller set, which a zero step lands on.
        return self.retr(x, torch.zeros_like(x)) if callable(self.retraction) else x

    def placed(self, x: Tensor) -> Tensor:
        if self.retraction == "rescale" and isinstance(self.geometry, SpectralSphere):
            return self.geometry.rescaled(x)  # clipping would start it at a tie, where it stalls
        return self.projx(x) if callable(self.retraction) else self.geometry.placed(x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        if self.projection is None:
            return self.geometry.proju(x, u)
        return _call("projection", self.projection, x, u)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        if callable(self.retraction):
            return _call("retraction", self.retraction, x, u)
        if self.retraction is None:
            return self.geometry.retr(x, u)
        return self.retractions()[self.retraction](x, u)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.geometry.transp(x, y, v) if self.projection is None else self.proju(y, v)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        if self.projection is None:
            return self.geometry.egrad2rgrad(x, u)
        space = self.at(x)
        return space.vector(space.project(space.sharp(space.covector(u))))

    def _sample(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        points = self.geometry._sample(shape, dtype, device)
        return self.projx(points) if callable(self.retraction) else points

    def defect(self, x: Tensor) -> Tensor:
        return Manifold.defect(self, x) if callable(self.retraction) else self.geometry.defect(x)

    def check(self, x: Tensor, name: str, cure: str) -> None:
        self.geometry.check(x, name, cure)
        if callable(self.retraction):
            super().check(x, name, cure)

    def check_start(self, x: Tensor, name: str, retraction: str | None = None) -> None:
        self.geometry.check_start(x, name, self._named_retraction)


def _call(role: str, function: PointMap, x: Tensor, v: Tensor) -> Tensor:
    result = function(x, v)
    if not isinstance(result, Tensor) or result.shape != torch.broadcast_shapes(x.shape, v.shape):
        got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(type(result))
        raise ValueError(f"The {role} must return a tensor of shape {tuple(x.shape)}, not {got}.")
    return result
