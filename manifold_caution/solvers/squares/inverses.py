"""Generalized inverses of JᵀJ, dense and sparse, with the null space of J.

Vectors of unknowns are the rows of a float64 tensor: (problems, vectors, unknowns).
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...manifolds.linalg import seeded_normal, svd
from ...problems.squares.products import scaled_columns
from ...problems.tangents import pooled
from .factors import SparseSolver, upper_normal_matrix

RANK_MARGIN = 10
"""A singular value under this many times the Jacobian's error counts as zero."""
LEAST_SHIFT = 1e-14
"""Sparse normal equations cannot tell an eigenvalue under this from zero."""
FIRST_WIDTH, POWER_STEPS, MOST_REFINEMENTS = 12, 4, 40


def times(rows: Tensor, matrix: Any, transposed: bool = False) -> Tensor:
    """Multiply by a stack of matrices, or by one problem's sparse one."""
    if isinstance(matrix, Tensor):
        return rows @ (matrix.mT if transposed else matrix)
    return torch.from_numpy(rows[0].numpy() @ (matrix.T if transposed else matrix))[None]


class Inverse:
    """A solver for the right-hand sides that are in the range of JᵀJ.

    Attributes:
        slopes: Jᵀ.
        scales: The norm of each of its rows, or of their pool: (problems, 1, unknowns).
        null: Rows that are orthonormal after those scales, and span the null space, or are zero.
        blur: The error in those rows.
    """

    slopes: Any
    scales: Tensor
    null: Tensor
    blur: Tensor | float

    def solve(self, b: Tensor) -> Tensor:
        raise NotImplementedError

    def _set_scales(self, squares: Tensor, pools: np.ndarray) -> None:
        squares = pooled(squares, torch.from_numpy(pools).to(squares.device))
        self.scales = torch.where(squares > 0, squares.sqrt(), 1)[:, None]


class DenseInverse(Inverse):
    def __init__(self, slopes: Tensor, pools: np.ndarray, error: float) -> None:
        self.slopes = slopes
        self._set_scales(slopes.square().sum(-1), pools)
        missing = max(slopes.shape[1] - slopes.shape[2], 0)
        scaled = torch.nn.functional.pad(slopes.mT / self.scales, (0, 0, 0, missing))
        _, values, axes = svd(torch.linalg.qr(scaled, "r").R)
        is_null = (values <= RANK_MARGIN * error * values[:, :1])[..., None]
        gap = values.masked_fill(is_null[..., 0], torch.inf).amin(-1, True) / values[:, :1]
        self.blur = (3 * RANK_MARGIN * error / gap).nan_to_num(0).clamp_max(10 * error**0.5)
        self._root = torch.where(is_null, 0, axes / values[..., None]) / self.scales
        self.null = (axes * is_null)[:, is_null.any(0)[:, 0]]

    def solve(self, b: Tensor) -> Tensor:
        return b @ self._root.mT @ self._root


class SparseInverse(Inverse):
    """One factorization of JᵀJ + shift. The inverse is never formed."""

    def __init__(self, jacobian: Any, pools: np.ndarray, error: float) -> None:
        self.slopes, self._solver = jacobian.T, SparseSolver()
        self._set_scales(torch.from_numpy((jacobian**2).sum(0))[None], pools)
        self._scaled = scaled_columns(jacobian, 1 / self.scales[0, 0].numpy())
        self._upper = upper_normal_matrix(self._scaled)
        self._shift = max(LEAST_SHIFT, (RANK_MARGIN * error) ** 2)
        count, width = jacobian.shape[1], FIRST_WIDTH
        while True:  # inverse iteration, on a block that is wider than the null space
            block = seeded_normal(self.scales.new_empty(1, min(width, count), count), seed=0)
            for _ in range(POWER_STEPS):
                block = torch.linalg.qr(self._shifted_solve(block).mT).Q.mT
            images = times(block, self._scaled, transposed=True)
            values, axes = torch.linalg.eigh(images @ images.mT)
            is_null = values[0] <= self._shift
            if not is_null.all() or width >= count:
                break
            width *= 4
        self.null, self.blur = (axes.mT @ block)[:, is_null], 10 * error**0.5
        # Each refinement multiplies the shift's error by this.
        contraction = self._shift / (self._shift + values[0, ~is_null].numpy().min(initial=1))
        self._refinements = min(int(np.log(1e-6) / np.log(contraction)), MOST_REFINEMENTS)

    def _shifted_solve(self, b: Tensor) -> Tensor:
        found = [self._solver.solve(self._upper, self._shift, row) for row in b[0].numpy()]
        return torch.from_numpy(np.array(found)).view(b.shape)

    def _off_null(self, v: Tensor) -> Tensor:
        return v - v @ self.null.mT @ self.null

    def solve(self, b: Tensor) -> Tensor:
        b = self._off_null(b / self.scales).contiguous()
        y = self._off_null(self._shifted_solve(b))
        for _ in range(self._refinements):
            left = b - times(times(y, self._scaled, transposed=True), self._scaled)
            y = y + self._off_null(self._shifted_solve(self._off_null(left).contiguous()))
        return y / self.scales
