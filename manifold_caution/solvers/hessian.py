"""The Riemannian Hessian as a SciPy operator."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse.linalg
import torch
from torch import Tensor

from .._settings import geometry_settings, step_settings
from ..problems.objective import Objective
from ..problems.point import Point
from ..problems.variables import Variables


class Hessian(scipy.sparse.linalg.LinearOperator):
    """A symmetric operator on the coordinates of the tangent space at one point."""

    def __init__(self, objective: Objective, x: Tensor) -> None:
        self._objective, self._point = objective, Point(objective.variables, x)
        self._egrad = objective.gradient(x)
        if not self._egrad.isfinite().all():
            raise ValueError("The gradient is not finite at x. Take the Hessian at another point.")
        self._exact = objective.hessian(x)
        super().__init__(np.float64, (len(x), len(x)))

    def _tangent(self, c: Any) -> Tensor:
        flat = torch.from_numpy(np.ravel(c).astype(np.float64)).to(self._point.x)
        return self._point.face(flat, self._egrad)

    @geometry_settings()
    def vector(self, c: Any) -> Any:
        """Return the tangent vector with the coordinates `c`, in the form of `x`."""
        return self._objective.variables.to_user(self._point.vector(self._tangent(c)))

    @geometry_settings()
    def _matvec(self, c: np.ndarray) -> np.ndarray:
        point, v = self._point, self._tangent(c)
        product = None if self._exact is None else self._exact(point.vector(v))
        if product is None or not product.isfinite().all():
            size = max(np.linalg.norm(point.sizes()), 1.0)
            h = float(self._objective.eps ** (1 / 3) * size / (point.length(v) or 1.0))
            ends = [point.projected_step(t * v) for t in (h, -h)]
            product = (self._objective.gradient(ends[0]) - self._objective.gradient(ends[1])) / (
                2 * h
            )
        image = point.sharp(point.hessian(self._egrad, product, v))
        return image.numpy(force=True).astype(np.float64)

    def _adjoint(self) -> "Hessian":
        return self


def hessian(
    fun: Callable[..., Any],
    x: Any,
    manifold: Any,
    *,
    args: Any = (),
    jac: Any = None,
    hessp: Callable[..., Any] | None = None,
    riemannian: bool = False,
) -> Hessian:
    """Return the Riemannian Hessian at `x` as a SciPy `LinearOperator`, for its spectrum.

    It acts on flat real coordinates, one for each real entry of `x`, that are orthonormal in the
    manifold's metric. It is zero off the tangent space, so beside the Hessian's eigenvalues it has
    a zero for each normal direction, and for each bound that the gradient presses. Its method
    `vector(c)` turns coordinates, such as an eigenvector's, into a tangent vector in the form of
    `x`. The arguments are as for `minimize`.
    """
    with step_settings(), np.errstate(all="ignore"):
        variables = Variables(x, manifold, batch=False, name="x")
        variables.keeps_oblique = False  # which would change the eigenvalues
        return Hessian(Objective(fun, variables, args, jac, hessp, riemannian), variables.start())
