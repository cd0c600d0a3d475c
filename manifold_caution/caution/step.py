"""The cautious step at one point: project, mask in a frame, project again and rescale."""

from torch import Tensor

from ..manifolds import TangentSpace
from .masks import Mask, Proposal
from .parts import WHOLE, Parts


class CautiousStep:
    """A mask on one tangent space. Updates and directions are in that space's coordinates.

    Optimizers and solvers use this directly. Nothing here checks its input.

    Args:
        space: The tangent space, at a point in single precision or better.
        mask: A mask from `CautiousManifold.resolve_mask`.
        parts: The independent problems or weights that the point holds.
    """

    def __init__(self, space: TangentSpace, mask: Mask, parts: Parts = WHOLE) -> None:
        self.space, self.mask, self.parts = space, mask, parts
        self.counts: Tensor | None = None
        """Coordinates kept and coordinates that voted in the last mask: (2, *parts)."""

    def direction(self, update: Tensor, egrad: Tensor, covector: Tensor | None = None) -> Tensor:
        """Return α·(M ⊙ u⊥)⊥. Pass `covector` if g⊥ is at hand."""
        return self.rescaled(self.masked(update, egrad, covector), egrad)

    def masked(self, update: Tensor, egrad: Tensor, covector: Tensor | None = None) -> Tensor:
        """Return M ⊙ u⊥, and count the votes."""
        proposal = Proposal(self.space, self.parts, update, egrad, covector)
        masked, self.counts = self.mask.apply(proposal)
        return masked

    def rescaled(self, masked: Tensor, egrad: Tensor, length: float = 1.0) -> Tensor:
        """Make `masked` tangent again, and multiply it by α and `length`. It may be overwritten."""
        if not self.mask.stays_tangent(self.space):
            # Without this projection, the part that the mask adds off the tangent space can climb.
            masked = self.space.descent(masked, egrad)
        if self.counts is None:
            return masked if length == 1 else masked * length
        alpha = self.mask.alpha(self.counts)
        factor = self.parts.spread(alpha if length == 1 else alpha * length, masked)
        return masked * factor if masked.requires_grad else masked.mul_(factor)
