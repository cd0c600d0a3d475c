"""The factor C of a positive definite B = CᴴC, dense or sparse."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import torch
from torch import Tensor

from .._arguments import as_tensor


class Factor(Protocol):
    def times(self, u: Tensor, adjoint: bool = False) -> Tensor:
        """Return C·u, or Cᴴ·u."""

    def solve(self, u: Tensor, adjoint: bool = False) -> Tensor:
        """Return C⁻¹·u, or C⁻ᴴ·u."""


def as_hermitian(b: Any) -> Any:
    """Return `b` as a dense tensor or a SciPy sparse array, if it is Hermitian."""
    if isinstance(b, Tensor) and b.layout != torch.strided:
        entries = b.detach().cpu().to_sparse_coo().coalesce()
        indices = tuple(entries.indices().numpy())
        b = scipy.sparse.coo_array((entries.values().numpy(), indices), shape=tuple(b.shape))
    if scipy.sparse.issparse(b):
        eps = float(np.finfo(b.dtype if b.dtype.kind in "fc" else float).eps)
        b = scipy.sparse.csc_array(b, dtype=np.promote_types(b.dtype, np.float64), copy=True)
    else:
        b = as_tensor(b, "b").detach()
        eps = torch.finfo(b.dtype).eps
        b = b.to("cpu").to(torch.promote_types(b.dtype, torch.float64), copy=True)
    if b.ndim < 2 or b.shape[-1] != b.shape[-2] or not b.shape[-1]:
        raise ValueError(f"b must be a square matrix, but has shape {tuple(b.shape)}.")
    mirrored = b.mH if isinstance(b, Tensor) else b.conj().T
    if not np.isfinite(size := float(abs(b).max())):
        raise ValueError("b has NaN or infinite entries.")
    if abs(b - mirrored).max() > eps**0.5 * size:
        raise ValueError("b must be symmetric, or Hermitian if complex. Pass (b + b.T) / 2.")
    return (b + mirrored) / 2


def factorize(b: Any) -> Factor:
    """Return the Cholesky factor of a matrix from `as_hermitian`."""
    return DenseFactor(b) if isinstance(b, Tensor) else SparseFactor(b)


def _not_positive_definite() -> ValueError:
    return ValueError("b must be positive definite, but its Cholesky factorization failed.")


class DenseFactor:
    def __init__(self, b: Tensor) -> None:
        self._upper, failed = torch.linalg.cholesky_ex(b, upper=True)
        if failed.any():
            raise _not_positive_definite()
        self._cast = self._upper

    def _like(self, u: Tensor, adjoint: bool) -> Tensor:
        if (self._cast.dtype, self._cast.device) != (u.dtype, u.device):
            with torch.inference_mode(False):
                self._cast = self._upper.to(u.dtype).to(u.device)
        return self._cast.mH if adjoint else self._cast

    def times(self, u: Tensor, adjoint: bool = False) -> Tensor:
        return self._like(u, adjoint) @ u

    def solve(self, u: Tensor, adjoint: bool = False) -> Tensor:
        return torch.linalg.solve_triangular(self._like(u, adjoint), u, upper=not adjoint)


class SparseFactor:
    """SuperLU without pivoting gives PBPᵀ = LDLᴴ, and so C = D^½·Lᴴ·P. It runs on the CPU."""

    def __init__(self, b: Any) -> None:
        without_pivoting = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
        try:
            lu = scipy.sparse.linalg.splu(b.tocsc(), "MMD_AT_PLUS_A", **without_pivoting)
        except RuntimeError:  # exactly singular
            raise _not_positive_definite() from None
        pivots = lu.U.diagonal().real
        if (pivots <= 0).any() or (lu.perm_r != lu.perm_c).any():
            raise _not_positive_definite()
        upper = scipy.sparse.diags_array(pivots**-0.5) @ lu.U
        # Rows are put back in the user's order too, so that a diagonal B has a diagonal factor.
        self._position, self._order = lu.perm_c, np.argsort(lu.perm_c)
        self._matrix = scipy.sparse.csr_array(upper)[self._position][:, self._position]
        self._adjoint = self._matrix.conj().T.tocsr()
        self._triangle = scipy.sparse.linalg.splu(upper.tocsc(), "NATURAL", diag_pivot_thresh=0)

    def _times(self, u: np.ndarray, adjoint: bool) -> np.ndarray:
        return (self._adjoint if adjoint else self._matrix) @ u

    def _solve(self, u: np.ndarray, adjoint: bool) -> np.ndarray:
        if u.dtype.kind == "c" and self._matrix.dtype.kind != "c":
            return self._solve(u.real, adjoint) + 1j * self._solve(u.imag, adjoint)
        ordered = u[self._order].astype(self._matrix.dtype)
        return self._triangle.solve(ordered, "H" if adjoint else "N")[self._position]

    def times(self, u: Tensor, adjoint: bool = False) -> Tensor:
        return _ColumnMap.apply(u, self._times, adjoint)

    def solve(self, u: Tensor, adjoint: bool = False) -> Tensor:
        return _ColumnMap.apply(u, self._solve, adjoint)


class _ColumnMap(torch.autograd.Function):
    """A linear map in NumPy, applied to every column of a batch of matrices."""

    @staticmethod
    def forward(u: Tensor, linear: Callable, adjoint: bool) -> Tensor:
        columns = u.movedim(-2, 0)
        image = linear(columns.reshape(len(columns), -1).numpy(force=True), adjoint)
        return torch.from_numpy(image).to(u).reshape(columns.shape).movedim(0, -2).contiguous()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _, ctx.linear, ctx.adjoint = inputs

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        return _ColumnMap.apply(g, ctx.linear, not ctx.adjoint), None, None

    @staticmethod
    def jvp(ctx: Any, e: Tensor, *_: None) -> Tensor:
        return _ColumnMap.apply(e, ctx.linear, ctx.adjoint)
