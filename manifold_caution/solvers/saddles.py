"""The last part of the stopping test: look for negative curvature, and leave along it.

Conjugate gradients on a random vector meet a direction of negative curvature just when Lanczos's
method would, and hold only a few vectors. If they converge instead, there is none, but for a small
chance that the vector missed it (Royer, O'Neill and Wright, 2020).
"""

import numpy as np

from .edge import conclude
from .iteration import PATIENCE, rounding_of_cost, rounding_of_gradient
from .methods.conjugate_gradients import NEGATIVE_CURVATURE, WIDEST, begin_solve
from .methods.trust_regions import give_up
from .state import (
    ACCEPT,
    ESCAPE_TRIAL,
    G_TRIAL,
    PROJECTION,
    SADDLE_FOUND,
    SADDLE_START,
    D,
    G,
    R,
    S,
    State,
    Vectors,
    ask,
    finish,
    try_step,
)
from .status import CONVERGED, MAX_ITERATIONS
from .vectors import assign, dot, randomize

MISS_CHANCE = 1e-3
"""The residual at which the search ends. Each eigenvector starts with a part of about 1 in it."""
FEW_ITERATIONS = 3
"""Descent seldom ends on a saddle, but a user may well start on one. A run as short as this gets
the longest search."""
UNDERFLOW = 1e-150
"""The squares of a gradient this small vanish, so its norm proves nothing."""
UNCERTAINTY = 1e-3
"""Noise excuses nothing if it leaves the minimum uncertain by this share of the point's size, even
along the stiffest direction."""


def begin_screen(s: State, w: Vectors) -> None:
    s.screen_left = s.screen_steps
    if s.has_model:
        # Its few steps see far. Only a start that may be a saddle gets more, and without autograd,
        # where each step costs a Jacobian, only one that is stationary.
        if s.screen_steps and s.nit <= FEW_ITERATIONS * s.exact:
            s.screen_left = max(s.screen_steps, min(2 * s.dimension, s.max_inner))
    elif s.screen_steps and (s.nit <= FEW_ITERATIONS or not s.tol >= 0):
        # With no `tol`, the search may take half as long as the run did.
        thorough = s.nit <= FEW_ITERATIONS or s.cg_memory > 1
        steps = min(2 * s.dimension if thorough else s.nfev // 2, s.max_inner)
        s.screen_left = max(s.screen_steps, steps)
    # Curvature counts when it is above the noise, and above what a symmetry's zero can show at a
    # point that is not quite stationary.
    s.shift = (3 * max(s.gradient_noise, s.eps * s.pull) / WIDEST + 2 * s.norm) / s.detail
    if s.cg_memory == 1 and s.screen_left and not s.has_model:
        # k steps cannot resolve less than this, and a symmetry would only unsettle them.
        s.shift = max(s.shift, s.greatest_curvature / (2.0 * s.screen_left) ** 2)
    _draw(s, w)


def _draw(s: State, w: Vectors) -> None:
    randomize(w, D, 2)
    ask(s, PROJECTION, SADDLE_START)


def screen(s: State, w: Vectors) -> None:
    assign(w, R, 1.0, D)
    begin_solve(s, w, MISS_CHANCE, np.inf, s.screen_left, SADDLE_FOUND)


def _succeed(s: State) -> None:
    # What rounding the gradient itself explains is no reason for doubt: the cost may be constant.
    explained = max(UNCERTAINTY * s.stiffness * s.extent, 100 * s.eps * s.pull)
    if s.stiffness == 0 and s.cg_steps == 0:  # at a vertex, only the multipliers' signs matter
        explained = UNCERTAINTY * s.pull
    underflows = 0 < abs(s.cost) < UNDERFLOW and s.stiffness < UNDERFLOW
    if underflows or (
        s.within_noise and s.gradient_noise > explained and (s.screen_steps or s.stiffness > 0)
    ):
        give_up(s)
    else:
        conclude(s, CONVERGED)


def after_screen(s: State) -> None:
    s.screen_left, s.blocked = s.screen_left - s.cg_steps, False
    if s.cg_ending == NEGATIVE_CURVATURE and s.curvature < 0:
        try_step(s, min(s.longest_share, 1.0) * s.extent / 2, ESCAPE_TRIAL)
    else:
        _succeed(s)


def escape(s: State, w: Vectors) -> None:
    """Only a real fall counts, so a wrong estimate of the curvature does no harm."""
    fall, noise, first_order = s.cost - s.trial_cost, rounding_of_cost(s), abs(dot(w, G, S))
    if abs(fall) <= noise and not (s.monotone and fall < 0):
        fall, noise = -dot(w, G_TRIAL, S) / 2, 2 * rounding_of_gradient(s) * s.stride
    shortest = max(np.sqrt(s.eps) * s.detail, s.eps * s.extent)
    if fall > noise + 2 * first_order and s.stride > 0:
        if s.nit >= s.maxiter:
            finish(s, MAX_ITERATIONS)
            return
        s.least_norm, s.patience, s.radius, s.kept = np.inf, PATIENCE, 0.0, 1.0
        s.holds_all, s.stage = False, ACCEPT
        s.milestone, s.milestone_nit, s.verdict_length = s.trial_norm, s.nit, np.inf
    elif s.t > 0:
        s.blocked = s.blocked or s.clipped
        try_step(s, -s.t, ESCAPE_TRIAL)  # a bound, or a cubic term, may close one way
    elif s.curvature * s.t > 2 * (s.gradient_noise + s.norm) and -s.t > 4 * shortest:
        try_step(s, -s.t / 4, ESCAPE_TRIAL)
    elif s.blocked and not s.holds_all:
        s.holds_all = True  # look again among the directions that no bound is in the way of
        _draw(s, w)
    else:
        # That curvature was not real. Look for any that is greater.
        s.shift = -4 * s.curvature
        _draw(s, w)
