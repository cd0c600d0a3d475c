"""Measure the noise in the cost and the gradient, after Moré and Wild (2011).

It is their spread over a few points that differ from x in the last digits. So it takes in both the
rounding inside the cost, and the fact that x itself cannot be placed more finely.
"""

from typing import NamedTuple

import numpy as np

from ...problems.objective import PerProblem
from ..arrays import Vector, dots, host, namespace, norm, random, scaled, some, where
from .chart import Chart

SAMPLES = 4
"""Four give a root mean square to within about a third, which the certificate's margins cover."""
NUDGE = 2
"""Each number of x is changed by up to this many times ε, so that most round to another."""
GROWTH, MOST_GROWTHS = 32, 7
"""A cost may round its argument. Nudges grow until one shows, which reaches single precision."""
SIGNIFICANT = 3.0
"""A slope counts once it is this many times the root mean square of its noise."""


class Noise(NamedTuple):
    """The noise at one point, in its chart's units."""

    cost: PerProblem
    gradients: Vector
    """Samples, on the last axis but one, scaled so that their squares add up to a mean."""
    size: PerProblem
    """The norm of the gradient's noise."""
    resolution: PerProblem
    """The length of the `nudge`."""
    nudge: Vector
    """One of the steps, each of whose coordinates is about the least that can be taken."""

    @classmethod
    def expected(cls, chart: Chart, curvature: PerProblem) -> "Noise":
        """Return what rounding alone would give, without any evaluations."""
        nudge = chart.nudge(NUDGE * chart.eps * random(0, chart.gradient))
        sample = chart.eps * chart.whole_gradient + scaled(curvature, nudge)
        whole, size, length = np.sqrt(
            dots(*((v, v) for v in (chart.whole_gradient, sample, nudge)))
        )
        return cls(
            NUDGE * chart.eps * (abs(chart.cost) + whole), sample[..., None, :], size, length, nudge
        )

    def along(self, axes: Vector) -> Vector:
        """Return the noise in the slope along each row of `axes`.

        Its norm would not do: noise where curvature is high would hide errors where it is low.
        """
        slopes = axes @ self.gradients.mT
        return namespace(axes).linalg.vector_norm(slopes, axis=-1)

    def of_slope(self, v: Vector) -> PerProblem:
        return host(self.along(v[..., None, :]))[..., 0][()]

    def rescaled(self, factors: Vector) -> "Noise":
        """Return the same noise after each unit has been multiplied by its factor."""
        gradients, nudge = self.gradients * factors[..., None, :], self.nudge / factors
        return Noise(self.cost, gradients, _size(gradients), norm(nudge), nudge)


def _size(samples: Vector) -> PerProblem:
    return norm(samples.reshape(*samples.shape[:-2], -1))


def measure_noise(chart: Chart, wanted: PerProblem) -> Noise:
    xp, share = namespace(chart.gradient), np.full(np.shape(chart.cost), NUDGE * chart.eps)[()]
    changes: list[Vector] = []
    rises, growths = [], 0
    while len(changes) < SAMPLES:
        nudge = chart.nudge(scaled(share * wanted, random(len(changes), chart.gradient)))
        cost, change = chart.sample(nudge)
        if not changes and growths < MOST_GROWTHS and some(is_blind := cost == chart.cost):
            is_blind = is_blind & (norm(change) == 0) & (norm(nudge) > 0)
            if some(is_blind):
                share, growths = where(is_blind, GROWTH * share, share), growths + 1
                continue
        rises.append(cost - chart.cost)
        changes.append(change)
    # Two errors may not vary over so small a change: that of finite differences, and the rounding
    # that is left when the projection subtracts the gradient's normal part.
    floor = chart.eps * abs(chart.whole_gradient)
    floor = floor if chart.gradient_errors is None else floor + chart.gradient_errors
    changes += [chart.face(floor * random(SAMPLES + k, floor)) for k in range(SAMPLES)]
    samples = xp.stack(changes, -2)
    samples = xp.where(xp.isfinite(samples), samples, 0.0) / SAMPLES**0.5
    spread = np.hypot.reduce(np.where(np.isfinite(rises), rises, 0)) / SAMPLES**0.5
    least = np.maximum(chart.eps * abs(chart.cost), chart.cost_error)
    return Noise(np.maximum(spread, least), samples, _size(samples), norm(nudge), nudge)
