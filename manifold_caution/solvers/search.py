"""Line searches: Armijo, strong Wolfe and non-monotone are three settings of one."""

import itertools
from collections import deque
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from .lanes import Lanes, larger, smaller, some, where
from .problem import Iterate
from .scales import Scales

SUFFICIENT = 1e-4
"""Armijo's constant: the share of the slope's promise that a step must keep."""
LONGEST = 4.0
"""The longest step, as a multiple of the point's size."""
TRIALS = 30
SEARCHES = ("armijo", "wolfe", "non-monotone")


@dataclass
class Search:
    """A rule for accepting a step.

    Args:
        flatness: The share of the slope that may be left at the new point, or None for Armijo.
        memory: Decrease is measured from the highest of this many last costs.
        strict: Refuse even a rise in cost that is only rounding.
    """

    flatness: float | None = None
    memory: int = 1
    strict: bool = False

    def __post_init__(self) -> None:
        self._costs: deque[Lanes] = deque(maxlen=self.memory)

    def reference(self, here: Iterate) -> Lanes:
        if self.memory == 1:
            return here.cost
        self._costs.append(here.cost)
        return np.max(self._costs, 0)

    def __call__(
        self, here: Iterate, d: Tensor, slope: Lanes, t: Lanes, active: Lanes, scales: Scales
    ) -> tuple[Iterate, Lanes]:
        """Search along `d` from the step `t`, or from a guess where that is NaN.

        Return the new point, and the problems in which no step was found.
        """
        length, noise, reference = here.length(d), scales.noise, self.reference(here)
        longest, zero = LONGEST * scales.size / length, np.float64(0)
        t = where(t > 0, t, scales.first_step(slope, length)) if some(~(t > 0)) else t
        t = where(active, smaller(t, longest), zero)
        # Each end of the bracket is (step, rise in cost, slope). `low` has the lower cost.
        low, high = (zero, zero, slope), (np.inf, np.nan, np.nan)
        pending, best, best_rise = active, zero, np.inf
        for attempt in itertools.count(1):
            trial = here.along(d, t)
            rise, end_slope = trial.cost - here.cost, here.slope_at(trial, d, t)
            # Once the cost cannot tell two points apart, the slopes still can (Hager and Zhang).
            blind = abs(rise) <= noise
            lower = trial.cost <= reference + SUFFICIENT * t * slope
            lower = where(blind, end_slope <= (2 * SUFFICIENT - 1) * slope, lower)
            if self.memory > 1:
                lower = lower | (blind & (end_slope == end_slope))
            if self.strict:
                lower = lower & (rise <= 0)
            if self.flatness is not None:
                settled = abs(end_slope) <= -self.flatness * slope
            elif self.memory > 1:
                settled = np.True_
            else:
                # A step too short to change either cost or slope is no evidence of progress.
                settled = ~blind | (abs(end_slope - slope) >= -1e-3 * slope)
            pending = pending & ~(lower & (settled | ((t >= longest) & (end_slope < 0))))
            if not some(pending):
                return trial, active & (t == 0)
            short = lower & (end_slope < 0) & (rise <= low[1] + noise)
            ends = (t, rise, end_slope)
            low = tuple(where(short, new, old) for new, old in zip(ends, low, strict=True))
            high = tuple(where(short, old, new) for new, old in zip(ends, high, strict=True))
            record = lower & ~blind & (rise < best_rise)
            best, best_rise = where(record, t, best), where(record, rise, best_rise)
            # At a kink or in noise the slope never flattens. Then the best decrease has to do.
            width = high[0] - low[0]
            narrow = (width * length <= scales.eps * scales.size) | (width <= 1e-2 * low[0])
            spent = pending & (narrow | (attempt >= TRIALS))
            following = where(spent, best, smaller(_next_step(low, high, slope, noise), longest))
            t, pending = where(pending, following, t), pending & ~spent
            if not some(pending):
                break
        return here.along(d, t) if some(t > 0) else here, active & (t == 0)


def _next_step(low: tuple, high: tuple, first_slope: Lanes, noise: Lanes) -> Lanes:
    """Return the minimum of the cubic through the bracket, or look further if it is open."""
    width, rise = high[0] - low[0], high[1] - low[1]
    a, b = low[2] * width, high[2] * width
    rise = where(abs(rise) <= noise, (a + b) / 2, rise)
    square, cube = 3 * rise - 2 * a - b, a + b - 2 * rise
    share = -a / (square + np.sqrt(square * square - 3 * cube * a))
    # A cubic hugs a far end that is very high, and would shorten the step only slowly.
    share = where(rise > -100 * a, a / (2 * (a - rise)), share)
    share = where(share > 0, smaller(larger(share, where(low[0] > 0, 0.1, 1e-3)), 0.9), 0.3)
    growth = first_slope / (first_slope - low[2])
    growth = where(growth > 0, larger(smaller(growth, 20.0), 1.1), 4.0)
    return where(width < np.inf, low[0] + share * width, growth * low[0])
