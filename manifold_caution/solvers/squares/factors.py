"""Three ways to apply (AᵀA + λI)⁻¹, for a Jacobian A whose columns have norms of about 1."""

from importlib import import_module
from typing import Any

import numpy as np
import qdldl
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
import torch

from ...manifolds.linalg import svd

Array = np.ndarray

MOST_ENTRIES = 2**27
"""The most entries in a sparse factor, or in the normal equations: 2 GB with their indices."""
MOST_WORK = 5000
"""A factor is also too large if it takes as many operations as this many products with AᵀA."""


class DenseFactor:
    """QR, and then the singular values of R, which serve every λ and show the rank.

    Nothing is squared, so a step is good up to a condition number of 1 / ε.
    """

    is_exact = True

    def __init__(self, a: Array, r: Array, error: float, greatest: Any = None) -> None:
        """Below the share `error` of the `greatest`, a singular value counts as zero."""
        projected, triangle = scipy.linalg.qr_multiply(a, r)
        u, values, axes = (part.numpy() for part in svd(torch.from_numpy(triangle)))
        rank = (values > error * (greatest or values[0])).sum()
        self._values, self._axes = values[:rank], axes[:rank]
        self._projected = projected @ u[:, :rank]

    def step(self, damping: float) -> Array:
        return (-self._projected * self._values / (self._values**2 + damping)) @ self._axes

    def solve(self, b: Array, damping: float) -> Array:
        """Along the null space, act as along an ordinary column, so as not to magnify noise."""
        along = self._axes @ b
        y = (along / (self._values**2 + damping)) @ self._axes
        return y if len(along) == len(b) else y + (b - along @ self._axes) / (1 + damping)


class SeparatedFactor:
    """The same where only some columns are damped. The others are eliminated first."""

    is_exact = True

    def __init__(self, a: Array, r: Array, error: float, is_damped: Array) -> None:
        self._is_damped, (linear, rest) = is_damped, (a[:, ~is_damped], a[:, is_damped])
        self._inverse = np.linalg.pinv(linear, error)
        self._coupling, self._offset = self._inverse @ rest, self._inverse @ r
        reduced = rest - linear @ self._coupling, r - linear @ self._offset
        self._reduced = DenseFactor(*reduced, error, greatest=np.linalg.norm(rest))

    def _joined(self, damped: Array, linear: Array) -> Array:
        y = np.empty(len(self._is_damped))
        y[self._is_damped], y[~self._is_damped] = damped, linear - self._coupling @ damped
        return y

    def step(self, damping: float) -> Array:
        return self._joined(self._reduced.step(damping), -self._offset)

    def solve(self, b: Array, damping: float) -> Array:
        linear = b[~self._is_damped]
        damped = self._reduced.solve(b[self._is_damped] - linear @ self._coupling, damping)
        return self._joined(damped, self._inverse @ (linear @ self._inverse))


class SparseSolver:
    """QDLDL's factorization of one matrix at a time, which is ordered once for each pattern."""

    def __init__(self) -> None:
        self._upper: Any = None
        self._solver: Any = None
        self._damping: Any = np.nan

    def solve(self, upper: Any, damping: Any, b: Array) -> Array:
        """`upper` is a triangle in sorted compressed columns, with the whole diagonal stored."""
        if upper is not self._upper or np.any(damping != self._damping):
            self._factorize(upper, damping)
            self._upper, self._damping = upper, damping
        return self._solver.solve(b)

    def _factorize(self, upper: Any, damping: Any) -> None:
        damped = upper.copy()
        damped.data[upper.indptr[1:] - 1] += damping
        if self._upper is not None and all(
            np.array_equal(getattr(upper, name), getattr(self._upper, name))
            for name in ("indptr", "indices")
        ):
            self._solver.update(damped, upper=True)
            if self._solves(damped):
                return
        try:
            self._solver = qdldl.Solver(damped, upper=True)
        except RuntimeError:  # rounding has cancelled the damping in a pivot
            if not np.min(damping) < 1:
                raise
            self._factorize(upper, 10 * damping)

    def _solves(self, upper: Any) -> bool:
        """Test the factor on one vector. QDLDL's `update` stops at a zero pivot in silence."""
        b = np.cos(np.arange(upper.shape[0]))
        y = self._solver.solve(b)
        residual = upper @ y + upper.T @ y - upper.diagonal() * y - b
        return bool(abs(residual).max() <= 1e-8 * abs(upper.data).max() * abs(y).max())


class SparseFactor:
    """The normal equations, for a sparse solver."""

    is_exact = True

    def __init__(self, upper: Any, solver: SparseSolver, damped: Array, least: float) -> None:
        self._upper, self._solver, self._damped, self._least = upper, solver, damped, least

    def solve(self, b: Array, damping: float) -> Array:
        return self._solver.solve(self._upper, np.maximum(damping * self._damped, self._least), b)


class DiagonalFactor:
    """Jacobi's preconditioner, for where no factor fits."""

    is_exact = False

    def solve(self, b: Array, damping: float) -> Array:
        return b / (1 + damping)


def upper_normal_matrix(a: Any) -> Any:
    """Return the upper triangle of AᵀA in the pattern that `a` allows, whatever its values."""
    columns, count = a.tocsc(), a.shape[1]
    arrays = a.indptr, a.indices, a.data, columns.indptr, columns.indices, columns.data
    upper = scipy.sparse.csc_array(_kernels().upper_gram(*arrays), shape=(count, count))
    upper.sort_indices()
    return upper


def factor_fits(a: Any, group_of: Array) -> bool:
    """Whether the factor of AᵀA is worth making. It is counted on the graph of the groups."""
    count, widths = a.shape[1], np.diff(a.indptr).astype(float)
    if count**3 / 3 <= MOST_WORK * a.nnz:
        return count * count <= MOST_ENTRIES
    reach = scipy.sparse.csr_array((np.ones(a.nnz), group_of[a.indices], a.indptr.copy()))
    reach.sum_duplicates()
    groups = reach.shape[1]
    size = count / groups
    if min(widths @ widths, count * count) > MOST_ENTRIES * size**2:
        return False
    graph = reach.T @ reach
    # SciPy offers the minimum degree ordering only inside SuperLU, here told to drop all entries.
    dominant = (graph + scipy.sparse.diags_array(graph.sum(0) + 1)).tocsc()
    settings = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
    order = scipy.sparse.linalg.spilu(dominant, 1.0, 1, diag_pivot_thresh=0, **settings).perm_c
    graph = graph[np.argsort(order)][:, np.argsort(order)]
    limits = MOST_ENTRIES / size**2, MOST_WORK * max(graph.nnz * size**2, a.nnz) / size**3
    return _kernels().fill_is_within(graph.indptr.astype(int), graph.indices.astype(int), *limits)


def _kernels() -> Any:
    return import_module("...problems.squares.graphs", __package__)  # Numba is slow to load
