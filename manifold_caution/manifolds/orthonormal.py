"""What the manifolds of orthonormal bases share: their points, retractions and frame."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from .base import Manifold, PointMap
from .householder import HouseholderFrame
from .linalg import (
    dot,
    eye_like,
    is_wide,
    largest,
    length,
    on_columns,
    orthonormalize,
    orthonormalize_step,
    skew,
    sym,
    tall,
    widened,
)
from .matrix_functions import polar
from .newton_schulz import Shortening, is_accelerated, polar_factor
from .space import Memory, TangentSpace


def _qr(x: Tensor, u: Tensor) -> Tensor:
    return orthonormalize(x + u)


def _polar(x: Tensor, u: Tensor) -> Tensor:
    return polar(x + u)


def _cayley(x: Tensor, u: Tensor) -> Tensor:
    # The Cayley transform of the skew matrix LRᴴ, by the Woodbury identity.
    x, half = torch.broadcast_tensors(x, u - 0.5 * x @ (x.mH @ u))
    left, right = torch.cat([half, x], -1), torch.cat([x, -half], -1)
    core = right.mH @ left
    weights = torch.linalg.solve_ex(eye_like(core) - 0.5 * core, right.mH @ x).result
    # Rotations keep whatever error x has, so it would grow from step to step.
    return orthonormalize(x + left @ weights)


def _exp(x: Tensor, u: Tensor) -> Tensor:
    # Edelman, Arias and Smith's geodesic, with u scaled so that the blocks are balanced.
    x, u = torch.broadcast_tensors(x, u)
    omega, gram = x.mH @ u, u.mH @ u
    speed = largest(gram.detach(), 2).sqrt().clamp_min(1)
    top = torch.cat([omega, -gram / speed], -1)
    bottom = torch.cat([speed * eye_like(omega), omega], -1)
    flow = torch.linalg.matrix_exp(torch.cat([top, bottom], -2))[..., : x.shape[-1]]
    undo_turn = torch.linalg.matrix_exp(-omega)
    return orthonormalize(torch.cat([x, u / speed], -1) @ (flow @ undo_turn))


class OrthonormalSpace(Shortening):
    has_householder_frame = frame_projects = True

    @cached_property
    def householder_frame(self) -> HouseholderFrame:
        """Reflect X to [I; 0], where a tangent vector is [Ω; K], with Ω skew or on Grassmann zero.

        Ω's entries come in pairs of opposite sign, so a mask treats a pair alike and Ω stays skew.
        """
        wide, rank, basis_matters = (
            is_wide(self.x),
            min(self.x.shape[-2:]),
            self.manifold.basis_matters,
        )
        reflectors, scales = torch.geqrf(tall(self.x))
        # The reflectors take X to [D; 0], where D is a diagonal of signs.
        signs = reflectors.diagonal(dim1=-2, dim2=-1).real.sign().unsqueeze(-1)

        def enter(v: Tensor) -> Tensor:
            coordinates = torch.ormqr(reflectors, scales, tall(v), transpose=True)
            coordinates[..., :rank, :] = (
                skew(signs * coordinates[..., :rank, :]) if basis_matters else 0
            )
            return coordinates.mT if wide else coordinates

        def leave(coordinates: Tensor) -> Tensor:
            omega, rest = tall(coordinates).tensor_split([rank], -2)
            v = torch.ormqr(reflectors, scales, torch.cat([signs * omega, rest], -2))
            return v.mT if wide else v

        return HouseholderFrame(enter, leave)

    @cached_property
    def radius(self) -> Tensor | float:
        return self.manifold.radius_of(self.x)

    def retract(self, v: Tensor) -> Tensor:
        y = self._retracted(v)
        if self.manifold.radius is not None:
            return y
        radius = self.remembered("radius", self.manifold.radius_of(self.x))
        return y * (radius / self.manifold.radius_of(y))

    def _retracted(self, v: Tensor) -> Tensor:
        manifold, x = self.manifold, self.x
        # x + v has the condition number √(1 + ‖v‖²). In a longer step x would be lost in rounding,
        # and with it the sign of a rotation's determinant.
        longest = manifold.radius_of(x) * torch.finfo(x.dtype).eps ** (-1 / 3)
        excess = length(v, 2).clamp_min(longest)
        if self.retraction in (None, "qr") and type(manifold).retr is Orthonormal.retr:
            y = orthonormalize_step(tall(self._unit(v, longest, excess)))
            y = y.mT if is_wide(x) else y
            return y if manifold.radius == 1 else y * manifold.radius_of(x)
        return super().retract(v * (longest / excess))

    def _unit(self, v: Tensor, longest: Tensor | float, excess: Tensor) -> Tensor:
        """Return x + v, with `v` shortened, at the radius 1."""
        if self.manifold.radius == 1 and isinstance(longest, float):
            return torch.addcdiv(self.x, v, excess, value=longest)
        return (self.x + v * (longest / excess)) / self.manifold.radius_of(self.x)

    def hessian_correction(self, egrad: Tensor, v: Tensor) -> Tensor:
        correction = tall(v) @ -sym(self.manifold.overlap(tall(self.x), tall(egrad)))
        return correction.mT if is_wide(v) else correction


class PolarSteps(OrthonormalSpace):
    """The polar retraction from matrix products, where an SVD would wait for the device."""

    def _retracted(self, v: Tensor) -> Tensor:
        return polar_factor(self.end_of(v)[0]).mul_(self.radius)


class Orthonormal(Manifold):
    """Matrices with XᴴX = radius²·I, or XXᴴ if wide. Each retraction costs O(np²)."""

    ndim = 2
    defect_name = "max |XᵀX − I|"
    radius: float | None = 1.0
    basis_matters = True
    """Whether turning the basis within its span moves the point."""

    _space = OrthonormalSpace

    def radius_of(self, x: Tensor) -> Tensor | float:
        """Return the radius, or without one the root mean square of the singular values."""
        return (dot(x, x, 2) / min(x.shape[-2:])).sqrt() if self.radius is None else self.radius

    def overlap(self, x: Tensor, u: Tensor) -> Tensor:
        """Return the coefficients of `u` in the tall basis `x`."""
        return x.mH @ u if self.radius == 1 else x.mH @ u / self.radius_of(x) ** 2

    def _at_radius(self, retraction: Callable[..., Tensor], x: Tensor, u: Tensor) -> Tensor:
        if self.radius == 1:
            return retraction(x, u)
        radius = self.radius_of(x)
        return retraction(x / radius, u / radius) * radius

    @widened
    def projx(self, x: Tensor) -> Tensor:
        return polar(x) if self.radius == 1 else polar(x) * self.radius_of(x)

    @on_columns
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        overlap = self.overlap(x, u)
        twice, share = (overlap + overlap.mH, 0.5) if self.basis_matters else (overlap, 1)
        if x.ndim == u.ndim == 2:
            return torch.addmm(u, x, twice, alpha=-share)
        return (x @ (twice * -share)).add_(u)

    @on_columns
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self._at_radius(_qr, x, u)

    @on_columns
    def _polar(self, x: Tensor, u: Tensor) -> Tensor:
        return self._at_radius(_polar, x, u)

    @on_columns
    def _cayley(self, x: Tensor, u: Tensor) -> Tensor:
        return self._at_radius(_cayley, x, u)

    @on_columns
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self._at_radius(_exp, x, u)

    def retractions(self) -> dict[str, PointMap]:
        return {"qr": self.retr, "polar": self._polar, "cayley": self._cayley, "exp": self.expmap}

    def stepping_at(self, x: Tensor, retraction: str | None, memory: Memory) -> TangentSpace:
        if retraction == "polar" and is_accelerated(x) and not self.is_users:
            return PolarSteps(self, x, retraction, memory)
        return self.at(x, retraction, memory)

    def defect(self, x: Tensor) -> Tensor:
        gram = self.overlap(tall(x), tall(x))
        return largest(gram - eye_like(gram), 2)

    def check_start(self, x: Tensor, name: str, retraction: str | None = None) -> None:
        self._refuse_zero(x, name)
