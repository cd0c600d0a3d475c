"""Trust regions (Absil, Baker and Gallivan, 2007).

A rejected step is shortened along its own line, which costs one evaluation where solving the model
again would cost many (Nocedal and Yuan, 1998).
"""

import numpy as np

from ..iteration import accept, call_for_verdict, gain, tolerance
from ..state import (
    NEWTON_STEP,
    NEWTON_TRIAL,
    STEEPEST_DESCENT,
    D,
    G,
    P,
    R,
    S,
    State,
    Vectors,
    finish,
    try_step,
)
from ..status import DIVERGED, STALLED
from ..vectors import assign, dot
from .conjugate_gradients import AT_BOUNDARY, begin_solve

ACCEPTABLE, POOR, GOOD = 0.1, 0.25, 0.75
"""Shares of the model's promise at which a step is taken, and the radius shrinks or grows."""
FORCING = 0.1
"""The model is solved until its residual has fallen by this factor at least."""


def inner_limit(s: State) -> int:
    return min(s.max_inner, 2 * s.dimension) if s.cg_memory > 1 else s.max_inner


def begin_model(s: State, w: Vectors) -> None:
    if not s.radius > 0:
        s.radius = max(s.size / 8, s.step_length)
    assign(w, R, 1.0, G)
    # Superlinear convergence needs a residual that falls faster than the gradient.
    share = min(np.sqrt(s.norm / s.greatest_norm), FORCING)
    if s.tol >= 0 or s.goal >= 0:
        share = max(share, min((s.goal if s.goal >= 0 else tolerance(s)) / s.norm, 1.0) / 2)
    s.shift = 0.0
    begin_solve(s, w, share * np.sqrt(dot(w, G, G)), s.radius, inner_limit(s), NEWTON_STEP)


def aim(s: State, w: Vectors) -> None:
    """Make the model's step the direction."""
    assign(w, D, 1.0, P)
    s.slope, s.length = dot(w, G, D), np.sqrt(dot(w, D, D))


def try_model(s: State, w: Vectors) -> None:
    aim(s, w)
    try_step(s, 1.0, NEWTON_TRIAL)


def judge_step(s: State, w: Vectors) -> None:
    if s.clipped:
        # The model knows nothing of the bound, so any real decrease will do.
        ratio = POOR if dot(w, G, S) < 0 and gain(s, w) > 0 else 0.0
    else:
        promised = -s.t * (s.slope + s.t * s.model_curvature / 2)
        ratio = gain(s, w) / promised if promised > 0 else 0.0
    if ratio > ACCEPTABLE and s.stride > 0 and not (s.monotone and s.trial_cost > s.cost):
        if s.t < 1 or ratio < POOR:
            s.radius = s.t * s.length * (1.0 if ratio >= POOR else 0.5)
        elif ratio > GOOD and s.cg_ending == AT_BOUNDARY:
            s.radius = min(2 * s.length, s.longest_share * s.size)
        s.kept = 1.0
        accept(s, w)
    elif s.t * s.length > 2 * s.eps * s.size and s.slope < 0:
        try_step(s, s.t / 4, NEWTON_TRIAL)
    elif not s.judging:
        call_for_verdict(s, False)
    elif s.exact:
        s.exact = s.has_exact = False  # the products may be wrong
        call_for_verdict(s, False)
    elif s.stuck:
        give_up(s)
    else:
        s.judging, s.stage = False, STEEPEST_DESCENT


def give_up(s: State) -> None:
    """End a run that can neither go on nor succeed."""
    # On an open manifold, infinity is where coordinates lose their digits: 1 / ε away, in ratio.
    far = s.long_steps > -np.log(s.eps) or s.resolution > np.sqrt(s.eps) * s.size
    finish(s, DIVERGED if far else STALLED)
