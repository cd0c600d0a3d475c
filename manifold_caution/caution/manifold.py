"""`CautiousManifold`: a manifold together with a projection, a mask and a retraction."""

import math
from typing import Any

import geoopt
import torch
from torch import Tensor

from .._arguments import as_tensor, choose, require
from ..manifolds import Euclidean, Manifold, PointMap, Sphere, adapt
from ..manifolds.linalg import adjoint, all_finite, working_dtype
from .frames import frame_maker
from .masks import Mask, parse_mask
from .point import CautiousPoint


class CautiousManifold(Manifold):
    """A manifold with the cautious step. It is taken wherever a manifold is.

    Args:
        manifold: One of this package's manifolds, one of geoopt's, or your own.
        mask: "tangent", "householder", "vector", "ambient", None, or a function that maps
            (u⊥, g⊥) to a bool tensor of the coordinates to keep. Complex tensors reach it with
            their real and imaginary parts on a last axis. "auto" leaves the choice to the
            optimizer or solver, and is "tangent" without one. Any other value wins over theirs.
        projection: A function (x, v) -> v⊥ in place of the manifold's. It must be linear in v,
            and made of differentiable torch operations.
        retraction: A name that the manifold offers, or a function (x, v) -> point.
    """

    geometry: Manifold

    def __init__(
        self,
        manifold: geoopt.Manifold,
        mask: Mask = "auto",
        projection: PointMap | None = None,
        retraction: str | PointMap | None = None,
    ) -> None:
        super().__init__()
        geometry, default_retraction = adapt(manifold)
        mask = parse_mask(mask)
        if isinstance(geometry, CautiousManifold):
            inner, geometry = geometry, geometry.geometry
            mask = inner.mask if mask == "auto" else mask
            projection = inner.projection if projection is None else projection
            default_retraction = inner.retraction
        require(
            projection is None or callable(projection),
            "projection",
            projection,
            "a function (x, v) -> tangent vector",
        )
        self.manifold = manifold
        # Not a submodule, or a learnable curvature would appear twice in a state dict.
        self.__dict__["geometry"] = geometry
        self.mask: Mask = mask
        self.projection: PointMap | None = projection
        self.retraction: Any = _parse_retraction(
            geometry, default_retraction if retraction is None else retraction
        )
        self.ndim, self.kinked = geometry.ndim, geometry.kinked
        self.ambient_metric = geometry.ambient_metric and projection is None
        self.tolerance, self.defect_name = geometry.tolerance, geometry.defect_name
        self.resolve_mask("tangent")

    def direction(self, x: Any, update: Any, grad: Any) -> Tensor:
        """Return α·M ⊙ u⊥, the masked update, which is tangent at `x`.

        Args:
            x: A point of the manifold. Leading axes are a product of copies, and share one α.
            update: What an optimizer would subtract from `x`, before its learning rate.
            grad: The Euclidean gradient at `x`.
        """
        x = as_tensor(x, "x")
        with torch.autocast(x.device.type, enabled=False):
            point, update, grad = self._checked(x, update, grad)
            return point.direction(update, grad).to(x.dtype, copy=point.mask is None)

    def step(self, x: Any, update: Any, grad: Any, lr: float) -> Tensor:
        """Return the new point R_x(−lr · direction). The arguments are left as they were."""
        require(0 <= lr < math.inf, "lr", lr, "zero or positive")
        x = as_tensor(x, "x")
        with torch.autocast(x.device.type, enabled=False):
            point, update, grad = self._checked(x, update, grad)
            return point.retract(point.direction(update, grad) * -lr).to(x.dtype)

    def _checked(self, x: Tensor, update: Any, grad: Any) -> tuple[CautiousPoint, Tensor, Tensor]:
        self.check(x, "x", "Move it there with manifold.projx(x).")
        wide = self.widen(x)
        update, grad = _vector_like(wide, update, "update"), _vector_like(wide, grad, "grad")
        return CautiousPoint(self, wide, self.resolve_mask("tangent")), update, grad

    def widen(self, x: Tensor) -> Tensor:
        """Return `x` in the working dtype, and back on the manifold if it had been rounded off."""
        dtype = working_dtype(x.dtype)
        return x if dtype == x.dtype else self.projx(x.to(dtype))

    @property
    def has_frame(self) -> bool:
        """Whether the Householder mask is available."""
        return frame_maker(self.geometry) is not None

    @property
    def is_plugged(self) -> bool:
        """Whether a function of the user's replaces the projection or the retraction."""
        return self.projection is not None or callable(self.retraction)

    @property
    def is_flat(self) -> bool:
        """Whether this is plain Euclidean space, with nothing plugged in but a mask."""
        return isinstance(self.geometry, Euclidean) and not self.is_plugged

    def resolve_mask(self, fallback: Mask) -> Mask:
        """Return the mask to use, given the one that an optimizer or solver asks for."""
        mask = fallback if self.mask == "auto" else self.mask
        if mask == "householder" and not self.has_frame:
            raise ValueError(
                f"{self.geometry!r} has no Householder frame: only Sphere, SpectralSphere, "
                'Stiefel, Grassmann and Euclidean space do. Use mask="tangent".'
            )
        return mask

    def extra_repr(self) -> str:
        chosen = {"projection": self.projection, "retraction": self.retraction}
        options = [f"{key}={value!r}" for key, value in chosen.items() if value is not None]
        return ", ".join([repr(self.manifold), f"mask={self.mask!r}", *options])

    # The rest is the manifold's interface, seen through the projection and the retraction.

    def projx(self, x: Tensor) -> Tensor:
        x = self.geometry.projx(x)
        # The user's retraction may define a smaller set, which a zero step lands on.
        return self.retr(x, torch.zeros_like(x)) if callable(self.retraction) else x

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        if self.projection is None:
            return self.geometry.proju(x, u)
        return _call("projection", self.projection, x, u)

    def covector(self, x: Tensor, g: Tensor) -> Tensor:
        if self.projection is None:
            return self.geometry.covector(x, g)
        return adjoint(lambda v: self.proju(x, v), g)

    def flat(self, x: Tensor, v: Tensor) -> Tensor:
        c = self.geometry.flat(x, v)
        return c if self.projection is None else self.covector(x, c)

    def sharp(self, x: Tensor, c: Tensor) -> Tensor:
        v = self.geometry.sharp(x, c)
        return v if self.projection is None else self.proju(x, v)

    def bend(self, x: Tensor, g: Tensor, v: Tensor) -> Tensor:
        return self.geometry.bend(x, g, v) if self.projection is None else super().bend(x, g, v)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        if callable(self.retraction):
            return _call("retraction", self.retraction, x, u)
        return self.geometry.at(x, self.retraction, {}).retract(u)

    def retractions(self) -> dict[str, PointMap]:
        return self.geometry.retractions()

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.geometry.transp(x, y, v) if self.projection is None else self.proju(y, v)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self._measure.expmap(x, u)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return self._measure.logmap(x, y)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self._measure.dist(x, y, keepdim=keepdim)

    @property
    def _measure(self) -> geoopt.Manifold:
        """The manifold that gives distances: the user's, unless ours replaces it."""
        replaced = isinstance(self.manifold, geoopt.Sphere | geoopt.Stiefel)
        return self.geometry if replaced and not hasattr(self.geometry, "base") else self.manifold

    def _sample(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        if isinstance(self._measure, Manifold):
            return self.projx(self._measure._sample(shape, dtype, device))
        return self.projx(self.manifold.random(*shape).to(device=device, dtype=dtype))

    def defect(self, x: Tensor) -> Tensor:
        return super().defect(x) if callable(self.retraction) else self.geometry.defect(x)

    def check_form(self, x: Tensor, name: str) -> None:
        self.geometry.check_form(x, name)

    def check(self, x: Tensor, name: str, cure: str) -> None:
        self.geometry.check(x, name, cure)
        if callable(self.retraction):
            super().check(x, name, cure)

    def _check_shape(self, shape: tuple[int, ...], name: str) -> tuple[bool, str | None]:
        return self.geometry._check_shape(shape, name)


def as_cautious(manifold: geoopt.Manifold) -> CautiousManifold:
    return manifold if isinstance(manifold, CautiousManifold) else CautiousManifold(manifold)


def _parse_retraction(geometry: Manifold, retraction: Any) -> str | PointMap | None:
    if retraction is None or callable(retraction):
        return retraction
    offered = geometry.retractions()
    if str(retraction).lower() == "decay" and isinstance(geometry, Sphere) and geometry.radius:
        raise ValueError(
            f'The "decay" retraction lets the norm drift, so it cannot hold {geometry!r}. '
            "Use Sphere(radius=None)."
        )
    return choose(f"retraction for {geometry!r}:", retraction, offered)


def _call(role: str, function: PointMap, x: Tensor, v: Tensor) -> Tensor:
    result = function(x, v)
    if not isinstance(result, Tensor) or result.shape != torch.broadcast_shapes(x.shape, v.shape):
        got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(type(result))
        raise ValueError(f"The {role} must return a tensor of shape {tuple(x.shape)}, not {got}.")
    return result


def _vector_like(x: Tensor, value: Any, name: str) -> Tensor:
    vector = as_tensor(value, name).to_dense()
    if vector.shape != x.shape:
        raise ValueError(
            f"{name} has shape {tuple(vector.shape)}, but x has shape {tuple(x.shape)}. "
            "They must be equal."
        )
    if vector.is_complex() and not x.is_complex():
        raise TypeError(f"{name} is complex, but x is real. Make x complex too.")
    vector = vector.to(x)
    if not vector.is_meta and not all_finite(vector):
        raise ValueError(f"{name} has NaN or infinite entries. Check the cost for overflow.")
    return vector
