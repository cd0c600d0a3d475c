"""The tangent space of all the variables at one point, on flat vectors."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..manifolds import TangentSpace
from ..manifolds.linalg import real_view
from .variables import Variables


class Point:
    """A point `x` of the product. It does for all the variables what a `TangentSpace` does for one.

    Its vectors are in the coordinates of the variables' spaces.
    """

    def __init__(self, variables: Variables, x: Tensor) -> None:
        self.variables, self.x = variables, x

    @cached_property
    def spaces(self) -> list[TangentSpace]:
        return self.variables.spaces(self.x)

    def _each(self, method: Callable[[TangentSpace], Callable], *flats: Tensor) -> Tensor:
        return self.variables.each(lambda space, *v: method(space)(*v), self.spaces, *flats)

    def coordinates(self, u: Tensor) -> Tensor:
        return self._each(lambda space: space.coordinates, u)

    def vector(self, c: Tensor) -> Tensor:
        return self._each(lambda space: space.vector, c)

    def pullback(self, egrad: Tensor) -> Tensor:
        return self._each(lambda space: space.pullback, egrad)

    def pushforward(self, covector: Tensor) -> Tensor:
        return self._each(lambda space: space.pushforward, covector)

    def project(self, u: Tensor) -> Tensor:
        return self._each(lambda space: space.project, u)

    def covector(self, egrad: Tensor) -> Tensor:
        return self._each(lambda space: space.covector, egrad)

    def stationarity(self, egrad: Tensor) -> Tensor:
        return self._each(lambda space: space.stationarity, egrad)

    def face(self, v: Tensor, *egrad: Tensor) -> Tensor:
        return self._each(lambda space: space.face, v, *egrad)

    def sharp(self, covector: Tensor) -> Tensor:
        return self._each(lambda space: space.sharp, covector)

    def hessian(self, egrad: Tensor, product: Tensor, v: Tensor) -> Tensor:
        return self._each(lambda space: space.hessian, egrad, product, v)

    def retract(self, v: Tensor) -> Tensor:
        return self._each(lambda space: space.retract, v)

    def projected_step(self, v: Tensor) -> Tensor:
        return self._each(lambda space: space.projected_step, v)

    def neighbour(self, v: Tensor) -> Tensor:
        return self._each(lambda space: space.neighbour, v)

    def difference(self, y: Tensor) -> Tensor:
        return self._each(lambda space: space.difference, y)

    def velocity(self, v: Tensor, there: "Point") -> Tensor:
        pairs = list(zip(self.spaces, there.spaces, strict=True))
        return self.variables.each(lambda pair, part: pair[0].velocity(part, pair[1]), pairs, v)

    @cached_property
    def is_bounded(self) -> bool:
        """Whether any variable lies in a set with a boundary."""
        return any(space.kinks() is not None for space in self.spaces)

    @cached_property
    def magnitudes(self) -> Tensor:
        return self.variables.join([space.magnitudes for space in self.spaces])

    def lowered(self, u: Tensor) -> Tensor:
        """Return a Euclidean gradient whose Riemannian one is the ambient tangent vector `u`."""
        c = self.coordinates(u)
        if not self.variables.orthonormal:
            with torch.enable_grad():
                pairs = zip(self.spaces, self.variables.split(c.requires_grad_()), strict=True)
                energy = torch.stack([space.squared_norm(part).sum() / 2 for space, part in pairs])
                (c,) = torch.autograd.grad(energy.sum(), c)
        return self.pushforward(c)

    def sizes(self) -> list[Any]:
        """Return, for each variable, the length of a step that would change it altogether.

        If only some of its entries are flat, those are left out.
        """
        sizes = []
        for block, space in zip(self.variables.blocks, self.spaces, strict=True):
            part = real_view(space.magnitudes).reshape(*self.variables.batch_shape, -1)
            if not block.is_entrywise and block.flat_entries.any():
                part = part[..., ~block.flat_entries]
            sizes.append(on_host(torch.linalg.vector_norm(part, dim=-1)))
        return sizes

    def gradient_norm(self, egrad: Tensor) -> Any:
        """Return the norm of the Riemannian gradient, for each problem."""
        return self.length(self.sharp(self.stationarity(egrad)))

    def length(self, v: Tensor) -> Any:
        """Return the norm of a tangent vector in the metric, for each problem."""
        peak = v.abs().amax(-1, keepdim=True).clamp_min(torch.finfo(v.dtype).tiny)
        pairs = zip(self.spaces, self.variables.split(v / peak), strict=True)
        batch_shape = self.variables.batch_shape
        squares = [space.squared_norm(part).reshape(*batch_shape, -1) for space, part in pairs]
        return on_host(peak[..., 0]) * np.sqrt(abs(on_host(torch.cat(squares, -1).sum(-1))))


def wide(v: Tensor) -> Tensor:
    """Return `v` in double precision. Squares leave float32's range long before numbers do."""
    return v.cpu().double() if v.is_mps else v.double()


def on_host(values: Tensor) -> Any:
    """Return a NumPy scalar or array in double precision."""
    return values.numpy(force=True).astype(np.float64)[()]
