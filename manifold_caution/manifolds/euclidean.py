"""Flat space: the geometry of a parameter without a constraint."""

import torch
from torch import Tensor

from .base import Manifold, PointMap


class Euclidean(Manifold):
    def __init__(self, ndim: int = 0) -> None:
        super().__init__()
        self.ndim = ndim

    def projx(self, x: Tensor) -> Tensor:
        return x

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return x + u

    expmap = retr

    def retractions(self) -> dict[str, PointMap]:
        return {"add": self.retr, "exp": self.retr}

    def bend(self, x: Tensor, g: Tensor, v: Tensor) -> Tensor:
        return torch.zeros_like(v)

    def defect(self, x: Tensor) -> Tensor:
        return x.new_zeros(()).real
