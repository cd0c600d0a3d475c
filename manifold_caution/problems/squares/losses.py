"""Robust losses, with SciPy's names and meaning, on observations as in Ceres."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._arguments import choose, require
from .residuals import ResidualForm

Function = Callable[[Tensor], Tensor]


def _huber(z: Tensor) -> Tensor:
    return torch.where(z <= 1, z, 2 * z.clamp_min(1).sqrt() - 1)


def _tukey(z: Tensor) -> Tensor:
    z = z.clamp_max(1)
    return z * (1 - z + z * z / 3)


LOSSES: dict[str, tuple[Function, Function]] = {
    "linear": (lambda z: z, torch.ones_like),
    "soft_l1": (lambda z: 2 * z / ((1 + z).sqrt() + 1), lambda z: (1 + z).rsqrt()),
    "huber": (_huber, lambda z: z.clamp_min(1).rsqrt()),
    "cauchy": (torch.log1p, lambda z: 1 / (1 + z)),
    "arctan": (torch.atan, lambda z: 1 / (1 + z * z)),
    "tukey": (_tukey, lambda z: (1 - z).clamp_min(0).square()),
}
"""Each loss ρ of a squared residual z, and its derivative."""


def _from_scipy(function: Callable) -> tuple[Function, Function]:
    """Adapt a function that returns ρ and its first two derivatives for a NumPy vector."""

    def terms(z: Tensor) -> Tensor:
        found = np.array(np.broadcast_arrays(*function(z.numpy(force=True).flatten())), np.float64)
        if found.shape != (3, z.numel()):
            raise ValueError(
                f"loss must return ρ(z), ρ′(z) and ρ″(z) as an array of shape {(3, z.numel())}, "
                f"but returned shape {found.shape}."
            )
        return torch.from_numpy(found).to(z).view(3, *z.shape)

    def rho(z: Tensor) -> Tensor:
        (value, slope, bend), zero = terms(z), z - z.detach()
        return value + zero * (slope + zero * bend / 2)  # which has those derivatives

    points, h = torch.tensor([0.3, 1.7, 6.1], dtype=torch.float64, device="cpu"), 1e-5
    slopes = (terms(points + h) - terms(points - h))[0] / (2 * h)
    if not torch.allclose(slopes, terms(points)[1], rtol=1e-3, atol=1e-6):
        raise ValueError("The second row that loss returns is not the derivative of the first.")
    return rho, lambda z: terms(z)[1].clamp_min(0)


class PartLoss:
    """The cost ½·Σ s²·ρ(‖r‖² / s²) of one part of the residuals, over its observations r."""

    def __init__(self, loss: Any, scale: Any, size: int) -> None:
        """An observation has `size` real entries."""
        name = None if callable(loss) else choose("loss", loss, LOSSES)
        self.is_linear = name == "linear"
        self._rho, self._slope = _from_scipy(loss) if name is None else LOSSES[name]
        number = scale.item() if getattr(scale, "ndim", None) == 0 else scale
        fits = isinstance(number, Real) and 0 < float(number) < math.inf
        require(fits, "f_scale", scale, "a positive number")
        self._scale, self._size = scale if isinstance(scale, Tensor) else float(number), size

    def _scale_for(self, r: Tensor) -> Tensor | float:
        return self._scale.to(r) if isinstance(self._scale, Tensor) else self._scale

    def _z(self, r: Tensor) -> Tensor:
        squares = (r / self._scale_for(r)).square()
        return squares if self._size == 1 else squares.unflatten(-1, (-1, self._size)).sum(-1)

    def cost(self, r: Tensor) -> Tensor:
        if self.is_linear:
            return r.square().sum(-1) / 2
        return self._rho(self._z(r)).sum(-1) * self._scale_for(r) ** 2 / 2

    def weights(self, r: Tensor) -> Tensor:
        return self._slope(self._z(r)).repeat_interleave(self._size, -1)


class Loss:
    """A loss, a scale and a number of trailing axes, for all the residuals or for each part."""

    def __init__(self, form: ResidualForm, loss: Any, f_scale: Any, loss_ndim: Any) -> None:
        def for_each(name: str, value: Any) -> list[Any]:
            if not isinstance(value, tuple | list):
                return [value] * len(form.lengths)
            expected = f"one value, or one for each of the residuals' {len(form.lengths)} parts"
            require(len(value) == len(form.lengths), name, value, expected)
            return list(value)

        self._lengths, self._parts = form.lengths, []
        given = (
            for_each("loss", loss),
            for_each("f_scale", f_scale),
            for_each("loss_ndim", loss_ndim),
        )
        for (shape, is_complex), kind, scale, ndim in zip(form.shapes, *given, strict=True):
            require(isinstance(ndim, Integral) and int(ndim) >= 0, "loss_ndim", ndim, "a count")
            size = math.prod(shape[max(len(shape) - ndim, 0) :]) * (1 + is_complex)
            self._parts.append(part := PartLoss(kind, scale, max(size, 1)))
            expected = f"at most the {len(shape)} axes of residuals of shape {shape}"
            require(part.is_linear or ndim <= len(shape), "loss_ndim", ndim, expected)
        self.is_linear = all(part.is_linear for part in self._parts)

    def cost(self, residuals: Tensor) -> Tensor:
        if self.is_linear or len(self._parts) == 1:
            return self._parts[0].cost(residuals)
        pairs = zip(self._parts, residuals.split(self._lengths, -1), strict=True)
        return torch.stack([part.cost(r) for part, r in pairs]).sum(0)

    def weights(self, residuals: Tensor) -> Tensor:
        """Return the factor by which the loss scales each real entry's part of the gradient."""
        if self.is_linear:
            return residuals.new_ones(()).expand_as(residuals)
        pairs = zip(self._parts, residuals.split(self._lengths, -1), strict=True)
        return torch.cat([part.weights(r) for part, r in pairs], -1)
