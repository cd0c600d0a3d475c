"""Bases that are orthonormal in the inner product of a positive definite matrix."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .base import Manifold, PointMap
from .factorization import Factor, as_hermitian, factorize
from .householder import HouseholderFrame
from .linalg import is_wide, widened
from .metric import MetricSpace
from .space import TangentSpace
from .stiefel import Stiefel

_STIEFEL = Stiefel()


def _on_basis(linear: Callable[..., Tensor], u: Tensor, adjoint: bool = False) -> Tensor:
    """Apply a map of columns to a tall matrix, or to the adjoint of a wide one."""
    return linear(u.mH, adjoint).mH.resolve_conj() if is_wide(u) else linear(u, adjoint)


class GeneralizedStiefelSpace(MetricSpace):
    """With B = CᴴC, the coordinates of U are CU, which is tangent to Stiefel at CX."""

    has_householder_frame = True

    @cached_property
    def _image(self) -> TangentSpace:
        return _STIEFEL.at(self.coordinates(self.x), self.retraction)

    def coordinates(self, u: Tensor) -> Tensor:
        return _on_basis(self.manifold.factor.times, u)

    def vector(self, c: Tensor) -> Tensor:
        return _on_basis(self.manifold.factor.solve, c)

    def pullback(self, egrad: Tensor) -> Tensor:
        return _on_basis(self.manifold.factor.solve, egrad, adjoint=True)

    def project(self, u: Tensor) -> Tensor:
        return self._image.project(u)

    def restrict(self, c: Tensor) -> Tensor:
        return self._image.project(c)

    @cached_property
    def householder_frame(self) -> HouseholderFrame:
        return self._image.householder_frame

    @property
    def _is_overridden(self) -> bool:
        """Whether the retraction is a subclass's own."""
        return self.retraction is None and type(self.manifold).retr is not GeneralizedStiefel.retr

    def retract(self, v: Tensor) -> Tensor:
        return super().retract(v) if self._is_overridden else self.retract_image(v)

    def retract_image(self, v: Tensor) -> Tensor:
        """Retract as Stiefel does at CX."""
        return self.vector(self._image.retract(v))

    def velocity(self, v: Tensor, there: TangentSpace) -> Tensor:
        return v

    def hessian_correction(self, egrad: Tensor, v: Tensor) -> Tensor:
        return self._image.hessian_correction(self.pullback(egrad), v)

    @property
    def magnitudes(self) -> Tensor:
        return self._image.x


class GeneralizedStiefel(Manifold):
    """Tall matrices with XᴴBX = I, or wide ones with XBXᴴ = I, under the metric tr(UᴴBV).

    Real or complex. The retractions are Stiefel's.

    Args:
        b: A positive definite matrix: dense or sparse, from torch, NumPy or SciPy. It is copied
            and factored once. A dense one may have leading axes, with a matrix for each copy. A
            sparse one keeps a sparse factor, which is applied on the CPU.
    """

    ndim = 2
    tolerance = 1e-3  # rounding X to single precision moves XᴴBX by up to ε·√cond(B)
    defect_name = "max |XᵀBX − I|"

    _space = GeneralizedStiefelSpace

    def __init__(self, b: Any) -> None:
        super().__init__()
        self.b = as_hermitian(b)
        self.factor: Factor = factorize(self.b)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "factor"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.factor = factorize(self.b)  # SuperLU's cannot be pickled

    def extra_repr(self) -> str:
        return f"b of shape {tuple(self.b.shape)}"

    @widened
    def projx(self, x: Tensor) -> Tensor:
        """Return the point that is nearest to `x` in the norm of B."""
        return _on_basis(self.factor.solve, _STIEFEL.projx(_on_basis(self.factor.times, x)))

    @widened
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        space = GeneralizedStiefelSpace(self, x)  # a subclass's space may call this method
        return space.vector(space.project(space.coordinates(u)))

    @widened
    def _retract(self, x: Tensor, u: Tensor, *, name: str | None = None) -> Tensor:
        space = GeneralizedStiefelSpace(self, x, name)
        return space.retract_image(space.coordinates(u))

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self._retract(x, u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self._retract(x, u, name="exp")

    def retractions(self) -> dict[str, PointMap]:
        return {name: partial(self._retract, name=name) for name in _STIEFEL.retractions()}

    def _sample(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        points = _STIEFEL._sample(shape, dtype, device)
        self.check_form(points, "A random point")
        return _on_basis(self.factor.solve, points)

    def defect(self, x: Tensor) -> Tensor:
        return _STIEFEL.defect(_on_basis(self.factor.times, x))

    def check_form(self, x: Tensor, name: str) -> None:
        super().check_form(x, name)
        if "complex" in str(self.b.dtype) and not x.is_complex():
            raise TypeError(f"b is complex, but {name} is real. Make it complex too.")

    def check_start(self, x: Tensor, name: str, retraction: str | None = None) -> None:
        self._refuse_zero(x, name)

    def _check_shape(self, shape: tuple[int, ...], name: str) -> tuple[bool, str | None]:
        *copies, order, _ = self.b.shape
        if len(shape) >= 2 and max(shape[-2:]) != order:
            return False, f"the longer of the last two axes of {name} must be b's order, {order}."
        if copies and list(shape[-2 - len(copies) : -2]) != copies:
            return False, f"{name} must have b's leading axes, {tuple(copies)}."
        return super()._check_shape(shape, name)
