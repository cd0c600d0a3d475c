"""The sphere of any radius, real or complex."""

import math
from numbers import Integral

import torch
from torch import Tensor

from .._arguments import require
from .base import Manifold, PointMap
from .linalg import dot, largest, nonzero, unit, widened


class Sphere(Manifold):
    """Tensors whose last `ndim` axes have Euclidean norm `radius`.

    Args:
        radius: The norm of each point. With None, each point keeps the norm that it has.
        ndim: The number of axes in one point: 1 for rows, 2 for the Frobenius sphere.

    The retractions are "normalize" (the default) and "exp". With `radius=None` there is also
    "decay", the implicit sphere: x + v, with an optimizer's weight decay as the only pull back.
    """

    defect_name = "|‖x‖ / radius − 1|"

    def __init__(self, radius: float | None = 1.0, ndim: int = 1) -> None:
        super().__init__()
        require(radius is None or 0 < radius < math.inf, "radius", radius, "positive or None")
        require(isinstance(ndim, Integral) and ndim >= 1, "ndim", ndim, "a positive integer")
        self.radius = None if radius is None else float(radius)
        self.ndim = int(ndim)

    def extra_repr(self) -> str:
        radius = [f"radius={self.radius}"] * (self.radius != 1)
        return ", ".join(radius + [f"ndim={self.ndim}"] * (self.ndim != 1))

    def _radius(self, x: Tensor) -> Tensor | float:
        return nonzero(dot(x, x, self.ndim)).sqrt() if self.radius is None else self.radius

    def _along(self, x: Tensor, u: Tensor) -> Tensor:
        """Return ⟨x, u⟩ / ‖x‖²."""
        along = dot(x, u, self.ndim)
        return along if self.radius == 1 else along / self._radius(x) ** 2

    def _norm(self, u: Tensor) -> Tensor:
        # Unlike the root of `dot`, this has a finite derivative at zero.
        return torch.linalg.vector_norm(u, dim=tuple(range(-self.ndim, 0)), keepdim=True)

    @widened
    def projx(self, x: Tensor) -> Tensor:
        return x if self.radius is None else unit(x, self.ndim) * self.radius

    @widened
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return torch.addcmul(u, x, self._along(x, u), value=-1)

    @widened
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        y = x + u
        square = nonzero(dot(y, y, self.ndim))
        # Written so that a square that overflows gives NaN, where y / ‖y‖ would give zero.
        scale = square.sqrt() / square
        return y * (scale if self.radius == 1 else scale * self._radius(x))

    @widened
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        angle = self._norm(u) / self._radius(x)
        y = angle.cos() * x + torch.sinc(angle / math.pi) * u
        # Normalising stops rounding errors from adding up over many steps.
        return unit(y, self.ndim) * self._radius(x)

    def retractions(self) -> dict[str, PointMap]:
        hard: dict[str, PointMap] = {"normalize": self.retr, "exp": self.expmap}
        return hard if self.radius is not None else {**hard, "decay": torch.add}

    @widened
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """Return the length of the shortest arc from `x` to `y`."""
        # The arc cosine of ⟨x, y⟩ would lose half the digits at small angles.
        angle = 2 * torch.atan2(self._norm(x - y), self._norm(x + y))
        return self._per_point(angle * self._radius(x), keepdim)

    @widened
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the tangent vector that `expmap` takes from `x` to `y`."""
        angle = self.dist(x, y, keepdim=True) / self._radius(x)
        return self.proju(x, y - x) / torch.sinc(angle / math.pi)

    def bend(self, x: Tensor, g: Tensor, v: Tensor) -> Tensor:
        return -self._along(x, g) * v

    def defect(self, x: Tensor) -> Tensor:
        zero = largest(x, self.ndim) == 0
        defect = (dot(x, x, self.ndim).sqrt() / self._radius(x) - 1).abs()
        # A zero among other points is padding, which stays zero for as long as its update is.
        return torch.where(zero & ~zero.all(), 0, defect)

    def check_form(self, x: Tensor, name: str) -> None:
        super().check_form(x, name)
        if not x.is_complex() and x.shape[-self.ndim :].numel() == 1:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, so each of its points on {self!r} is one "
                "number and cannot move. For a column vector, drop the last axis or use ndim=2."
            )
