"""Householder frames: orthonormal coordinates in which the tangent space is a set of axes.

A mask applied there leaves a vector tangent. No frame forms an n × n matrix, and each sets its
normal coordinates to exactly zero, so that rounding noise casts no vote.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..manifolds import Euclidean, Grassmann, Manifold, SpectralSphere, Sphere, Stiefel
from ..manifolds.base import TangentSpace
from ..manifolds.linalg import dot, unit
from ..manifolds.spectral import SpectralSpace
from ..manifolds.stiefel import is_wide


class Frame:
    """The ambient axes, which are a frame for flat space."""

    def __init__(self, space: TangentSpace) -> None:
        pass

    def enter(self, v: Tensor) -> Tensor:
        """Return the coordinates of the tangent part of `v`."""
        return v

    def leave(self, coordinates: Tensor) -> Tensor:
        """Return the tangent vector that has these coordinates."""
        return coordinates


def pole_reflector(w: Tensor) -> Tensor:
    """Return the unit v such that I − 2vvᴴ takes `w` to e₁, or zero at the pole.

    `w` has norm 1 and a real first entry.
    """
    head, tail = w[..., :1].real, w[..., 1:]
    # Near the pole head − 1 is all rounding error. ‖w‖ = 1 gives the same number from the tail.
    gap = torch.where(head > 0, -dot(tail, tail, 1) / (1 + head), head - 1)
    return unit(torch.cat([gap.to(w.dtype), tail], -1), 1)


def reflect(a: Tensor, v: Tensor, dim: int = -1) -> Tensor:
    """Apply I − 2vvᴴ along the axis `dim`."""
    return torch.addcmul(a, v, (v.conj() * a).sum(dim, keepdim=True), value=-2)


class SphereFrame(Frame):
    """Reflect each point to the north pole, where the normal is the first axis."""

    def __init__(self, space: TangentSpace) -> None:
        self._shape, self._ndim = space.x.shape, space.manifold.ndim
        w, radius = space.x.flatten(-self._ndim), space.manifold.radius
        w = w if radius == 1 else unit(w, 1)
        self._phase = None
        if w.is_complex():
            # A reflection reaches e₁ only from a point whose first entry is real.
            self._phase = torch.where(w[..., :1] == 0, 1, w[..., :1].sgn())
            w = w / self._phase
        self._reflector = pole_reflector(w)

    def enter(self, v: Tensor) -> Tensor:
        v = v.flatten(-self._ndim)
        coordinates = reflect(v if self._phase is None else v / self._phase, self._reflector)
        coordinates.real[..., 0] = 0
        return coordinates.reshape(self._shape)

    def leave(self, coordinates: Tensor) -> Tensor:
        v = reflect(coordinates.flatten(-self._ndim), self._reflector)
        return (v if self._phase is None else v * self._phase).reshape(self._shape)


class SpectralFrame(Frame):
    """Reflect both leading singular vectors to e₁, so that the normal is entry (1, 1)."""

    def __init__(self, space: TangentSpace) -> None:
        assert isinstance(space, SpectralSpace)
        q, v = space.leading
        # The pair's common sign is arbitrary, and would change the frame.
        sign = torch.where(q[..., :1] > 0, -1, 1)
        self._left = pole_reflector(sign * q).unsqueeze(-1)
        self._right = pole_reflector(sign * v).unsqueeze(-2)

    def enter(self, v: Tensor) -> Tensor:
        coordinates = self.leave(v)
        coordinates[..., 0, 0] = 0
        return coordinates

    def leave(self, coordinates: Tensor) -> Tensor:
        return reflect(reflect(coordinates, self._left, -2), self._right)


class StiefelFrame(Frame):
    """Reflect X to [I; 0], where a tangent vector is [Ω; K] with Ω skew, or zero on Grassmann.

    Ω's entries come in pairs of opposite sign, so a pair gets one verdict and Ω stays skew.
    """

    def __init__(self, space: TangentSpace) -> None:
        self._wide, self._spins = is_wide(space.x), isinstance(space.manifold, Stiefel)
        self._reflectors, self._scales = torch.geqrf(self._tall(space.x))
        # The reflectors take X to [D; 0], where D is a diagonal of signs.
        self._signs = self._reflectors.diagonal(dim1=-2, dim2=-1).real.sign().unsqueeze(-1)
        self._rank = min(space.x.shape[-2:])

    def _tall(self, a: Tensor) -> Tensor:
        return a.mT if self._wide else a

    def enter(self, v: Tensor) -> Tensor:
        coordinates = torch.ormqr(self._reflectors, self._scales, self._tall(v), transpose=True)
        spin = self._signs * coordinates[..., : self._rank, :]
        coordinates[..., : self._rank, :] = (spin - spin.mH) / 2 if self._spins else 0
        return self._tall(coordinates)

    def leave(self, coordinates: Tensor) -> Tensor:
        spin, rest = self._tall(coordinates).tensor_split([self._rank], -2)
        signed = torch.cat([self._signs * spin, rest], -2)
        return self._tall(torch.ormqr(self._reflectors, self._scales, signed))


FRAMES: dict[type[Manifold], Callable[[TangentSpace], Frame]] = {
    Euclidean: Frame,
    Sphere: SphereFrame,
    SpectralSphere: SpectralFrame,
    Stiefel: StiefelFrame,
    Grassmann: StiefelFrame,
}


def frame_maker(manifold: Manifold) -> Callable[[TangentSpace], Frame] | None:
    """Return what builds the manifold's Householder frames, or None if it has none."""
    for kind, maker in FRAMES.items():
        # A subclass with a projection of its own has other tangent spaces.
        if isinstance(manifold, kind) and type(manifold).proju is kind.proju:
            return maker
    return None
