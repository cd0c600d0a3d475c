"""Positive definite matrices, with the affine-invariant metric."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .base import Manifold, PointMap, takes_no_size
from .linalg import eigh, eye_like, largest, length, sym, widened
from .matrix_functions import exponential, hermitian_function, logarithm, polar
from .metric import GeodesicSpace


def _cholesky(x: Tensor) -> Tensor:
    """Return the lower factor, or NaN for a matrix that is not positive definite."""
    factor, failed = torch.linalg.cholesky_ex(sym(x))
    return torch.where(failed[..., None, None] > 0, torch.nan, factor)


def _is_positive(x: Tensor) -> Tensor:
    return torch.linalg.cholesky_ex(sym(x.detach())).info[..., None, None] == 0


def _whitened(factor: Tensor, u: Tensor) -> Tensor:
    """Return the Hermitian part of L⁻¹·u·L⁻ᴴ."""
    half = torch.linalg.solve_triangular(factor, u, upper=False)
    return sym(torch.linalg.solve_triangular(factor, half.mH, upper=False))


def _gram(m: Tensor) -> Tensor:
    """Return MMᴴ, which stays positive definite even if it is singular to working precision."""
    y = sym(m @ m.mH)
    # Rounding moves entry (i, j) by about ε·√(yᵢᵢyⱼⱼ), which 2n·ε times the diagonal outweighs.
    jitter = 2 * y.shape[-1] * torch.finfo(y.dtype).eps * y * eye_like(y)
    return torch.where(_is_positive(y - jitter), y, y + 2 * jitter)


def _shortening(values: Tensor) -> Tensor:
    """Return the factor, at most 1, for a step whose coordinates have these eigenvalues."""
    # Past this, one step would leave the smallest eigenvalue to rounding error, and then overflow.
    limit = -0.5 * math.log(torch.finfo(values.dtype).eps)
    return limit / largest(values, 1).clamp_min(limit)


def _congruence(root: Tensor, c: Tensor) -> Tensor:
    """Return exp(A)·X·exp(A), for the Hermitian A with AX + XA = X^½·c·X^½, given X^½.

    Where a small eigenvector turns, a geodesic inflates its eigenvalue, and this curve does not.
    """
    roots, vectors = eigh(sym(root))
    roots = roots.clamp_min(torch.finfo(roots.dtype).eps * largest(roots, 1))
    ratios = roots.unsqueeze(-1) / roots.unsqueeze(-2)
    values, axes = eigh(sym(vectors.mH @ c @ vectors) / (ratios + ratios.mT))
    axes = vectors @ axes
    return _gram(axes * (values * _shortening(2 * values)).exp().unsqueeze(-2) @ axes.mH @ root)


class PositiveDefiniteSpace(GeodesicSpace):
    """The coordinates of U are X^(−½)·U·X^(−½), in which X is the identity."""

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor]:
        """X^½ = LW, for the Cholesky factor L and a unitary W.

        Unlike an eigendecomposition, this loses nothing when X's rows differ widely in scale.
        """
        lower = _cholesky(self.x)
        return lower, polar(lower.mH)

    @cached_property
    def _root(self) -> Tensor:
        return torch.matmul(*self._factors)

    def coordinates(self, u: Tensor) -> Tensor:
        lower, unitary = self._factors
        return sym(unitary.mH @ _whitened(lower, u) @ unitary)

    def vector(self, c: Tensor) -> Tensor:
        return sym(self._root @ c @ self._root.mH)

    def pullback(self, egrad: Tensor) -> Tensor:
        return sym(self._root.mH @ egrad @ self._root)

    def project(self, u: Tensor) -> Tensor:
        return sym(u)

    @property
    def follows_geodesics(self) -> bool:
        return super().follows_geodesics and type(self.manifold).retr is PositiveDefinite.retr

    def retract(self, v: Tensor) -> Tensor:
        if self.retraction == "congruence":
            return _congruence(self._root, v)
        if not self.follows_geodesics:
            return super().retract(v)
        values, vectors = eigh(sym(v))
        values = values * _shortening(values)
        return _gram(self._root @ vectors * (values / 2).exp().unsqueeze(-2))

    def difference(self, y: Tensor) -> Tensor:
        return logarithm(self.coordinates(y))

    def hessian_correction(self, egrad: Tensor, v: Tensor) -> Tensor:
        return v @ self.pullback(egrad)


class PositiveDefinite(Manifold):
    """Symmetric or Hermitian positive definite matrices, with the affine-invariant metric.

    That metric is ⟨U, V⟩ = tr(X⁻¹UX⁻¹V). It measures relative change, so a run is the same at any
    scale, and singular matrices are infinitely far away. Optimizers retract by "exp", and solvers
    by "congruence", which also suits costs that are written in the matrix's entries.
    """

    is_described_by_repr = True
    ndim = 2
    defect_name = "relative asymmetry, or inf for an eigenvalue ≤ 0"

    solver_retraction = "congruence"

    _space = PositiveDefiniteSpace

    @takes_no_size
    def __init__(self) -> None:
        super().__init__()

    @widened
    def projx(self, x: Tensor) -> Tensor:
        """Return the Hermitian part of `x`, with its eigenvalues made positive if they are not.

        The set is open, so a matrix outside it has no nearest point. Its eigenvalues get their
        magnitudes, and at least √ε times the largest.
        """

        def positive(values: Tensor) -> tuple[Tensor, Tensor]:
            floor = torch.finfo(values.dtype).eps ** 0.5 * largest(values, 1)
            return torch.maximum(values.abs(), floor), values.sign() * (values.abs() > floor)

        return torch.where(
            _is_positive(x),
            sym(x),
            hermitian_function(x, positive, lambda values: largest(values, 1)),
        )

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return sym(u)

    @widened
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        lower = _cholesky(x)
        return _gram(lower @ exponential(_whitened(lower, u) / 2))

    @widened
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """Follow the geodesic, but no further than the precision can hold."""
        lower = _cholesky(x)
        step = _whitened(lower, u)
        too_long = _shortening(eigh(step.detach())[0]).unsqueeze(-1) < 1
        # Eigenvalues have no second derivative at a tie, so autograd sees only those that matter.
        values = eigh(torch.where(too_long, step, step.detach()))[0]
        return _gram(lower @ exponential(step * _shortening(values).unsqueeze(-1) / 2))

    def retractions(self) -> dict[str, PointMap]:
        return {"exp": self.retr, "congruence": self._retr_by_congruence}

    @widened
    def _retr_by_congruence(self, x: Tensor, u: Tensor) -> Tensor:
        space = self.at(x, "congruence")
        return space.retract(space.coordinates(u))

    @widened
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        lower = _cholesky(x)
        return sym(lower @ logarithm(_whitened(lower, y)) @ lower.mH)

    @widened
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self._per_point(length(logarithm(_whitened(_cholesky(x), y)), 2), keepdim)

    def _sample(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        # Whatever the order, the eigenvalues lie between about 1/4 and 4.
        noise = sym(torch.randn(shape, dtype=dtype, device=device)) / shape[-1] ** 0.5
        return exponential(noise)

    def rounded(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Round `x`, after adding to its diagonal if it would otherwise come out indefinite."""
        result, info = x.to(dtype), torch.finfo(dtype)
        if dtype == x.dtype or x.is_meta:
            return result
        # Rounding moves entry (i, j) by up to ε/2·√(xᵢᵢxⱼⱼ), or by half the least subnormal number.
        # So n times this jitter is always enough, and far less usually is.
        jitter = info.eps * (x + info.tiny) * eye_like(x)
        for doubling in range(x.shape[-1].bit_length() + 1):
            positive = _is_positive(result.to(x.dtype))
            if positive.all():
                break
            result = torch.where(positive, result, (x + 2**doubling * jitter).to(dtype))
        return result

    def defect(self, x: Tensor) -> Tensor:
        return torch.where(_is_positive(x), largest(x - x.mH, 2) / largest(x, 2), torch.inf)

    def check_start(self, x: Tensor, name: str, retraction: str | None = None) -> None:
        self._refuse_zero(x, name)

    def _check_shape(self, shape: tuple[int, ...], name: str) -> tuple[bool, str | None]:
        return self._check_square(shape, name)
