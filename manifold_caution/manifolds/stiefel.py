"""Matrices with orthonormal columns or rows, and the subspaces that they span."""

from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor

from .base import Manifold, PointMap
from .linalg import Method, eye_like, largest, svd, sym, widened


def is_wide(x: Tensor) -> bool:
    return x.shape[-2] < x.shape[-1]


def on_columns(method: Method) -> Method:
    """Extend a method that maps tall matrices to a tall matrix, to wide ones."""

    @wraps(method)
    def run(self: Any, x: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        if not is_wide(x):
            return method(self, x, *args, **kwargs)
        kwargs = {key: v.mT for key, v in kwargs.items()}
        return method(self, x.mT, *(v.mT for v in args), **kwargs).mT

    return widened(cast(Method, run))


def orthonormalize(y: Tensor) -> Tensor:
    """Return Q of the tall y = QR, where R has a positive diagonal."""
    gram = y.mH @ y
    eye = eye_like(gram)
    # Cholesky QR loses a factor cond(gram). By Gershgorin's theorem this bounds it by 7.
    if y.numel() and (gram - eye).abs().sum(-1).max().item() <= 0.75:
        r = torch.linalg.cholesky_ex(gram, upper=True).L
        return y @ torch.linalg.solve_triangular(r, eye, upper=True)
    q, r = torch.linalg.qr(y)
    diagonal = r.diagonal(dim1=-2, dim2=-1).real.unsqueeze(-2)
    # Adding 0·diagonal keeps a NaN, which Q can hide, in the result.
    return torch.where(diagonal < 0, -q, q) + 0 * diagonal


class Orthonormal(Manifold):
    """The points and retractions that Stiefel and Grassmann share. Each costs O(np²)."""

    ndim = 2
    defect_name = "max |XᵀX − I|"

    @widened
    def projx(self, x: Tensor) -> Tensor:
        u, _, vh = svd(x)
        return u @ vh

    @on_columns
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return orthonormalize(x + u)

    def _polar(self, x: Tensor, u: Tensor) -> Tensor:
        return self.projx(x + u)

    @on_columns
    def _cayley(self, x: Tensor, u: Tensor) -> Tensor:
        # The Cayley transform of the skew matrix LRᴴ, by the Woodbury identity.
        x, half = torch.broadcast_tensors(x, u - 0.5 * x @ (x.mH @ u))
        left, right = torch.cat([half, x], -1), torch.cat([x, -half], -1)
        core = right.mH @ left
        weights = torch.linalg.solve_ex(eye_like(core) - 0.5 * core, right.mH @ x).result
        # Rotations keep whatever error x has, so it would grow from step to step.
        return orthonormalize(x + left @ weights)

    @on_columns
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        # Edelman, Arias and Smith's geodesic, with u scaled so that the blocks are balanced.
        x, u = torch.broadcast_tensors(x, u)
        spin, gram = x.mH @ u, u.mH @ u
        speed = largest(gram.detach(), 2).sqrt().clamp_min(1)
        top = torch.cat([spin, -gram / speed], -1)
        bottom = torch.cat([speed * eye_like(spin), spin], -1)
        flow = torch.linalg.matrix_exp(torch.cat([top, bottom], -2))[..., : x.shape[-1]]
        unspin = torch.linalg.matrix_exp(-spin)
        return orthonormalize(torch.cat([x, u / speed], -1) @ (flow @ unspin))

    def retractions(self) -> dict[str, PointMap]:
        return {"qr": self.retr, "polar": self._polar, "cayley": self._cayley, "exp": self.expmap}

    @on_columns
    def bend(self, x: Tensor, g: Tensor, v: Tensor) -> Tensor:
        return v @ -sym(x.mH @ g)

    def defect(self, x: Tensor) -> Tensor:
        gram = x @ x.mH if is_wide(x) else x.mH @ x
        return largest(gram - eye_like(gram), 2)


class Stiefel(Orthonormal):
    """Tall matrices with orthonormal columns, or wide ones with orthonormal rows.

    Real or complex, with the ambient metric. The retractions are "qr" (the default), "polar",
    "cayley" and "exp".
    """

    @on_columns
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return (x @ -sym(x.mH @ u)).add_(u)


class Grassmann(Orthonormal):
    """Subspaces, each held as an orthonormal basis: a tall matrix's columns or a wide one's rows.

    Real or complex. The cost must not depend on the choice of basis. The retractions are
    Stiefel's.
    """

    @on_columns
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return (x @ -(x.mH @ u)).add_(u)

    def _angles(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the principal angles between tall bases, accurate near both 0 and π/2."""
        overlap = x.mH @ y
        sines = torch.linalg.svdvals(y - x @ overlap)
        return torch.atan2(sines, torch.linalg.svdvals(overlap).flip(-1))

    @widened
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """Return the norm of the principal angles between two subspaces."""
        angles = self._angles(x.mT, y.mT) if is_wide(x) else self._angles(x, y)
        return self._per_point(angles.norm(dim=-1)[..., None, None], keepdim)

    @on_columns
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the tangent vector that `expmap` takes from `x` to a basis of `y`'s subspace."""
        u, cosines, vh = svd(x.mH @ y)
        normal = self.proju(x, y @ vh.mH)
        angles = torch.atan2(normal.norm(dim=-2), cosines).unsqueeze(-2)
        return normal / torch.sinc(angles / torch.pi) @ u.mH
