"""What every method does at a step: move, learn the problem's scales, and choose what is next."""

import numpy as np

from .state import (
    AFTER_STEP,
    EGRAD,
    EGRAD_TRIAL,
    G_TRIAL,
    ITERATE,
    SADDLE_SEARCH,
    TRUST_REGIONS,
    VERDICT,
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
FEW_DIGITS = 32
"""In single precision it is this many times ε, which a retraction's own rounding can reach."""
PATIENCE = 15
"""Iterations without a new least cost or gradient that call for a verdict. It exceeds the window of
the non-monotone search, and doubles each time."""
FADING = 0.8
"""Old extremes of curvature fade by this factor a step, so that the start sets no scale."""
SLOW = (30, 200)
"""The least and the most iterations in which L-BFGS must cut the gradient tenfold, or hand over.
Between them it gets half the dimension: a Newton step takes about that many products."""


def rounding_of_cost(s: State) -> float:
    """Return a change in cost so small that slopes are to be trusted in its place.

    This only steers the choice of steps. It excuses nothing in a verdict.
    """
    return 4 * max(s.eps * (abs(s.cost) + s.terms), s.cost_noise, s.cost_error)


def rounding_of_gradient(s: State) -> float:
    """Return the error to expect in a gradient, for choosing the width of a difference."""
    expected = s.eps * (s.pull + s.greatest_curvature * s.extent)
    return max(expected, s.gradient_noise, s.gradient_error)


def negligible_length(s: State) -> float:
    return max(max(DISTANCE, FEW_DIGITS * s.eps) * s.detail, 2 * s.eps * s.extent)


def tolerance(s: State) -> float:
    """Return `tol`, tightened for a cost so flat that every point has a small gradient."""
    return s.tol * min(s.greatest_curvature * s.detail, 1.0)


def gain(s: State, w: Vectors) -> float:
    """Return the fall in cost at the trial point, from the slopes once costs cannot tell."""
    fall = s.cost - s.trial_cost
    if abs(fall) <= rounding_of_cost(s):
        return -(dot(w, G, S) + dot(w, G_TRIAL, S)) / 2
    return fall


def move(s: State, w: Vectors) -> None:
    """Make the trial point the present one."""
    # A flat variable's units are unknown. It may pass through zero, or sit far from it. A move
    # that the cost does not feel, or one that is lost beside other variables, says nothing of them.
    felt = not abs(s.cost - s.trial_cost) <= rounding_of_cost(s)
    if felt and s.trial_least_flat > np.sqrt(s.eps) * s.trial_size:
        s.peak_flat = max(s.peak_flat, s.trial_least_flat)
    flat = min(s.peak_flat, 1.0) if s.peak_flat > 0 else 1.0
    s.detail = min(s.trial_least_scale, flat if s.trial_least_flat < np.inf else np.inf)
    s.extent = max(s.trial_size, s.detail)
    assign(w, X, 1.0, X_TRIAL)
    assign(w, EGRAD, 1.0, EGRAD_TRIAL)
    assign(w, G, 1.0, G_TRIAL)
    s.cost, s.norm, s.pull, s.terms = s.trial_cost, s.trial_norm, s.trial_pull, s.trial_terms
    s.x_norm, s.greatest_norm = s.trial_x_norm, max(s.greatest_norm, s.norm)


def accept(s: State, w: Vectors) -> None:
    """Take the step to the trial point as an iteration."""
    s.idle = 0 if s.trial_cost < s.best_cost or s.trial_norm < s.least_norm else s.idle + 1
    if s.trial_cost <= s.best_cost:
        s.best_cost, s.best_norm = s.trial_cost, s.trial_norm
    elif s.cost <= s.best_cost:
        assign(w, X_BEST, 1.0, X)
    s.long_steps = s.long_steps + s.stride / s.extent if s.stride > s.extent / 8 else s.long_steps
    s.sy = dot(w, S, Y)
    if s.stride > 0 and not s.clipped:
        s.curvature = s.sy / s.stride**2
        faded = s.least_curvature / FADING if s.least_curvature > 0 else np.inf
        s.least_curvature = min(abs(s.curvature), faded)
        s.greatest_curvature = max(np.sqrt(dot(w, Y, Y)) / s.stride, FADING * s.greatest_curvature)
    move(s, w)
    # Noise that was measured far from here says little.
    if s.stride > np.sqrt(s.eps) * s.extent:
        s.cost_noise, s.gradient_noise = s.cost_noise / 2, s.gradient_noise / 2
    s.least_norm = min(s.least_norm, s.norm)
    s.nit, s.step_length, s.stuck, s.stage = s.nit + 1, s.stride, False, AFTER_STEP
    if s.polishing:
        s.polishing, s.stage = False, SADDLE_SEARCH


def hand_over(s: State) -> None:
    """Let trust regions go on, if the method adapts."""
    if s.adapts and s.method != TRUST_REGIONS:
        s.method, s.exact = TRUST_REGIONS, s.has_exact
        s.maxiter = min(s.maxiter, s.nit + s.handover_maxiter)


def call_for_verdict(s: State, only_idle: bool) -> None:
    s.only_idle, s.holds_all, s.stage = only_idle, False, VERDICT


def has_diverged(s: State) -> bool:
    """Whether x has grown by more than 1 / ε², or the cost's derivatives have overflowed."""
    too_far = s.x_norm * s.eps**2 > max(s.first_x_norm, 1.0)
    return too_far or not s.greatest_curvature * s.extent * s.extent < np.inf


def choose_next(s: State) -> None:
    """After a step, or at the start: stop, call for a verdict, or iterate."""
    moved = s.step_length > 0
    if s.goal >= 0 and s.norm <= s.goal:
        finish(s, CONVERGED)
        return
    if s.tol >= 0:
        promising = s.norm <= tolerance(s) or (moved and s.step_length <= 2 * s.eps * s.extent)
    else:
        negligible = negligible_length(s)
        # Steps overstate the least curvature, and a verdict that comes too soon is wasted.
        promising = s.norm <= negligible * s.least_curvature / 4 < np.inf
        # With a model each step gains several digits, and otherwise it may be short by chance.
        short = negligible * 100 if s.has_model else negligible / 100
        promising = promising or (moved and s.step_length <= short)
    if s.watch:
        s.stage = ITERATE
    elif has_diverged(s):
        finish(s, DIVERGED)
    elif promising or s.norm <= max(2 * s.eps * s.pull, s.gradient_error, s.gradient_noise):
        call_for_verdict(s, False)
    elif s.nit >= s.maxiter:
        finish(s, MAX_ITERATIONS)
    elif s.idle >= s.patience:
        s.idle, s.patience = 0, 2 * s.patience
        call_for_verdict(s, True)
    else:
        if s.norm <= s.milestone / 10:
            s.milestone, s.milestone_nit = s.norm, s.nit
        elif s.nit - s.milestone_nit >= min(max(s.dimension // 2, SLOW[0]), SLOW[1]):
            hand_over(s)
        s.stage = ITERATE
