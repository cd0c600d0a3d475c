"""The tangent space of all the variables at one point, on flat vectors."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..manifolds import TangentSpace
from ..manifolds.linalg import real_view
from .variables import Variables


class Point:
    """A point `x` of the product. Its vectors are in the coordinates of the variables' spaces."""

    def __init__(self, variables: Variables, x: Tensor) -> None:
        self.variables, self.x = variables, x

    @cached_property
    def spaces(self) -> list[TangentSpace]:
        return self.variables.spaces(self.x)

    def each(self, method: str, *flats: Tensor) -> Tensor:
        """Call a method of each variable's `TangentSpace` on its part of the flat vectors."""
        return self.variables.each(lambda s, *v: getattr(s, method)(*v), self.spaces, *flats)

    @cached_property
    def is_bounded(self) -> bool:
        """Whether any variable lies in a set with a boundary."""
        return any(space.kinks() is not None for space in self.spaces)

    def lowered(self, u: Tensor) -> Tensor:
        """Return a Euclidean gradient whose Riemannian one is the ambient tangent vector `u`."""
        c = self.each("coordinates", u)
        if not self.variables.orthonormal:
            with torch.enable_grad():
                pairs = zip(self.spaces, self.variables.split(c.requires_grad_()), strict=True)
                energy = torch.stack([space.squared_norm(part).sum() / 2 for space, part in pairs])
                (c,) = torch.autograd.grad(energy.sum(), c)
        return self.each("pushforward", c)

    def sizes(self) -> list[Any]:
        """Return, for each variable, the length of a step that would change it altogether."""
        batch_shape = self.variables.batch_shape
        parts = (real_view(space.magnitudes).reshape(*batch_shape, -1) for space in self.spaces)
        return [on_host(torch.linalg.vector_norm(part, dim=-1)) for part in parts]

    def gradient_norm(self, egrad: Tensor) -> Any:
        """Return the norm of the Riemannian gradient, for each problem."""
        return self.length(self.each("sharp", self.each("stationarity", egrad)))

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
