"""Constraints on top of the manifold, by an augmented Lagrangian (Liu and Boumal)."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arguments import as_tensor, choose, require
from ..manifolds.linalg import seeded_normal
from .judge import DISTANCE
from .lanes import Lanes, dot, full, larger, norm, pick, plus, scaled, some, to_host, where
from .loop import Run
from .objective import Differentiable, Objective, Product, central_differences
from .problem import Iterate, Problem
from .result import RUNNING, Result, Status, for_user
from .variables import Variables

ROUNDS = 60
STIFFEST = 1e12
"""How far the penalty may grow before the constraints are taken to be infeasible."""

Pullback = Callable[[Tensor], Tensor]
"""w -> the gradient of Σ wᵢ·cᵢ."""


class Constraint:
    """One of SciPy's constraint dicts: fun(x) = 0 for "eq", and fun(x) ≥ 0 for "ineq"."""

    def __init__(self, given: Any, name: str, variables: Variables) -> None:
        require(isinstance(given, Mapping), name, given, 'a dict with the keys "type" and "fun"')
        keys = ("type", "fun", "jac", "args")
        spec: Any = {choose(f"key of {name}:", key, keys): value for key, value in given.items()}
        self.is_inequality = choose(f"type of {name}:", spec.get("type"), ("eq", "ineq")) == "ineq"
        self.fun, self.jac, self.args = spec.get("fun"), spec.get("jac"), spec.get("args", ())
        require(callable(self.fun), f'{name}["fun"]', self.fun, "a function")
        self.name, self.variables = name, variables

    def __call__(self, x: Tensor) -> tuple[Tensor, Pullback]:
        """Return the values, as one real vector for each problem, and their pullback."""
        variables = self.variables
        if self.jac is not None:
            return self._values(variables.to_user(x)), lambda w: self._by_jacobian(x, w)
        if variables.numpy:

            def differenced(w: Tensor) -> Tensor:
                weighted = lambda y: dot(self._values(variables.to_user(y)), w)  # noqa: E731
                return central_differences(weighted, x, variables.eps)

            return self._values(variables.to_user(x)), differenced
        leaves = [leaf.requires_grad_() for leaf in variables.leaves(x)]
        with torch.enable_grad():
            values = self._values(variables.nest(leaves))
        if not values.requires_grad:
            raise TypeError(
                f'{self.name} has no autograd graph. Use torch operations, or add "jac".'
            )

        def derived(w: Tensor) -> Tensor:
            parts = torch.autograd.grad(
                values, leaves, w, retain_graph=True, materialize_grads=True
            )
            return variables.flatten(list(parts))

        return values.detach(), derived

    def _values(self, x: Any) -> Tensor:
        values, lanes = as_tensor(self.fun(x, *self.args), self.name), self.variables.lanes
        if values.is_complex():
            raise TypeError(f"{self.name} must be real. Return its real and imaginary parts apart.")
        if values.shape[: len(lanes)] != lanes:
            raise ValueError(
                f"With batch=True, {self.name} must return a leading axis of {lanes[0]} problems, "
                f"but returned shape {tuple(values.shape)}."
            )
        self.shape = values.shape
        return values.to(self.variables.given).reshape(*lanes, -1)

    def _by_jacobian(self, x: Tensor, w: Tensor) -> Tensor:
        """Apply a Jacobian of shape (constraints, *x.shape), which may be flat or SciPy-sparse."""
        variables, label = self.variables, f'{self.name}["jac"]'
        parts = []
        for block, jacobian in variables.pair(self.jac(variables.to_user(x), *self.args), label):
            sparse = hasattr(jacobian, "toarray")
            jacobian = jacobian if sparse else as_tensor(jacobian, label).detach().to(x.device)
            expected = (*w.shape, int(np.prod(block.shape[w.ndim - 1 :])))
            if np.prod(jacobian.shape) != np.prod(expected) or (
                sparse and jacobian.shape != expected
            ):
                raise ValueError(
                    f"{label} has shape {tuple(jacobian.shape)}, and needs {expected}."
                )
            if sparse:
                part = torch.from_numpy(jacobian.T @ w.numpy(force=True))
            else:
                part = w.to(jacobian.dtype).unsqueeze(-2) @ jacobian.reshape(expected)
            parts.append(part.reshape(block.shape))
        return variables.flatten(parts)


class Lagrangian:
    """The cost plus Σ (ρ/2·e² − λ·e), where e is c, or min(c, λ/ρ) for an inequality."""

    def __init__(self, objective: Objective, constraints: list[Constraint], x: Tensor) -> None:
        self.objective, self.constraints = objective, constraints
        self.variables = objective.variables
        size = self.variables.size(x, norm(x))
        # Each constraint is divided by its gradient's typical norm, so that it reads as a distance.
        self.units, self.multipliers = [], []
        for constraint in constraints:
            values, pullback = constraint(x)
            w = seeded_normal(values[(0,) * self.variables.batch_dims], 0).sign().expand_as(values)
            unit = larger(norm(pullback(w)), norm(values) / size) / values.shape[-1] ** 0.5
            self.units.append(where(unit > 0, unit, np.float64(1)))
            self.multipliers.append(torch.zeros_like(values))
        self.penalty: Lanes = full(self.variables.lanes, 0.0)
        self.plain_costs: list[tuple[Tensor, Lanes]] = []

    nfev = property(lambda self: self.objective.nfev)
    eps = property(lambda self: self.objective.eps)

    def terms(self, x: Tensor) -> list[tuple[Tensor, Tensor, Tensor, Pullback]]:
        """Return each constraint's raw values, its e, its next multiplier, and its pullback."""
        found = []
        for constraint, unit, multiplier in zip(
            self.constraints, self.units, self.multipliers, strict=True
        ):
            values, pullback = constraint(x)
            error = scaled(1 / unit, values)
            following = plus(multiplier, -self.penalty, error)
            if constraint.is_inequality:
                error = torch.minimum(error, scaled(1 / self.penalty, multiplier))
                following = following.clamp_min(0)
            found.append((values, error, following, pullback))
        return found

    def _penalised(self, x: Tensor, gradient: Tensor) -> tuple[Lanes, Tensor]:
        extra = 0.0
        for (_, error, following, pullback), unit, multiplier in zip(
            self.terms(x), self.units, self.multipliers, strict=True
        ):
            extra = extra - dot(error, multiplier + following) / 2
            gradient = gradient - pullback(scaled(1 / unit, following))
        return extra, gradient

    def value_and_gradient(self, x: Tensor) -> tuple[Lanes, Tensor]:
        cost, gradient = self.objective.value_and_gradient(x)
        extra, gradient = self._penalised(x, gradient)
        self.plain_costs = [(x, cost), *self.plain_costs[:1]]
        return cost + extra, gradient

    def gradient(self, x: Tensor) -> Tensor:
        return self._penalised(x, self.objective.gradient(x))[1]

    def hessian(self, x: Tensor, autograd: bool) -> Product | None:
        return None

    def plain_cost(self, here: Iterate) -> Lanes:
        """Return the user's cost at a point, from the last evaluations if it is among them."""
        for x, cost in self.plain_costs:
            if x is here.x:
                return cost
        return self.objective.value(here.x)


def solve_constrained(
    objective: Objective,
    constraints: list[Constraint],
    x: Tensor,
    descend: Callable[[Differentiable, Tensor, Lanes], tuple[Iterate, Lanes]],
    run: Run,
) -> Result:
    """Minimize the Lagrangian, update its multipliers, and repeat until they settle."""
    variables, lanes = objective.variables, objective.variables.lanes
    lagrangian = Lagrangian(objective, constraints, x)
    run.shown_cost = lagrangian.plain_cost
    size = variables.size(x, norm(x))
    strength = _cost_strength(Problem(objective).at(x), size)
    softest = lagrangian.penalty = 10 * strength / size
    status, last_error = full(lanes, int(RUNNING)), full(lanes, np.inf)
    feasible_within = size * max(DISTANCE / 10, 30 * objective.eps)
    for index in range(ROUNDS):
        wanted = np.equal(status, RUNNING)
        here, outcome = descend(lagrangian, x, wanted)
        x, terms = here.x, lagrangian.terms(here.x)
        error = _largest([term[1] for term in terms])
        settled = np.equal(outcome, Status.CONVERGED) & (error <= feasible_within)
        # An inner solve that stalls has still come closer, and the next may succeed.
        goes_on = (
            np.equal(outcome, Status.CONVERGED) | np.equal(outcome, Status.STALLED)
        ) & ~settled
        hopeless = (lagrangian.penalty > STIFFEST * softest) | (index == ROUNDS - 1)
        ended = where(goes_on, where(error > feasible_within, Status.INFEASIBLE, outcome), outcome)
        status = where(wanted & (~goes_on | hopeless), ended, status)
        going = np.equal(status, RUNNING)
        if run.halted is not None or not some(going):
            status = where(going, run.halted or RUNNING, status)
            break
        pairs = zip(terms, lagrangian.multipliers, strict=True)
        lagrangian.multipliers = [pick(going, term[2], old) for term, old in pairs]
        slow = going & (error > last_error / 10)
        lagrangian.penalty, last_error = where(slow, 5, 1) * lagrangian.penalty, error
    result = run.result(here, status)
    misses = [
        t[0].clamp_max(0) if c.is_inequality else t[0]
        for t, c in zip(terms, constraints, strict=True)
    ]
    result.violation = for_user(variables, _largest(misses))
    for term, unit, constraint in zip(terms, lagrangian.units, constraints, strict=True):
        multiplier = scaled(1 / unit, term[2]).reshape(constraint.shape)
        result.multipliers.append(multiplier.numpy() if variables.numpy else multiplier)
    return result


def _cost_strength(here: Iterate, size: Lanes) -> Lanes:
    """Return a typical norm of the gradient, which is not zero at a stationary start."""
    away = here.along(here.random_tangent(seed=3), size / 4)
    strength = larger(away.grad_norm, here.grad_norm)
    return where(strength > 0, strength, np.float64(1))


def _largest(vectors: list[Tensor]) -> Lanes:
    return to_host(torch.cat(vectors, -1).abs().amax(-1))
