"""The spectral sphere: matrices of a given largest singular value."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .base import PointMap, options_repr, parse_radius
from .closed_set import ClosedSet
from .householder import HouseholderFrame, pair_frame
from .linalg import Lanczos, dot, eigh, is_wide, portable_normal, spectral_norm, tall, unit, widened
from .matrix_functions import singular_function
from .space import Memory, TangentSpace
from .spectral_ball import uniform_contractions
from .spectral_cone import SpectralCone, rounding_width
from .spectral_steps import TIE_WIDTH, RescaledSteps, SphereSteps, steps_by_products

DENSE_SIDE = 128
"""Up to this shorter side, a full eigendecomposition is as quick as Lanczos's method."""

RESIDUAL = 1e-6
"""The relative residual, in XᵀX, at which Lanczos's vector is accepted. With a larger one it is now
and then the second singular vector."""

STALE = 1e-3
"""A remembered vector with a larger residual belongs to another matrix."""


def _nearest(y: Tensor, radius: Tensor | float) -> Tensor:
    """Cut the singular values to the radius, and raise the largest to it."""

    def clipped(s: Tensor) -> tuple[Tensor, Tensor]:
        at_bound = s >= 1
        at_bound[..., 0] = True
        return torch.where(at_bound, 1 + 0 * s, s), (~at_bound).to(s)

    def scale(s: Tensor) -> Tensor:
        return torch.maximum(s, s[..., :1].clamp_max(1))

    return singular_function(y / radius, clipped, scale=scale) * radius


class SpectralSphereSpace(SpectralCone):
    """Where σ₁ is simple, all that is orthogonal to q₁v₁ᵀ. At a tie, a cone that is not convex."""

    has_householder_frame = True
    has_length_scale = True

    @cached_property
    def radius(self) -> Tensor | float:
        if self.manifold.radius is None:
            return self.remembered("radius", self.svd[1][..., :1, None])
        return self.manifold.radius

    @cached_property
    def leading(self) -> tuple[Tensor, Tensor]:
        """The leading left and right singular vectors."""
        u, _, vh = self.svd
        return u[..., 0], vh[..., 0, :]

    def _within(self, width: float) -> Tensor:
        s = self.svd[1]
        return s >= s[..., :1] * (1 - width)

    @cached_property
    def cluster(self) -> Tensor:
        return self._within(TIE_WIDTH)

    @property
    def is_smooth(self) -> bool:
        return self.cluster_size == 1

    @property
    def frame_projects(self) -> bool:  # type: ignore[override]
        return self.is_smooth

    def kinks(self) -> Tensor:
        return self.cluster.sum(-1)[..., None, None] > 1

    def _blocked(self, changes: Tensor) -> Tensor:
        blocked = changes < 0
        blocked[..., 0] = True  # a step may not lower them all
        return blocked

    def project(self, u: Tensor) -> Tensor:
        if not self.is_smooth:
            return super().project(u)
        q, v = (vector.unsqueeze(-1) for vector in self.leading)
        return torch.addcmul(u, q * (q.mT @ u @ v), v.mT, value=-1)

    def descent(self, masked: Tensor, egrad: Tensor) -> Tensor:
        if self.is_smooth:
            return self.project(masked)
        direction = self.hold(self.project(masked), egrad)
        # Projecting on a cone that is not convex can leave a step that climbs. So can a step too
        # short to close the gaps within the cluster, which feels only the exact ties.
        exact_ties = self._within(32 * torch.finfo(egrad.dtype).eps)
        exact = direction - self._lift(self._normal_block(direction, exact_ties))
        uphill = unit(egrad, 2)
        climbs = (dot(uphill, direction, 2) < 0) | (dot(uphill, exact, 2) < 0)
        # g⊥ is in the cost's units. It takes the update's length, so that lr keeps its meaning.
        steepest = unit(self.covector(egrad), 2) * dot(direction, direction, 2).sqrt()
        return torch.where(climbs & self.kinks(), steepest, direction)

    @cached_property
    def householder_frame(self) -> HouseholderFrame:
        return pair_frame(*self.leading)

    def retract(self, v: Tensor) -> Tensor:
        return self.projected_step(v) if self.manifold.radius is None else super().retract(v)

    def projected_step(self, v: Tensor) -> Tensor:
        return _nearest(self.x + v, self.radius)

    def neighbour(self, v: Tensor) -> Tensor:
        return self.x + v  # at a tie, the nearest point is not a smooth function of the step

    # A solver must not take a singular value that is almost tied for one that is.

    @cached_property
    def _exact(self) -> "SpectralSphereSpace":
        exact = SpectralSphereSpace(self.manifold, self.x)
        exact.svd, exact.cluster = self.svd, self._within(rounding_width(self.x))
        return exact

    def stationarity(self, egrad: Tensor) -> Tensor:
        return self._exact.project(egrad)

    def face(self, v: Tensor, egrad: Tensor | None = None) -> Tensor:
        return self._exact.hold(v, egrad)

    def hessian(self, egrad: Tensor, product: Tensor, v: Tensor) -> Tensor:
        return SpectralCone.hessian(self._exact, egrad, product, v)


class RescaledSpace(SpectralSphereSpace):
    """Steps that need only the leading singular pair, which "singular_vector" remembers."""

    is_smooth = True

    @cached_property
    def leading(self) -> tuple[Tensor, Tensor]:
        a, v = tall(self.x), self.memory.get("singular_vector")
        radius = self.manifold.radius or self.memory.get("radius")
        # The retraction that led here left its vector, unless x has been changed since.
        if v is None or radius is None or not _is_fixed(a / radius, v):
            v = self.memory["singular_vector"] = _top_eigenvector(a)
        q = unit((a @ v.unsqueeze(-1)).squeeze(-1), 1)
        return (v, q) if is_wide(self.x) else (q, v)

    @cached_property
    def radius(self) -> Tensor | float:
        if self.manifold.radius is None:
            q, v = (vector.unsqueeze(-1) for vector in self.leading)
            return self.remembered("radius", q.mT @ self.x @ v)
        return self.manifold.radius

    def kinks(self) -> Tensor:
        return torch.zeros_like(self.x[..., :1, :1], dtype=torch.bool)

    def retract(self, v: Tensor) -> Tensor:
        y, radius = unit(self.x + v, 2), self.radius  # or the square of a long step would overflow
        top = _top_eigenvector(tall(y))
        self.memory["singular_vector"] = top
        return y * (radius / (tall(y) @ top.unsqueeze(-1)).norm(dim=-2, keepdim=True))


class SpectralSphere(ClosedSet):
    """Real matrices whose largest singular value is `radius`, or with None the one that they have.

    The set has a kink wherever the largest singular value is tied, and optima often lie there.
    The default retraction, "clip", goes to the nearest point and handles ties. "rescale" divides by
    σ₁. That is cheaper, above all on a CPU, but it takes no account of ties and can stall at one.
    """

    is_described_by_repr = True
    ndim = 2
    allows_complex = False
    tolerance = 2e-3  # "rescale", and steps by matrix products, hold σ₁ to about 1e-3
    defect_name = "|σ₁ / radius − 1|"

    _space = SpectralSphereSpace
    nearest = staticmethod(_nearest)

    def __init__(self, radius: float | None = 1.0) -> None:
        super().__init__()
        self.radius: float | None = parse_radius(radius)

    def extra_repr(self) -> str:
        return options_repr(self.radius)

    def _radius(self, x: Tensor) -> Tensor | float:
        return self.radius or torch.linalg.matrix_norm(x, 2, keepdim=True)

    @widened
    def projx(self, x: Tensor) -> Tensor:
        return x if self.radius is None else _nearest(x, self.radius)

    @widened
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return _nearest(x + u, self._radius(x))

    @widened
    def _rescale(self, x: Tensor, u: Tensor) -> Tensor:
        return RescaledSpace(self, x).retract(u)

    def retractions(self) -> dict[str, PointMap]:
        return {"clip": self.retr, "rescale": self._rescale}

    def at(
        self, x: Tensor, retraction: str | None = None, memory: Memory | None = None
    ) -> TangentSpace:
        kind = RescaledSpace if retraction == "rescale" else self._space
        return kind(self, x, retraction, memory)

    def stepping_at(self, x: Tensor, retraction: str | None, memory: Memory) -> TangentSpace:
        if type(self) is not SpectralSphere or (
            retraction == "rescale" and not steps_by_products(x)
        ):
            return self.at(x, retraction, memory)
        return (RescaledSteps if retraction == "rescale" else SphereSteps)(
            self, x, retraction, memory
        )

    @widened
    def rescaled(self, x: Tensor) -> Tensor:
        """Return the multiple of `x` that is on the sphere."""
        if self.radius is None:
            return x
        return (x := unit(x, 2)) * (self.radius / spectral_norm(x))

    def defect(self, x: Tensor) -> Tensor:
        norm = spectral_norm(x)
        return (norm / (self.radius or norm) - 1).abs()

    def check_start(self, x: Tensor, name: str, retraction: str | None = None) -> None:
        self._refuse_zero(x, name)

    def _sample(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        # Every face of the spectral ball is equally far from its centre.
        inside = uniform_contractions(shape, dtype, device)
        return inside * ((self.radius or 1) / torch.linalg.matrix_norm(inside, 2, keepdim=True))


def _gram_times(a: Tensor, v: Tensor) -> Tensor:
    """Return aᵀa·v."""
    if a.ndim == 2:
        return a.T.mv(a.mv(v))
    return (v.unsqueeze(-2) @ a.mT @ a).squeeze(-2)


def _is_fixed(a: Tensor, v: Tensor) -> bool:
    """Return whether `v` is a right singular vector of `a` for the singular value 1."""
    return bool(((_gram_times(a, v) - v).norm(dim=-1) <= STALE).all())


def _top_eigenvector(a: Tensor) -> Tensor:
    """Return the leading right singular vector of the tall matrix `a`."""
    a, side = a.detach(), a.shape[-1]
    if side <= DENSE_SIDE:
        return eigh(a.mT @ a)[1][..., -1].contiguous()
    # A tangent step leaves the last vector a singular one, so a search from there would end at it
    # though another value had overtaken its own.
    lanczos = Lanczos(lambda v: _gram_times(a, v), portable_normal(a[..., 0, :], seed=0))
    lanczos.extend(16)
    while True:
        lanczos.extend(8)
        value, vector, residual = lanczos.ritz(-1)
        if len(lanczos) >= side or not (residual > RESIDUAL * value).any():
            return vector
