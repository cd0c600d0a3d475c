"""The feasible set as the certificate sees it: a manifold of the held rows, with a boundary."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...problems.constraints import MISMATCH, NOISE_MARGIN, random_neighbour
from ...problems.objective import PerProblem
from ...problems.point import on_host
from ..second_order.chart import Chart, Entries, vanishing_share
from . import subproblem
from .model import Array, Model, Sample
from .subproblem import Face

RESTORATIONS = 12
"""Chord steps back to the constraints. From 1/4 away, each gains a factor of about 4."""


class FeasibleChart(Chart):
    """The Lagrangian function f − Σ λ·c in a model's basis, with the multipliers that fit best."""

    is_bounded = True

    def __init__(self, model: Model) -> None:
        problem, values = model.problem, model.sample.values
        self.model, self.eps = model, problem.eps
        self.active = problem.is_equality | (values <= model.allowances)
        self.multipliers = self._fitted_multipliers()
        self.whole_gradient = abs(model.gradient) + abs(self.multipliers) @ abs(model.jacobian)
        # A row whose multiplier may be only rounding must not hide the curvature beyond it.
        rounding = problem.gradient_eps**0.5 * np.linalg.norm(model.gradient)
        self.held = problem.is_equality | (self.multipliers * model.units > rounding)
        self._faces: dict[bytes, Face] = {}
        self.cost = self._lagrangian(model.sample)
        self.gradient = self.face(model.lagrangian_gradient(self.multipliers))
        self.cost_error = abs(self.multipliers) @ model.noise / NOISE_MARGIN
        self.curved = None if model.is_flat.all() else 1.0 - model.is_flat
        if problem.is_differenced:
            of_rows = abs(self.multipliers) @ model.slope_noise * problem.constraints.is_differenced
            self.gradient_errors = model.gradient_errors + of_rows / NOISE_MARGIN
        index, self.entries = np.flatnonzero(model.is_flat), None
        if len(index):
            x = on_host(model.x)
            lengths = x, x - problem.start, problem.high - x, x - problem.low
            x, heading, up, down = (v[problem.flat] / model.scales[index] for v in lengths)
            zero = vanishing_share(self.eps) * (abs(heading) + 1)
            self.entries = Entries(
                index, abs(x), heading, zero, (up, down), 1 / model.scales[index]
            )

    def _fitted_multipliers(self) -> Array:
        """Project the gradient on the cone of the active rows' gradients."""
        model = self.model
        metric = np.eye(len(model.gradient)) * (np.linalg.norm(model.gradient) or 1.0)
        found = subproblem.solve(model, metric, model.gradient, 1e3 * model.units * ~self.active)
        return np.zeros(len(self.active)) if found is None else found.multipliers * self.active

    def _lagrangian(self, sample: Sample) -> PerProblem:
        return sample.cost - self.multipliers[self.active] @ sample.values[self.active]

    def _holding(self, rows: Array) -> Face:
        if (key := rows.tobytes()) not in self._faces:
            self._faces[key] = Face(self.model, rows)
        return self._faces[key]

    def restoration(self) -> Array:
        """Return the step that puts the held rows at zero, as far as they are above their noise."""
        model, values = self.model, self.model.sample.values
        face = self._holding(self.held | (values < 0))
        return face.restoration(np.where(abs(values) > model.noise, values, 0))

    def face(self, v: Array, holds_all: bool = False) -> Array:
        z = self._holding(self.active if holds_all else self.held).null_space
        return z @ (v @ z)

    def cone(self, v: Array) -> Array:
        model, v = self.model, self.face(v)
        found = subproblem.solve(model, np.eye(len(v)), -v, 1e3 * model.units * ~self.active)
        return 0 * v if found is None else self.face(found.step)

    def is_free(self, axis: Array) -> PerProblem:
        rows = self.model.jacobian[self.active & ~self.model.problem.is_bound] @ axis
        return super().is_free(axis) & ~rows.any()

    def nudge(self, shares: Array) -> Array:
        return self.face(shares * self.model.magnitudes)

    def sample(self, v: Array) -> tuple[PerProblem, Array]:
        sample = Sample(self.model.problem, self.model.retract(v))
        return self._lagrangian(sample), self._change(sample.x, v)

    def change(self, v: Array) -> Array:
        return self._change(self.model.retract(v), v)

    def _egrad(self, x: Tensor) -> Tensor:
        """Return the Euclidean gradient. That of a bound is constant, and is left out."""
        problem = self.model.problem
        multipliers = torch.from_numpy(self.multipliers[~problem.is_bound]).to(x)
        return problem.objective.gradient(x) - problem.constraints.linearize(x)[1](multipliers)

    @cached_property
    def _own_egrad(self) -> Tensor:
        return self._egrad(self.model.x)

    def _change(self, x: Tensor, v: Array) -> Array:
        model, base = self.model, self._own_egrad
        # Where a bound cut the step, the difference starts from a point further inside.
        lost = (on_host(x - model.x) @ model.basis / model.scales - v) * model.is_flat
        if (abs(lost) > self.eps**0.5 * np.linalg.norm(v) + 8 * self.eps * model.magnitudes).any():
            base = self._egrad(model.retract(lost))
        change, step = (
            self._egrad(x) - base,
            torch.from_numpy(model.basis @ (model.scales * v)).to(x),
        )
        covector = model.point.hessian(self._own_egrad, change, step)
        flat = model.problem.flat
        covector[flat] = change[flat]  # which bounds are held is for the face to say
        return self.face(on_host(covector) @ model.basis * model.scales)

    def value(self, v: Array) -> PerProblem:
        restored = self.restore(v)
        return np.nan if restored is None else self._lagrangian(restored)

    def restore(self, step: Array) -> Sample | None:
        """Bend a step so that it ends on the held rows and within the others."""
        model, held, longest = self.model, self.held, 2 * max(abs(step).max(), 1)
        for _ in range(RESTORATIONS):
            sample = Sample(model.problem, model.retract(step))
            values = sample.values
            if np.isnan(values).any():
                return None
            if model.holds(np.where(held, -abs(values), values)):
                return sample
            held = held | (values < 0)
            step = step + self._holding(held).restoration(values)
            if not abs(step).max() <= longest:
                return None
        return None


def has_wrong_derivatives(model: Model) -> bool:
    """Compare the gradients with the changes in the cost and the rows over a short step.

    A wrong derivative's error is in proportion to the step. Noise does not grow with the step,
    and the trapezoid rule's error grows with its cube.
    """
    problem, here = model.problem, model.sample
    errors, wrong = [], np.r_[not problem.objective.is_differenced, ~problem.is_bound]
    wrong[1:] &= not all(c.function.is_differenced for c in problem.constraints.constraints)
    for share in (problem.eps ** (1 / 3), problem.eps ** (1 / 3) / 4, problem.eps ** (1 / 3) / 16):
        sample = Sample(
            problem,
            random_neighbour(
                problem.variables, model.x, share, torch.from_numpy(problem.units).to(model.x)
            ),
        )
        change = np.r_[sample.cost - here.cost, sample.values - here.values]
        there = Model(sample)
        chord = on_host(sample.x - model.x)
        predictions, size = [], 0.0
        for end in (model, there):
            step = np.linalg.lstsq(end.directions / end.scales, chord)[0] / end.scales
            slopes = np.r_[end.gradient[None], end.jacobian]
            predictions.append(slopes @ step)
            size += np.linalg.norm(slopes, axis=1) * np.linalg.norm(step) / 2
        # Across a kink, the change is still between what the two ends predict.
        error, spread = change - np.mean(predictions, 0), np.ptp(predictions, 0)
        noise = NOISE_MARGIN * np.r_[model.cost_noise, model.noise + problem.eps * abs(here.values)]
        # A value that does not move at all has been rounded against a large constant.
        wrong = wrong & (change != 0) & (abs(error) > MISMATCH * size + spread + noise)
        errors.append(error / share)
        wrong = wrong & (abs(errors[-1] - errors[0]) < abs(errors[0]) / 2)
        if not wrong.any():
            return False
    return True
