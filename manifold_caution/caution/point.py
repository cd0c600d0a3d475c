"""The cautious step at one point: project, mask in a frame, rescale, project again, retract."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from torch import Tensor

from ..manifolds.linalg import real_view
from . import masks
from .frames import Frame, frame_maker
from .masks import Mask, Vote

if TYPE_CHECKING:
    from .manifold import CautiousManifold


class CautiousPoint:
    """One point of a `CautiousManifold`, with what its step needs, each part computed once.

    Optimizers and solvers use this directly. Nothing here checks its input.

    Args:
        manifold: The manifold, projection and retraction.
        x: The point, in single precision or better.
        mask: A mask from `CautiousManifold.resolve_mask`.
        batch_dims: How many leading axes hold independent problems, each with its own α.
        memory: Warm starts that one point leaves for the next.
        pool: Sums a tensor over the processes that hold the other shards of `x`.
    """

    def __init__(
        self,
        manifold: "CautiousManifold",
        x: Tensor,
        mask: Mask,
        batch_dims: int = 0,
        memory: dict[str, Tensor] | None = None,
        pool: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.manifold, self.x, self.mask, self.batch_dims = manifold, x, mask, batch_dims
        named = manifold.retraction if isinstance(manifold.retraction, str) else None
        self.space = manifold.geometry.at(x, named, {} if memory is None else memory)
        self._pool = pool
        self.counts: Tensor | None = None
        """Coordinates kept and coordinates that voted in the last mask: (2, *problems)."""

    def project(self, u: Tensor) -> Tensor:
        """Return u⊥ for an update."""
        if self.manifold.projection is None:
            return self.space.project(u)
        return self.manifold.proju(self.x, u)

    def covector(self, g: Tensor) -> Tensor:
        """Return g⊥ for a Euclidean gradient: its dot product with a tangent is the slope."""
        if self.manifold.projection is None:
            return self.space.covector(g)
        return self.manifold.covector(self.x, g)

    def sharp(self, covector: Tensor) -> Tensor:
        """Return the Riemannian gradient for g⊥."""
        return covector if self.manifold.ambient_metric else self.manifold.sharp(self.x, covector)

    def hessian(self, g: Tensor, product: Tensor, v: Tensor) -> Tensor:
        """Return the Riemannian Hessian along `v`, as a covector, from ∇f and ∇²f·v."""
        return self.covector(product + self.manifold.bend(self.x, g, v))

    def retract(self, v: Tensor) -> Tensor:
        """Return the point reached along the tangent vector `v`."""
        if callable(self.manifold.retraction):
            return self.manifold.retr(self.x, v)
        return self.space.retract(v)

    @cached_property
    def frame(self) -> Frame:
        maker = frame_maker(self.manifold.geometry)
        assert maker is not None
        return maker(self.space)

    def direction(self, update: Tensor, grad: Tensor, covector: Tensor | None = None) -> Tensor:
        """Return α·M ⊙ u⊥. Pass `covector` if g⊥ is at hand."""
        if self.mask is None:
            return self.project(update)
        if (
            self.mask == "householder"
            and self.manifold.projection is None
            and not self.space.is_cone
        ):
            return self._masked_in_frame(update, grad)  # the frame itself projects
        u = self.project(update)
        g = self.covector(grad) if covector is None else covector
        if self.mask == "householder":
            masked = self._masked_in_frame(u, g)
        elif self.mask == "vector":
            masked = self._masked_by_point(u, g)
        elif self.mask == "ambient":
            masked = self._masked(u, update, grad)
        else:
            masked = self._masked(u, u, g)
        # Without this projection, the part that the mask adds off the tangent space can climb.
        return self.space.descending(self.project(masked), grad)

    def _masked(self, u: Tensor, proposed: Tensor, g: Tensor) -> Tensor:
        """Mask and rescale `u` by comparing `proposed` with `g`."""
        pair = real_view(proposed).detach(), real_view(g).detach()
        if callable(self.mask):
            vote = masks.by_function(self.mask, *pair, self.batch_dims)
        else:
            vote = masks.by_sign(*pair, self.batch_dims)
        return masks.weighted(u, vote.keep.mul_(masks.alpha(self._count(vote))))

    def _masked_in_frame(self, u: Tensor, g: Tensor) -> Tensor:
        coordinates = self.frame.enter(u)
        return self.frame.leave(self._masked(coordinates, coordinates, self.frame.enter(g)))

    def _masked_by_point(self, u: Tensor, g: Tensor) -> Tensor:
        # Flat space has no points of its own, so there the whole tensor is one.
        ndim = (self.manifold.ndim or u.ndim - self.batch_dims) + u.is_complex()
        vote = masks.by_point(real_view(u).detach(), real_view(g).detach(), ndim, self.batch_dims)
        self._count(vote)
        return masks.weighted(u, vote.keep)

    def _count(self, vote: Vote) -> Tensor:
        counts = vote.counts if self._pool is None else self._pool(vote.counts)
        self.counts = counts.reshape(2, *self.x.shape[: self.batch_dims])
        return counts
