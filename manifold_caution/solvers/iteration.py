"""What every method does at a step: move, learn the problem's scales, and choose what is next."""

import numpy as np

from .state import (
    AFTER_STEP,
    EGRAD,
    EGRAD_TRIAL,
    G_TRIAL,
    ITERATE,
    SADDLE_SEARCH,
    STOPPING_TEST,
    TRUST_REGIONS,
    X_BEST,
    X_TRIAL,
    G,
    S,
    State,
    Vectors,
    X,
    Y,
    finish,
)
from .status import CONVERGED, DIVERGED, MAX_ITERATIONS
from .vectors import assign, dot

DISTANCE = 1e-8
"""By default a step is negligible below this share of the smallest variable's size. It is √ε in
double precision, within which the cost cannot tell points apart."""
ROUNDING_UNITS = 32
"""In single precision it is this many times ε, which a retraction's own rounding can reach."""
PATIENCE = 15
"""The stopping test runs after this many iterations without a new least cost or gradient. That
exceeds the window of the non-monotone search, and it doubles each time."""
FADING = 0.8
"""Old extremes of curvature fade by this factor a step, so that the start sets no scale."""
LONG_STEP = 1 / 8
"""A step of this share of the point's size counts towards running off to infinity. It is the first
trust radius, so a run that is settling down takes few."""
EARLIEST_HANDOVER, LATEST_HANDOVER = 30, 200
"""The least and the most iterations in which L-BFGS must cut the gradient tenfold, or hand over.
Between them it gets half the dimension: a Newton step takes about that many products."""


def rounding_of_cost(s: State) -> float:
    """Return a change in cost so small that slopes are to be trusted in its place.

    This only steers the choice of steps. The stopping test measures the noise instead.
    """
    return 4 * max(s.eps * (abs(s.cost) + s.term_size), s.cost_noise, s.cost_error)


def rounding_of_gradient(s: State) -> float:
    """Return the error to expect in a gradient, for choosing the width of a difference."""
    expected = s.eps * (s.egrad_norm + s.greatest_curvature * s.point_size)
    return max(expected, s.gradient_noise, s.gradient_error)


def negligible_length(s: State) -> float:
    """Return the length under which a step is within the tolerance, or within x's rounding."""
    return max(max(DISTANCE, ROUNDING_UNITS * s.eps) * s.length_scale, 2 * s.eps * s.point_size)


def tolerance(s: State) -> float:
    """Return `tol`, tightened for a cost so flat that every point has a small gradient."""
    return s.tol * min(s.greatest_curvature * s.length_scale, 1.0)


def actual_decrease(s: State, w: Vectors) -> float:
    """Return the decrease at the trial point. Within rounding, the trapezoid rule gives it."""
    decrease = s.cost - s.trial_cost
    if abs(decrease) <= rounding_of_cost(s):
        return -(dot(w, G, S) + dot(w, G_TRIAL, S)) / 2
    return decrease


def move(s: State, w: Vectors) -> None:
    """Make the trial point the present one."""
    # A flat variable's units are unknown, so its length scale is the greatest norm that it has had,
    # up to 1. A norm counts only if its move changed the cost, and it is not tiny beside x.
    changes_cost = not abs(s.cost - s.trial_cost) <= rounding_of_cost(s)
    if changes_cost and s.trial_least_flat > np.sqrt(s.eps) * s.trial_size:
        s.greatest_flat_norm = max(s.greatest_flat_norm, s.trial_least_flat)
    flat = min(s.greatest_flat_norm, 1.0) if s.greatest_flat_norm > 0 else 1.0
    s.length_scale = min(s.trial_least_scale, flat if s.trial_least_flat < np.inf else np.inf)
    s.point_size = max(s.trial_size, s.length_scale)
    assign(w, X, 1.0, X_TRIAL)
    assign(w, EGRAD, 1.0, EGRAD_TRIAL)
    assign(w, G, 1.0, G_TRIAL)
    s.cost, s.grad_norm = s.trial_cost, s.trial_grad_norm
    s.egrad_norm, s.term_size = s.trial_egrad_norm, s.trial_term_size
    s.x_norm, s.greatest_grad_norm = s.trial_x_norm, max(s.greatest_grad_norm, s.grad_norm)


def accept(s: State, w: Vectors) -> None:
    """Take the step to the trial point as an iteration."""
    length = s.trial_step_length
    improves = s.trial_cost < s.best_cost or s.trial_grad_norm < s.least_grad_norm
    s.stagnant_steps = 0 if improves else s.stagnant_steps + 1
    if s.trial_cost <= s.best_cost:
        s.best_cost, s.best_grad_norm = s.trial_cost, s.trial_grad_norm
    elif s.cost <= s.best_cost:
        assign(w, X_BEST, 1.0, X)
    if length > LONG_STEP * s.point_size:
        s.long_step_distance += length / s.point_size
    s.sy = dot(w, S, Y)
    if length > 0 and not s.clipped:
        s.curvature = s.sy / length**2
        faded = s.least_curvature / FADING if s.least_curvature > 0 else np.inf
        s.least_curvature = min(abs(s.curvature), faded)
        s.greatest_curvature = max(np.sqrt(dot(w, Y, Y)) / length, FADING * s.greatest_curvature)
    move(s, w)
    # Noise that was measured far from here says little.
    if length > np.sqrt(s.eps) * s.point_size:
        s.cost_noise, s.gradient_noise = s.cost_noise / 2, s.gradient_noise / 2
    s.least_grad_norm = min(s.least_grad_norm, s.grad_norm)
    s.nit += 1
    s.step_length, s.search_failed, s.stage = length, False, AFTER_STEP
    if s.polishing:
        s.polishing, s.stage = False, SADDLE_SEARCH


def hand_over(s: State) -> None:
    """Let trust regions go on, if the method adapts."""
    if s.adapts and s.method != TRUST_REGIONS:
        s.method, s.exact = TRUST_REGIONS, s.has_exact
        s.maxiter = min(s.maxiter, s.nit + s.handover_maxiter)


def go_to_stopping_test(s: State, only_stagnant: bool) -> None:
    s.only_stagnant, s.holds_all, s.stage = only_stagnant, False, STOPPING_TEST


def has_diverged(s: State) -> bool:
    """Whether x has grown by more than 1 / ε², or the cost's derivatives have overflowed."""
    too_far = s.x_norm * s.eps**2 > max(s.first_x_norm, 1.0)
    return too_far or not s.greatest_curvature * s.point_size * s.point_size < np.inf


def _looks_converged(s: State) -> bool:
    """Whether the stopping test, which takes some evaluations, is likely to pass."""
    if s.grad_norm <= max(2 * s.eps * s.egrad_norm, s.gradient_error, s.gradient_noise):
        return True
    if s.has_tol:
        return s.grad_norm <= tolerance(s) or 0 < s.step_length <= 2 * s.eps * s.point_size
    negligible = negligible_length(s)
    # ‖g‖ / curvature bounds the Newton step. Steps overstate the least curvature, hence the 4.
    if s.grad_norm <= negligible * s.least_curvature / 4 < np.inf:
        return True
    # With a model each step gains several digits. Without one, a step may be short by chance.
    return 0 < s.step_length <= (negligible * 100 if s.has_model else negligible / 100)


def choose_next(s: State) -> None:
    """After a step, or at the start: stop, go to the stopping test, or iterate."""
    if s.has_goal and s.grad_norm <= s.goal:
        finish(s, CONVERGED)
    elif s.watchdog_steps:
        s.stage = ITERATE
    elif has_diverged(s):
        finish(s, DIVERGED)
    elif _looks_converged(s):
        go_to_stopping_test(s, False)
    elif s.nit >= s.maxiter:
        finish(s, MAX_ITERATIONS)
    elif s.stagnant_steps >= s.patience:
        s.stagnant_steps, s.patience = 0, 2 * s.patience
        go_to_stopping_test(s, True)
    else:
        allowed = min(max(s.dimension // 2, EARLIEST_HANDOVER), LATEST_HANDOVER)
        if s.grad_norm <= s.milestone / 10:
            s.milestone, s.milestone_nit = s.grad_norm, s.nit
        elif s.nit - s.milestone_nit >= allowed:
            hand_over(s)
        s.stage = ITERATE
