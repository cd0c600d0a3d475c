"""Householder frames: orthonormal coordinates in which the tangent space is a set of axes.

A mask applied there leaves a vector tangent. No frame forms an n × n matrix, and each sets its
normal coordinates to exactly zero, so that rounding noise casts no vote.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .linalg import dot, unit


class HouseholderFrame(NamedTuple):
    enter: Callable[[Tensor], Tensor]
    """Returns the coordinates of a vector's tangent part."""
    leave: Callable[[Tensor], Tensor]
    """Returns the tangent vector that has these coordinates."""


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


def pair_frame(q: Tensor, v: Tensor) -> HouseholderFrame:
    """Reflect a matrix's two real singular vectors to e₁, so that the normal is entry (1, 1)."""
    # The pair's common sign is arbitrary, and would change the frame.
    sign = torch.where(q[..., :1] > 0, -1, 1)
    left, right = pole_reflector(sign * q).unsqueeze(-1), pole_reflector(sign * v).unsqueeze(-2)

    def leave(coordinates: Tensor) -> Tensor:
        return reflect(reflect(coordinates, left, -2), right)

    def enter(u: Tensor) -> Tensor:
        coordinates = leave(u)
        coordinates[..., 0, 0] = 0
        return coordinates

    return HouseholderFrame(enter, leave)
