"""The tangent cone of a bound on the largest singular value, from a full SVD."""

from functools import cached_property

import torch
from torch import Tensor

from .closed_set import ConeSpace
from .linalg import eigh, is_wide, largest, nonzero, skew, svd, sym, tall
from .newton_schulz import Shortening


def rounding_width(x: Tensor) -> float:
    """Return the share within which singular values are equal, to rounding.

    It covers the error of putting a clipped matrix together and factoring it again.
    """
    return 16 * torch.finfo(x.dtype).eps * min(x.shape[-2:]) ** 0.5


class SpectralCone(ConeSpace, Shortening):
    """To first order, v changes the active singular values by the eigenvalues of sym(UₖᴴvVₖ).

    A subclass says which singular values are active: its `cluster`.
    """

    @cached_property
    def radius(self) -> Tensor | float:
        return self.manifold.radius

    @cached_property
    def svd(self) -> tuple[Tensor, Tensor, Tensor]:
        return svd(self.x)

    @cached_property
    def cluster(self) -> Tensor:
        """Whether each singular value is active."""
        raise NotImplementedError

    @cached_property
    def cluster_size(self) -> int:
        """The most active singular values in any matrix of the batch, and at least 1."""
        return max(int(self.cluster.sum(-1).max()), 1)

    def _block(self, v: Tensor, cluster: Tensor) -> Tensor:
        k, (u, _, vh) = self.cluster_size, self.svd
        member = cluster[..., :k]
        return sym(u[..., :k].mH @ v @ vh[..., :k, :].mH) * (
            member[..., None] & member[..., None, :]
        )

    def _lift(self, block: Tensor) -> Tensor:
        k, (u, _, vh) = self.cluster_size, self.svd
        return u[..., :k] @ block @ vh[..., :k, :]

    def _changes(self, v: Tensor, cluster: Tensor) -> tuple[Tensor, Tensor]:
        """Return the eigendecomposition of v's block."""
        block = self._block(v, cluster)
        # Clusters in a batch differ in size. The padding gets eigenvalues too large to be removed.
        padding = torch.diag_embed(~cluster[..., : self.cluster_size])
        return eigh(block + padding * (2 * self.cluster_size * nonzero(largest(block, 2))))

    def _blocked(self, changes: Tensor) -> Tensor:
        """Return which of an update's ascending eigenvalues the cone forbids."""
        return changes < 0

    def _normal_block(self, u: Tensor, cluster: Tensor) -> Tensor:
        changes, vectors = self._changes(u, cluster)
        return vectors * (changes * self._blocked(changes)).unsqueeze(-2) @ vectors.mH

    def project(self, u: Tensor) -> Tensor:
        return u - self._lift(self._normal_block(u, self.cluster))

    def hold(self, v: Tensor, egrad: Tensor | None) -> Tensor:
        block = self._block(v, self.cluster)
        if egrad is None:
            return v - self._lift(block)
        changes, vectors = self._changes(egrad, self.cluster)
        free = vectors * ~self._blocked(changes).unsqueeze(-2) @ vectors.mH
        return v - self._lift(block - free @ block @ free)

    def hessian_correction(self, egrad: Tensor, v: Tensor) -> Tensor:
        # The Hessian of the active block, weighted by its multipliers, from second-order
        # perturbation theory for the eigenvalues ±σ of [[0, X], [Xᴴ, 0]].
        (u, s, vh), wide = self.svd, is_wide(self.x)
        missing = s.shape[-1] - self.cluster_size
        multipliers = -self._normal_block(egrad, self.cluster)
        multipliers = torch.nn.functional.pad(multipliers, (0, missing, 0, missing))
        if wide:
            u, vh, multipliers = vh.mT, u.mT, multipliers.mT
        top, s = nonzero(s[..., :1, None]), s.unsqueeze(-1)
        across = tall(v) @ vh.mH
        core = u.mH @ across
        stretch = torch.where(self.cluster.unsqueeze(-1), 0, sym(core) / nonzero(top - s))
        turn = skew(core) / (top + s)
        within = 2 * (sym(stretch @ multipliers) + skew(turn @ multipliers))
        correction = (u @ within + (across - u @ core) @ multipliers / top) @ vh
        return correction.mT if wide else correction
