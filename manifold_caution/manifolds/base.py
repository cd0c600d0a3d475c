"""What the cautious step needs from a manifold, and geoopt's interface on top of that."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import geoopt
import torch
from geoopt.utils import size2shape
from torch import Tensor

from .linalg import all_finite, dot, largest, nonzero, working_dtype

PointMap = Callable[[Tensor, Tensor], Tensor]
"""A projection or a retraction: (point, vector) -> tensor."""


class Manifold(geoopt.Manifold):
    """A geoopt manifold that needs only `projx` and `proju`.

    To define a manifold, set `ndim` (the number of axes in one point; leading axes are a product
    of copies) and write those two methods. It then has the ambient metric, and retracts to the
    nearest point.
    """

    ndim = 1
    reversible = False
    ambient_metric = True
    """False if `flat` and `sharp` are not the identity."""
    kinked = False
    """True if some points have a tangent cone in place of a tangent space."""
    allows_complex = True
    tolerance = 1e-4
    """The `defect` above which a point in single or double precision is off the manifold."""
    defect_name = "relative distance"

    @property
    def name(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return f"{self.name}({self.extra_repr()})"

    @abstractmethod
    def projx(self, x: Tensor) -> Tensor:
        """Return the point of the manifold that is nearest to `x`."""

    @abstractmethod
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """Project `u` on the tangent space at `x`."""

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """Move from `x` along the tangent vector `u`, by the default retraction."""
        return self.projx(x + u)

    def retractions(self) -> dict[str, PointMap]:
        """Return the retractions by name, the default first."""
        return {"nearest": self.retr}

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        """Follow the geodesic from `x` with velocity `u` for unit time."""
        raise NotImplementedError(f"{self.name} has no exponential map. Use retr().")

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Carry the tangent vector `v` from `x` to `y`."""
        return self.proju(y, v)

    def covector(self, x: Tensor, g: Tensor) -> Tensor:
        """Apply the adjoint of `proju` to the Euclidean gradient `g`."""
        return self.proju(x, g)

    def flat(self, x: Tensor, v: Tensor) -> Tensor:
        """Return the covector whose dot product with any tangent u is the metric ⟨v, u⟩."""
        return v

    def sharp(self, x: Tensor, c: Tensor) -> Tensor:
        """Return the tangent vector of the covector `c`: the inverse of `flat`."""
        return c

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        """Return the Riemannian gradient for the Euclidean gradient `u`."""
        return self.sharp(x, self.covector(x, u))

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False
    ) -> Tensor:
        """Return the inner product of tangent vectors, one for each point."""
        x, u, v = torch.broadcast_tensors(x, u, u if v is None else v)
        return self._per_point(dot(self.flat(x, u), v, self.ndim), keepdim)

    def bend(self, x: Tensor, g: Tensor, v: Tensor) -> Tensor:
        """Return what curvature adds to the Euclidean Hessian product along the tangent `v`.

        The Riemannian Hessian, as a covector, is `covector(x, ∇²f·v + bend(x, ∇f, v))`. This
        default takes central differences of transported gradients, with ∇f held fixed.
        """
        size = largest(x, self.ndim)
        size = torch.where(size > 0, size, 1)
        speed = nonzero(largest(v, self.ndim))
        h = torch.finfo(x.dtype).eps ** (1 / 3) * size
        ahead, behind = (
            self.transp(y, x, self.egrad2rgrad(y, g))
            for y in (self.retr(x, v / speed * h), self.retr(x, v / speed * -h))
        )
        return self.flat(x, (ahead - behind) * (speed / (2 * h)))

    def at(self, x: Tensor, retraction: str | None, memory: dict[str, Tensor]) -> "TangentSpace":
        """Return the geometry at `x`. It may keep warm starts for the next point in `memory`."""
        return TangentSpace(self, x, retraction)

    def random(self, *size: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
        """Return random points, which are uniform on the manifolds of this package."""
        shape, dtype = size2shape(*size), dtype or torch.get_default_dtype()
        self._assert_check_shape(shape, "size")
        points = self._sample(shape, working_dtype(dtype), device)
        return geoopt.ManifoldTensor(points.to(dtype).contiguous(), manifold=self)

    def _sample(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        return self.projx(torch.randn(shape, dtype=dtype, device=device))

    def defect(self, x: Tensor) -> Tensor:
        """Return how far each point is from the manifold, relative to its size."""
        nearest = self.projx(x)
        return largest(nearest - x, self.ndim) / nonzero(largest(nearest, self.ndim))

    def allowance(self, dtype: torch.dtype) -> float:
        """Return the largest `defect` of a point that counts as on the manifold."""
        return max(self.tolerance, 4 * torch.finfo(dtype).eps)

    def check_form(self, x: Tensor, name: str) -> None:
        """Raise an error unless `x` has a shape and a dtype that points can have."""
        fits, reason = self._check_shape(x.shape, name)
        if not fits:
            raise ValueError(f"{name} has shape {tuple(x.shape)}, unfit for {self!r}: {reason}")
        if x.is_complex() and not self.allows_complex:
            raise TypeError(f"{name} is complex, and {self!r} is real. Pass a real tensor.")

    def check(self, x: Tensor, name: str, cure: str) -> None:
        """Raise an error that ends in `cure` unless `x` is on the manifold."""
        self.check_form(x, name)
        if x.is_meta or not x.numel():
            return
        if not all_finite(x):
            raise ValueError(f"{name} has NaN or infinite entries. Start from finite values.")
        defect = float(self.defect(x.detach().to(working_dtype(x.dtype))).max())
        if not defect <= self.allowance(x.dtype):
            raise ValueError(
                f"{name} is not on {self!r} ({self.defect_name} = {defect:.3g}). {cure}"
            )

    def _per_point(self, value: Tensor, keepdim: bool) -> Tensor:
        return value if keepdim else value.reshape(value.shape[: value.ndim - self.ndim])

    def _check_shape(self, shape: tuple[int, ...], name: str) -> tuple[bool, str | None]:
        if len(shape) < self.ndim:
            return False, f"one point has {self.ndim} axes. Reshape {name} to that many or more."
        if 0 in shape[len(shape) - self.ndim :]:
            return False, f"its points are empty. Give {name} at least one coordinate."
        return True, None

    def _check_point_on_manifold(
        self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> tuple[bool, str | None]:
        defect = float(self.defect(x.detach().to(working_dtype(x.dtype))).max())
        if defect <= atol + rtol:
            return True, None
        return False, f"{self.defect_name} = {defect:.3g}"

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> tuple[bool, str | None]:
        normal = largest(u - self.proju(x, u), self.ndim)
        if (normal <= atol + rtol * largest(u, self.ndim)).all():
            return True, None
        return False, f"the normal part of `u` reaches {float(normal.detach().max()):.3g}"


class TangentSpace:
    """A manifold seen from one point. Subclasses hold what is costly to find there."""

    def __init__(self, manifold: Manifold, x: Tensor, retraction: str | None) -> None:
        self.manifold, self.x, self.retraction = manifold, x, retraction

    @property
    def is_cone(self) -> bool:
        """Whether `project` is not linear here."""
        return False

    def ties(self) -> Tensor:
        """Return whether each point is at a kink, with the point's axes kept."""
        return torch.zeros_like(largest(self.x, self.manifold.ndim), dtype=torch.bool)

    def project(self, u: Tensor) -> Tensor:
        """Return u⊥ for an update, which a step subtracts."""
        return self.manifold.proju(self.x, u)

    def covector(self, g: Tensor) -> Tensor:
        """Return g⊥ for a Euclidean gradient."""
        return self.manifold.covector(self.x, g)

    def retract(self, v: Tensor) -> Tensor:
        if self.retraction is None:
            return self.manifold.retr(self.x, v)
        return self.manifold.retractions()[self.retraction](self.x, v)

    def descending(self, direction: Tensor, g: Tensor) -> Tensor:
        """Mend what climbs in a masked direction, which only a cone allows."""
        return direction
