"""Robust losses, with SciPy's names and meaning."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..._arguments import choose, require

Function = Callable[[Tensor], Tensor]


def _huber(z: Tensor) -> Tensor:
    return torch.where(z <= 1, z, 2 * z.clamp_min(1).sqrt() - 1)


LOSSES: dict[str, tuple[Function, Function]] = {
    "linear": (lambda z: z, torch.ones_like),
    "soft_l1": (lambda z: 2 * z / ((1 + z).sqrt() + 1), lambda z: (1 + z).rsqrt()),
    "huber": (_huber, lambda z: z.clamp_min(1).rsqrt()),
    "cauchy": (torch.log1p, lambda z: 1 / (1 + z)),
    "arctan": (torch.atan, lambda z: 1 / (1 + z * z)),
}
"""Each loss ρ of a squared residual z, and its derivative."""


class Loss:
    """The cost ½·Σ s²·ρ(|r|² / s²), where s is `f_scale`."""

    def __init__(self, name: str, f_scale: Any) -> None:
        self.name = choose("loss", name, LOSSES)
        scale = f_scale.item() if getattr(f_scale, "ndim", None) == 0 else f_scale
        fits = isinstance(scale, Real) and 0 < float(scale) < math.inf
        require(fits, "f_scale", f_scale, "a positive number")
        self._rho, self._slope = LOSSES[self.name]
        self._square = 1.0 if self.name == "linear" else float(scale) ** 2

    def cost(self, squares: Tensor) -> Tensor:
        return self._rho(squares / self._square).sum() * (self._square / 2)

    def weights(self, squares: Tensor) -> Tensor:
        """Return the factors by which the loss scales each residual's part of the gradient."""
        return self._slope(squares / self._square)
