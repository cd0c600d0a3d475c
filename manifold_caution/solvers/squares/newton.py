"""Finish a run with `minimize`'s trust regions and stopping test.

They see the true Hessian, which Gauss and Newton's model lacks where residuals are large, where a
loss is robust, and at a saddle. The model serves as their preconditioner, and gives each flat
variable a unit, so that the stopping test does not depend on the user's.
"""

import copy
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...caution import as_cautious
from ...manifolds import Box
from ...problems.bounds import is_box
from ...problems.objective import Differentiable, PerProblem, Product
from ...problems.point import Point, on_host
from ...problems.squares.objective import SumOfSquares
from ...problems.squares.products import column_norms
from ...problems.variables import Variables
from ..iteration import DISTANCE, ROUNDING_UNITS
from ..loop import Outcome, Solve
from ..options import Options
from ..result import HISTORY
from ..run import Run
from ..state import EGRAD, FINISHED
from ..status import Status
from .model import Model

ITERATIONS = 20
"""After this many, the point was not near after all, and Levenberg–Marquardt goes on."""
STALE = 10
"""A step that took more products than this calls for a new model, which costs about as much."""
OUTDATED = 100
"""A new model is also made if a column has shrunk by this factor, which the old one
might take for zero."""
NOISE_UNITS = 100
"""A step that is negligible changes the residuals by up to this many times their noise."""


def natural_units(objective: SumOfSquares, model: Model) -> Tensor:
    """Return a power of two for each entry of x, which is 1 for a point of a curved manifold.

    A flat entry's unit is the change that would move its residuals by their own size, which depends
    on neither its units nor its origin. It is kept between the entry's size and 1.
    """
    variables, here = objective.variables, model.here
    is_flat = np.repeat(
        [block.is_flat or is_box(block) for block in variables.blocks],
        [block.length for block in variables.blocks],
    )
    if not is_flat.any():
        return torch.ones_like(here.basis.point.x)
    resolved = NOISE_UNITS * objective.noise(here) / max(DISTANCE, ROUNDING_UNITS * objective.eps)
    squares = here.weights * np.maximum(abs(here.residuals), resolved) ** 2
    residual_norms = np.hypot(
        column_norms(here.matrix != 0, squares), np.sqrt(squares @ here.omitted)
    )
    units, sizes = np.ones(variables.length), abs(on_host(here.basis.point.x))
    units[objective.unknowns.slots] = np.where(
        model.norms > 0, residual_norms / model.norms, np.inf
    )
    units = np.clip(units, np.minimum(sizes, 1), np.maximum(sizes, 1))
    return here.basis.tensor(_power_of_two(np.where(is_flat, units, 1)))


def _power_of_two(values: Any) -> Any:
    return np.exp2(np.round(np.log2(np.where((values > 0) & (values < np.inf), values, 1))))


class Rescaled(Differentiable):
    """The cost as a function of z = x / units, and divided by `scale`."""

    def __init__(self, objective: SumOfSquares, model: Model, units: Tensor, scale: float) -> None:
        self._scale = scale
        self._objective, self.model, self._units = objective, model, units
        self.variables, self.eps = _rescaled(objective.variables, units), objective.eps
        self.has_hessian = objective.has_hessian
        if objective.is_differenced:
            self.differences = SimpleNamespace(noise=0.0, error=0.0)

    def value_and_gradient(self, z: Tensor) -> tuple[PerProblem, Tensor]:
        cost, egrad = self._objective.value_and_gradient(z * self._units)
        if self.differences is not None and np.isfinite(cost):
            here = self._objective.linearize(z * self._units)
            weighted, units = here.weights * here.residuals, on_host(self._units)
            errors = (
                here.products.errors(here.matrix, weighted) * units[self._objective.unknowns.slots]
            )
            self.differences.noise = np.linalg.norm(here.products.noise * weighted) / self._scale
            self.differences.error = np.linalg.norm(errors / self._scale)
        return cost / self._scale, egrad * self._units / self._scale

    def hessian(self, z: Tensor, autograd: bool) -> Product | None:
        if (exact := self._objective.hessian(z * self._units, autograd)) is None:
            return None
        return lambda v: (
            None if (h := exact(v * self._units)) is None else h * self._units / self._scale
        )

    def precondition(self, point: Point, covector: Tensor, shifted: bool) -> Tensor:
        egrad = point.each("pushforward", covector) / self._units * self._scale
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
    shown, first = int(run.nit), x.abs()
    if (model.scales > OUTDATED * model.norms)[model.norms > 0].any():
        model = Model(model.here, model.workspace, 0.0)
    units, scale = torch.ones_like(x), 1.0  # a tolerance on the gradient is in the user's own
    if run.tol is None:
        units = natural_units(objective, model)
        scale = float(
            _power_of_two((model.norms * on_host(units)[objective.unknowns.slots]).max() ** 2)
        )
    chosen = {"fused": False, "screen_steps": run.options.values["screen_steps"]}
    options = Options("trust-regions", chosen, run.tol, shown + allowed)
    settings = {"nit": shown, "greatest_flat_norm": float(run.tol is None)}
    cost = Rescaled(objective, model, units, scale)
    solve = Solve(cost, x / units, np.True_, options, settings)
    rows, evaluated = np.zeros((1, shown + allowed + 2, len(HISTORY.descr))), False

    def outcome(best: bool) -> Outcome:
        found = solve.outcome(run.halted, best=best)
        y = found.x * units
        egrad = objective.gradient(y) if best else solve.geometry.read(EGRAD) * scale / units
        norm = Point(objective.variables, y).gradient_norm(egrad)
        return Outcome(y, found.cost * scale, norm, found.status, egrad)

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
            found = outcome(best=pending != FINISHED and run.halted is not Status.CALLBACK)
            # An entry that has all but vanished was tested in a unit that is now far too large.
            vanished = (first >= units / 4) & (OUTDATED * found.x.abs() < first) & (units < 1)
            is_void = found.status == Status.CONVERGED and vanished.any()
            return found._replace(status=Status.MAX_ITERATIONS) if is_void else found
        evaluated = solve.serve(pending)
