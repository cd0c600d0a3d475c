"""Gauss and Newton's model of the cost at one point, and its damped steps."""

from typing import Any

import numpy as np
import scipy.sparse.linalg
import torch
from torch import Tensor

from ...problems.point import on_host
from ...problems.squares.basis import Unknowns
from ...problems.squares.objective import (
    DENSE_SHARE,
    FEW_UNKNOWNS,
    MOST_DENSE,
    WIDEST_STORED,
    Linearization,
)
from ...problems.squares.products import column_norms, scaled_columns, signed_uniform
from ...problems.squares.sparsity import without_rows
from ...problems.tangents import pooled
from .factors import (
    DenseFactor,
    DiagonalFactor,
    SeparatedFactor,
    SparseFactor,
    SparseSolver,
    factor_fits,
    upper_normal_matrix,
)

Array = np.ndarray

NORM_SAMPLES = 8
"""Random products that estimate the norms of columns that are not stored, to about a quarter."""
INNER_SHARE, MOST_INNER = 1e-3, 500
"""Conjugate gradients end once the residual has fallen by this factor, or after this many steps."""
NULL_WEIGHT = 1e-3
"""The preconditioner's weight on the null space of A. Elsewhere it errs by this share."""
LEAST_DAMPING = 4
"""Normal equations are damped by this many times the Jacobian's error, or that error would send a
step along a free gauge. A chain of 10⁵ poses has true eigenvalues that are hardly larger."""
UNDAMPED_STEPS = 100
"""The steps of conjugate gradients that look for progress along what that damping hides."""
GROWTH = 1.1
"""A pattern that has grown by this factor has its factor's size counted again."""


class Workspace:
    """What the models of one run share."""

    def __init__(self, unknowns: Unknowns) -> None:
        self.unknowns, self.pools = unknowns, unknowns.pools
        self.damped: Array = np.ones(unknowns.count)
        """1 for each unknown that the damping acts on, and 0 for any other."""
        self._solver, self._fits, self._entries_counted = SparseSolver(), False, 0

    def factor(self, a: Any, r: Array, error: float, eps: float) -> Any:
        if isinstance(a, np.ndarray):
            error = max(error, eps * np.sqrt(max(a.shape)))  # QR's own rounding
            if self.damped.all():
                return DenseFactor(a, r, error)
            return SeparatedFactor(a, r, error, self.damped > 0)
        if a.nnz > GROWTH * self._entries_counted:
            self._fits, self._entries_counted = factor_fits(a, self.unknowns.group_of), a.nnz
        if not (self._fits and a.nnz):
            return DiagonalFactor()
        return SparseFactor(
            upper_normal_matrix(a), self._solver, self.damped, LEAST_DAMPING * error
        )


class Model:
    """½‖A·y + r‖², with the loss's weights in A and r, and unknowns y that scale A's columns.

    Attributes:
        norms: The norm of each column of the weighted Jacobian.
        greatest_norms: The greatest that each has been (Moré, 1978). With those for scales, a
            variable that is losing its effect is still damped, and does not run away.
        scales: The factors from the basis's unknowns to y.
        gradient: The cost's gradient in y.
    """

    def __init__(self, here: Linearization, workspace: Workspace, greatest_norms: Any) -> None:
        self.here, self.workspace, self._roots = here, workspace, np.sqrt(here.weights)
        matrix = here.matrix
        count = matrix.shape[1]
        small = count <= FEW_UNKNOWNS and count * matrix.shape[0] <= MOST_DENSE
        if not isinstance(matrix, np.ndarray) and (
            small or matrix.nnz > DENSE_SHARE * count * matrix.shape[0]
        ):
            matrix = matrix.toarray()
        squares = column_norms(matrix, here.weights) ** 2
        if here.omitted.any():
            rng, seen = np.random.default_rng(0), self._roots * here.omitted
            samples = (rng.choice((-1, 1), len(seen)) * seen for _ in range(NORM_SAMPLES))
            squares += sum(here.products.adjoint(u) ** 2 for u in samples) / NORM_SAMPLES
        # The unknowns of a point share one norm, since its basis is arbitrary.
        self.norms = pooled(*map(torch.from_numpy, (squares, workspace.pools))).sqrt().numpy()
        self.greatest_norms = np.maximum(greatest_norms, self.norms)
        self.scales = np.where(self.greatest_norms > 0, self.greatest_norms, 1.0)

        # An entry that a bound holds has no column. Any other constraint needs the projection.
        self._free, self._projects = np.ones(count, bool), workspace.unknowns.projects
        if self._projects:
            z = signed_uniform(count)
            image = here.basis.on_face(z, here.egrad)
            self._free, self._projects = image != 0, ((image != 0) & (image != z)).any()
        self._a = scaled_columns(matrix, self._free / self.scales)
        if isinstance(matrix, np.ndarray):
            self._a *= self._roots[:, None]
            stored = self._a * ~here.omitted[:, None] if here.omitted.any() else self._a
            too_wide = here.omitted
        else:
            self._a.data *= np.repeat(self._roots, widths := np.diff(matrix.indptr))
            too_wide = here.omitted | (widths > WIDEST_STORED)
            stored = without_rows(self._a, too_wide)
        self._factor = workspace.factor(
            stored, self._roots * here.residuals, here.error, here.basis.point.variables.eps
        )
        self._is_exact = self._factor.is_exact and not (self._projects or too_wide.any())
        # Directions that only the missing rows determine must not swamp the preconditioner.
        self.shift = here.error**0.5 if too_wide.any() or self._projects else 0.0
        self._is_dense = isinstance(self._factor, DenseFactor | SeparatedFactor)
        self.least_damping = 0.0 if self._is_dense else LEAST_DAMPING * here.error
        self.gradient = self._restrict(on_host(here.egrad) @ here.basis.vectors / self.scales)

    def _project(self, y: Array) -> Array:
        if not self._projects:
            return y * self._free
        return self.here.basis.on_face(y / self.scales, self.here.egrad) * self.scales

    def _restrict(self, b: Array) -> Array:
        """Apply the adjoint of `_project`."""
        if not self._projects:
            return b * self._free
        return self.here.basis.on_face(b * self.scales, self.here.egrad, adjoint=True) / self.scales

    def _times(self, y: Array) -> Array:
        if self.here.omitted.any():
            return self._roots * self.here.products.product(y / self.scales)
        return self._a @ y

    def _adjoint(self, u: Array) -> Array:
        if self.here.omitted.any():
            return self.here.products.adjoint(self._roots * u) / self.scales
        return u @ self._a

    def decrease(self, y: Array) -> float:
        """Return the decrease in cost that the model predicts."""
        return -(self.gradient @ y) - np.square(self._times(y)).sum() / 2

    def step(self, damping: float) -> Array:
        if self._is_exact and self._is_dense:
            return self._factor.step(damping) * self._free
        return self.solve(-self.gradient, damping)

    def solve(self, b: Array, damping: float) -> Array:
        """Apply (AᵀA + λI)⁻¹ on the tangent space, by conjugate gradients if need be."""
        if self._is_exact:
            return self._factor.solve(b * self._free, damping)
        return self._iterate(b, damping, damping, INNER_SHARE, MOST_INNER)

    def undamped_step(self) -> Array | None:
        """Return a step with no damping at all, or None if `step` can be one."""
        if self._is_exact and self._is_dense:
            return None
        return self._iterate(
            -self.gradient, 0.0, self.least_damping, self.here.error, UNDAMPED_STEPS
        )

    def _iterate(
        self, b: Array, damping: float, factored: float, share: float, steps: int
    ) -> Array:
        normal, inverse = (
            scipy.sparse.linalg.LinearOperator((len(b), len(b)), apply, dtype=np.float64)
            for apply in (
                lambda y: self._restrict(
                    self._adjoint(self._times(y)) + damping * y * self.workspace.damped
                ),
                lambda c: self._project(self._factor.solve(c, factored + self.shift)),
            )
        )
        return scipy.sparse.linalg.cg(
            normal, self._restrict(b), rtol=share, maxiter=steps, M=inverse
        )[0]

    def precondition(self, egrad: Tensor, shifted: bool) -> Tensor:
        """Map a Euclidean gradient to an ambient vector, as the inverse Hessian roughly would.

        A `shifted` Hessian has a small multiple of the identity added, and so no null space.
        """
        basis, damping = self.here.basis, self.least_damping + self.shift
        b = on_host(egrad) @ basis.vectors / self.scales
        y = self._factor.solve(b, damping)
        if self._is_exact and damping and not shifted:
            # The damped inverse magnifies a free gauge by 1 / λ, and Newton's steps would wander
            # along it. A second pass removes A's null space, where a multiple of b is used.
            y = self._factor.solve(self._adjoint(self._times(y)), damping) + NULL_WEIGHT * b
        return basis.tensor(basis.vectors @ (y / self.scales))
