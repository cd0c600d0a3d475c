"""Probability vectors with no zero, under Fisher's metric."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .base import Manifold, PointMap, takes_no_size
from .linalg import dot, largest, nonzero, total, unit, widened
from .metric import MetricSpace
from .sphere import Sphere

INWARD = 0.1
"""A point with a zero is moved this share of the way to the centre."""
_ROOTS = Sphere(2.0)


class FisherSpace(MetricSpace):
    """The coordinates of u are u / √x, which is the change in 2·√x.

    In those roots an entropy or a likelihood is well conditioned, however small an entry is. A step
    is straight in them, so it is safe at any length.
    """

    _is_oblique = False

    @cached_property
    def _root(self) -> Tensor:
        return self.x.sqrt()

    @property
    def magnitudes(self) -> Tensor:
        return 2 * self._root

    def coordinates(self, u: Tensor) -> Tensor:
        return u / self._root

    def vector(self, c: Tensor) -> Tensor:
        return c * self._root

    pullback, pushforward = vector, coordinates  # type: ignore[assignment]

    def _multipliers(self, c: Tensor) -> Tensor:
        """Return the normal part of `c`, over √x."""
        return dot(self._root, c, 1)

    def project(self, u: Tensor) -> Tensor:
        return u - self._root * self._multipliers(u)

    def restrict(self, c: Tensor) -> Tensor:
        return self.project(c)

    def retract(self, v: Tensor) -> Tensor:
        if self.retraction == "exp":
            return super().retract(v)
        return self.manifold.normalized(nonzero(unit(self.magnitudes + v, self.ndim).square()))

    def difference(self, y: Tensor) -> Tensor:
        return 2 * (y.sqrt() - self._root)

    def velocity(self, v: Tensor, there: Any) -> Tensor:
        return v * (self.magnitudes + v).sign()  # a root that passes zero comes back

    def hessian_correction(self, egrad: Tensor, v: Tensor) -> Tensor:
        return (egrad - self._multipliers(self.pullback(egrad))) * v / 2


class Probabilities(Manifold):
    """Vectors along the last axis that are positive and sum to 1, under Fisher's metric Σ uv / x.

    It suits a cost with logarithms, whose answer may have entries of any smallness. For exact
    zeros, use `Simplex`.
    """

    is_described_by_repr = True
    allows_complex = False
    defect_name = "max |Σx − 1|, or inf for an entry ≤ 0"

    _space = FisherSpace

    @takes_no_size
    def __init__(self) -> None:
        super().__init__()

    def normalized(self, y: Tensor) -> Tensor:
        """Scale positive entries so that their sums are right."""
        return nonzero(y / total(y, 1))

    @widened
    def projx(self, x: Tensor) -> Tensor:
        """Normalize |x|. The set is open, so a vector outside it has no nearest point."""
        y = x.abs() / nonzero(largest(x, self.ndim))
        has_zero = total(y == 0, self.ndim) > 0
        mean = total(y, self.ndim) / y.shape[y.ndim - self.ndim :].numel()
        return self.normalized(torch.where(has_zero, y.lerp(nonzero(mean), INWARD), y))

    @widened
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        space = self._at(x)
        return space.vector(space.project(space.coordinates(u)))

    @widened
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self._at(x).retract(u / x.sqrt())

    @widened
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return nonzero(_ROOTS.expmap(2 * x.sqrt(), u / x.sqrt()).square() / 4)

    @widened
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return x.sqrt() * _ROOTS.logmap(2 * x.sqrt(), 2 * y.sqrt())

    @widened
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return _ROOTS.dist(2 * x.sqrt(), 2 * y.sqrt(), keepdim=keepdim)

    def retractions(self) -> dict[str, PointMap]:
        return {"roots": self.retr, "exp": self.expmap}

    def rounded(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        info = torch.finfo(dtype)
        return x.clamp_min(info.tiny * info.eps).to(dtype)

    def defect(self, x: Tensor) -> Tensor:
        gap = largest(x.sum(-1, keepdim=True) - 1, self.ndim)
        return torch.where(total(x <= 0, self.ndim) > 0, torch.inf, gap)

    def _sample(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        return self.projx(torch.empty(shape, dtype=dtype, device=device).exponential_())
