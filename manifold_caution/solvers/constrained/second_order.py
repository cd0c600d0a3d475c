"""What a point that looks like an answer is tested with: measured curvature and measured noise."""

from collections.abc import Iterator

import numpy as np
import torch

from ...manifolds.linalg import seeded_normal
from ...problems.constraints import MISMATCH, NUDGE, random_neighbour
from ...problems.point import on_host
from .bfgs import definite
from .model import Array, Model, Sample
from .subproblem import EPS, Face

NOISE_SAMPLES = 4
NOISE_MARGIN = 4
"""A normal error exceeds 4 times the largest of 4 differences from itself once in about 10⁴."""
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
        gradient = model.lagrangian_gradient(multipliers)
        for axis in axes:
            for step in (steps[axis], -steps[axis]):  # the first may leave the cost's domain
                there = Model(Sample(problem, model.retract(step * np.eye(count)[axis])))
                if there.is_finite:
                    change = model.carried_gradient(there, multipliers) - gradient
                    self.hessian[axes, axis] = change[axes] / step
                    break
        terms = abs(model.gradient) + abs(multipliers) @ abs(model.jacobian)
        self.gradient_rounding = NUDGE * problem.eps * terms + model.difference_error * model.scales
        self._rounding = problem.gradient_eps * terms / abs(steps)
        self.noise = float(
            np.linalg.norm(self.hessian - self.hessian.T) + np.linalg.norm(self._rounding[axes])
        )
        self.hessian = (self.hessian + self.hessian.T) / 2

    def convexified(self, estimate: Array) -> Array:
        """Return a positive definite matrix that has the measured curvature on the held face."""
        z = self.face.null_space
        if not z.size:
            return estimate
        values, vectors = np.linalg.eigh(z.T @ self.hessian @ z)
        vectors = z @ vectors
        values = np.maximum(abs(values), self._rounding @ vectors**2 / NUDGE)
        largest = values.max() or estimate.diagonal().max()
        values = np.maximum(values, len(z) * EPS * largest)
        across = np.eye(len(z)) - z @ z.T
        return definite(vectors * values @ vectors.T + largest * across)

    def doubtful_directions(self, touching: Array) -> Iterator[tuple[Array, float]]:
        """Yield directions of the critical cone whose curvature is not clearly positive.

        The least curvature on a cone is an eigenvalue of one of its faces. A face with none
        below the noise has no such face within it either.

        Args:
            touching: The inequalities that are active, though their multipliers are zero.
        """
        model, pending, seen = self.model, [self.held], set()
        while pending and len(seen) < MOST_FACES:
            held = pending.pop()
            if held.tobytes() in seen:
                continue
            seen.add(held.tobytes())
            z = Face(model, held).null_space
            if not z.size:
                continue
            values, vectors = np.linalg.eigh(z.T @ self.hessian @ z)
            if values[0] > self.noise:
                continue
            is_negative = values[0] < -self.noise
            if is_negative:
                least = z @ vectors[:, 0]
            else:  # a mixture of all the flat directions, along which a higher term may descend
                flat = vectors[:, values <= self.noise]
                mixture = flat @ on_host(seeded_normal(torch.empty(flat.shape[1]), seed=3))
                least = z @ mixture / np.linalg.norm(mixture)
            margin = model.problem.gradient_eps**0.5 * model.units
            blockers = [touching & (model.jacobian @ way < -margin) for way in (least, -least)]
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
    size = NUDGE * model.problem.eps * lengths
    draws = on_host(seeded_normal(torch.empty(NOISE_SAMPLES, len(lengths)), seed=4))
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
        predicted, size = 0.0, 0.0
        for end in (model, there):
            step = np.linalg.lstsq(end.directions, chord)[0]
            slopes = np.r_[end.gradient[None], end.jacobian]
            predicted += slopes @ step / 2
            size += np.linalg.norm(slopes, axis=1) * np.linalg.norm(step) / 2
        error = change - predicted
        noise = NOISE_MARGIN * np.r_[model.cost_noise, model.noise + problem.eps * abs(here.values)]
        # A value that does not move at all has been rounded against a large constant.
        wrong = wrong & (change != 0) & (abs(error) > MISMATCH * size + noise)
        errors.append(error / share)
        wrong = wrong & (abs(errors[-1] - errors[0]) < abs(errors[0]) / 2)
        if not wrong.any():
            return False
    return True
