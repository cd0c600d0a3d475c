"""What a run has learnt about its problem's scale."""

import numpy as np

from .lanes import Lanes, full, larger, smaller, where
from .problem import Iterate, Secant


class Scales:
    """Lengths, curvatures and rounding levels near the current point.

    Attributes:
        size: The length of a step that would change the point altogether.
        detail: The least length on which a variable is taken to matter. Tolerances are shares of
            it, so that one variable's large offset does not excuse another's error.
        soft, stiff: The least and the greatest curvature that recent steps have met.
        curvature: The curvature along the last step, which may be negative.
        stride: The length of the last step.
        noise: A change in cost that rounding could explain.
        worst_noise: The same, should the cost be a difference of far larger terms.
        gradient_noise: The same for the gradient, from the projection alone.
        goal: The gradient norm that would count as converged.
    """

    def __init__(self, here: Iterate) -> None:
        lanes = here.variables.lanes
        self.soft, self.stiff = full(lanes, np.inf), full(lanes, 0.0)
        self.curvature, self.goal = full(lanes, np.nan), full(lanes, 0.0)
        self._peak_cost = full(lanes, 0.0)
        self._peak_norms = [full(lanes, 0.0) for _ in here.variables.blocks]
        self.locate(here)
        self.stride = self.size / 8

    def _measure_lengths(self, here: Iterate) -> None:
        square, self.detail = 0.0, np.inf
        for index, (length, is_scale) in enumerate(here.magnitudes()):
            detail = length
            if not is_scale:
                # Its units are unknown. It may pass through zero, or sit far from it.
                peak = self._peak_norms[index] = larger(length, self._peak_norms[index])
                detail = where(peak > 0, smaller(peak, 1.0), 1.0)
                length = larger(length, detail)
            square, self.detail = square + length * length, smaller(detail, self.detail)
        self.size = square**0.5

    def difference_step(self, power: float) -> Lanes:
        """Return a length for finite differences: eps**power, on the scale of the detail."""
        return (self.eps * self.size / self.detail) ** power * self.detail

    def locate(self, here: Iterate) -> None:
        self.eps, egrad_norm = here.problem.objective.eps, here.egrad_norm
        self._measure_lengths(here)
        self._peak_cost = larger(abs(here.cost), self._peak_cost)
        # A cost near zero can be a difference of large terms. Its curvature betrays them, but
        # overstates them far from the origin, so it is trusted only as far as past costs agree.
        terms = abs(here.cost) + egrad_norm * here.x_norm
        hidden = self.stiff * self.size * self.size
        self.noise = 4 * self.eps * (terms + smaller(hidden, 16 * self._peak_cost))
        self.worst_noise = 4 * self.eps * (terms + hidden)
        self.gradient_noise = self.eps * here.pull_norm()

    def learn(self, secant: Secant) -> None:
        moved = secant.moved
        # Old extremes fade, so that a start near a pole does not set the scale for good.
        faded = where(self.soft > 0, 2 * self.soft, np.inf)
        self.soft = where(moved, smaller(abs(secant.curvature), faded), self.soft)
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
