"""Decide when a point is an answer."""

import numpy as np

from .lanes import Lanes, full, larger, smaller, some, where
from .probes import escape, probe
from .problem import Iterate
from .result import RUNNING, Status
from .scales import Scales

DISTANCE = 1e-8
"""By default, stop once the gradient puts the optimum within this share of the point's size."""
STREAK = 3
"""One step can show a stiff direction alone, so the default test must hold this many times."""
PATIENCE = 15
"""Steps without a new best cost or gradient, after which rounding may have the last word."""

_ZERO = np.int64(0)


class Judge:
    """Pauses problems that seem to be done, and then confirms or resumes them.

    Args:
        tol: A bound on the gradient's norm, or None for the default, which is free of scale.
        screen_steps: Lanczos steps in the search for negative curvature.
        stiffest: Curvature beyond this is a penalty's, and does not loosen the default tolerance.
    """

    def __init__(
        self, lanes: tuple[int, ...], tol: Lanes | None, screen_steps: int, stiffest: Lanes = np.inf
    ) -> None:
        self.tol, self.screen_steps, self._stiffest = tol, screen_steps, stiffest
        self._streak, self._idle = full(lanes, 0), full(lanes, 0)
        self._patience = full(lanes, PATIENCE)
        self._least_cost, self._least_gradient = full(lanes, np.inf), full(lanes, np.inf)

    def _within_tolerance(self, here: Iterate, scales: Scales) -> Lanes:
        if self.tol is None:
            bound = DISTANCE * smaller(scales.soft, self._stiffest) * scales.detail
        else:
            # Any point of a cost that has been scaled far down has a small gradient.
            bound = self.tol * smaller(scales.stiff * scales.detail, 1.0)
        scales.goal = where(bound < np.inf, bound, 0.0)
        return (here.grad_norm <= bound) & (bound < np.inf)

    def admit(self, here: Iterate, scales: Scales) -> Lanes:
        """Return each problem's status at the start."""
        finite = here.cost == here.cost
        self._horizon = larger(scales.size, 1.0) / scales.eps**2
        wrong = np.False_
        if some(finite):
            curvature, wrong = probe(here, finite, scales)
            scales.measured(finite, curvature)
            scales.locate(here)
        return where(finite, where(wrong, Status.WRONG_GRADIENT, RUNNING), Status.NOT_FINITE)

    def pauses(self, here: Iterate, running: Lanes, moved: Lanes, scales: Scales) -> Lanes:
        """Note a new point, and return the problems that are due for a verdict."""
        record = (here.cost < self._least_cost) | (here.grad_norm < self._least_gradient)
        self._least_cost = smaller(here.cost, self._least_cost)
        self._least_gradient = smaller(here.grad_norm, self._least_gradient)
        self._idle = where(record, _ZERO, self._idle + running)
        within = self._within_tolerance(here, scales)
        self._streak = where(within, self._streak + moved, _ZERO)
        confirmed = within & (self._streak >= STREAK) if self.tol is None else within
        return (
            confirmed
            | (here.grad_norm <= 2 * scales.gradient_noise)
            | (self._idle >= self._patience)
            | (scales.size > self._horizon)
        )

    def verdict(
        self, here: Iterate, lanes: Lanes, stuck: Lanes, spent: Lanes, nit: Lanes, scales: Scales
    ) -> tuple[Iterate, Lanes, Lanes]:
        """Judge the paused `lanes`. Return the point, the statuses, and who has left a saddle.

        `stuck` problems have found no step, and `spent` ones have no iterations left.
        """
        curvature, wrong = probe(here, lanes, scales)
        scales.measured(lanes, curvature)
        scales.locate(here)
        floor = 30 * scales.gradient_noise + scales.eps ** (2 / 3) * scales.stiff * scales.size
        idle = self._idle >= self._patience
        # Without a step, all that can be asked is that the cost could not show what is left.
        unseen = here.grad_norm**2 <= 10 * scales.stiff * scales.worst_noise
        stationary = self._within_tolerance(here, scales) | (stuck & unseen)
        stationary |= here.grad_norm <= where(idle | stuck, floor, 2 * scales.gradient_noise)
        diverged = (scales.size > self._horizon) | ~(scales.stiff * scales.worst_noise < np.inf)
        stationary &= lanes & ~wrong & ~diverged
        left = np.False_
        if some(stationary) and self.screen_steps:
            # Descent seldom ends on a saddle, but a user may well start on one.
            steps = self.screen_steps * (10 if some(stationary & (nit <= STREAK)) else 1)
            there, left = escape(here, stationary, scales, steps)
            here = here.merged(left & ~spent, there)
        status = where(spent, Status.MAX_ITERATIONS, where(stuck & ~left, Status.STALLED, RUNNING))
        status = where(stationary & ~left, Status.CONVERGED, status)
        self._patience = where(lanes & idle, 2 * self._patience, self._patience)
        self._idle = where(left | (lanes & idle), _ZERO, self._idle)
        self._streak = where(lanes, _ZERO, self._streak)
        self._least_gradient = where(left, np.inf, self._least_gradient)
        status = where(diverged, Status.DIVERGED, where(wrong, Status.WRONG_GRADIENT, status))
        return here, status, left & ~spent
