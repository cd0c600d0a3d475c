"""Trust regions (Absil, Baker and Gallivan, 2007).

A rejected step is shortened along its own line, which costs one evaluation where solving the model
again would cost many (Nocedal and Yuan, 1998).

In a narrow valley that curves, or that runs into a bound, every useful step ends up the valley's
wall. So a step that raises the cost and the gradient is first taken on trial, and undone only if
the next few do not get below its start: the watchdog of Chamberlain, Powell and others (1982).
"""

import numpy as np

from ..edge import conclude
from ..iteration import (
    actual_decrease,
    go_to_stopping_test,
    rounding_of_cost,
    rounding_of_gradient,
    tolerance,
)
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
"""Ratios of actual to predicted decrease, at which a step is taken and the radius shrinks or grows
(Nocedal and Wright, algorithm 4.1)."""
FORCING = 0.1
"""The model is solved until its residual has fallen by this factor: Absil et al.'s κ."""
MODEL_FORCING = 1e-3
"""With a model as the preconditioner, this takes two or three products."""
WATCHDOG_STEPS, WATCHDOG_FORCING = 8, 0.01
"""That many steps, each solved to that factor, bring a gradient down from 1 / ε."""


def inner_limit(s: State) -> int:
    return min(s.max_inner, 2 * s.dimension) if s.has_full_memory else s.max_inner


def begin_model(s: State, w: Vectors) -> None:
    if not s.radius > 0:  # at the start, or after a saddle. An eighth is Manopt's choice.
        s.radius = max(s.point_size / 8, s.step_length)
    assign(w, D, 1.0, G)
    ask(s, PROJECTION if s.holds_all else NOTHING, MODEL_GRADIENT)


def solve_model(s: State, w: Vectors) -> None:
    assign(w, R, 1.0, D)
    # Superlinear convergence needs a residual that falls faster than the gradient.
    forcing = MODEL_FORCING if s.has_model else WATCHDOG_FORCING if s.watchdog_steps else FORCING
    share = min(np.sqrt(s.grad_norm / s.greatest_grad_norm), forcing)
    if s.has_tol or s.has_goal:  # there is no need to go below half of that
        wanted = s.goal if s.has_goal else tolerance(s)
        share = max(share, min(wanted / s.grad_norm, 1.0) / 2)
    s.shift = 0.0
    # Below its own error, the residual would lead along the cost's symmetries.
    share = max(share, PRODUCT_ERROR, min(rounding_of_gradient(s) / s.grad_norm, 0.5))
    begin_solve(s, w, share * np.sqrt(dot(w, R, R)), s.radius, inner_limit(s), NEWTON_STEP)


def use_model_step(s: State, w: Vectors) -> None:
    """Make the model's step the direction."""
    assign(w, D, 1.0, P)
    s.slope, s.length = dot(w, G, D), np.sqrt(dot(w, D, D))


def try_model(s: State, w: Vectors) -> None:
    use_model_step(s, w)
    try_step(s, 1.0, NEWTON_TRIAL)


def assess_step(s: State, w: Vectors) -> None:
    """Take the step, put it on trial or shorten it. If it cannot be shorter, try other means."""
    decrease, predicted = actual_decrease(s, w), -s.t * (s.slope + s.t * s.model_curvature / 2)
    ratio = decrease / predicted if predicted > 0 else 0.0
    # The model knows nothing of a bound that cut the step, so then any real decrease will do.
    good = ratio > ACCEPTABLE or (s.clipped and decrease > 0 and dot(w, G, S) < 0)
    if good and s.trial_step_length > 0 and not (s.monotone and s.trial_cost > s.cost):
        if s.t < 1 or (ratio < POOR and not s.clipped):
            s.radius = s.t * s.length * (1.0 if ratio >= POOR else 0.5)
        elif (ratio > GOOD or s.clipped) and s.cg_ending == AT_BOUNDARY:
            s.radius = min(2 * s.length, s.max_step_ratio * s.point_size)
        _take(s, w, too_slow=decrease < (s.trial_cost - s.watchdog_target) / 100)
    elif _suits_watchdog(s):
        if not s.watchdog_steps:
            s.watchdog_steps, s.watchdog_length, s.best_cost = WATCHDOG_STEPS + 1, s.length, s.cost
            s.watchdog_target = s.cost - ACCEPTABLE * predicted * (not s.clipped)
        _take(s, w, too_slow=False)
    elif s.t * s.length > 2 * s.eps * s.point_size and s.slope < 0:
        try_step(s, s.t / 4, NEWTON_TRIAL)
    elif s.watchdog_steps:
        _return_to_best(s, w)
    elif s.holds_all:
        s.holds_all, s.stage = False, ITERATE
    elif not s.in_stopping_test:
        go_to_stopping_test(s, False)
    elif s.exact:
        s.exact = s.has_exact = False  # the products may be wrong
        go_to_stopping_test(s, False)
    elif s.search_failed:
        give_up(s)
    else:
        s.in_stopping_test, s.stage = False, STEEPEST_DESCENT


def _suits_watchdog(s: State) -> bool:
    if s.watchdog_steps:
        return s.t == 1 and s.clipped and s.trial_cost < np.inf
    has_time = s.nit + WATCHDOG_STEPS + 2 < s.maxiter
    rises = s.trial_cost > s.cost + rounding_of_cost(s)
    climbs_valley_wall = rises and (s.trial_grad_norm > 4 * s.grad_norm or s.clipped)
    return s.t == 1 and climbs_valley_wall and has_time and s.method == TRUST_REGIONS


def _take(s: State, w: Vectors, too_slow: bool) -> None:
    # Bounds that a step has met are held until the model has been solved among them.
    still_held = s.holds_all and (s.watchdog_steps > 0 or s.cg_ending == AT_BOUNDARY)
    s.holds_all = (s.clipped or still_held) and s.method == TRUST_REGIONS
    s.kept = 1.0
    if s.watchdog_steps and s.trial_cost < s.watchdog_target:
        s.watchdog_steps = 0
        s.radius = min(max(s.radius, 2 * s.watchdog_length), s.max_step_ratio * s.point_size)
    elif s.watchdog_steps == 1 or (s.watchdog_steps and too_slow):
        _return_to_best(s, w)
        return
    elif s.watchdog_steps:
        s.watchdog_steps -= 1
    s.stage = ACCEPT


def _return_to_best(s: State, w: Vectors) -> None:
    """Go back to the best point, with a shorter radius."""
    if s.cost > s.best_cost:
        assign(w, X, 1.0, X_BEST)
    s.watchdog_steps, s.radius, s.holds_all = 0, s.watchdog_length / 4, False
    try_step(s, 0.0, ACCEPT)


def give_up(s: State) -> None:
    """End a run that can neither go on nor succeed."""
    # Under a metric, a distance of log(1 / ε) changes x by a factor of 1 / ε, and loses its digits.
    far = s.long_step_distance > -np.log(s.eps) or s.resolution > np.sqrt(s.eps) * s.point_size
    conclude(s, DIVERGED if far and s.has_edge_at_infinity else STALLED)
