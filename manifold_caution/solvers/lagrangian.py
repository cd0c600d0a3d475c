"""Constraints on top of the manifold, by an augmented Lagrangian (Liu and Boumal)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..problems.constraints import Constraint
from ..problems.objective import Differentiable, Objective, Product
from .judge import DISTANCE
from .lanes import Lanes, dot, full, larger, pick, scaled, some, to_host, where
from .loop import Run
from .problem import Iterate, Problem
from .result import RUNNING, Result, Status, for_user
from .scales import Scales

ROUNDS = 60
STIFFEST = 1e12
"""How far the penalty may grow before the constraints are taken to be infeasible."""

Descend = Callable[[Differentiable, Tensor, Lanes, Lanes], tuple[Iterate, Lanes]]


class Terms(NamedTuple):
    """All the constraints at one point, side by side."""

    violations: Tensor
    errors: Tensor
    """c, or min(c, λ/w) for an inequality: zero only if it holds and its multiplier is right."""
    multipliers: Tensor
    """The next estimate."""


class Lagrangian:
    """The cost plus Σ (w/2·e² − λ·e) over the errors e, with the weights w = penalty / unit².

    A constraint's unit is the norm of its gradient, so that e / unit reads as a distance.
    """

    def __init__(self, objective: Objective, constraints: list[Constraint], x: Tensor) -> None:
        self.objective = objective
        self.constraints = constraints
        self.variables = objective.variables
        values = [constraint.values(x) for constraint in constraints]
        for constraint, value in zip(constraints, values, strict=True):
            if not self.variables.lanes and value.isnan().any():
                raise ValueError(f"{constraint.name} is NaN at x0. Start inside its domain.")
        self.counts = [value.shape[-1] for value in values]
        kinds = [
            torch.full((n,), c.is_inequality) for n, c in zip(self.counts, constraints, strict=True)
        ]
        self._is_inequality = torch.cat(kinds).to(x.device)
        self.multipliers = self.weights = torch.zeros_like(torch.cat(values, -1))
        self._recent_costs: list[tuple[Tensor, Lanes]] = []

    nfev = property(lambda self: self.objective.nfev)
    eps = property(lambda self: self.objective.eps)

    def values(self, x: Tensor) -> Tensor:
        return torch.cat([constraint.values(x) for constraint in self.constraints], -1)

    def units(self, here: Iterate, reach: Lanes) -> Tensor:
        """Estimate the norm of each constraint's gradient, from a few random steps."""
        values, h = self.values(here.x), reach / 100
        changes = [
            self.values(here.retract(here.random_tangent(10 + i), h)) - values for i in range(6)
        ]
        typical = torch.stack(changes).nan_to_num(0, 0, 0).norm(dim=0)
        slopes = scaled((self.variables.length / len(changes)) ** 0.5 / h, typical)
        # A violated constraint that is flat here is still no further away than the point is large.
        units = torch.maximum(slopes, scaled(1 / reach, self._violations(values).abs()))
        return torch.where(units > 0, units, 1)

    def _violations(self, values: Tensor) -> Tensor:
        return torch.where(self._is_inequality, values.clamp_max(0), values)

    def terms(self, values: Tensor) -> Terms:
        slack = torch.minimum(values, self.multipliers / self.weights)
        errors = torch.where(self._is_inequality, slack, values)
        following = self.multipliers - self.weights * values
        following = torch.where(self._is_inequality, following.clamp_min(0), following)
        return Terms(self._violations(values), errors, following)

    def _penalised(self, x: Tensor, gradient: Tensor) -> tuple[Lanes, Tensor]:
        values, pullbacks = zip(*(constraint(x) for constraint in self.constraints), strict=True)
        terms = self.terms(torch.cat(values, -1))
        for pullback, part in zip(pullbacks, terms.multipliers.split(self.counts, -1), strict=True):
            gradient = gradient - pullback(part)
        return -dot(terms.errors, self.multipliers + terms.multipliers) / 2, gradient

    def value_and_gradient(self, x: Tensor) -> tuple[Lanes, Tensor]:
        cost, gradient = self.objective.value_and_gradient(x)
        extra, gradient = self._penalised(x, gradient)
        self._recent_costs = [(x, cost), *self._recent_costs[:1]]
        return cost + extra, gradient

    def gradient(self, x: Tensor) -> Tensor:
        return self._penalised(x, self.objective.gradient(x))[1]

    def hessian(self, x: Tensor, autograd: bool) -> Product | None:
        return None

    def plain_cost(self, here: Iterate) -> Lanes:
        """Return the user's cost at a point, from the last evaluations if it is among them."""
        for x, cost in self._recent_costs:
            if x is here.x:
                return cost
        return self.objective.value(here.x)


def solve_constrained(
    objective: Objective, constraints: list[Constraint], x: Tensor, descend: Descend, run: Run
) -> Result:
    """Minimize the Lagrangian, update its multipliers, and repeat until they settle."""
    variables, lagrangian = objective.variables, Lagrangian(objective, constraints, x)
    run.shown_cost, here = lagrangian.plain_cost, Problem(objective).at(x)
    scales = Scales(here)
    reach = scales.detail
    softest = penalty = _first_penalty(here, reach)
    units, terms = lagrangian.units(here, reach), None
    status, last_error = full(variables.lanes, int(RUNNING)), full(variables.lanes, np.inf)
    going = np.equal(status, RUNNING)
    try:
        for index in range(ROUNDS):
            weights = scaled(penalty, units.reciprocal()) / units
            lagrangian.weights = pick(going, weights, lagrangian.weights)
            here, outcome = descend(lagrangian, here.x, going, softest)
            terms = lagrangian.terms(lagrangian.values(here.x))
            scales.locate(here)
            # A start close to zero misjudges the variables' size, and so the penalty.
            if some(grew := going & (scales.detail > 100 * reach)):
                reach = where(grew, scales.detail, reach)
                fresh = _first_penalty(Problem(objective).at(here.x), reach)
                softest, penalty = where(grew, fresh, softest), where(grew, fresh, penalty)
            units = lagrangian.units(here, scales.detail)
            error = _largest(terms.errors / units)
            feasible = error <= larger(DISTANCE / 10 * scales.detail, 30 * scales.eps * scales.size)
            converged = np.equal(outcome, Status.CONVERGED)
            # An inner solve that stalls has still come closer, and the next may succeed.
            goes_on = where(converged, ~feasible | grew, np.equal(outcome, Status.STALLED))
            hopeless = (penalty > STIFFEST * softest) | (index == ROUNDS - 1)
            ended = where(goes_on & ~feasible, Status.INFEASIBLE, outcome)
            status = where(going & (~goes_on | hopeless), ended, status)
            going = np.equal(status, RUNNING)
            if run.halted is not None or not some(going):
                break
            lagrangian.multipliers = pick(going & ~grew, terms.multipliers, lagrangian.multipliers)
            penalty, last_error = where(going & (error > last_error / 10), 5, 1) * penalty, error
    except KeyboardInterrupt:
        if terms is None:
            raise
        run.halted, terms = Status.INTERRUPTED, lagrangian.terms(lagrangian.values(here.x))
    assert terms is not None
    result = run.result(here, where(going, run.halted or RUNNING, status))
    result.violation = for_user(variables, _largest(terms.violations))
    for constraint, part in zip(
        constraints, terms.multipliers.split(lagrangian.counts, -1), strict=True
    ):
        multiplier = part.reshape(constraint.shape)
        result.multipliers.append(multiplier.numpy() if variables.numpy else multiplier)
    return result


def _first_penalty(here: Iterate, reach: Lanes) -> Lanes:
    """Return a penalty that outweighs the cost's gradient, here or nearby, within the `reach`."""
    strength = larger(here.along(here.random_tangent(seed=3), reach / 4).grad_norm, here.grad_norm)
    return 10 * where(strength > 0, strength, 1.0) / reach


def _largest(values: Tensor) -> Lanes:
    return to_host(torch.nn.functional.pad(values.abs(), (0, 1)).amax(-1))  # there may be none
