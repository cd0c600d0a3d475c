"""Constraints by an augmented Lagrangian on the manifold (Liu and Boumal, 2020)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...manifolds.linalg import seeded_normal
from ...problems.constraints import PERTURBATION_UNITS, ConstraintSet
from ...problems.objective import Objective, PerProblem
from ...problems.point import Point, on_host
from ..iteration import DISTANCE, ROUNDING_UNITS
from ..loop import Outcome
from ..run import Run
from ..status import Status
from .lagrangian import Lagrangian
from .schedule import Round, Schedule

ROUNDS = 120
"""Sixty for each of two attempts: enough for 12 rises of the penalty, and for an error that falls
4 times a round to vanish."""
SLOPE_SAMPLES = 6
"""Random steps that estimate a gradient's norm: within a factor of 2, 19 times in 20."""
LARGEST_RESIDUAL = 1e-2
"""Success needs multipliers that cancel the cost's gradient to this share. Under a high penalty,
rounding can leave a point that is right with multipliers that are not."""


class Scaling:
    """The lengths of the variables and the units of the rows, at one point after another.

    Attributes:
        length_scale: The least length on which a variable matters. For a flat one that is 1, or
            the largest norm that it has had if that is less.
        point_size: The length of a step that would change the point altogether.
        units: An estimate of the norm of each row's gradient, so that c / unit is a distance.
        tolerances: The violation of each row that is negligible, or that rounding explains.
    """

    def __init__(self, rows: ConstraintSet, x: Tensor, greatest_sizes: Any = 0.0) -> None:
        self.rows, self.point = rows, Point(rows.variables, x)
        sizes = np.stack(self.point.sizes(), -1)
        is_scale = np.array([space.has_length_scale for space in self.point.spaces])
        self.greatest_sizes = np.fmax(greatest_sizes, sizes)
        unknown = np.where(self.greatest_sizes > 0, np.minimum(self.greatest_sizes, 1), 1)
        self.length_scale = np.where(is_scale, sizes, unknown).min(-1)
        self.point_size = np.linalg.norm(np.where(is_scale, sizes, np.maximum(sizes, 1)), axis=-1)
        self.values = rows.values(x)
        noise = rows.noise(x, self.values)
        # Short against the length scale, and long against the rounding of a large offset.
        size = np.linalg.norm(sizes, axis=-1)
        h = np.maximum(self.length_scale / 100, rows.eps**0.5 * size)
        changes = torch.stack(
            [rows.values(self.random_step(h, seed)) - self.values for seed in range(SLOPE_SAMPLES)]
        ).nan_to_num(0, 0, 0)
        typical = changes.double().norm(dim=0).to(x) / SLOPE_SAMPLES**0.5
        slopes = typical * self.column(rows.variables.length**0.5 / h)
        # A tenth, because the slopes are rough. No round resolves less than the point's rounding.
        negligible = np.maximum(
            DISTANCE / 10 * self.length_scale, PERTURBATION_UNITS * rows.eps * size
        )
        self.tolerances = torch.maximum(self.column(negligible) * slopes, noise)
        # A row that the manifold holds constant is measured against the size of its terms.
        slopes = torch.where(
            typical > noise, slopes, noise / rows.eps / self.column(self.point_size)
        )
        # A violated row that is flat here is still no further away than the point is large.
        units = torch.maximum(slopes, rows.violations(self.values) / self.column(self.point_size))
        self.units = torch.where((units > 0) & units.isfinite(), units, 1)

    def column(self, values: PerProblem) -> Tensor:
        return torch.from_numpy(np.array(values)).to(self.point.x)[..., None]

    def random_step(self, length: PerProblem, seed: int) -> Tensor:
        noise = seeded_normal(self.point.x, 10 + seed)
        step = noise * self.column(length) / noise.norm(dim=-1, keepdim=True)
        return self.point.each("projected_step", step)

    def distance(self, errors: Tensor) -> PerProblem:
        """Return the largest error as a distance, counting only what is beyond its tolerance."""
        distances = torch.where(errors.abs() <= self.tolerances, 0, errors.abs() / self.units)
        return on_host(torch.nn.functional.pad(distances, (0, 1)).amax(-1))


def solve_augmented(
    objective: Objective, rows: ConstraintSet, x: Tensor, run: Run
) -> tuple[Outcome, Tensor]:
    """Minimize the Lagrangian, update its multipliers, and repeat until they settle."""
    cost, gradient = objective.value_and_gradient(x)
    batch_shape, start = rows.variables.batch_shape, x
    lagrangian, scaling = Lagrangian(objective, rows, x), Scaling(rows, x)
    grad_norm: PerProblem = scaling.point.gradient_norm(gradient)
    run.start(cost, grad_norm)
    nearby = Point(rows.variables, scaling.random_step(scaling.point_size / 4, SLOPE_SAMPLES))
    further = np.nan_to_num(nearby.gradient_norm(objective.gradient(nearby.x)), posinf=0)
    gradient_size = np.fmax(grad_norm, further)
    gradient_size = np.where(gradient_size > 0, gradient_size, 1)
    violation = scaling.distance(rows.violations(scaling.values))
    starts = zip(*map(np.ravel, (gradient_size, scaling.point_size, violation)), strict=True)
    schedules = [Schedule(s, point_size, v, lagrangian.eps) for s, point_size, v in starts]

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
            cost, scaling = lagrangian.user_cost(x), Scaling(rows, x, scaling.greatest_sizes)
            lagrangian.multipliers = lagrangian.multipliers * scaling.column(~restarts)
        weights = scaling.column(each("penalty")) / scaling.units / scaling.units
        lagrangian.weights = pick(going, weights, lagrangian.weights)
        y, norms, statuses, in_full = x, grad_norm, each("status"), each("solves_in_full")
        for wanted, goal in ((going & ~in_full, each("goal")), (going & in_full, None)):
            if wanted.any():
                outcome = run.descend(lagrangian, y, wanted, goal=goal)
                y, norms = pick(wanted, outcome.x, y), np.where(wanted, outcome.grad_norm, norms)
                statuses = np.where(wanted, outcome.status, statuses)
        after = Scaling(rows, y, scaling.greatest_sizes)
        terms = lagrangian.terms(after.values)
        error, step_length = after.distance(terms.errors), on_host((y - x).norm(dim=-1))
        # A round does not take a negligible step, so it cannot mend a negligible error.
        is_still = in_full & (step_length == 0)
        rounding = ROUNDING_UNITS * lagrangian.eps * after.point_size
        negligible = np.maximum(DISTANCE * after.length_scale, rounding)
        error = np.where(is_still & (error <= negligible), 0, error)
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
            scaling = after if torch.equal(x, y) else Scaling(rows, x, scaling.greatest_sizes)
            cost = lagrangian.user_cost(x)
    is_feasible = scaling.distance(rows.violations(scaling.values)) == 0
    unfinished = run.halted or np.where(is_feasible, Status.STALLED, Status.INFEASIBLE)
    status: PerProblem = np.where(each("status") == Status.RUNNING, unfinished, each("status"))
    doubtful = (status == Status.CONVERGED) & (grad_norm > LARGEST_RESIDUAL * gradient_size)
    if doubtful.any():
        size = scaling.point.gradient_norm(objective.gradient(x))
        status = np.where(doubtful & (grad_norm > LARGEST_RESIDUAL * size), Status.STALLED, status)
    multipliers = lagrangian.multipliers
    worst = rows.largest_violation(scaling.values)
    worse = (status != Status.CONVERGED) & (worst > first_violation)
    if worse.any():
        x, multipliers = pick(worse, first_x, x), pick(worse, first_multipliers, multipliers)
        cost, grad_norm = lagrangian.user_cost(x), np.where(worse, first_norm, grad_norm)
    return Outcome(x, cost, grad_norm[()], status[()]), multipliers
