"""Trust regions (Absil, Baker and Gallivan, 2007).

A rejected step is shortened along its own line, which costs one evaluation where solving the model
again would cost many (Nocedal and Yuan, 1998).

In a narrow valley that curves, or that runs into a bound, every useful step ends up the valley's
wall. So a step that raises the cost and the gradient is first taken on trial, and undone only if
the next few do not get below its start: the watchdog of Chamberlain, Powell and others (1982).
"""

import numpy as np

from ..edge import conclude
from ..iteration import call_for_verdict, gain, rounding_of_cost, rounding_of_gradient, tolerance
from ..state import (
    ACCEPT,
    ITERATE,
    MODEL_GRADIENT,
    NEWTON_STEP,
    NEWTON_TRIAL,
    NOTHING,
    PROJECTION,
    STEEPEST_DESCENT,
    TRUST_REGIONS,
    X_BEST,
    D,
    G,
    P,
    R,
    S,
    State,
    Vectors,
    X,
    ask,
    try_step,
)
from ..status import DIVERGED, STALLED
from ..vectors import assign, dot
from .conjugate_gradients import AT_BOUNDARY, PRODUCT_ERROR, begin_solve

ACCEPTABLE, POOR, GOOD = 0.1, 0.25, 0.75
"""Shares of the model's promise at which a step is taken, and the radius shrinks or grows."""
FORCING = 0.1
"""The model is solved until its residual has fallen by this factor at least."""
MODEL_FORCING = 1e-3
"""With a model as the preconditioner, this takes two or three products."""
WATCHDOG_STEPS = 8
"""At the forcing below, enough to bring a gradient down from 1 / ε."""
WATCHDOG_FORCING = 0.01


def inner_limit(s: State) -> int:
    return min(s.max_inner, 2 * s.dimension) if s.cg_memory > 1 else s.max_inner


def begin_model(s: State, w: Vectors) -> None:
    if not s.radius > 0:
        s.radius = max(s.extent / 8, s.step_length)
    assign(w, D, 1.0, G)
    ask(s, PROJECTION if s.holds_all else NOTHING, MODEL_GRADIENT)


def solve_model(s: State, w: Vectors) -> None:
    assign(w, R, 1.0, D)
    # Superlinear convergence needs a residual that falls faster than the gradient.
    forcing = MODEL_FORCING if s.has_model else WATCHDOG_FORCING if s.watch else FORCING
    share = min(np.sqrt(s.norm / s.greatest_norm), forcing)
    if s.tol >= 0 or s.goal >= 0:
        share = max(share, min((s.goal if s.goal >= 0 else tolerance(s)) / s.norm, 1.0) / 2)
    s.shift = 0.0
    # Below its own error, the residual would lead along the cost's symmetries.
    share = max(share, PRODUCT_ERROR, min(rounding_of_gradient(s) / s.norm, 0.5))
    begin_solve(s, w, share * np.sqrt(dot(w, R, R)), s.radius, inner_limit(s), NEWTON_STEP)


def aim(s: State, w: Vectors) -> None:
    """Make the model's step the direction."""
    assign(w, D, 1.0, P)
    s.slope, s.length = dot(w, G, D), np.sqrt(dot(w, D, D))


def try_model(s: State, w: Vectors) -> None:
    aim(s, w)
    try_step(s, 1.0, NEWTON_TRIAL)


def judge_step(s: State, w: Vectors) -> None:
    fall, promised = gain(s, w), -s.t * (s.slope + s.t * s.model_curvature / 2)
    ratio = fall / promised if promised > 0 else 0.0
    # The model knows nothing of a bound that cut the step, so then any real decrease will do.
    good = ratio > ACCEPTABLE or (s.clipped and fall > 0 and dot(w, G, S) < 0)
    if good and s.stride > 0 and not (s.monotone and s.trial_cost > s.cost):
        if s.t < 1 or (ratio < POOR and not s.clipped):
            s.radius = s.t * s.length * (1.0 if ratio >= POOR else 0.5)
        elif (ratio > GOOD or s.clipped) and s.cg_ending == AT_BOUNDARY:
            s.radius = min(2 * s.length, s.longest_share * s.extent)
        _take(s, w, hopeless=fall < (s.trial_cost - s.watch_target) / 100)
    elif _deserves_trial(s):
        if not s.watch:
            s.watch, s.watch_length, s.best_cost = WATCHDOG_STEPS + 1, s.length, s.cost
            s.watch_target = s.cost - ACCEPTABLE * promised * (not s.clipped)
        _take(s, w, hopeless=False)
    elif s.t * s.length > 2 * s.eps * s.extent and s.slope < 0:
        try_step(s, s.t / 4, NEWTON_TRIAL)
    elif s.watch:
        _retreat(s, w)
    elif s.holds_all:
        s.holds_all, s.stage = False, ITERATE
    elif not s.judging:
        call_for_verdict(s, False)
    elif s.exact:
        s.exact = s.has_exact = False  # the products may be wrong
        call_for_verdict(s, False)
    elif s.stuck:
        give_up(s)
    else:
        s.judging, s.stage = False, STEEPEST_DESCENT


def _deserves_trial(s: State) -> bool:
    if s.watch:
        return s.t == 1 and s.clipped and s.trial_cost < np.inf
    has_time = s.nit + WATCHDOG_STEPS + 2 < s.maxiter
    up_a_wall = s.trial_cost > s.cost + rounding_of_cost(s) and (
        s.trial_norm > 4 * s.norm or s.clipped
    )
    return s.t == 1 and up_a_wall and has_time and s.method == TRUST_REGIONS


def _take(s: State, w: Vectors, hopeless: bool) -> None:
    # Bounds that a step has met are held until the model has been solved among them.
    s.holds_all = s.clipped or (s.holds_all and (s.watch > 0 or s.cg_ending == AT_BOUNDARY))
    s.holds_all, s.kept = s.holds_all and s.method == TRUST_REGIONS, 1.0
    if s.watch and s.trial_cost < s.watch_target:
        s.watch, s.radius = 0, min(max(s.radius, 2 * s.watch_length), s.longest_share * s.extent)
    elif s.watch == 1 or (s.watch and hopeless):
        _retreat(s, w)
        return
    elif s.watch:
        s.watch -= 1
    s.stage = ACCEPT


def _retreat(s: State, w: Vectors) -> None:
    """Go back to the best point, with a shorter radius."""
    if s.cost > s.best_cost:
        assign(w, X, 1.0, X_BEST)
    s.watch, s.radius, s.holds_all = 0, s.watch_length / 4, False
    try_step(s, 0.0, ACCEPT)


def give_up(s: State) -> None:
    """End a run that can neither go on nor succeed."""
    # On an open manifold, infinity is where coordinates lose their digits: 1 / ε away, in ratio.
    far = s.long_steps > -np.log(s.eps) or s.resolution > np.sqrt(s.eps) * s.extent
    conclude(s, DIVERGED if far and s.is_open else STALLED)
