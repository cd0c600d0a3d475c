"""`CautiousManifold`: a manifold together with a projection, a mask and a retraction."""

import math
from typing import Any

import geoopt
from torch import Tensor

from .._arguments import require
from .._settings import full_precision
from ..manifolds import Plugged, PointMap, TangentSpace
from ..manifolds.linalg import all_finite, working_dtype
from .masks import AUTO, TANGENT, Mask, MaskChoice, parse_mask
from .step import CautiousStep


class CautiousManifold(Plugged):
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

    def __init__(
        self,
        manifold: geoopt.Manifold,
        mask: MaskChoice = AUTO,
        projection: PointMap | None = None,
        retraction: str | PointMap | None = None,
    ) -> None:
        super().__init__(manifold, projection, retraction)
        inherited = manifold.mask if isinstance(manifold, CautiousManifold) else AUTO
        self.mask: MaskChoice = own.choice if (own := parse_mask(mask)) else inherited
        self.resolve_mask(TANGENT)

    def direction(self, x: Any, update: Any, grad: Any) -> Any:
        """Return α·M ⊙ u⊥, the masked update, which is tangent at `x`.

        Args:
            x: A point of the manifold. Leading axes are a product of copies, and share one α.
            update: What an optimizer would subtract from `x`, before its learning rate.
            grad: The Euclidean gradient at `x`.
        """
        manifold, x = self.bind(x, "x")
        with full_precision():
            space, direction = manifold._direction(x, update, grad)
            return manifold.unpack(space.vector(direction).to(x.dtype, copy=True))

    def step(self, x: Any, update: Any, grad: Any, lr: float) -> Any:
        """Return the new point R_x(−lr · direction). The arguments are left as they were."""
        require(0 <= lr < math.inf, "lr", lr, "zero or positive")
        manifold, x = self.bind(x, "x")
        with full_precision():
            space, direction = manifold._direction(x, update, grad)
            return manifold.unpack(manifold.rounded(space.retract(direction * -lr), x.dtype))

    def _direction(self, x: Tensor, update: Any, grad: Any) -> tuple[TangentSpace, Tensor]:
        self.check(x, "x", "Move it there with manifold.projx(x).")
        space = self.at(self.widen(x))
        update = _vector_like(space.x, self.pack(update, "update"), "update")
        grad = _vector_like(space.x, self.pack(grad, "grad"), "grad")
        step = CautiousStep(space, self.resolve_mask(TANGENT))
        return space, step.direction(space.coordinates(update), grad)

    def widen(self, x: Tensor) -> Tensor:
        """Return `x` in the working dtype, and back on the manifold if it had been rounded off."""
        dtype = working_dtype(x.dtype)
        return x if dtype == x.dtype else self.projx(x.to(dtype))

    def resolve_mask(self, fallback: Mask) -> Mask:
        """Return the mask to use, given the one that an optimizer or solver asks for."""
        mask = fallback if self.mask == AUTO else parse_mask(self.mask) or fallback
        if mask.needs_frame and not self.has_householder_frame:
            raise ValueError(f'{self.geometry!r} has no Householder frame. Use mask="tangent".')
        return mask

    def extra_repr(self) -> str:
        chosen = {"projection": self.projection, "retraction": self.retraction}
        options = [f"{key}={value!r}" for key, value in chosen.items() if value is not None]
        return ", ".join([repr(self.manifold), f"mask={self.mask!r}", *options])


def as_cautious(manifold: geoopt.Manifold) -> CautiousManifold:
    return manifold if isinstance(manifold, CautiousManifold) else CautiousManifold(manifold)


def _vector_like(x: Tensor, value: Tensor, name: str) -> Tensor:
    vector = value.to_dense()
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
