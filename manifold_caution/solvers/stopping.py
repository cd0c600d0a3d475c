"""The stopping test. Success is a failed attempt to do better.

1. The gradient must match the cost.
2. With `tol`, its norm must be under `tol`. Otherwise, or if its noise is above `tol`, a Newton
   step must be negligible, or have a slope that is within the measured noise.
3. A search for negative curvature must find nothing along which the cost really falls.

A Newton step that fails the test is taken, and the run goes on.
"""

import numpy as np

from .gradient_check import begin_check
from .iteration import hand_over, negligible_length, rounding_of_cost, tolerance
from .methods.conjugate_gradients import (
    AT_BOUNDARY,
    IN_DOUBT,
    PRODUCT_ERROR,
    SOLVED,
    begin_solve,
)
from .methods.trust_regions import aim, give_up, inner_limit
from .noise import LAST_DIGITS, begin_noise
from .state import (
    ACCEPT,
    ITERATE,
    NEWTON_TRIAL,
    SADDLE_SEARCH,
    VERDICT_CHECKED,
    VERDICT_NOISE,
    VERDICT_SLOPE_NOISE,
    VERDICT_STEP,
    VERDICT_TRIAL,
    G,
    P,
    R,
    State,
    Vectors,
    finish,
    try_step,
)
from .status import MAX_ITERATIONS
from .vectors import assign, clear

SIGNIFICANT = 3.0
"""A quantity counts once it is this many times the root mean square of its noise."""
QUIET = 10.0
"""A gradient within this many times its noise may be all noise. Steps seldom land nearer."""
TOLERANCE, LOOSEST_TOLERANCE = 64, 1e-3
"""Success promises the first times √ε, which is 1e-6 in double precision, or else the second."""
REACH = 1 / 32
"""The radius of the verdict's Newton step, as a share of the point's size."""
CONDITIONS = (1e13, 1e24)
"""The Newton step is solved until no direction can hide an error, up to this condition number: in
many dimensions, where more would leave under three digits, and in few, where variables in different
units can be resolved far beyond that."""
BELOW_NOISE = (0.1, 1e-4)
"""It also ends at this share of the noise. A soft direction's error shows only in the residual's
last digits, below the noise of stiff ones. In many dimensions that is out of reach."""
MAX_FRUITLESS = 6
"""The run gives up after this many verdicts in a row with no lower cost or shorter step."""


def begin_verdict(s: State, w: Vectors) -> None:
    s.judging, s.stiffness = True, 0.0
    begin_check(s, w, VERDICT_CHECKED)


def after_check(s: State, w: Vectors) -> None:
    if s.norm <= tolerance(s) and s.gradient_error <= tolerance(s):
        s.within_noise, s.stage = False, SADDLE_SEARCH
    else:
        clear(w, P)
        begin_noise(s, w, VERDICT_NOISE)


def solve_newton(s: State, w: Vectors) -> None:
    if s.resolution > REACH * s.extent:
        give_up(s)
    elif s.only_idle and s.norm > s.gradient_noise / s.eps**0.25:
        # With a quarter of its digits above the noise, the method is only wandering.
        hand_over(s)
        s.judging, s.pairs, s.stage = False, 0, ITERATE
    else:
        target = s.gradient_noise * (BELOW_NOISE[1] if s.cg_memory > 1 else BELOW_NOISE[0])
        condition = CONDITIONS[1] if s.cg_memory > 1 else CONDITIONS[0]
        target = max(target, negligible_length(s) * s.greatest_curvature / condition)
        if s.has_model:
            # A model shows a soft direction's error in the first step, however small the gradient.
            target = max(target, s.gradient_noise)
        assign(w, R, 1.0, G)
        s.shift = 0.0
        begin_solve(s, w, target, REACH * s.extent, inner_limit(s), VERDICT_STEP)
        s.cg_doubt = max(s.gradient_noise, PRODUCT_ERROR * s.norm)
        s.quiet = s.norm <= QUIET * s.gradient_noise + target


def weigh_step(s: State, w: Vectors) -> None:
    aim(s, w)
    # In many dimensions, nearly flat directions make the step drift by more than is negligible.
    # So does noise in single precision, whose products are too coarse to solve below it.
    if s.cg_memory > 1 and not (s.cg_ending == IN_DOUBT and np.sqrt(s.eps) > PRODUCT_ERROR):
        short = s.length <= negligible_length(s) and s.cg_ending == SOLVED
    else:
        short = s.length <= _documented_length(s) / 2 and s.cg_ending != AT_BOUNDARY
    if short or not s.quiet:
        s.within_noise = s.quiet
        try_step(s, 1.0, VERDICT_TRIAL)
    else:
        begin_noise(s, w, VERDICT_SLOPE_NOISE)


def weigh_slope(s: State, w: Vectors) -> None:
    aim(s, w)
    # The norm alone would not do: noise in stiff directions could hide a soft one's error.
    allowed = SIGNIFICANT * s.slope_noise
    if s.has_model and s.cg_memory <= 1:
        # A model's step also undoes the rounding of x, which no step can. In many dimensions, those
        # slopes add up, where noise would cancel.
        allowed += s.norm * s.resolution / LAST_DIGITS
    s.within_noise = abs(s.slope) <= allowed
    try_step(s, 1.0, VERDICT_TRIAL)


def _documented_length(s: State) -> float:
    return min(TOLERANCE * np.sqrt(s.eps), LOOSEST_TOLERANCE) * s.detail


def _is_negligible(s: State) -> bool:
    longest, solved = negligible_length(s), s.cg_ending == SOLVED
    if s.monotone and s.trial_cost > s.cost:
        # A method that may not rise cannot get closer than the cost can see: some times √ε.
        longest = max(longest, _documented_length(s) / 2)
        solved = s.cg_ending != AT_BOUNDARY and s.residual <= s.cg_doubt
    # The step proves nothing unless it does to the gradient what the model said. At a kink of the
    # cost, or with a wrong Hessian, it does not.
    works = s.trial_norm <= s.norm / 2 + s.cg_target + SIGNIFICANT * s.gradient_noise
    return s.length <= longest and solved and works


def judge_newton(s: State) -> None:
    fall = s.cost - s.trial_cost
    stationary = _is_negligible(s) or (s.within_noise and not fall > rounding_of_cost(s))
    could_meet_tol = s.tol >= 0 and SIGNIFICANT * s.gradient_noise < tolerance(s)
    if stationary and not could_meet_tol:
        improves = s.trial_norm < s.norm / 2 and not (s.monotone and fall < 0)
        s.polishing = improves and s.length <= _documented_length(s) and s.nit < s.maxiter
        s.within_noise, s.kept, s.stage = True, 1.0, ACCEPT if s.polishing else SADDLE_SEARCH
        return
    progress = s.cost < s.verdict_cost - rounding_of_cost(s) or s.length < 0.9 * s.verdict_length
    s.fruitless = 0 if progress else s.fruitless + 1
    s.verdict_cost, s.verdict_length = min(s.verdict_cost, s.cost), min(s.verdict_length, s.length)
    if s.nit >= s.maxiter:
        finish(s, MAX_ITERATIONS)
    elif s.fruitless >= MAX_FRUITLESS:
        give_up(s)
    elif s.has_model and s.quiet and abs(fall) <= rounding_of_cost(s):
        s.stage = ACCEPT  # the step is along a direction so soft that only the model can judge it
    else:
        hand_over(s)
        s.radius, s.stage = max(s.radius, s.length), NEWTON_TRIAL
