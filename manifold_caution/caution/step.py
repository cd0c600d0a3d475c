"""The cautious step at one point: project, mask in a frame, rescale and project again."""

from torch import Tensor

from ..manifolds import TangentSpace
from ..manifolds.linalg import real_view
from . import masks
from .masks import Mask, Vote


class CautiousStep:
    """A mask on one tangent space. Updates and directions are in that space's coordinates.

    Optimizers and solvers use this directly. Nothing here checks its input.

    Args:
        space: The tangent space, at a point in single precision or better.
        mask: A mask from `CautiousManifold.resolve_mask`.
        batch_dims: How many leading axes hold independent problems, each with its own α.
        rescales: False leaves α out, for a shard, whose α needs the counts of the other shards.
    """

    def __init__(
        self,
        space: TangentSpace,
        mask: Mask,
        batch_dims: int = 0,
        rescales: bool = True,
    ) -> None:
        self.space, self.mask, self.batch_dims, self.rescales = space, mask, batch_dims, rescales
        self.counts: Tensor | None = None
        """Coordinates kept and coordinates that voted in the last mask: (2, *problems)."""

    def direction(self, update: Tensor, egrad: Tensor, covector: Tensor | None = None) -> Tensor:
        """Return α·M ⊙ u⊥. Pass `covector` if g⊥ is at hand."""
        space = self.space
        if self.mask is None:
            return space.project(update)
        if self.mask == "householder" and space.frame_projects:
            return self._masked_in_frame(update, space.pullback(egrad))
        u = space.project(update)
        g = space.covector(egrad) if covector is None else covector
        if self.mask == "householder":
            masked = self._masked_in_frame(u, g)
        elif self.mask == "vector":
            masked = self._masked_by_point(u, g)
        elif self.mask == "ambient":
            masked = self._masked(u, update, space.gradient_signs(update, space.pullback(egrad)))
        else:
            masked = self._masked(u, u, g if callable(self.mask) else space.gradient_signs(u, g))
        # Without this projection, the part that the mask adds off the tangent space can climb.
        return space.descent(masked, egrad)

    def _masked(self, u: Tensor, proposed: Tensor, g: Tensor) -> Tensor:
        """Mask and rescale `u` by comparing `proposed` with `g`."""
        pair = real_view(proposed).detach(), real_view(g).detach()
        vote = masks.by_choice(self.mask, *pair, batch_dims=self.batch_dims)
        self._count(vote)
        return masks.weighted(
            u, vote.keep.mul_(masks.alpha(vote.counts)) if self.rescales else vote.keep
        )

    def _masked_in_frame(self, u: Tensor, g: Tensor) -> Tensor:
        frame = self.space.householder_frame
        coordinates = frame.enter(u)
        return frame.leave(self._masked(coordinates, coordinates, frame.enter(g)))

    def _masked_by_point(self, u: Tensor, g: Tensor) -> Tensor:
        # Flat space has no points of its own, so there the whole tensor is one.
        ndim = (self.space.ndim or u.ndim - self.batch_dims) + u.is_complex()
        vote = masks.by_point(real_view(u).detach(), real_view(g).detach(), ndim, self.batch_dims)
        self._count(vote)
        return masks.weighted(u, vote.keep)

    def _count(self, vote: Vote) -> None:
        self.counts = vote.counts.reshape(2, *self.space.x.shape[: self.batch_dims])
