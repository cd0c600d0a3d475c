"""Variables that enter the residuals linearly, and so can be solved for exactly.

With those undamped as well, Levenberg–Marquardt is variable projection (Hong, Zach and Fitzgibbon,
2017).
"""

from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ...manifolds.linalg import seeded_normal
from ...problems.squares.cost import SquaresCost
from ...problems.squares.objective import Linearization, SumOfSquares
from ...problems.squares.products import column_norms, scaled_columns, signed_uniform
from ...problems.variables import Variables
from ..run import Run
from .factors import DenseFactor, SparseSolver, upper_normal_matrix
from .levenberg_marquardt import LevenbergMarquardt
from .model import LEAST_DAMPING, Array, Model, Workspace

FIRST_DAMPING, DAMPING_FACTOR = 1e-2, 10
NUDGE = 0.1
"""As a share of each entry. Twins that stay much nearer tend to merge again."""


def linear_positions(variables: Variables, linear: Any) -> list[int]:
    """Return the positions of the variables that `linear` names: one, several or none."""
    names = [] if linear is None else linear if isinstance(linear, list | tuple) else [linear]
    positions = [k for name in names for k in variables.positions(name, "linear")]
    for block in (variables.blocks[k] for k in positions):
        if not block.is_flat:
            raise ValueError(
                f"linear names {block.name}, which is on {block.manifold.geometry!r}. A variable "
                "that is solved for exactly must be flat, and have no bounds."
            )
    return positions


def check_linearity(objective: SquaresCost, x: Tensor, positions: list[int]) -> None:
    """Raise an error unless the residuals are straight along a random line of those variables."""
    blocks, move = [objective.variables.blocks[k] for k in positions], torch.zeros_like(x)
    if not blocks:
        return
    for block in blocks:
        part = x[..., block.span]
        move[..., block.span] = seeded_normal(part, seed=7) * torch.where(part == 0, 1, part.abs())
    centre, ahead, behind = (objective.evaluate(x + t * move) for t in (0, 1, -2))
    bend = (2 * (ahead - centre) + (behind - centre)).norm(dim=-1)
    rounding = 1000 * objective.eps * (centre.norm(dim=-1) + ahead.norm(dim=-1))
    allowed = objective.eps**0.5 * (ahead - centre).norm(dim=-1) + rounding
    if (centre.isfinite().all(-1) & ~((bend <= allowed) & bend.isfinite())).any():
        names = " and ".join(block.name for block in blocks)
        raise ValueError(
            f"The residuals are not linear in {names}{' together' * (len(blocks) > 1)}. Name only "
            "what enters them as A·v + b, where A and b depend on the other variables."
        )


def pools_by_columns(variables: Variables, owners: Array, pools: Array, linear: list[int]) -> Array:
    """Give each column of a flat matrix that is not linear one scale for all its rows.

    With Marquardt's own scales, a factorization seldom finds its best minimum.
    """
    pools = pools.copy()
    for k, block in enumerate(variables.blocks):
        if block.is_entrywise and k not in linear and len(block.shape) >= variables.batch_dims + 2:
            own = np.flatnonzero(owners == k)
            pools[own] = own[0] + (own - own[0]) % (len(own) // block.shape[variables.batch_dims])
    return pools


class VariableProjection(LevenbergMarquardt):
    """Marquardt's (1963) rule for the damping, which a trust radius would release too soon."""

    def __init__(
        self, objective: SumOfSquares, run: Run, here: Linearization, linear: list[int]
    ) -> None:
        unknowns, workspace = objective.unknowns, Workspace(objective.unknowns)
        self._is_linear, self._solver = np.isin(unknowns.owners, linear), SparseSolver()
        workspace.damped = 1.0 - self._is_linear
        workspace.pools = pools_by_columns(
            objective.variables, unknowns.owners, unknowns.pools, linear
        )
        super().__init__(objective, run, here, workspace)
        start = self._without_twins(here)
        if run.maxiter and (there := objective.linearize(self._settled(start))).is_finite:
            self.move(there)
        self._damping = FIRST_DAMPING

    def _without_twins(self, here: Linearization) -> Tensor:
        """Nudge a start at which linear variables do the same, as equal rates make them do.

        No gradient would ever tell them apart.
        """
        a, basis = here.matrix[:, self._is_linear], here.basis
        if not isinstance(a, np.ndarray):
            return basis.point.x
        norms, sizes = column_norms(a), basis.magnitudes()
        if np.linalg.matrix_rank(a / np.where(norms > 0, norms, 1), here.error**0.5) == a.shape[1]:
            return basis.point.x
        z = NUDGE * signed_uniform(len(sizes)) * np.where(sizes > 0, sizes, 1) * ~self._is_linear
        return basis.point.projected_step(basis.step(z))

    def move(self, there: Linearization, afresh: bool = False) -> None:
        super().move(there, afresh=True)  # the scales change with the linear variables

    def _is_worthwhile(self, y: Array) -> bool:
        # No damping shortens the linear part of a step, which may be all rounding.
        return self._damping < 1 / self.objective.eps and super()._is_worthwhile(y)

    def _damped_step(self) -> Array:
        self._damping = max(self._damping, self.model.least_damping)
        return self.model.step(self._damping)

    def _try(self, y: Array) -> None:
        x, cost, _ = self._trial(self.model, y)
        if cost < self.here.cost and self.go_to(x):
            self._damping /= DAMPING_FACTOR
        else:
            self._damping = max(self._damping, self.objective.eps) * DAMPING_FACTOR

    def _trial(self, model: Model, y: Array) -> tuple[Tensor, float, float]:
        x, cost, predicted = super()._trial(model, y)
        if np.isfinite(cost):
            cost = self.objective.value(x := self._settled(x))
        return x, cost, predicted

    def _settled(self, x: Tensor) -> Tensor:
        """Return `x` with the best linear variables, under the loss's present weights."""
        if not (here := self.objective.linearize(x)).is_finite:
            return x
        roots, a = np.sqrt(here.weights), here.matrix[:, self._is_linear]
        norms = column_norms(a, here.weights)
        scales, r = np.where(norms > 0, norms, 1.0), roots * here.residuals
        a = scaled_columns(scipy.sparse.diags_array(roots) @ a, 1 / scales)
        if isinstance(a, np.ndarray):
            y = DenseFactor(a, r, here.error * np.sqrt(max(a.shape))).step(0.0)
        else:
            upper = upper_normal_matrix(a.sorted_indices())
            y = self._solver.solve(upper, LEAST_DAMPING * here.error, -(r @ a))
        z = np.zeros(len(self._is_linear))
        z[self._is_linear] = y / scales
        settled = x + here.basis.tensor(here.basis.vectors @ z)
        return settled if self.objective.value(settled) <= here.cost else x
