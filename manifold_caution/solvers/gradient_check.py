"""Test the gradient against the cost, along one short step. It also measures a first curvature."""

import numpy as np

from .iteration import rounding_of_cost
from .state import (
    CHECK_DIRECTION,
    CHECK_TRIAL,
    EGRAD,
    EGRAD_TRIAL,
    HD,
    PROJECTION,
    X_TRIAL,
    D,
    G,
    State,
    Vectors,
    X,
    Y,
    ask,
    finish,
    try_step,
)
from .status import WRONG_GRADIENT
from .vectors import add, assign, dot, randomize

SLACK = 0.05
"""The share of the slopes by which a change in cost may differ from them, for higher orders."""
DOUBLINGS = 3
"""A mismatch must grow with the step this many times in a row, which noise seldom does."""


def begin_check(s: State, w: Vectors, return_stage: int) -> None:
    randomize(w, D, 1)
    s.return_stage, s.attempts, s.samples = return_stage, 0, 0
    ask(s, PROJECTION, CHECK_DIRECTION)


def try_check_step(s: State, w: Vectors) -> None:
    # Part random and part downhill, the direction has a slope to check.
    assign(w, D, 1 / s.length if s.length > 0 else 0.0, D)
    if s.grad_norm > 0 and not s.preconditioned:
        add(w, D, -0.5 / s.grad_norm, G)
    s.check_t = (s.eps * s.point_size / s.length_scale) ** (1 / 3) * s.length_scale
    try_step(s, s.check_t, CHECK_TRIAL)


def _excess(s: State, w: Vectors) -> float:
    """Return how far the change in cost lies outside what the slopes at the two ends allow."""
    assign(w, HD, 1.0, X_TRIAL)
    add(w, HD, -1.0, X)
    rise, first, last = s.trial_cost - s.cost, dot(w, EGRAD, HD), dot(w, EGRAD_TRIAL, HD)
    noise = rounding_of_cost(s) + s.gradient_error * s.trial_step_length
    slack = SLACK * (abs(first) + abs(last)) + 4 * noise
    if rise > max(first, last) + slack:
        return rise - max(first, last) - slack
    if rise < min(first, last) - slack:
        return rise - min(first, last) + slack
    return 0.0


def assess_check(s: State, w: Vectors) -> None:
    if np.isnan(s.trial_cost) and s.samples == 0 and s.attempts < 2:
        s.attempts, s.check_t = s.attempts + 1, s.check_t / 100  # the cost's domain ends nearby
        try_step(s, s.check_t, CHECK_TRIAL)
        return
    curvature = np.sqrt(dot(w, Y, Y)) / s.trial_step_length
    if s.samples == 0 and curvature < np.inf and not s.clipped:
        # Extremes from earlier steps may be stale, and this step may be too long to be local.
        known = s.greatest_curvature if s.greatest_curvature > 0 else np.inf
        s.greatest_curvature = min(curvature, known)
        s.least_curvature = min(curvature, s.least_curvature)
    # A wrong slope's error grows in proportion to the step. Noise does not grow, and the higher
    # orders of a right gradient grow faster.
    excess = _excess(s, w) if s.trial_cost != s.cost else 0.0
    if excess == 0 or (s.samples > 0 and not 1.5 < excess / s.check_excess < 8):
        s.stage = s.return_stage
    elif s.samples == DOUBLINGS:
        finish(s, WRONG_GRADIENT)
    else:
        s.samples, s.check_excess = s.samples + 1, excess
        try_step(s, 2 * s.t, CHECK_TRIAL)
