"""Linear algebra that the manifolds share. Every function takes leading batch axes."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from .._settings import full_precision, is_full_precision

Method = TypeVar("Method", bound=Callable[..., Tensor])

_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}

SMALL_SIDE = 25
"""Above this side, an SVD is tested. LAPACK's can fail, and cuSOLVER's keep only three digits."""


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which geometry is done: single precision at least."""
    return _WIDER.get(dtype, dtype)


def widened(method: Method) -> Method:
    """Run a manifold's method in the working dtype at full precision, and round only its result."""

    @wraps(method)
    def run(self: Any, x: Tensor, *args: Tensor, **kwargs: Any) -> Tensor:
        if not torch.compiler.is_compiling() and not is_full_precision():
            with full_precision():
                return widen(self, x, *args, **kwargs)
        return widen(self, x, *args, **kwargs)

    def widen(self: Any, x: Tensor, *args: Tensor, **kwargs: Any) -> Tensor:
        if x.dtype not in _WIDER:
            return method(self, x, *args, **kwargs)
        wide = _WIDER[x.dtype]
        kwargs = {key: v.to(wide) if isinstance(v, Tensor) else v for key, v in kwargs.items()}
        return method(self, x.to(wide), *(v.to(wide) for v in args), **kwargs).to(x.dtype)

    return cast(Method, run)


def total(a: Tensor, ndim: int) -> Tensor:
    """Sum over the last `ndim` axes, and keep them."""
    return a.sum(-1 if ndim == 1 else tuple(range(-ndim, 0)), True) if ndim else a.clone()


def largest(a: Tensor, ndim: int) -> Tensor:
    """Return the largest magnitude over the last `ndim` axes, and keep them."""
    axes = tuple(range(-ndim, 0))
    if a.is_complex() or not ndim:
        return a.abs().amax(axes, keepdim=True) if ndim else a.abs()
    return torch.maximum(a.amax(axes, keepdim=True), -a.amin(axes, keepdim=True))  # no copy of a


def is_transformed(a: Tensor) -> bool:
    """Whether a tensor is under `vmap` or another of `torch.func`'s transforms."""
    return torch.func.debug_unwrap(a, recurse=False) is not a


def all_finite(a: Tensor) -> bool:
    return bool(a.sum().isfinite() or a.isfinite().all())  # the first test needs no copy


def dot(a: Tensor, b: Tensor, ndim: int) -> Tensor:
    """Return Re⟨a, b⟩ over the last `ndim` axes, and keep them."""
    # `sum` adds pairwise. `vector_norm` does not, and loses digits on long float32 vectors.
    return total((a.conj() * b).real if a.is_complex() else a * b, ndim)


def nonzero(a: Tensor) -> Tensor:
    """Make a non-negative divisor safe, so that 0 / 0 gives 0."""
    return a.clamp_min(torch.finfo(a.dtype).tiny)


def unit(a: Tensor, ndim: int) -> Tensor:
    """Scale to norm 1 over the last `ndim` axes, however large or small `a` is. Zero stays zero."""
    a = a / nonzero(largest(a, ndim))
    return a / nonzero(dot(a, a, ndim)).sqrt()


def real_view(a: Tensor) -> Tensor:
    """Show a complex tensor's real and imaginary parts along a new last axis."""
    return torch.view_as_real(a.resolve_conj()) if a.is_complex() else a


def from_real_view(a: Tensor, like: Tensor) -> Tensor:
    """The inverse of `real_view(like)`."""
    return torch.view_as_complex(a.contiguous()) if like.is_complex() else a


def sym(a: Tensor) -> Tensor:
    return (a + a.mH) * 0.5


def skew(a: Tensor) -> Tensor:
    return (a - a.mH) * 0.5


def eye_like(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)


def _nan_unless_finite(a: Tensor) -> Tensor:
    """Return 0 for each finite matrix and NaN for any other."""
    return (a.detach() * 0).real.sum((-2, -1)).unsqueeze(-1)


def svd(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the thin SVD. A non-finite matrix gives NaN, where LAPACK would fail its batch."""
    finite = a.nan_to_num(0, 0, 0)
    try:
        u, s, vh = torch.linalg.svd(finite, full_matrices=False)
    except torch.linalg.LinAlgError:
        u, s, vh = _svd_by_qr(finite)
    if min(a.shape[-2:]) > SMALL_SIDE and not (_is_orthonormal(u) and _is_orthonormal(vh.mH)):
        if all_finite(u) and all_finite(vh):
            u, vh = _polished(u), _polished(vh.mH).mH
            s = (u.conj() * (finite @ vh.mH)).real.sum(-2).clamp_min(0).cummin(-1).values
        else:
            u, s, vh = _svd_by_qr(finite)
    nans = _nan_unless_finite(a)
    return u + nans.unsqueeze(-1), s + nans, vh


def _svd_by_qr(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the thin SVD by the QR algorithm, which is slower than divide and conquer.

    That can fail on many singular values that are tied to the last digit, as clipping leaves them.
    It then raises an error, or in some builds of MKL returns NaN.
    """
    matrices = a.reshape(-1, *a.shape[-2:]).numpy(force=True)
    found = zip(*(scipy.linalg.svd(m, False, lapack_driver="gesvd") for m in matrices), strict=True)
    stacks = (torch.from_numpy(np.stack(factors)).to(a.device) for factors in found)
    u, s, vh = (stack.reshape(*a.shape[:-2], *stack.shape[1:]) for stack in stacks)
    return u, s, vh


def _is_orthonormal(q: Tensor) -> bool:
    """Test a tall matrix on one vector, which costs next to nothing beside its factorization."""
    if q.is_meta or is_transformed(q):
        return True
    z = seeded_normal(q.new_empty(q.shape[-1], 1), seed=0)
    return bool((length(q.mH @ (q @ z) - z, 2) <= 64 * torch.finfo(q.dtype).eps * z.norm()).all())


def _polished(q: Tensor) -> Tensor:
    """Take two steps of Newton and Schulz's iteration, each of which squares the defect."""
    for _ in range(2):
        gram = q.mH @ q
        q = q - q @ (gram - eye_like(gram)) / 2
    return q


def spectral_norm(a: Tensor) -> Tensor:
    """Return σ₁ of each matrix, and keep the axes. On a device, its digits need `svd`'s polish."""
    return torch.linalg.matrix_norm(a, 2, keepdim=True) if a.is_cpu else svd(a)[1][..., :1, None]


def eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    """Return ascending eigenvalues and eigenvectors, with NaN values for a non-finite matrix."""
    values, vectors = torch.linalg.eigh(a.nan_to_num(0, 0, 0))
    return values + _nan_unless_finite(a), vectors


def length(a: Tensor, ndim: int) -> Tensor:
    """Return the norm over the last `ndim` axes, and keep them. Its derivative at zero is zero."""
    if not ndim:
        return a.abs()
    return torch.linalg.vector_norm(a, dim=tuple(range(-ndim, 0)), keepdim=True)


def is_wide(x: Tensor) -> bool:
    return x.shape[-2] < x.shape[-1]


def tall(a: Tensor) -> Tensor:
    """Return a matrix, or its transpose if it is wide."""
    return a.mT if is_wide(a) else a


def on_columns(method: Method) -> Method:
    """Extend a manifold's method that maps tall matrices to a tall matrix, to wide ones."""

    @wraps(method)
    def run(self: Any, x: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        if not is_wide(x):
            return method(self, x, *args, **kwargs)
        kwargs = {key: v.mT for key, v in kwargs.items()}
        return method(self, x.mT, *(v.mT for v in args), **kwargs).mT

    return widened(cast(Method, run))


def _cholesky_qr(y: Tensor, gram: Tensor) -> Tensor:
    r = torch.linalg.cholesky_ex(gram, upper=True).L
    return y @ torch.linalg.solve_triangular(r, eye_like(gram), upper=True)


def orthonormalize_step(y: Tensor) -> Tensor:
    """Do as `orthonormalize`, for a condition number of at most ε^(−⅓)."""
    is_differentiated = y.requires_grad and torch.is_grad_enabled()
    return orthonormalize(y) if y.is_cpu or is_differentiated else cholesky_qr2(y)


def cholesky_qr2(y: Tensor) -> Tensor:
    """Return Q with no wait. The second pass mends the first, if cond(y) is well below 1 / √ε."""
    for _ in range(2):
        r = torch.linalg.cholesky_ex(y.mH @ y, upper=True).L
        y = torch.linalg.solve_triangular(r, y, upper=True, left=False)
    return y


def orthonormalize_without_waiting(y: Tensor) -> Tensor:
    """Do as `orthonormalize`, with no branch on a value, for which the host would have to wait.

    This is shifted Cholesky QR (Fukaya et al., 2020). Each shifted pass cannot fail, and divides
    the condition number by about 1 / √shift, so that the last pass is accurate. A matrix whose
    columns are dependent even after rounding gives NaN.
    """
    y, eps = y / nonzero(largest(y, 2)), torch.finfo(y.dtype).eps
    for shift in (4 * eps, 4 * eps, 0):
        gram = y.mH @ y
        diagonal = gram.diagonal(dim1=-2, dim2=-1)
        diagonal += shift * diagonal.real.sum(-1, keepdim=True)
        y = _cholesky_qr(y, gram)
    return y.where(largest(y.mH @ y - eye_like(gram), 2) <= eps**0.5, torch.nan)


def orthonormalize(y: Tensor) -> Tensor:
    """Return Q of the tall y = QR, where R has a positive diagonal."""
    if not y.is_cpu and not (y.requires_grad and torch.is_grad_enabled()):
        return orthonormalize_without_waiting(y)
    gram = y.mH @ y
    # Cholesky QR loses a factor cond(gram). By Gershgorin's theorem this bounds it by 7.
    if y.numel() and (gram - eye_like(gram)).abs().sum(-1).max().item() <= 0.75:
        return _cholesky_qr(y, gram)
    q, r = torch.linalg.qr(y)
    diagonal = r.diagonal(dim1=-2, dim2=-1).real.unsqueeze(-2)
    # Adding 0·diagonal keeps a NaN, which Q can hide, in the result.
    return torch.where(diagonal < 0, -q, q) + 0 * diagonal


def autograd_adjoint(linear: Callable[[Tensor], Tensor], g: Tensor) -> Tensor:
    """Apply the adjoint of a linear map that is made of torch operations to `g`."""
    with torch.inference_mode(False), torch.enable_grad():
        v = torch.zeros_like(g, requires_grad=True)
        return torch.autograd.grad(linear(v), v, g)[0]


def adjoint(linear: Callable[[Tensor], Tensor], g: Tensor) -> Tensor:
    """Apply the adjoint of a user's linear map to `g`.

    A map that autograd cannot follow, in whole or in part, is served if it is symmetric.
    """
    z = seeded_normal(g, seed=0)
    terms = dot(linear(z.clone()), g, 0)

    def is_right(result: Tensor) -> bool:
        others = dot(z, result, 0)
        slack = torch.finfo(g.dtype).eps ** 0.5 * (terms.norm() + others.norm())
        return g.is_meta or not (terms.sum() - others.sum()).abs() > slack

    try:
        derived = autograd_adjoint(linear, g)
    except RuntimeError as error:
        if is_right(image := linear(g.clone())):
            return image
        raise TypeError(
            "A projection that is not orthogonal, or a frame, must be made of differentiable "
            "torch operations, because the gradient is mapped by its adjoint. Remove NumPy calls "
            "and detach() from it."
        ) from error
    return image if not is_right(derived) and is_right(image := linear(g.clone())) else derived


def seeded_normal(like: Tensor, seed: int) -> Tensor:
    """Return Gaussian noise that is the same on every call and leaves torch's generator alone."""
    if like.is_meta:
        return torch.empty_like(like)
    # Far from the seeds that people pick, or the noise would be their own starting point.
    generator = torch.Generator(like.device).manual_seed(0x5DEECE66 + seed)
    return torch.randn(like.shape, dtype=like.dtype, device=like.device, generator=generator)


def portable_normal(like: Tensor, seed: int) -> Tensor:
    """Do as `seeded_normal`, with the same numbers on every device."""
    return seeded_normal(torch.empty_like(like, device="cpu"), seed).to(like.device)


class Lanczos:
    """Lanczos's method for a positive semidefinite `operator` on the last axis.

    The basis is reorthogonalized. Or it would repeat a Ritz value that has converged, and the
    copies' vectors could cancel.
    """

    def __init__(self, operator: Callable[[Tensor], Tensor], start: Tensor) -> None:
        self._operator, self._remainder = operator, start
        self._basis = start.unsqueeze(-2)[..., :0, :]
        self._diagonal: list[Tensor] = []
        self._couplings = [start.norm(dim=-1, keepdim=True)]

    def __len__(self) -> int:
        return len(self._diagonal)

    def extend(self, steps: int) -> None:
        for _ in range(steps):
            q = self._remainder / nonzero(self._couplings[-1])
            w = self._operator(q)
            self._basis = torch.cat([self._basis, q.unsqueeze(-2)], -2)
            self._diagonal.append(dot(w, q, 1))
            for _ in range(2):
                w = w - (w.unsqueeze(-2) @ self._basis.mT @ self._basis).squeeze(-2)
            # What is left of an invariant subspace is rounding, and may lie in the basis's span.
            rounding = torch.finfo(w.dtype).eps * torch.cat(self._diagonal, -1).amax(-1, True)
            size = w.norm(dim=-1, keepdim=True)
            is_new = size > rounding
            self._remainder = w * is_new
            self._couplings.append(size * is_new)

    def projected(self) -> Tensor:
        """Return the lower triangle of the operator in the basis."""
        diagonal, couplings = torch.cat(self._diagonal, -1), torch.cat(self._couplings, -1)
        return torch.diag_embed(diagonal) + torch.diag_embed(couplings[..., 1:-1], -1)

    def ritz(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return a Ritz value (0 is the least, −1 the greatest), its vector and its residual."""
        values, vectors = eigh(self.projected())
        weights = vectors[..., index]
        vector = (weights.unsqueeze(-2) @ self._basis).squeeze(-2)
        length = nonzero(vector.norm(dim=-1))
        residual = self._couplings[-1][..., 0] * weights[..., -1].abs() / length
        return values[..., index], vector / length.unsqueeze(-1), residual
