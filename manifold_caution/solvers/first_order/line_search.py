"""The Armijo, strong Wolfe and non-monotone line searches (Nocedal and Wright, chapter 3)."""

import numpy as np

from .state import G_TRIAL, NON_MONOTONE, RECENT_COSTS, STRONG_WOLFE, Gram, S, State, Table

C1 = 1e-4
"""Armijo's constant: the share of the predicted decrease that a step must achieve."""
WINDOW = 10
"""The non-monotone search measures from the highest of this many costs, as Grippo et al. do."""
MAX_TRIALS = 30
"""Enough to shorten a step by 1 / ε, at the least factor that interpolation takes."""
LEAST_GROWTH, DEFAULT_GROWTH, MOST_GROWTH = 1.1, 4.0, 20.0
"""Factors by which a step is lengthened. The first two are Moré and Thuente's, and the second is
used when the slopes predict nothing. The last keeps a nearly flat secant from overshooting."""

ACCEPTED, GOES_ON, FAILED = range(3)


def rounding_of_cost(s: State) -> float:
    """Return a change in cost so small that slopes are to be trusted in its place."""
    return 4 * max(s.eps * (abs(s.cost) + s.terms), s.cost_error)


def actual_decrease(s: State, gram: Gram) -> float:
    """Return the decrease at the trial point. Within rounding, the trapezoid rule gives it."""
    decrease = s.cost - s.trial_cost
    if abs(decrease) <= rounding_of_cost(s):
        return -(s.linear_change + gram[G_TRIAL, S]) / 2
    return decrease


def begin_search(s: State, table: Table) -> None:
    """Choose the first trial along a direction that descends: t, or if that is NaN a guess."""
    s.reference = s.cost
    if s.search == NON_MONOTONE:
        table[RECENT_COSTS, s.costs_seen % WINDOW] = s.cost
        s.costs_seen += 1
        for i in range(min(s.costs_seen, WINDOW)):
            s.reference = max(s.reference, table[RECENT_COSTS, i])
    if not s.t > 0 and s.curvature > 0:
        s.t = -s.slope / (s.curvature * s.length * s.length)
    elif not s.t > 0:
        first = DEFAULT_GROWTH * s.step_length if s.step_length > 0 else s.least_size / 2
        s.t = first / s.length
    s.t = min(s.t, s.max_step_ratio * s.point_size / s.length)
    s.low_t, s.low_rise, s.low_slope, s.high_t = 0.0, 0.0, s.slope, np.inf
    s.best_t, s.best_rise, s.attempts, s.takes_best = 0.0, np.inf, 0, False


def assess_trial(s: State, gram: Gram) -> int:
    """Judge the trial point. If the search goes on, t is the next step to try."""
    rise, noise = s.trial_cost - s.cost, rounding_of_cost(s)
    within_rounding, longest = abs(rise) <= noise, s.max_step_ratio * s.point_size / s.length
    if s.clipped:
        # The path has bent along a bound, so the prediction is for the step as it was taken.
        predicted = -s.linear_change
        lower = predicted > 0 and actual_decrease(s, gram) + s.reference - s.cost >= C1 * predicted
    elif within_rounding:
        # Once costs cannot tell two points apart, slopes still can (Hager and Zhang, 2005).
        lower = s.search == NON_MONOTONE or s.trial_slope <= (2 * C1 - 1) * s.slope
    else:
        lower = s.trial_cost <= s.reference + C1 * s.t * s.slope
    lower = lower and s.trial_length > 0 and not (s.monotone and rise > 0)
    if s.clipped or s.search == NON_MONOTONE or (s.t >= longest and s.trial_slope < 0):
        long_enough = True
    elif s.search == STRONG_WOLFE:
        long_enough = abs(s.trial_slope) <= -s.c2 * s.slope
    else:
        # A step too short to change either cost or slope is no evidence of progress.
        long_enough = not within_rounding or abs(s.trial_slope - s.slope) >= -10 * C1 * s.slope
    if lower and (long_enough or s.takes_best):
        return ACCEPTED
    if lower and not within_rounding and rise < s.best_rise:
        s.best_t, s.best_rise = s.t, rise
    if (lower and s.trial_slope < 0 and rise <= s.low_rise + noise) or s.trial_length == 0:
        s.low_t, s.low_rise, s.low_slope = s.t, rise, s.trial_slope
    else:
        s.high_t, s.high_rise, s.high_slope = s.t, rise, s.trial_slope
    s.attempts += 1
    width = s.high_t - s.low_t
    narrow = width * s.length <= s.eps * s.point_size or width <= s.low_t / 100
    if not (narrow or s.attempts >= MAX_TRIALS or s.takes_best):
        s.t = min(_extrapolate(s) if width == np.inf else _interpolate(s, noise), longest)
    elif s.best_t > 0 and not s.takes_best:
        # At a kink or in noise the slope never flattens. Then the best decrease has to do.
        s.t, s.takes_best = s.best_t, True
    else:
        return FAILED
    return GOES_ON


def _extrapolate(s: State) -> float:
    """Return where the secant of the slopes reaches zero, within limits."""
    growth = s.slope / (s.slope - s.low_slope)
    return s.low_t * (max(min(growth, MOST_GROWTH), LEAST_GROWTH) if growth > 0 else DEFAULT_GROWTH)


def _interpolate(s: State, noise: float) -> float:
    """Return the minimum of the cubic through the bracket, kept away from the bracket's ends."""
    width, rise = s.high_t - s.low_t, s.high_rise - s.low_rise
    a, b = s.low_slope * width, s.high_slope * width
    if abs(rise) <= noise:
        rise = (a + b) / 2  # the trapezoid rule, since the costs' difference is only rounding
    if rise > -100 * a:
        share = a / (2 * (a - rise))  # the parabola, which cuts so bad a step by more than a cubic
    else:
        square, cube = 3 * rise - 2 * a - b, a + b - 2 * rise
        share = -a / (square + np.sqrt(square * square - 3 * cube * a))
    if not share > 0:
        return s.low_t + 0.3 * width
    # The first cut may be deep, since a first guess can be wrong by orders of magnitude.
    return s.low_t + min(max(share, 0.1 if s.low_t > 0 else 1e-3), 0.9) * width
