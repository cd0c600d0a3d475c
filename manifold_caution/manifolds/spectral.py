"""The spectral sphere: matrices of a given largest singular value."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._arguments import require
from .base import Manifold, PointMap, TangentSpace
from .linalg import Lanczos, dot, eigh, largest, nonzero, seeded_normal, svd, sym, unit, widened
from .stiefel import is_wide, on_columns, orthonormalize

TIE_WIDTH = 1e-3
"""Singular values within this share of the largest count as tied with it."""

DENSE_SIDE = 128
"""Up to this shorter side, a full eigendecomposition is as quick as Lanczos's method."""

RESIDUAL = 5e-4
"""The relative residual, in XᵀX, at which a leading singular vector is accepted."""


class SpectralSphere(Manifold):
    """Real matrices whose largest singular value is `radius`.

    The set has a kink wherever the largest singular value is tied, and optima often lie there.
    The default retraction, "clip", goes to the nearest point and handles ties, at the cost of an
    SVD. "rescale" divides by σ₁, which it finds by Lanczos's method. That is far cheaper on large
    matrices, but it takes no account of ties and can stall at one.
    """

    ndim = 2
    kinked = True
    allows_complex = False
    tolerance = 2e-3  # "rescale" holds σ₁ to 1e-3
    defect_name = "|σ₁ / radius − 1|"

    def __init__(self, radius: float = 1.0) -> None:
        super().__init__()
        require(radius is not None and 0 < radius < math.inf, "radius", radius, "positive")
        self.radius = float(radius)

    def extra_repr(self) -> str:
        return "" if self.radius == 1 else f"radius={self.radius}"

    @widened
    def projx(self, x: Tensor) -> Tensor:
        u, s, vh = svd(x)
        s = s.clamp_max(self.radius)
        s[..., 0] = self.radius
        return u * s.unsqueeze(-2) @ vh

    @widened
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """Project `u` on the tangent cone at `x`, which is a linear space unless σ₁ is tied."""
        return -self.covector(x, -u)

    @widened
    def covector(self, x: Tensor, g: Tensor) -> Tensor:
        return ConeSpace(self, x, None).covector(g)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        # What optimizers carry is momentum, which points against the motion, as a gradient does.
        return self.covector(y, v)

    @widened
    def _rescale(self, x: Tensor, u: Tensor) -> Tensor:
        return RescaledSpace(self, x, {}).retract(u)

    def retractions(self) -> dict[str, PointMap]:
        return {"clip": self.retr, "rescale": self._rescale}

    def at(self, x: Tensor, retraction: str | None, memory: dict[str, Tensor]) -> TangentSpace:
        if retraction == "rescale":
            return RescaledSpace(self, x, memory)
        return ConeSpace(self, x, retraction)

    @on_columns
    def bend(self, x: Tensor, g: Tensor, v: Tensor) -> Tensor:
        # The normal q₁v₁ᵀ turns with x, by first-order perturbation of the SVD. A tied pair has
        # no such derivative; the part of it that would be infinite is left out.
        u, s, vh = svd(x)
        q, w, top = u[..., :1], vh[..., :1, :], s[..., :1, None]
        s = s.unsqueeze(-1)
        down, across = u.mT @ (v @ w.mT), vh @ (v.mT @ q)
        split = torch.where(s < top * (1 - TIE_WIDTH), (down + across) / nonzero(top - s), 0) / 2
        turn = (down - across) / (top + s) / 2
        dq = u @ (split + turn) + (v @ w.mT - u @ down) / top
        return -(q.mT @ g @ w.mT) * (dq @ w + q @ ((split - turn).mT @ vh))

    def defect(self, x: Tensor) -> Tensor:
        return (torch.linalg.matrix_norm(x, 2, keepdim=True) / self.radius - 1).abs()

    def _sample(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        # An m × n corner of a uniform orthogonal matrix of order m + n + 1 is uniform in the
        # spectral ball, and every face of that ball is equally far from its centre.
        rows, columns = max(shape[-2:]), min(shape[-2:])
        noise = torch.randn(*shape[:-2], rows + columns + 1, columns, dtype=dtype, device=device)
        corner = orthonormalize(noise)[..., :rows, :]
        corner = corner * (self.radius / torch.linalg.matrix_norm(corner, 2, keepdim=True))
        return corner if shape[-2] == rows else corner.mT


class SpectralSpace(TangentSpace):
    """The tangent space where σ₁ is simple: all that is orthogonal to q₁v₁ᵀ."""

    manifold: SpectralSphere

    @property
    def leading(self) -> tuple[Tensor, Tensor]:
        """The leading left and right singular vectors."""
        raise NotImplementedError

    def project(self, u: Tensor) -> Tensor:
        q, v = (vector.unsqueeze(-1) for vector in self.leading)
        return torch.addcmul(u, q * (q.mT @ u @ v), v.mT, value=-1)

    def covector(self, g: Tensor) -> Tensor:
        return self.project(g)


class ConeSpace(SpectralSpace):
    """The tangent cone of the cluster of largest singular values, from a full SVD."""

    @cached_property
    def _svd(self) -> tuple[Tensor, Tensor, Tensor]:
        return svd(self.x)

    @property
    def leading(self) -> tuple[Tensor, Tensor]:
        u, _, vh = self._svd
        return u[..., 0], vh[..., 0, :]

    def _cluster(self, width: float) -> Tensor:
        s = self._svd[1]
        return s >= s[..., :1] * (1 - width)

    @cached_property
    def _cluster_size(self) -> int:
        return int(self._cluster(TIE_WIDTH).sum(-1).max())

    @property
    def is_cone(self) -> bool:
        return self._cluster_size > 1

    def ties(self) -> Tensor:
        return self._cluster(TIE_WIDTH).sum(-1)[..., None, None] > 1

    def project(self, u: Tensor) -> Tensor:
        return self._project(u, TIE_WIDTH) if self.is_cone else super().project(u)

    def _block(self, v: Tensor, width: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return sym(UₖᵀvVₖ), by which `v` changes the cluster, with its eigendecomposition."""
        k = self._cluster_size
        member = self._cluster(width)[..., :k]
        block = sym(self._svd[0][..., :k].mT @ v @ self._svd[2][..., :k, :].mT)
        block = block * (member.unsqueeze(-1) & member.unsqueeze(-2))
        # Clusters in a batch differ in size. The padding gets eigenvalues too large to be removed.
        return block, *eigh(block + torch.diag_embed(~member) * (2 * k * largest(block, 2)))

    def _lift(self, block: Tensor) -> Tensor:
        k = self._cluster_size
        return self._svd[0][..., :k] @ block @ self._svd[2][..., :k, :]

    def _project(self, u: Tensor, width: float) -> Tensor:
        """Remove what would let −u raise a tied singular value, or lower them all."""
        _, values, vectors = self._block(u, width)
        removed = torch.cat([values[..., :1], values[..., 1:].clamp_max(0)], -1)
        return u - self._lift(vectors * removed.unsqueeze(-2) @ vectors.mT)

    def descending(self, direction: Tensor, g: Tensor) -> Tensor:
        if not self.is_cone:
            return direction
        # The cone lets a step lower singular values that the gradient presses against the radius.
        # That only costs, and takes them out of the cluster, so those stay where they are.
        _, pressure, vectors = self._block(g, TIE_WIDTH)
        free = vectors * (pressure >= 0).unsqueeze(-2) @ vectors.mT
        block = self._block(direction, TIE_WIDTH)[0]
        direction = direction - self._lift(block - free @ block @ free)
        # A step too short to close the gaps within the cluster feels only the exact ties.
        exact = self._project(direction, 32 * torch.finfo(g.dtype).eps)
        uphill = unit(g, 2)
        climbs = (dot(uphill, direction, 2) < 0) | (dot(uphill, exact, 2) < 0)
        # g⊥ is in the cost's units. It takes the update's length, so that lr keeps its meaning.
        steepest = unit(self.covector(g), 2) * dot(direction, direction, 2).sqrt()
        return torch.where(climbs & self.ties(), steepest, direction)


class RescaledSpace(SpectralSpace):
    """The leading singular pair alone, with a warm start in `memory["singular_vector"]`."""

    def __init__(self, manifold: SpectralSphere, x: Tensor, memory: dict[str, Tensor]) -> None:
        super().__init__(manifold, x, "rescale")
        self._memory = memory

    @cached_property
    def leading(self) -> tuple[Tensor, Tensor]:
        tall = _tall(self.x) / self.manifold.radius
        v = self._memory.get("singular_vector")
        # The retraction that led here left its vector, unless x has been changed since.
        if v is None or not ((_gram_times(tall, v) - v).norm(dim=-1) <= 2 * RESIDUAL).all():
            v = self._memory["singular_vector"] = _top_eigenvector(tall, v)
        q = unit((tall @ v.unsqueeze(-1)).squeeze(-1), 1)
        return (v, q) if is_wide(self.x) else (q, v)

    def retract(self, v: Tensor) -> Tensor:
        y = self.x + v
        tall = _tall(y)
        top = _top_eigenvector(tall, self._memory.get("singular_vector"))
        self._memory["singular_vector"] = top
        sigma = (tall @ top.unsqueeze(-1)).norm(dim=-2, keepdim=True)
        return y * (self.manifold.radius / sigma)


def _tall(x: Tensor) -> Tensor:
    return x.mT if is_wide(x) else x


def _gram_times(a: Tensor, v: Tensor) -> Tensor:
    """Return aᵀa·v."""
    if a.ndim == 2:
        return a.T.mv(a.mv(v))
    return (v.unsqueeze(-2) @ a.mT @ a).squeeze(-2)


def _top_eigenvector(a: Tensor, start: Tensor | None) -> Tensor:
    """Return the leading right singular vector of the tall matrix `a`."""
    a, side = a.detach(), a.shape[-1]
    if side <= DENSE_SIDE:
        return eigh(a.mT @ a)[1][..., -1].contiguous()
    # The last vector alone could miss a singular value that has overtaken its own.
    noise = unit(seeded_normal(a[..., 0, :], seed=0), 1)
    lanczos = Lanczos(lambda v: _gram_times(a, v), noise if start is None else start + noise / 2)
    lanczos.extend(16 if start is not None else 56)
    while True:
        lanczos.extend(8)
        value, vector, residual = lanczos.ritz(-1)
        if len(lanczos) >= side or not (residual > RESIDUAL * value).any():
            return vector
