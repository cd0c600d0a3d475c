"""Positive matrices whose rows and columns all sum to 1, under Fisher's metric."""

from functools import cached_property

import torch
from torch import Tensor

from .base import Manifold, PointMap
from .linalg import eye_like, largest, nonzero
from .probabilities import FisherSpace, Probabilities

SWEEPS, MOST_NEWTON_STEPS = 3, 100
"""Sinkhorn's sweeps come first. Alone they would take millions near a permutation."""
LONGEST_SCALING = 2.0
"""The most by which a Newton step changes the logarithm of a row's or a column's factor."""


def _laplacian_factor(x: Tensor) -> Tensor:
    """Factorize the system that shifts of the columns obey, when the rows of `x` sum to 1."""
    coupling, order = x.mT @ x, x.shape[-1]
    # Adding a constant removes the null vector. The rest makes rounding harmless near others.
    diagonal = coupling.sum(-1, keepdim=True) + 4 * order**0.5 * torch.finfo(x.dtype).eps
    return torch.linalg.cholesky_ex(diagonal * eye_like(x) - coupling + 1 / order).L


def _shifts(x: Tensor, factor: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return the matrix aᵢ + bⱼ whose entrywise product with `x` has these sums, as columns."""
    b = torch.cholesky_solve(columns - x.mT @ rows, factor)
    return rows - x @ b + b.mT


class BirkhoffSpace(FisherSpace):
    @cached_property
    def _factor(self) -> Tensor:
        return _laplacian_factor(self.x)

    def _multipliers(self, c: Tensor) -> Tensor:
        u = self.vector(c)
        return _shifts(self.x, self._factor, u.sum(-1, keepdim=True), u.sum(-2).unsqueeze(-1))


class DoublyStochastic(Probabilities):
    """Square matrices that are positive, and whose rows and columns each sum to 1.

    These are the plans of optimal transport between equal masses, and relaxed permutations. The
    metric is Fisher's, Σ UV / X, and a step ends with Sinkhorn's scaling.
    """

    is_described_by_repr = True
    ndim = 2
    defect_name = "max |Σ − 1| over rows and columns, or inf for an entry ≤ 0"

    _space = BirkhoffSpace

    def normalized(self, y: Tensor) -> Tensor:
        """Scale the rows and columns, by Sinkhorn's sweeps and then by Newton's method."""
        enough = 4 * y.shape[-1] ** 0.5 * torch.finfo(y.dtype).eps
        for _ in range(MOST_NEWTON_STEPS):
            for _ in range(SWEEPS):
                y = nonzero(y / y.sum(-2, keepdim=True))
                y = nonzero(y / y.sum(-1, keepdim=True))
            missing = 1 - y.sum(-2).unsqueeze(-1)
            # Gradients need one step more than values do.
            is_last = y.is_meta or not (missing.abs() > enough).any()
            if is_last and not y.requires_grad:
                break
            step = _shifts(y, _laplacian_factor(y), 0 * missing, missing)
            y = y * (step / (largest(step, 2) / LONGEST_SCALING).clamp_min(1)).exp()
            if is_last:
                break
        return y

    expmap, logmap, dist = Manifold.expmap, Manifold.logmap, Manifold.dist

    def retractions(self) -> dict[str, PointMap]:
        return {"roots": self.retr}

    def defect(self, x: Tensor) -> Tensor:
        return torch.maximum(super().defect(x), super().defect(x.mT))

    def _check_shape(self, shape: tuple[int, ...], name: str) -> tuple[bool, str | None]:
        return self._check_square(shape, name)
