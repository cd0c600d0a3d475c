"""Matrices of a given rank, as a product of two thin factors."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from geoopt.utils import size2shape
from torch import Tensor

from .._arguments import as_tensor
from .base import Manifold, PointMap, takes_no_size
from .linalg import nonzero, orthonormalize, seeded_normal, svd, sym
from .metric import MetricSpace
from .space import TangentSpace

Pair = tuple[Any, Any]


class Polar(NamedTuple):
    """A factor F = basis·root, where root = (FᴴF)^½."""

    basis: Tensor
    root: Tensor
    inverse_root: Tensor

    @classmethod
    def of(cls, factor: Tensor) -> "Polar":
        u, s, vh = svd(factor)
        s = nonzero(torch.maximum(s, torch.finfo(s.dtype).eps * s[..., :1])).unsqueeze(-1)
        return cls(u @ vh, vh.mH @ (s * vh), vh.mH @ (vh / s))


class FixedRankSpace(MetricSpace):
    """The coordinates of (U, V) are U·(RᴴR)^½ and V·(LᴴL)^½.

    Tangent vectors are horizontal: orthogonal to the moves (LM, −RMᴴ) that leave LRᴴ as it is.
    """

    manifold: "StackedFactors"

    @cached_property
    def _polars(self) -> tuple[Polar, Polar]:
        left, right = self.manifold.unpack(self.x)
        return Polar.of(left), Polar.of(right)

    def _times(self, u: Tensor, for_left: Tensor, for_right: Tensor) -> Tensor:
        left, right = self.manifold.unpack(u)
        return torch.cat([left @ for_left, right @ for_right], -2)

    def coordinates(self, u: Tensor) -> Tensor:
        left, right = self._polars
        return self._times(u, right.root, left.root)

    def vector(self, c: Tensor) -> Tensor:
        left, right = self._polars
        return self._times(c, right.inverse_root, left.inverse_root)

    pullback, pushforward = vector, coordinates  # type: ignore[assignment]

    def project(self, u: Tensor) -> Tensor:
        (left, right), (u_left, u_right) = self._polars, self.manifold.unpack(u)
        vertical = (left.basis.mH @ u_left - u_right.mH @ right.basis) / 2
        return torch.cat([u_left - left.basis @ vertical, u_right + right.basis @ vertical.mH], -2)

    def restrict(self, c: Tensor) -> Tensor:
        return self.project(c)

    def velocity(self, v: Tensor, there: TangentSpace) -> Tensor:
        return there.coordinates(self.vector(v))

    def hessian_correction(self, egrad: Tensor, v: Tensor) -> Tensor:
        # Minus the Christoffel symbols of the metric, by Koszul's formula, on v and the gradient.
        gradient = self.vector(self.pullback(egrad))
        x, u, g = (self.manifold.unpack(part) for part in (self.x, self.vector(v), gradient))
        parts = [
            u[own] @ sym(x[other].mH @ g[other])
            - g[own] @ sym(x[other].mH @ u[other])
            - x[own] @ sym(u[other].mH @ g[other])
            for own, other in ((0, 1), (1, 0))
        ]
        return self.pullback(torch.cat(parts, -2))

    @property
    def magnitudes(self) -> Tensor:
        return self.coordinates(self.x)


class StackedFactors(Manifold):
    """`FixedRank` as solvers see it: the `rows` rows of L, and below them those of R."""

    ndim = 2
    name = "FixedRank"
    invariance = "It must depend on L @ R.mH alone. To penalise the factors, use Euclidean()."
    takes_tuples = True
    defect_name = "rank deficiency"

    _space = FixedRankSpace

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows

    def pack(self, value: Any, name: str) -> Tensor:
        return torch.cat(_factors(value, name), -2)

    def unpack(self, x: Any) -> Pair:
        return x[..., : self.rows, :], x[..., self.rows :, :]

    def projx(self, x: Tensor) -> Tensor:
        return x

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        space = self._at(x)
        return space.vector(space.project(space.coordinates(u)))

    def retractions(self) -> dict[str, PointMap]:
        return {"add": self.retr}

    def equivalent(self, x: Tensor) -> Tensor:
        left, right = self.unpack(x)
        turn = orthonormalize(seeded_normal(x.new_empty(x.shape[-1], x.shape[-1]), seed=0))
        return torch.cat([left @ turn * 2, right @ turn / 2], -2)

    def defect(self, x: Tensor) -> Tensor:
        ranks = [torch.linalg.matrix_rank(factor) for factor in self.unpack(x)]
        return (x.shape[-1] - torch.minimum(*ranks))[..., None, None].to(x.real.dtype)


class FixedRank(Manifold):
    """Matrices of rank r, real or complex. A point is a pair (L, R), and stands for `L @ R.mH`.

    L is m × r and R is n × r, so the start gives the rank. The cost takes the pair, and must
    depend on the product alone. Gradients and tangent vectors are pairs too, and no method forms
    the m × n matrix. This manifold is for `minimize`: a weight is one tensor, and cannot be on it.

    The metric is Mishra and Sepulchre's, tr(RᴴR·UᴴU) + tr(LᴴL·VᴴV) for the vector (U, V), under
    which convergence near the answer does not depend on the spread of the singular values. From
    far away it does, and it helps to grow the rank one at a time. The retraction, "add", adds to
    each factor.
    """

    ndim = 2
    takes_tuples = True

    @takes_no_size
    def __init__(self) -> None:
        super().__init__()

    def bind(self, point: Any, name: str) -> tuple[Manifold, Tensor]:
        factors = _factors(point, name)
        return StackedFactors(factors[0].shape[-2]), torch.cat(factors, -2)

    def _stacked(self, method: str, x: Any, *others: Any) -> Any:
        stacked, point = self.bind(x, "x")
        vectors = [stacked.pack(other, "A vector").to(point) for other in others]
        return stacked.unpack(getattr(stacked, method)(point, *vectors))

    def projx(self, x: Any) -> Any:
        return self._stacked("projx", x)

    def proju(self, x: Any, u: Any) -> Any:
        return self._stacked("proju", x, u)

    def retr(self, x: Any, u: Any) -> Any:
        return self._stacked("retr", x, u)

    def transp(self, x: Any, y: Any, v: Any) -> Any:
        return self._stacked("transp", x, y, v)

    def egrad2rgrad(self, x: Any, u: Any) -> Any:
        return self._stacked("egrad2rgrad", x, u)

    def inner(self, x: Any, u: Any, v: Any = None, *, keepdim: bool = False) -> Tensor:
        stacked, point = self.bind(x, "x")
        u, v = (stacked.pack(w, "A vector").to(point) for w in (u, u if v is None else v))
        return stacked.inner(point, u, v, keepdim=keepdim)

    def dist(self, x: Any, y: Any, *, keepdim: bool = False) -> Tensor:
        raise NotImplementedError(
            "FixedRank has no distance in closed form. Use the norm of the difference of the "
            "products L @ R.mH."
        )

    def logmap(self, x: Any, y: Any) -> Tensor:
        raise NotImplementedError(
            "FixedRank has no logarithm in closed form. For nearby pairs, use proju() of the "
            "differences of their factors."
        )

    def retractions(self) -> dict[str, PointMap]:
        return {"add": self.retr}

    def random(self, *size: Any, dtype: torch.dtype | None = None, device: Any = None) -> Any:
        """Return a random pair for the size (..., m, n, r). Its singular values are all 1."""
        shape = size2shape(*size)
        if len(shape) < 3 or not 0 < shape[-1] <= min(shape[-3:-1]):
            raise ValueError(f"size must be (..., m, n, r) with r ≤ m and r ≤ n, but is {shape}.")
        *copies, m, n, rank = shape
        noise = (torch.randn(*copies, rows, rank, dtype=dtype, device=device) for rows in (m, n))
        return tuple(orthonormalize(factor).contiguous() for factor in noise)

    def _check_shape(self, shape: tuple[int, ...], name: str) -> tuple[bool, str | None]:
        return False, (
            "its points are pairs (L, R), for minimize(). In a model, make the two factors plain "
            "parameters, as in two Linear layers."
        )

    def check_form(self, x: Tensor, name: str) -> None:
        raise TypeError(f"{name} cannot be on {self!r}: {self._check_shape((), name)[1]}")


def _factors(pair: Any, name: str) -> list[Tensor]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"On FixedRank, {name} must be a pair (L, R) that stands for L @ R.mH.")
    left, right = (as_tensor(factor, name) for factor in pair)
    fits = min(left.ndim, right.ndim) >= 2 and left.shape[:-2] == right.shape[:-2]
    if not fits or left.shape[-1] != right.shape[-1]:
        raise ValueError(
            f"On FixedRank, {name} must be a pair of shapes (m, r) and (n, r), but has the shapes "
            f"{tuple(left.shape)} and {tuple(right.shape)}."
        )
    return [left, right]
