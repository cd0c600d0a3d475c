"""Finish a run with `minimize`'s trust regions and stopping test.

They see the true Hessian, which Gauss and Newton's model lacks where residuals are large, where a
loss is robust, and at a saddle. The model serves as their preconditioner, and gives each flat
variable a unit, so that the verdict does not depend on the user's.
"""

import copy
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from ...caution import as_cautious
from ...manifolds import Box
from ...problems.bounds import is_box
from ...problems.objective import Differentiable, Lanes, Product
from ...problems.point import Point, on_host
from ...problems.squares.objective import SumOfSquares
from ...problems.variables import Variables
from ..loop import Outcome, Solve
from ..options import Options
from ..result import HISTORY
from ..run import Run
from ..state import EGRAD, FINISHED
from ..status import Status
from .levenberg_marquardt import gradient_norm
from .model import Model

ITERATIONS = 20
"""After this many, the point was not near after all, and Levenberg–Marquardt goes on."""
STALE = 10
"""A step that took more products than this calls for a new model, which costs about as much."""
FORGOTTEN_START = 1e-4
"""A variable that tends to zero is still measured against this share of its starting size."""


def natural_units(objective: SumOfSquares, model: Model) -> Tensor:
    """Return a power of two for each entry of x, which is 1 for a point of a curved manifold.

    A flat entry's unit is its size. Where that is small only because the entry is near zero, it is
    the change that would move the residuals as much as a typical entry does.
    """
    variables, here = objective.variables, model.here
    is_flat = np.repeat(
        [block.is_flat or is_box(block) for block in variables.blocks],
        [block.length for block in variables.blocks],
    )
    norms, sizes = np.zeros(variables.length), abs(on_host(here.basis.point.x))
    norms[objective.unknowns.slots] = model.norms
    effects = (norms * np.maximum(sizes, FORGOTTEN_START * abs(on_host(objective.start))))[is_flat]
    effect = max(np.median(effects) if is_flat.any() else 0.0, np.sqrt(2 * here.cost))
    units = np.maximum(sizes, np.fmin(effect / norms, 1.0))
    return here.basis.tensor(np.exp2(np.round(np.log2(np.where(is_flat & (units > 0), units, 1)))))


class Rescaled(Differentiable):
    """The cost as a function of z = x / units."""

    def __init__(self, objective: SumOfSquares, model: Model, units: Tensor) -> None:
        self._objective, self.model, self._units = objective, model, units
        self.variables, self.eps = _rescaled(objective.variables, units), objective.eps
        self.has_hessian = objective.has_hessian
        if objective.is_differenced:
            self.differences = SimpleNamespace(noise=0.0, error=0.0)

    def value_and_gradient(self, z: Tensor) -> tuple[Lanes, Tensor]:
        cost, egrad = self._objective.value_and_gradient(z * self._units)
        if self.differences is not None and np.isfinite(cost):
            here = self._objective.linearize(z * self._units)
            weighted, units = here.weights * here.residuals, on_host(self._units)
            errors = (
                here.products.errors(here.matrix, weighted) * units[self._objective.unknowns.slots]
            )
            self.differences.noise = np.linalg.norm(here.products.noise * weighted)
            self.differences.error = np.linalg.norm(errors)
        return cost, egrad * self._units

    def hessian(self, z: Tensor, autograd: bool) -> Product | None:
        if (exact := self._objective.hessian(z * self._units, autograd)) is None:
            return None
        return lambda v: None if (h := exact(v * self._units)) is None else h * self._units

    def precondition(self, point: Point, covector: Tensor, shifted: bool) -> Tensor:
        egrad = point.each("pushforward", covector) / self._units
        vector = self.model.precondition(egrad, shifted)
        return point.each("coordinates", vector / self._units)


def _rescaled(variables: Variables, units: Tensor) -> Variables:
    """Return the same geometry, with each box's bounds in these units."""
    rescaled = copy.copy(variables)
    rescaled.blocks = list(map(copy.copy, variables.blocks))
    for block, unit in zip(rescaled.blocks, variables.split(units), strict=True):
        if is_box(block):
            low, high = block.manifold.geometry.bounds(unit)
            block.manifold = as_cautious(Box(low / unit, high / unit))
    return rescaled


def finish(objective: SumOfSquares, model: Model, run: Run) -> Outcome:
    """Go on from the model's point. MAX_ITERATIONS may mean only that this round is over."""
    x, allowed = model.here.basis.point.x, min(ITERATIONS, run.maxiter - run.nit)
    shown = int(run.nit)
    # A tolerance on the gradient is in the user's own units.
    units = natural_units(objective, model) if run.tol is None else torch.ones_like(x)
    chosen = {"fused": False, "screen_steps": run.options.values["screen_steps"]}
    options = Options("trust-regions", chosen, run.tol, shown + allowed)
    settings = {"nit": shown, "goal": np.nan, "peak_flat": float(run.tol is None)}
    cost = Rescaled(objective, model, units)
    solve = Solve(cost, x / units, np.True_, options, settings)
    rows, evaluated = np.zeros((1, shown + allowed + 2, len(HISTORY.descr))), False

    def outcome(best: bool) -> Outcome:
        found = solve.outcome(run.halted, best=best)
        y = found.x * units
        egrad = objective.gradient(y) if best else solve.geometry.read(EGRAD) / units
        norm = gradient_norm(Point(objective.variables, y), egrad)
        return Outcome(y, found.cost, norm, found.status, egrad)

    while True:
        steps = solve.states["cg_steps"][0]
        pending = solve.advance(rows, evaluated, 0.0)
        if solve.states["nit"][0] > shown:
            shown, now, before = shown + 1, outcome(best=False), Point(objective.variables, x)
            x = now.x
            if run.last is None or now.cost <= run.last.cost:
                run.last = now
            run.advance(
                x, now.cost, now.grad_norm, before.length(before.each("difference", x)), np.True_
            )
            if steps > STALE and (there := objective.linearize(x)).is_finite:
                cost.model = Model(there, model.workspace, 0.0)
        if pending == FINISHED or (run.halt() is not None and solve.has_started):
            return outcome(best=pending != FINISHED and run.halted is not Status.CALLBACK)
        evaluated = solve.serve(pending)
