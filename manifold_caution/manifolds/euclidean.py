"""Flat space: the geometry of a variable without a constraint."""

import torch
from torch import Tensor

from .base import KernelForm, Manifold, PointMap, parse_ndim, takes_no_size
from .linalg import dot, length
from .space import EmbeddedSpace


class FlatSpace(EmbeddedSpace):
    has_householder_frame = frame_projects = True
    has_length_scale = False

    def decayed(self, point: Tensor, decay: float) -> Tensor:
        return point.add_(self.x, alpha=-decay)

    def hessian_correction(self, egrad: Tensor, v: Tensor) -> Tensor:
        return torch.zeros_like(v)


class StraightLines(Manifold):
    """The logarithm and the distance where geodesics are straight lines."""

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return y - x

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self._per_point(length(y - x, self.ndim), keepdim)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self._per_point(dot(y - x, y - x, self.ndim), keepdim)


class Euclidean(StraightLines):
    """Flat space, real or complex, for a variable or a weight without a constraint.

    Args:
        ndim: The number of axes in one point, over which `dist` and `inner` sum.
    """

    is_described_by_repr = True

    _space = FlatSpace

    @takes_no_size
    def __init__(self, *, ndim: int = 0) -> None:
        super().__init__()
        self.ndim = parse_ndim(ndim, least=0)

    def extra_repr(self) -> str:
        return f"ndim={self.ndim}" * bool(self.ndim)

    def projx(self, x: Tensor) -> Tensor:
        return x

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return x + u

    expmap = retr

    def retractions(self) -> dict[str, PointMap]:
        return {"add": self.retr, "exp": self.retr}

    def kernel_form(self, retraction: str | None = None) -> KernelForm | None:
        return KernelForm("flat") if type(self) is Euclidean else None

    def defect(self, x: Tensor) -> Tensor:
        return x.new_zeros(()).real if type(self) is Euclidean else super().defect(x)
