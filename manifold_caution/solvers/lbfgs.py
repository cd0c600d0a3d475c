"""The direction of limited-memory BFGS."""

from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arguments import require
from .directions import NO_GUESS, Steepest
from .fused import FusedProblem, flat
from .lanes import Lanes, scaled, some, where
from .problem import Iterate, Secant

_UNIT = np.float64(1)


class LBFGS(Steepest):
    """Limited-memory BFGS, which keeps `memory` pairs of a step and its change in gradient."""

    def __init__(self, memory: int = 10) -> None:
        require(
            isinstance(memory, Integral) and memory >= 1, "memory", memory, "a positive integer"
        )
        self._memory, self._count = memory, 0
        self._scale: Lanes = NO_GUESS

    def propose(self, here: Iterate) -> tuple[Tensor, Lanes]:
        known = self._scale > 0
        if not some(known):
            return here.uphill, NO_GUESS
        return self._pairs.apply(here, where(known, self._scale, _UNIT)), where(
            known, _UNIT, NO_GUESS
        )

    def learn(self, secant: Secant) -> None:
        # A pair with too little curvature would make the approximation indefinite.
        usable = secant.sy > 1e-10 * secant.length * secant.yy**0.5
        if not some(usable):
            return
        if not self._count:
            kind = FusedPairs if isinstance(secant.after.problem, FusedProblem) else Pairs
            self._pairs = kind(secant.s, self._memory)
        # Scaled so that sᵀy = 1, pairs stay in range whatever the cost's scale.
        self._pairs.store(self._count % self._memory, secant, where(usable, secant.sy**-0.5, 0.0))
        self._count += 1
        self._scale = where(usable, secant.inverse_curvature, self._scale)

    def forget(self, lanes: Lanes) -> None:
        if self._count:
            self._pairs.rows[:, torch.as_tensor(lanes)] = 0
            self._pairs.inverse[lanes] = 0
        self._scale = where(lanes, NO_GUESS, self._scale)


class Pairs:
    """The pairs, as the rows of S and Y, with the method's two loops done as matrix products.

    They stay in ambient coordinates, and are never transported. The loops are solves with R, the
    upper triangle of SYᵀ in order of age. Its inverse is kept: dropping the oldest pair clears a
    row of it, and a new pair adds a column.
    """

    def __init__(self, like: Tensor, memory: int) -> None:
        self.rows = like.new_zeros(2, *like.shape[:-1], memory, like.shape[-1])
        self.inverse = np.zeros((*like.shape[:-1], memory, memory))

    def store(self, slot: int, secant: Secant, weight: Lanes) -> None:
        """Put a pair, times `weight`, in place of the oldest."""
        for rows, v in zip(self.rows, (secant.s, secant.y), strict=True):
            rows[..., slot, :] = scaled(weight, v)
        if some(weight == 0):
            self.rows[:, torch.as_tensor(weight == 0), ..., slot, :] = 0  # it may have been NaN
        self.inverse[..., slot, :] = 0
        products = _dots(self.rows[0], self.rows[1][..., slot, :])
        self.inverse[..., slot] = -np.matvec(self.inverse, products)
        self.inverse[..., slot, slot] = 1

    def apply(self, here: Iterate, scale: Lanes) -> Tensor:
        """Apply the inverse Hessian, which starts from `scale` times the preconditioner."""
        s, y = self.rows
        a = np.matvec(self.inverse, _dots(s, here.covector))
        r = scaled(scale, here.precondition(_minus_combination(here.covector, a, y)))
        return _minus_combination(r, np.vecmat(_dots(y, r) - a, self.inverse), s)


class FusedPairs(Pairs):
    def __init__(self, like: Tensor, memory: int) -> None:
        super().__init__(like, memory)
        rows = self.rows.numpy().reshape(2, -1, memory, like.shape[-1])
        self._arrays = rows, self.inverse.reshape(-1, memory, memory)

    def store(self, slot: int, secant: Secant, weight: Lanes) -> None:
        problem: Any = secant.after.problem
        problem.kernels.remember(
            *self._arrays, slot, flat(secant.s), flat(secant.y), problem.array(weight)
        )

    def apply(self, here: Any, scale: Lanes) -> Tensor:
        problem = here.problem
        return problem.tensor(
            problem.kernels.two_loops(*self._arrays, problem.array(scale), flat(here.covector))
        )


def _dots(rows: Tensor, v: Tensor) -> np.ndarray:
    """Return each row's dot product with `v`, on the host."""
    products = rows.mv(v) if v.ndim == 1 else torch.bmm(v.unsqueeze(1), rows.mT).squeeze(1)
    return products.cpu().numpy()


def _minus_combination(v: Tensor, weights: np.ndarray, rows: Tensor) -> Tensor:
    """Return v − Σᵢ weightsᵢ·rowsᵢ."""
    factors = torch.from_numpy(weights).to(v)
    if v.ndim == 1:
        return torch.addmv(v, rows.t(), factors, alpha=-1)
    return v - torch.bmm(factors.unsqueeze(1), rows).squeeze(1)
