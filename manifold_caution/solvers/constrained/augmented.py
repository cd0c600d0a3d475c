"""Constraints by an augmented Lagrangian on the manifold (Liu and Boumal, 2020)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...manifolds.linalg import seeded_normal
from ...problems.constraints import NUDGE, ConstraintSet
from ...problems.objective import Lanes, Objective
from ...problems.point import Point, on_host
from ..loop import Outcome
from ..run import Run
from ..status import Status
from .lagrangian import Lagrangian
from .schedule import Round, Schedule
from .tolerance import DISTANCE

ROUNDS = 60
"""Enough for 12 rises of the penalty, and for an error that falls 4 times a round to vanish."""
SLOPE_SAMPLES = 6
"""Random steps that estimate a gradient's norm: within a factor of 2, 19 times in 20."""


class Gauge:
    """The lengths of the variables and the units of the rows, at one point after another.

    Attributes:
        detail: The least length on which a variable matters. For a flat one that is 1, or the
            largest norm that it has had if that is less.
        reach: The length of a step that would change the point altogether.
        units: An estimate of the norm of each row's gradient, so that c / unit is a distance.
        tolerances: The violation of each row that is negligible, or that rounding explains.
    """

    def __init__(self, rows: ConstraintSet, x: Tensor, peaks: Any = 0.0) -> None:
        self.rows, self.point = rows, Point(rows.variables, x)
        sizes = np.stack(self.point.sizes(), -1)
        is_scale = np.array([space.has_length_scale for space in self.point.spaces])
        self.peaks = np.fmax(peaks, sizes)
        unknown = np.where(self.peaks > 0, np.minimum(self.peaks, 1), 1)
        self.detail = np.where(is_scale, sizes, unknown).min(-1)
        self.reach = np.linalg.norm(np.where(is_scale, sizes, np.maximum(sizes, 1)), axis=-1)
        self.values = rows.values(x)
        noise = rows.noise(x, self.values)
        # Short against the detail, and long against the rounding of a large offset.
        size = np.linalg.norm(sizes, axis=-1)
        h = np.maximum(self.detail / 100, rows.eps**0.5 * size)
        changes = torch.stack(
            [rows.values(self.random_step(h, seed)) - self.values for seed in range(SLOPE_SAMPLES)]
        ).nan_to_num(0, 0, 0)
        typical = changes.double().norm(dim=0).to(x) / SLOPE_SAMPLES**0.5
        slopes = typical * self.column(rows.variables.length**0.5 / h)
        # A tenth, because the slopes are rough. No round resolves less than the point's rounding.
        negligible = np.maximum(DISTANCE / 10 * self.detail, NUDGE * rows.eps * size)
        self.tolerances = torch.maximum(self.column(negligible) * slopes, noise)
        # A row that the manifold holds constant is measured against the size of its terms.
        slopes = torch.where(typical > noise, slopes, noise / rows.eps / self.column(self.reach))
        # A violated row that is flat here is still no further away than the point is large.
        units = torch.maximum(slopes, rows.violations(self.values) / self.column(self.reach))
        self.units = torch.where((units > 0) & units.isfinite(), units, 1)

    def column(self, lanes: Lanes) -> Tensor:
        return torch.from_numpy(np.array(lanes)).to(self.point.x)[..., None]

    def random_step(self, length: Lanes, seed: int) -> Tensor:
        noise = seeded_normal(self.point.x, 10 + seed)
        step = noise * self.column(length) / noise.norm(dim=-1, keepdim=True)
        return self.point.each("projected_step", step)

    def distance(self, errors: Tensor) -> Lanes:
        """Return the largest error as a distance, counting only what is beyond its tolerance."""
        distances = torch.where(errors.abs() <= self.tolerances, 0, errors.abs() / self.units)
        return on_host(torch.nn.functional.pad(distances, (0, 1)).amax(-1))


def solve_augmented(
    objective: Objective, rows: ConstraintSet, x: Tensor, run: Run
) -> tuple[Outcome, Tensor]:
    """Minimize the Lagrangian, update its multipliers, and repeat until they settle."""
    cost, gradient = objective.value_and_gradient(x)
    lanes, lagrangian, gauge = rows.variables.lanes, Lagrangian(objective, rows, x), Gauge(rows, x)
    grad_norm: Lanes = _gradient_norm(gauge.point, gradient)
    run.start(cost, grad_norm)
    nearby = Point(rows.variables, gauge.random_step(gauge.reach / 4, SLOPE_SAMPLES))
    further = np.nan_to_num(_gradient_norm(nearby, objective.gradient(nearby.x)), posinf=0)
    strength = np.fmax(grad_norm, further)
    strength = np.where(strength > 0, strength, 1)
    violation = gauge.distance(rows.violations(gauge.values))
    starts = zip(*map(np.ravel, (strength, gauge.reach, violation)), strict=True)
    schedules = [Schedule(s, reach, v, lagrangian.eps) for s, reach, v in starts]

    def each(field: str) -> Lanes:
        return np.reshape([getattr(schedule, field) for schedule in schedules], lanes)[()]

    def pick(chosen: Lanes, these: Tensor, others: Tensor) -> Tensor:
        return torch.where(gauge.column(chosen) > 0, these, others)

    for _ in range(ROUNDS):
        going = each("status") == Status.RUNNING
        if run.halted is not None or not going.any():
            break
        run.last = Outcome(x, cost, grad_norm, each("status"))
        weights = gauge.column(each("penalty")) / gauge.units / gauge.units
        lagrangian.weights = pick(going, weights, lagrangian.weights)
        y, norms, statuses, thorough = x, grad_norm, each("status"), each("is_thorough")
        for wanted, goal in ((going & ~thorough, each("goal")), (going & thorough, None)):
            if wanted.any():
                outcome = run.descend(lagrangian, y, wanted, goal=goal)
                y, norms = pick(wanted, outcome.x, y), np.where(wanted, outcome.grad_norm, norms)
                statuses = np.where(wanted, outcome.status, statuses)
        after = Gauge(rows, y, gauge.peaks)
        terms = lagrangian.terms(after.values)
        error, travel = after.distance(terms.errors), on_host((y - x).norm(dim=-1))
        # A round does not take a negligible step, so a higher penalty would only spoil λ.
        is_still = thorough & (travel == 0)
        error = np.where(is_still & (error <= DISTANCE * after.detail), 0, error)
        # In the old units, since a row that has run away has grown steeper too.
        violation = gauge.distance(rows.violations(after.values))
        columns = going, statuses, violation, error, gauge.distance(terms.errors), travel
        rounds = zip(schedules, *map(np.ravel, columns), strict=True)
        verdicts = [
            bool(goes) and schedule.accepts(Round(Status(int(status)), *lengths))
            for schedule, goes, status, *lengths in rounds
        ]
        kept = np.reshape(verdicts, lanes)[()]
        if kept.any():
            x, grad_norm = pick(kept, y, x), np.where(kept, norms, grad_norm)
            lagrangian.multipliers = pick(kept, terms.multipliers, lagrangian.multipliers)
            gauge = after if torch.equal(x, y) else Gauge(rows, x, gauge.peaks)
            cost = lagrangian.shown_cost(x)
    is_feasible = gauge.distance(rows.violations(gauge.values)) == 0
    unfinished = run.halted or np.where(is_feasible, Status.STALLED, Status.INFEASIBLE)
    status: Lanes = np.where(each("status") == Status.RUNNING, unfinished, each("status"))
    return Outcome(x, cost, grad_norm[()], status[()]), lagrangian.multipliers


def _gradient_norm(point: Point, egrad: Tensor) -> Lanes:
    return point.length(point.each("sharp", point.each("stationarity", egrad)))
