"""Finish a run with `minimize`'s trust regions and certificate.

They see the true Hessian, which Gauss and Newton's model lacks where residuals are large, where a
loss is robust, and at a saddle. In a large problem, the model serves as their preconditioner.
"""

from types import SimpleNamespace

import numpy as np
from torch import Tensor

from ...problems.objective import Differentiable, PerProblem
from ...problems.point import Point
from ...problems.squares.objective import FEW_UNKNOWNS, Linearization, SumOfSquares
from ..descent import Descent
from ..result import Outcome
from ..run import Run
from ..second_order.trust_regions import DENSE_AT_ONCE
from .model import Model

ITERATIONS = 20
"""After this many, the point was not near after all, and Levenberg–Marquardt goes on."""
STALE = 10
"""A step that took more products than this calls for a new model, which costs about as much."""
OUTDATED = 100
"""A new model is also made if a column has shrunk by this factor, which the old one
might take for zero."""


class Modelled(Differentiable):
    """The cost, with what its linearization knows."""

    def __init__(self, objective: SumOfSquares, model: Model) -> None:
        self._objective, self.variables, self.eps = objective, objective.variables, objective.eps
        self.has_hessian = objective.has_hessian
        self.value, self.hessian = objective.value, objective.hessian  # type: ignore[method-assign]
        self.diagonal = np.zeros(self.variables.length)
        self.diagonal[objective.unknowns.slots] = model.greatest_norms**2
        if self.variables.length > DENSE_AT_ONCE:
            if (model.scales > OUTDATED * model.norms)[model.norms > 0].any():
                model = Model(model.here, model.workspace, 0.0)
            self.precondition = Preconditioner(objective, model)
        if objective.is_differenced:
            self.differences = SimpleNamespace(noise=0.0, errors=0 * self.diagonal)

    def value_and_gradient(self, x: Tensor) -> tuple[PerProblem, Tensor]:
        cost, egrad = self._objective.value_and_gradient(x)
        if self.differences is not None and np.isfinite(cost):
            here, errors = self._objective.linearize(x), np.zeros(len(x))
            weighted = here.weights * here.residuals
            errors[self._objective.unknowns.slots] = here.products.errors(here.matrix, weighted)
            self.differences.noise = np.linalg.norm(here.products.noise * weighted)
            self.differences.errors = errors
        return cost, egrad

    def learn_units(self, units: np.ndarray) -> None:
        self._objective.steps.units = units


class Preconditioner:
    """The model's inverse, which is made again when it has gone stale."""

    def __init__(self, objective: SumOfSquares, model: Model) -> None:
        self._objective, self._model = objective, model
        self._point, self._uses = model.here.basis.point, 0

    def __call__(self, point: Point, covector: Tensor, is_shifted: bool) -> Tensor:
        if point is not self._point:
            if self._uses > STALE and (there := self._objective.linearize(point.x)).is_finite:
                self._model = Model(there, self._model.workspace, 0.0)
            self._point, self._uses = point, 0
        self._uses += 1
        return point.coordinates(self._model.precondition(point.pushforward(covector), is_shifted))


def suits_newton_alone(objective: SumOfSquares, here: Linearization) -> bool:
    """Whether to try trust regions first, with no model.

    A dense Jacobian takes a product for each entry of x, and on large curved points its factor is
    only a preconditioner. Such points have no units to level, so products alone often do.
    """
    is_curved = objective.unknowns.projects and not len(objective.variables.flat)
    is_dear = isinstance(here.matrix, np.ndarray) and objective.unknowns.count > FEW_UNKNOWNS
    return is_curved and is_dear and objective.has_hessian


def finish(objective: SumOfSquares, model: Model, run: Run) -> Outcome:
    """Go on from the model's point. MAX_ITERATIONS may mean only that this round is over."""
    maxiter = min(run.nit + ITERATIONS, run.maxiter)
    descent = Descent(run, Modelled(objective, model), np.True_, maxiter=maxiter)
    return descent.solve(model.here.basis.point.x)
