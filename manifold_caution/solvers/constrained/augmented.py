"""Constraints by an augmented Lagrangian on the manifold (Liu and Boumal, 2020)."""

import numpy as np
import torch
from torch import Tensor

from ...problems.constraints import ConstraintSet
from ...problems.objective import Objective, PerProblem
from ...problems.point import on_host
from ..descent import Descent
from ..result import Outcome
from ..run import Run
from ..status import Status
from .lagrangian import Lagrangian
from .scaling import SLOPE_SAMPLES, Scaling
from .schedule import Round, Schedule

ROUNDS = 120
"""Sixty for each of two attempts: enough for 12 rises of the penalty, and for an error that falls
4 times a round to vanish."""
STILL_MARGIN = 10
"""An error of this many tolerances is about what a negligible step would mend."""
LARGEST_RESIDUAL = 1e-2
"""Success needs multipliers that cancel the cost's gradient to this share. Under a high penalty,
rounding can leave a point that is right with multipliers that are not."""


def solve_augmented(
    objective: Objective, rows: ConstraintSet, x: Tensor, run: Run
) -> tuple[Outcome, Tensor]:
    """Minimize the Lagrangian, update its multipliers, and repeat until they settle."""
    cost, gradient = objective.value_and_gradient(x)
    batch_shape, start = rows.variables.batch_shape, x
    lagrangian, scaling = Lagrangian(objective, rows, x), Scaling(objective, rows, x, run.x0)
    grad_norm: PerProblem = scaling.point.gradient_norm(gradient)
    run.start(cost, grad_norm)
    nearby = scaling.random_step(np.full(batch_shape, 1 / 4), SLOPE_SAMPLES)
    further = np.nan_to_num(scaling.gradient_size(nearby, objective.gradient(nearby)), posinf=0)
    gradient_size = np.fmax(scaling.gradient_size(x, gradient), further)
    gradient_size = np.where(gradient_size > 0, gradient_size, 1)
    violation = scaling.distance(rows.violations(scaling.values))
    starts = zip(np.ravel(gradient_size), np.ravel(violation), strict=True)
    schedules = [Schedule(size, distance, lagrangian.eps) for size, distance in starts]

    def each(field: str) -> PerProblem:
        return np.reshape([getattr(schedule, field) for schedule in schedules], batch_shape)[()]

    def pick(chosen: PerProblem, these: Tensor, others: Tensor) -> Tensor:
        return torch.where(scaling.column(chosen) > 0, these, others)

    # What each problem had before its restart, and its distance from the constraints.
    first_x, first_multipliers, first_norm = x, lagrangian.multipliers, grad_norm
    first_violation: PerProblem = np.full(batch_shape, np.inf)
    for _ in range(ROUNDS):
        going = each("status") == Status.RUNNING
        if run.halted is not None or not going.any():
            break
        worst = rows.largest_violation(scaling.values)
        if np.all(worst <= first_violation):
            run.last = Outcome(x, cost, grad_norm, each("status"))
        if (restarts := each("restarts")).any():
            first_x = pick(restarts, x, first_x)
            first_norm = np.where(restarts, grad_norm, first_norm)
            first_multipliers = pick(restarts, lagrangian.multipliers, first_multipliers)
            first_violation = np.where(restarts, worst, first_violation)
            x = pick(restarts, start, x)
            cost, scaling = lagrangian.user_cost(x), scaling.at(x)
            lagrangian.multipliers = lagrangian.multipliers * scaling.column(~restarts)
        weights = scaling.column(each("penalty")) / scaling.units / scaling.units
        lagrangian.weights = pick(going, weights, lagrangian.weights)
        y, norms, statuses, in_full = x, grad_norm, each("status"), each("solves_in_full")
        for wanted, goal in (
            (going & ~in_full, each("goal") / on_host(scaling.lengths.amax(-1))),
            (going & in_full, None),
        ):
            if wanted.any():
                outcome = Descent(run, lagrangian, wanted, goal).solve(y)
                y, norms = pick(wanted, outcome.x, y), np.where(wanted, outcome.grad_norm, norms)
                statuses = np.where(wanted, outcome.status, statuses)
        after = scaling.at(y)
        terms = lagrangian.terms(after.values)
        error, step_length = after.distance(terms.errors), scaling.norm(y - x)
        # A round does not take a negligible step, so it cannot mend a negligible error.
        is_still = in_full & (step_length == 0)
        error = np.where(is_still & (after.distance(terms.errors / STILL_MARGIN) == 0), 0, error)
        # In the old units, since a row that has run away has grown steeper too.
        violation = scaling.distance(rows.violations(after.values))
        columns = going, statuses, violation, error, scaling.distance(terms.errors), step_length
        rounds = zip(schedules, *map(np.ravel, columns), strict=True)
        accepted = [
            bool(goes) and schedule.accepts(Round(Status(int(status)), *lengths))
            for schedule, goes, status, *lengths in rounds
        ]
        kept = np.reshape(accepted, batch_shape)[()]
        # Without a move, new multipliers only add the penalty times the same error again.
        if (kept := kept & ~(is_still & (norms > grad_norm))).any():
            x, grad_norm = pick(kept, y, x), np.where(kept, norms, grad_norm)
            lagrangian.multipliers = pick(kept, terms.multipliers, lagrangian.multipliers)
            scaling = after if torch.equal(x, y) else scaling.at(x)
            cost = lagrangian.user_cost(x)
    is_feasible = scaling.distance(rows.violations(scaling.values)) == 0
    unfinished = run.halted or np.where(is_feasible, Status.STALLED, Status.INFEASIBLE)
    status: PerProblem = np.where(each("status") == Status.RUNNING, unfinished, each("status"))
    if (status == Status.CONVERGED).any():
        gradient, pullback = objective.gradient(x), rows.linearize(x)[1]
        size = np.fmax(gradient_size, scaling.gradient_size(x, gradient))
        residual = scaling.gradient_size(x, gradient - pullback(lagrangian.multipliers))
        is_doubtful = (status == Status.CONVERGED) & (residual > LARGEST_RESIDUAL * size)
        status = np.where(is_doubtful, Status.STALLED, status)
    multipliers = lagrangian.multipliers
    worst = rows.largest_violation(scaling.values)
    worse = (status != Status.CONVERGED) & (worst > first_violation)
    if worse.any():
        x, multipliers = pick(worse, first_x, x), pick(worse, first_multipliers, multipliers)
        cost, grad_norm = lagrangian.user_cost(x), np.where(worse, first_norm, grad_norm)
    return Outcome(x, cost, grad_norm[()], status[()]), multipliers
