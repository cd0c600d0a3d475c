"""The covariance of a fit: (JᵀWJ)⁺ in the tangent space, carried to the entries of x."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ...manifolds.linalg import eigh, seeded_normal, svd
from ...problems.point import on_host, wide
from ...problems.squares.batch import DenseLinearization
from ...problems.squares.cost import SquaresCost
from ...problems.squares.objective import Linearization
from ...problems.tangents import Tangents
from .inverses import FIRST_WIDTH, DenseInverse, Inverse, SparseInverse, times

DENSE_AT_ONCE, MOST_DENSE = 300, 6000
"""In entries of x. Up to the second, the algebra is dense if it cannot be sparse."""
GAUGE_CURVATURE = 0.02
"""A direction is a gauge if the cost has under this share of the curvature that J gives it."""
MOST_POWER_STEPS, CHUNK = 50, 256


class Uncertainty:
    """What the data leave unknown at a minimum. Tensors start with an axis of problems."""

    def __init__(self, objective: SquaresCost, here: Linearization | DenseLinearization) -> None:
        self._objective, self._egrad = objective, here.egrad
        self._point = here.point if isinstance(here, DenseLinearization) else here.basis.point
        residuals = torch.as_tensor(here.residuals, device=self._point.x.device)
        self._cost = objective.total(residuals).view(-1, 1, 1)
        self._residuals = wide(residuals).view(len(self._cost), -1)
        self._error = objective.eps ** (2 / 3 if objective.is_differenced else 1)
        self._inverse: Inverse
        self._coordinates: Any
        self._vectors: Any
        """The move of each unknown, as a row."""
        if isinstance(here, DenseLinearization):
            self._set_rows(here.rows.transpose(0, 1))
            slopes = wide(here.slopes * here.weights.sqrt()[:, None]).nan_to_num(0, 0, 0)
            self._inverse = DenseInverse(slopes, here.pools, self._error)
        else:
            self._error = max(self._error, here.error)
            self._read(here)
        self._cost = self._cost.to(self._inverse.scales)

    def _set_rows(self, rows: Tensor) -> None:
        both = rows, torch.stack([self._point.vector(row) for row in rows])
        rows, vectors = (wide(part).view(len(rows), -1, rows.shape[-1]) for part in both)
        self._coordinates, self._vectors = rows.transpose(0, 1), vectors.transpose(0, 1)

    def _read(self, here: Linearization) -> None:
        point, basis, roots = self._point, here.basis, np.sqrt(here.weights)
        blocks, unknowns, count = point.variables.blocks, basis.unknowns, len(point.x)
        has_bases = all(
            s.has_basis or b.is_entrywise for s, b in zip(unknowns.spans, blocks, strict=True)
        )
        is_sparse = scipy.sparse.issparse(here.matrix) and has_bases and not here.omitted.any()
        if is_sparse and count > DENSE_AT_ONCE:
            jacobian = (scipy.sparse.diags_array(roots) @ here.matrix).tocsr().sorted_indices()
            self._inverse = SparseInverse(jacobian, unknowns.pools, self._error)
            self._coordinates, self._vectors = basis.coordinates.T, basis.vectors.T
            return
        if count > MOST_DENSE:
            raise ValueError(
                f"The covariance of {count} entries needs a sparse Jacobian, in which each "
                "residual depends on a few small points, or on entries of flat variables."
            )
        tangents = Tangents(point)
        self._set_rows(tangents.rows_on_face(point, here.egrad, holds_boxes=False))
        jacobian = here.ambient_jacobian() @ on_host(self._vectors[0]).T * roots[:, None]
        slopes = torch.from_numpy(jacobian.T)[None].to(self._vectors)
        self._inverse = DenseInverse(slopes, tangents.pools, self._error)

    # Gauges.

    @cached_property
    def _turning_gauges(self) -> Tensor:
        """The gauges that turn the residuals, and so are not in J's null space, as rows or zeros.

        Turning a whole pose graph does. Along one, the cost lacks the curvature that J gives it.
        They are found by subspace iteration on I − (JᵀJ)⁻¹H.
        """
        inverse, count, width = self._inverse, self._inverse.scales.shape[-1], FIRST_WIDTH
        product = self._objective.hessian(self._point.x)
        while True:
            shape = len(self._cost), min(width, count), self._objective.form.length
            block = inverse.solve(
                times(seeded_normal(self._cost.new_empty(shape), 0), inverse.slopes, True)
            )
            for step in range(MOST_POWER_STEPS):
                images = times(block, inverse.slopes)
                values, axes = eigh(images @ images.mT)
                is_real = (values > 1e-14 * values[:, -1:])[..., None]
                block = torch.where(is_real, axes.mT / values[..., None].sqrt(), 0) @ block
                bent = torch.stack([self._hessian(product, row) for row in block.split(1, 1)], 1)
                spare = torch.diag_embed(1.0 - is_real[..., 0].to(bent))
                shares, axes = eigh(block @ bent.mT + spare)
                block, pulled = axes.mT @ block, inverse.solve(axes.mT @ bent)
                misfit = times(pulled - shares[..., None] * block, inverse.slopes).norm(dim=-1)
                is_open = (shares < 1 / 2) & (misfit > self._error**0.5)
                if width >= count or (step >= 2 and not is_open.any()):
                    break
                block = block - pulled
            is_gauge = shares.abs() < GAUGE_CURVATURE
            if width >= count or not is_gauge.all(-1).any():
                return (block * is_gauge[..., None])[:, is_gauge.any(0)]
            width *= 4

    def _hessian(self, product: Any, row: Tensor) -> Tensor:
        """Apply the cost's Hessian to one vector of unknowns, for which ‖Jv‖ is 1 or 0."""
        point, objective, inverse = self._point, self._objective, self._inverse
        c = times(row, self._coordinates).view(point.x.shape).to(point.x)
        image = product and product(point.vector(c))
        if image is None:
            sizes = times(
                wide(point.magnitudes).view(len(row), 1, -1).to(row), self._coordinates, True
            )
            size = (sizes * inverse.scales).norm(dim=-1, keepdim=True)
            h = torch.maximum(self._cost.sqrt() / 1000, objective.eps**0.5 * size)
            h = h.view(*point.x.shape[:-1], 1).to(c)
            ahead, behind = (objective.gradient(point.projected_step(t * c)) for t in (h, -h))
            image = (ahead - behind) / (2 * h)
        pairs = list(zip(point.variables.blocks, point.spaces, strict=True))

        def corrected(pair: Any, egrad: Tensor, image: Tensor, v: Tensor) -> Tensor:
            return image if pair[0].is_entrywise else pair[1].hessian(egrad, image, v)

        covector = point.variables.each(corrected, pairs, self._egrad, image, c)
        return times(wide(covector).view(len(row), 1, -1).to(row), self._coordinates, True)[:, 0]

    @cached_property
    def _gauges(self) -> tuple[Tensor, Tensor]:
        """Orthonormal rows, or zeros: for J's null space, and for the other gauges beside it."""
        inverse = self._inverse
        null = _orthonormal(self._without_rounding(inverse.null) / inverse.scales)
        turning = self._turning_gauges
        return null, _orthonormal(turning - turning @ null.mT @ null)

    def _without_rounding(self, scaled: Tensor) -> Tensor:
        return scaled * (scaled.abs() > 100 * self._error * scaled.norm(dim=-1, keepdim=True))

    @cached_property
    def is_undetermined(self) -> Tensor:
        """Whether any gauge moves each entry of x."""
        inverse, scales = self._inverse, self._inverse.scales
        reach = times(scales**-2, self._vectors**2)[:, 0].sqrt()
        null, turning = (
            times(rows / scales, self._vectors).norm(dim=1)
            for rows in (inverse.null, _orthonormal(self._turning_gauges * scales))
        )
        return (null > inverse.blur * reach) | (turning > 10 * self._error**0.5 * reach)

    @cached_property
    def variance(self) -> Tensor:
        """That of a residual, as `curve_fit` estimates it.

        Under a robust loss it is Huber's (1981) estimate from the loss's slope ψ, in which an
        outlier counts for no more than it does in the fit.
        """
        loss, signs = self._objective.loss, seeded_normal(self._residuals, seed=0).sign()
        with torch.enable_grad():
            r = self._residuals.clone().requires_grad_()
            (psi,) = torch.autograd.grad(loss.cost(r).sum(), r, create_graph=True)
            bend = (signs * torch.autograd.grad(psi, r, signs)[0]).mean(1)
        total = (psi.square().sum(1) * loss.weights(r).mean(1) / bend**2).view(-1, 1, 1)
        inverse = self._inverse
        gauges = torch.cat([inverse.null, self._turning_gauges], 1).any(-1).sum(-1)
        freedom = (self._objective.form.length - inverse.scales.shape[-1] + gauges).view(-1, 1, 1)
        return torch.where(freedom > 0, total.to(self._cost) / freedom, torch.inf)

    # The inverse.

    def _solved(self, entries: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return how some entries of x depend on the unknowns, and that times the pseudoinverse."""
        vectors, (null, turning), solve = self._vectors, self._gauges, self._inverse.solve
        if isinstance(vectors, Tensor):
            rows = vectors[..., entries].mT
        else:
            rows = torch.from_numpy(vectors[:, entries].T.toarray())[None]
        rows = rows - rows @ null.mT @ null - rows @ turning.mT @ turning
        solved = solve(rows)
        if turning.shape[1]:  # hold these gauges still, as constraints
            held = solve(turning)
            solved = (
                solved
                - rows @ held.mT @ torch.linalg.pinv(turning @ held.mT, hermitian=True) @ held
            )
        return rows, solved

    def covariance(self, entries: np.ndarray) -> Tensor:
        rows, solved = self._solved(entries)
        product = solved @ rows.mT
        return (product + product.mT) / 2

    def variances(self) -> Tensor:
        """Return the diagonal, with infinity for the entries that are undetermined."""
        found = torch.full_like(self.is_undetermined, torch.inf, dtype=torch.float64)
        known = np.flatnonzero(on_host((~self.is_undetermined).any(0)))
        for start in range(0, len(known), CHUNK):
            rows, solved = self._solved(entries := known[start : start + CHUNK])
            found[:, entries] = (rows * solved).sum(-1).clamp_min(0)
        return found.masked_fill(self.is_undetermined, torch.inf)


def _orthonormal(rows: Tensor) -> Tensor:
    """Return orthonormal rows with the same span, and a row of zeros for each that was one."""
    if not rows.shape[1]:
        return rows
    norms = rows.norm(dim=-1, keepdim=True)
    rank = torch.arange(rows.shape[1], device=rows.device)[:, None] < (norms > 0).sum(
        1, keepdim=True
    )
    return svd(torch.where(norms > 0, rows / norms, 0))[2] * rank
