"""What a run has learnt about its problem's scale. No test in the solvers uses an absolute one."""

import numpy as np

from .lanes import Lanes, full, larger, norm, smaller, where
from .problem import Iterate, Secant


class Scales:
    """Lengths, curvatures and rounding levels near the current point.

    Attributes:
        size: The length of a step that would change the point altogether.
        soft, stiff: The least and the greatest curvature that recent steps have met.
        curvature: The curvature along the last step, which may be negative.
        stride: The length of the last step.
        noise: A change in cost that rounding could explain.
        gradient_noise: The same for the gradient, from the projection alone.
        goal: The gradient norm that would count as converged.
    """

    def __init__(self, here: Iterate) -> None:
        lanes = here.variables.lanes
        self.soft, self.stiff = full(lanes, np.inf), full(lanes, 0.0)
        self.curvature, self.goal = full(lanes, np.nan), full(lanes, 0.0)
        self.locate(here)
        self.stride = self.size / 8

    def locate(self, here: Iterate) -> None:
        self.eps, x_norm, egrad_norm = here.problem.objective.eps, here.x_norm, here.egrad_norm
        self.size = here.variables.size(here.x, x_norm)
        # A cost near zero can be a difference of large terms, which its derivatives betray.
        terms = abs(here.cost) + egrad_norm * x_norm + self.stiff * self.size * self.size
        self.noise = 4 * self.eps * terms
        self.gradient_noise = self.eps * egrad_norm
        if not here.variables.ambient_metric:
            self.gradient_noise *= larger(here.grad_norm / norm(here.covector), 0.0)

    def learn(self, secant: Secant) -> None:
        moved = secant.moved
        # Old extremes fade, so that a start near a pole does not set the scale for good.
        self.soft = where(moved, smaller(abs(secant.curvature), 2 * self.soft), self.soft)
        self.stiff = where(
            moved, larger(np.sqrt(secant.yy) / secant.length, 0.8 * self.stiff), self.stiff
        )
        self.curvature = where(moved, secant.curvature, self.curvature)
        self.stride = where(moved, secant.length, self.stride)
        self.locate(secant.after)

    def measured(self, lanes: Lanes, curvature: Lanes) -> None:
        """Take in the curvature that a probe has found at the point itself."""
        known = lanes & (curvature < np.inf)
        self.soft = where(known, smaller(curvature, self.soft), self.soft)
        self.stiff = where(known, curvature, self.stiff)

    def first_step(self, slope: Lanes, length: Lanes) -> Lanes:
        """Guess the best multiple of a direction with this slope and length."""
        newton = -slope / (self.curvature * length * length)
        return where(self.curvature > 0, newton, 4 * self.stride / length)
