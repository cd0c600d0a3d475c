"""The special Euclidean group."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .base import Manifold, PointMap, takes_no_size
from .linalg import largest, length, widened
from .rotations import Rotations
from .space import EmbeddedSpace, TangentSpace

_ROTATIONS = Rotations()


def _turn(x: Tensor) -> Tensor:
    return x[..., :-1, :-1]


def _shift(x: Tensor) -> Tensor:
    return x[..., :-1, -1:]


def _joined(turn: Tensor, shift: Tensor, corner: float = 0.0) -> Tensor:
    """Return [turn, shift; 0, corner]."""
    top = torch.cat([turn, shift.expand(*turn.shape[:-1], 1)], -1)
    joined = torch.nn.functional.pad(top, (0, 0, 0, 1))
    joined[..., -1, -1] = corner
    return joined


class RigidMotionSpace(EmbeddedSpace):
    @cached_property
    def _rotation(self) -> TangentSpace:
        return _ROTATIONS.at(_turn(self.x), self.retraction)

    def retract(self, v: Tensor) -> Tensor:
        return _joined(self._rotation.retract(_turn(v)), _shift(self.x + v), 1)

    def hessian_correction(self, egrad: Tensor, v: Tensor) -> Tensor:
        return _joined(self._rotation.hessian_correction(_turn(egrad), _turn(v)), 0 * _shift(v))

    def stencil(self, share: Tensor | float) -> tuple[Tensor, Tensor | None]:
        return share * self.x.abs().clamp_min(1), None


class RigidMotions(Manifold):
    """SE(n): the (n + 1) × (n + 1) matrices [R, t; 0, 1], for a rotation R and a shift t.

    The metric is the ambient one, which is that of `(Rotations(), Euclidean())`. So a geodesic
    turns at a steady rate and shifts along a straight line, and is not the group's screw motion.
    """

    is_described_by_repr = True
    ndim = 2
    allows_complex = False
    defect_name = "max |RᵀR − I| and |last row − (0, …, 0, 1)|, or 2 for a reflection"

    _space = RigidMotionSpace

    @takes_no_size
    def __init__(self) -> None:
        super().__init__()

    @widened
    def projx(self, x: Tensor) -> Tensor:
        return _joined(_ROTATIONS.projx(_turn(x)), _shift(x), 1)

    @widened
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return _joined(_ROTATIONS.proju(_turn(x), _turn(u)), _shift(u))

    @widened
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return _joined(_ROTATIONS.retr(_turn(x), _turn(u)), _shift(x + u), 1)

    @widened
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return _joined(_ROTATIONS.expmap(_turn(x), _turn(u)), _shift(x + u), 1)

    @widened
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return _joined(_ROTATIONS.logmap(_turn(x), _turn(y)), _shift(y - x))

    @widened
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self._per_point(length(self.logmap(x, y), 2), keepdim)

    def retractions(self) -> dict[str, PointMap]:
        return {"qr": self.retr, "exp": self.expmap}

    def flat_entries(self, shape: tuple[int, ...]) -> np.ndarray:
        entries = np.zeros(shape, dtype=bool)
        entries[..., :-1, -1] = type(self) is RigidMotions
        return entries

    def defect(self, x: Tensor) -> Tensor:
        strays = largest(x - _joined(_turn(x), _shift(x), 1), 2)
        return torch.maximum(_ROTATIONS.defect(_turn(x)), strays)

    def _check_shape(self, shape: tuple[int, ...], name: str) -> tuple[bool, str | None]:
        if len(shape) >= 2 and math.prod(shape[-2:]) == 1:
            return False, f"a motion in n dimensions has n + 1 rows. Give {name} at least 2."
        if len(shape) >= 2 and shape[-1] == shape[-2] + 1:
            return False, f"its points are square. Give {name} the last row (0, …, 0, 1)."
        return self._check_square(shape, name)
