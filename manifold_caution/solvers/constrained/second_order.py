"""What a point that looks like an answer is tested with: measured curvature and measured noise."""

from collections.abc import Iterator

import numpy as np
import torch

from ...manifolds.linalg import seeded_normal
from ...problems.constraints import (
    MISMATCH,
    NOISE_MARGIN,
    NOISE_SAMPLES,
    PERTURBATION_UNITS,
    random_neighbour,
)
from ...problems.point import on_host
from .bfgs import definite
from .model import Array, Model, Sample
from .subproblem import EPS, Face

STRETCH = 16
"""A step this much longer finds the same curvature, or at a kink this much less."""
KINK_MARGIN = 1e3
"""A jump must be this many times the rounding of the gradient, which sums of many terms reach."""
MOST_FACES = 256
"""Whether a matrix is positive on a cone is NP-hard. This covers all the faces of 8 rows."""


class Curvature:
    """The Lagrangian's Hessian, from a difference of gradients along each axis that can move.

    Args:
        held: The rows whose multipliers keep them active.
        lengths: Each axis's scale for the differences, in the model's units.
    """

    def __init__(self, model: Model, multipliers: Array, held: Array, lengths: Array) -> None:
        problem = model.problem
        self.model, self.held, self.face = model, held, Face(model, held)
        count = len(model.scales)
        self.hessian = np.zeros((count, count))
        steps = _inward(model, problem.gradient_eps**0.5 * lengths)
        pinned = (model.jacobian[held & problem.is_bound] != 0).any(0)
        axes = np.flatnonzero(~pinned) if self.face.null_space.size else np.arange(0)
        self._multipliers = multipliers
        for axis in axes:
            self.hessian[axes, axis] = self._column(int(axis), steps[axis])[axes]
        terms = abs(model.gradient) + abs(multipliers) @ abs(model.jacobian)
        self.gradient_rounding = (
            PERTURBATION_UNITS * problem.eps * terms + model.difference_error * model.scales
        )
        self._rounding = problem.gradient_eps * terms / abs(steps)
        self.noise = float(
            np.linalg.norm(self.hessian - self.hessian.T) + np.linalg.norm(self._rounding[axes])
        )
        curvature, again = self._remeasure(steps)
        self.has_kink = again < curvature / STRETCH**0.5
        """Whether the gradient jumps nearby, so that a short Newton step proves nothing."""
        # A one-sided difference sees an inflection as a curvature of the order of its step.
        self.truncation = abs(again - curvature) + STRETCH * problem.gradient_eps**0.5 * curvature
        self.hessian = (self.hessian + self.hessian.T) / 2

    def _column(self, axis: int, length: float) -> Array:
        model, unit = self.model, np.arange(len(self.hessian)) == axis
        for step in (length, -length):  # the first may leave the cost's domain
            there = Model(Sample(model.problem, model.retract(step * unit)))
            if there.is_finite:
                gradient = model.carried_gradient(there, self._multipliers)
                return (gradient - model.lagrangian_gradient(self._multipliers)) / step
        return np.zeros(len(unit))

    def _remeasure(self, steps: Array) -> tuple[float, float]:
        """Return an axis's curvature, the greatest, over its step and a longer one. Or zeros."""
        z = self.face.null_space
        if not z.size:
            return 0.0, 0.0
        curvatures = np.linalg.norm(z.T @ self.hessian, axis=0)
        axis = int(np.argmax(curvatures * abs(steps)))
        rounding = np.linalg.norm(self.gradient_rounding + self._rounding * abs(steps))
        if curvatures[axis] * abs(steps[axis]) <= KINK_MARGIN * rounding:
            return 0.0, 0.0
        longer = _inward(self.model, STRETCH * abs(steps))[axis]
        return float(curvatures[axis]), float(np.linalg.norm(self._column(axis, longer) @ z))

    def convexified(self, estimate: Array) -> Array:
        """Return a positive definite matrix that has the measured curvature on the held face."""
        z = self.face.null_space
        if not z.size:
            return estimate
        values, vectors = np.linalg.eigh(z.T @ self.hessian @ z)
        vectors = z @ vectors
        values = np.maximum(abs(values), self._rounding @ vectors**2 / PERTURBATION_UNITS)
        largest = values.max() or estimate.diagonal().max()
        values = np.maximum(values, len(z) * EPS * largest)
        across = np.eye(len(z)) - z @ z.T
        return definite(vectors * values @ vectors.T + largest * across)

    def nonconvex_directions(self, weakly_active: Array) -> Iterator[tuple[Array, float]]:
        """Yield directions of the critical cone whose curvature is not clearly positive.

        The least curvature on a cone is an eigenvalue of one of its faces. A face with none
        below the noise has no such face within it either.

        Args:
            weakly_active: The inequalities that are active, though their multipliers are zero.
        """
        model, pending, seen = self.model, [self.held], set[bytes]()
        while pending and len(seen) < MOST_FACES:
            held = pending.pop()
            if held.tobytes() in seen:
                continue
            seen.add(held.tobytes())
            z = Face(model, held).null_space
            if not z.size:
                continue
            values, vectors = np.linalg.eigh(z.T @ self.hessian @ z)
            if values[0] > self.noise + self.truncation:
                continue
            is_negative = values[0] < -self.noise
            if is_negative:
                least = z @ vectors[:, 0]
            else:  # a mixture of all the flat directions, along which a higher term may descend
                flat = vectors[:, values <= self.noise + self.truncation]
                mixture = flat @ on_host(
                    seeded_normal(torch.empty(flat.shape[1], device="cpu"), seed=3)
                )
                least = z @ mixture / np.linalg.norm(mixture)
            margin = model.problem.gradient_eps**0.5 * model.units
            blockers = [weakly_active & (model.jacobian @ way < -margin) for way in (least, -least)]
            for way, blocking in zip((least, -least), blockers, strict=True):
                if not blocking.any():
                    yield way, float(values[0]) * is_negative
            if all(blocking.any() for blocking in blockers):
                if is_negative:
                    singles = np.eye(len(held), dtype=bool)[blockers[0] | blockers[1]]
                    pending += [held | single for single in singles]
                pending += [held | blocking for blocking in blockers]


def _inward(model: Model, steps: Array) -> Array:
    """Return the steps, turned and shortened so that each stays inside the `Box`."""
    is_bound = model.problem.is_bound
    rows, slack = model.jacobian[is_bound], model.sample.values[is_bound, None]
    ahead = np.where(rows < 0, slack / -rows, np.inf).min(0, initial=np.inf)
    behind = np.where(rows > 0, slack / rows, np.inf).min(0, initial=np.inf)
    backward = (ahead < steps) & (behind > ahead)
    return np.where(backward, -np.minimum(steps, behind), np.minimum(steps, ahead))


def rounding_neighbours(model: Model, lengths: Array) -> list[Model]:
    """Return models a few units in the last place away, which differ from this one by noise."""
    size = PERTURBATION_UNITS * model.problem.eps * lengths
    draws = on_host(seeded_normal(torch.empty(NOISE_SAMPLES, len(lengths), device="cpu"), seed=4))
    neighbours = (Model(Sample(model.problem, model.retract(size * draw))) for draw in draws)
    return [there for there in neighbours if there.is_finite]


def has_wrong_derivatives(model: Model) -> bool:
    """Compare the gradients with the changes in the cost and the rows over a short step.

    A wrong derivative's error is in proportion to the step. Noise does not grow with the step,
    and the trapezoid rule's error grows with its cube.
    """
    problem, here = model.problem, model.sample
    errors, wrong = [], np.True_
    for share in (problem.eps ** (1 / 3), problem.eps ** (1 / 3) / 4, problem.eps ** (1 / 3) / 16):
        sample = Sample(problem, random_neighbour(problem.variables, model.x, share))
        change = np.r_[sample.cost - here.cost, sample.values - here.values]
        there = Model(sample)
        chord = on_host(sample.x - model.x)
        predictions, size = [], 0.0
        for end in (model, there):
            step = np.linalg.lstsq(end.directions, chord)[0]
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
