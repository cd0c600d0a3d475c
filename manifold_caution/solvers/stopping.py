"""The stopping test, which alone grants success.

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
    BELOW_ERROR_LEVEL,
    PRODUCT_ERROR,
    SOLVED,
    begin_solve,
)
from .methods.trust_regions import give_up, inner_limit, use_model_step
from .noise import PERTURBATION_UNITS, begin_noise
from .state import (
    ACCEPT,
    ITERATE,
    NEWTON_TRIAL,
    SADDLE_SEARCH,
    STOPPING_CHECKED,
    STOPPING_NOISE,
    STOPPING_SLOPE_NOISE,
    STOPPING_STEP,
    STOPPING_TRIAL,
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
NOISE_MARGIN = 10.0
"""A gradient within this many times its noise may be all noise. Steps seldom land nearer."""
TOLERANCE, LOOSEST_TOLERANCE = 64, 1e-3
"""The documented accuracy is min(64·√ε, 1e-3): 1e-6 in double precision, and 1e-3 in single."""
NEWTON_RADIUS = 1 / 32
"""The radius of the test's Newton step, as a share of the point's size. It is far above the
documented accuracy, and short enough for the quadratic model to hold."""
LARGE_PROBLEM_CONDITION, SMALL_PROBLEM_CONDITION = 1e13, 1e24
"""The Newton equation is solved until no direction can hide an error, up to this condition number.
In a large problem, more would leave under three digits. A small one has full conjugacy, and so
resolves variables in different units far beyond that."""
LARGE_PROBLEM_NOISE_SHARE, SMALL_PROBLEM_NOISE_SHARE = 0.1, 1e-4
"""The solve also ends at this share of the gradient's noise. An error along a direction of low
curvature shows only in the residual's last digits, which a large problem cannot reach."""
MAX_FAILED_TESTS = 6
"""The run gives up after this many tests in a row with no lower cost or shorter step. Each costs a
Newton solve, and in noise one or two failures are common."""


def begin_test(s: State, w: Vectors) -> None:
    s.in_stopping_test, s.hessian_norm = True, 0.0
    begin_check(s, w, STOPPING_CHECKED)


def after_check(s: State, w: Vectors) -> None:
    if s.has_tol and s.grad_norm <= tolerance(s) and s.gradient_error <= tolerance(s):
        s.within_noise, s.stage = False, SADDLE_SEARCH
    else:
        clear(w, P)
        begin_noise(s, w, STOPPING_NOISE)


def solve_newton(s: State, w: Vectors) -> None:
    """Begin to solve Newton's equation, now that the noise is known."""
    if s.resolution > NEWTON_RADIUS * s.point_size:
        give_up(s)
    elif s.only_stagnant and s.grad_norm > s.gradient_noise / s.eps**0.25:
        # The gradient is far above its noise, so it is the method that has stalled.
        hand_over(s)
        s.in_stopping_test, s.pairs, s.stage = False, 0, ITERATE
    else:
        if s.has_full_memory:
            share, condition = SMALL_PROBLEM_NOISE_SHARE, SMALL_PROBLEM_CONDITION
        else:
            share, condition = LARGE_PROBLEM_NOISE_SHARE, LARGE_PROBLEM_CONDITION
        resolved = negligible_length(s) * s.greatest_curvature / condition
        target = max(s.gradient_noise * share, resolved)
        if s.has_model:
            # As a preconditioner, it finds an error of low curvature in the first step.
            target = max(target, s.gradient_noise)
        assign(w, R, 1.0, G)
        s.shift = 0.0
        begin_solve(s, w, target, NEWTON_RADIUS * s.point_size, inner_limit(s), STOPPING_STEP)
        s.cg_error_level = max(s.gradient_noise, PRODUCT_ERROR * s.grad_norm)
        s.may_be_noise = s.grad_norm <= NOISE_MARGIN * s.gradient_noise + target


def assess_length(s: State, w: Vectors) -> None:
    """Try the Newton step. If it is long and may be noise, first measure its slope's noise."""
    use_model_step(s, w)
    # In many dimensions, nearly flat directions make the step drift by more than is negligible.
    # So does noise in single precision, whose products are too coarse to solve below it.
    too_coarse = s.cg_ending == BELOW_ERROR_LEVEL and np.sqrt(s.eps) > PRODUCT_ERROR
    if s.has_full_memory and not too_coarse:
        short = s.length <= negligible_length(s) and s.cg_ending == SOLVED
    else:
        short = s.length <= _documented_length(s) / 2 and s.cg_ending != AT_BOUNDARY
    # Along a curved valley, each step of pure noise raises the gradient across it far above its own
    # noise. A model's step undoes that part, so its slope can still be all noise.
    is_unseen = s.has_model and s.cg_ending == SOLVED and abs(s.slope) <= rounding_of_cost(s)
    if short or not (s.may_be_noise or is_unseen):
        s.within_noise = s.may_be_noise
        try_step(s, 1.0, STOPPING_TRIAL)
    else:
        begin_noise(s, w, STOPPING_SLOPE_NOISE)


def assess_slope(s: State, w: Vectors) -> None:
    use_model_step(s, w)
    # The gradient's norm would not do: noise where curvature is high hides errors where it is low.
    allowed = SIGNIFICANT * s.slope_noise
    if s.has_model and not s.has_full_memory:
        # A model's step also undoes the rounding of x, which no step can. In many dimensions, those
        # slopes add up, where noise would cancel.
        allowed += s.grad_norm * s.resolution / PERTURBATION_UNITS
    s.within_noise = abs(s.slope) <= allowed
    try_step(s, 1.0, STOPPING_TRIAL)


def _documented_length(s: State) -> float:
    return min(TOLERANCE * np.sqrt(s.eps), LOOSEST_TOLERANCE) * s.length_scale


def _is_negligible(s: State) -> bool:
    longest, solved = negligible_length(s), s.cg_ending == SOLVED
    if s.monotone and s.trial_cost > s.cost:
        # A monotone method compares costs, and so resolves x only to about √ε.
        longest = max(longest, _documented_length(s) / 2)
        # Under a symmetry the residual rises again, once it has been down to its own error.
        solved = s.cg_drift > 0 or s.residual <= s.cg_error_level
    # The step proves nothing unless it does to the gradient what the model said. At a kink of the
    # cost, or with a wrong Hessian, it does not.
    works = s.trial_grad_norm <= s.grad_norm / 2 + s.cg_target + SIGNIFICANT * s.gradient_noise
    return s.length <= longest and solved and works


def assess_newton_step(s: State) -> None:
    """Go on to the search for a saddle if the point is stationary, or else take the step."""
    decrease = s.cost - s.trial_cost
    stationary = _is_negligible(s) or (s.within_noise and not decrease > rounding_of_cost(s))
    could_meet_tol = s.has_tol and SIGNIFICANT * s.gradient_noise < tolerance(s)
    if stationary and not could_meet_tol:
        improves = s.trial_grad_norm < s.grad_norm / 2 and not (s.monotone and decrease < 0)
        s.polishing = improves and s.length <= _documented_length(s) and s.nit < s.maxiter
        s.within_noise, s.kept, s.stage = True, 1.0, ACCEPT if s.polishing else SADDLE_SEARCH
        return
    progress = s.cost < s.tested_cost - rounding_of_cost(s) or s.length < 0.9 * s.tested_length
    s.failed_tests = 0 if progress else s.failed_tests + 1
    s.tested_cost, s.tested_length = min(s.tested_cost, s.cost), min(s.tested_length, s.length)
    if s.nit >= s.maxiter:
        finish(s, MAX_ITERATIONS)
    elif s.failed_tests >= MAX_FAILED_TESTS:
        give_up(s)
    elif s.has_model and s.may_be_noise and abs(decrease) <= rounding_of_cost(s):
        s.stage = ACCEPT  # the curvature is too low for the cost to show the model's decrease
    else:
        hand_over(s)
        s.radius, s.stage = max(s.radius, s.length), NEWTON_TRIAL
