"""The augmented Lagrangian, as a cost that any unconstrained method can minimize."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...problems.constraints import ConstraintSet
from ...problems.objective import Differentiable, Objective, PerProblem
from ...problems.point import on_host


class Terms(NamedTuple):
    """All the rows at one point."""

    errors: Tensor
    """c, or min(c, λ/w) for an inequality: zero only if it holds and its multiplier is right."""
    multipliers: Tensor
    """The next estimate."""


class Lagrangian(Differentiable):
    """The cost plus Σ (w/2·e² − λ·e) over the errors e."""

    is_users = False

    def __init__(self, objective: Objective, rows: ConstraintSet, x: Tensor) -> None:
        self.is_smooth = not rows.is_inequality.any()
        self.objective, self.rows, self.variables = objective, rows, objective.variables
        self.multipliers = x.new_zeros(*self.variables.batch_shape, rows.count)
        self.weights = torch.ones_like(self.multipliers)
        self._recent_costs: list[tuple[Tensor, PerProblem]] = []
        self.eps, self.differences = max(objective.eps, rows.eps), objective.differences

    def terms(self, values: Tensor) -> Terms:
        is_inequality = self.rows.is_inequality
        slack = torch.minimum(values, self.multipliers / self.weights)
        following = self.multipliers - self.weights * values
        return Terms(
            torch.where(is_inequality, slack, values),
            torch.where(is_inequality, following.clamp_min(0), following),
        )

    def value_and_gradient(self, x: Tensor) -> tuple[PerProblem, Tensor]:
        cost, gradient = self.objective.value_and_gradient(x)
        values, pullback = self.rows.linearize(x)
        terms = self.terms(values)
        total = self._remember(x, cost) + self._penalty(terms)
        return total, gradient - pullback(terms.multipliers)

    def gradient(self, x: Tensor) -> Tensor:
        values, pullback = self.rows.linearize(x)
        return self.objective.gradient(x) - pullback(self.terms(values).multipliers)

    def value(self, x: Tensor) -> PerProblem:
        return self.objective.value(x) + self._penalty(self.terms(self.rows.values(x)))

    def shown(self, x: Tensor, cost: PerProblem) -> PerProblem:
        return self.user_cost(x)

    def user_cost(self, x: Tensor) -> PerProblem:
        """Return the user's cost at a point, from the last evaluations if it is among them."""
        for known, cost in self._recent_costs:
            if torch.equal(known, x):
                return cost
        return self._remember(x, self.objective.value(x))

    def _penalty(self, terms: Terms) -> PerProblem:
        return -on_host(terms.errors * (self.multipliers + terms.multipliers)).sum(-1) / 2

    def _remember(self, x: Tensor, cost: PerProblem) -> PerProblem:
        self._recent_costs = [(x.clone(), cost), *self._recent_costs[:1]]
        return cost
