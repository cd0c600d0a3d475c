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
"""The run fails if noise leaves the minimum uncertain by this share of the point's size, even
along the direction of greatest curvature."""


def begin_search_for_saddle(s: State, w: Vectors) -> None:
    s.saddle_steps_left = s.screen_steps
    if s.has_model:
        # With so good a preconditioner, few steps are enough. A start that may be a saddle gets
        # more. Without autograd each step costs a Jacobian, so then only a stationary start does.
        if s.screen_steps and s.nit <= (FEW_ITERATIONS if s.exact else 0):
            s.saddle_steps_left = max(s.screen_steps, min(2 * s.dimension, s.max_inner))
    elif s.screen_steps and (s.nit <= FEW_ITERATIONS or not s.has_tol):
        # With no `tol`, the search may take half as long as the run did.
        thorough = s.nit <= FEW_ITERATIONS or s.has_full_memory
        steps = min(2 * s.dimension if thorough else s.nfev // 2, s.max_inner)
        s.saddle_steps_left = max(s.screen_steps, steps)
    # The shift hides negative curvature that is not real. Noise in the gradient makes some, over
    # the widest difference. So does a symmetry, up to ‖g‖ / length, where g is not quite zero.
    noise = max(s.gradient_noise, s.eps * s.egrad_norm)
    s.shift = (3 * noise / WIDEST + 2 * s.grad_norm) / s.length_scale
    if not s.has_full_memory and s.saddle_steps_left and not s.has_model:
        # k steps of Lanczos resolve about ‖H‖ / k². Below that, zero may look negative.
        s.shift = max(s.shift, s.greatest_curvature / (2.0 * s.saddle_steps_left) ** 2)
    _draw(s, w)


def _draw(s: State, w: Vectors) -> None:
    randomize(w, D, 2)
    ask(s, PROJECTION, SADDLE_START)


def solve_for_random_vector(s: State, w: Vectors) -> None:
    assign(w, R, 1.0, D)
    begin_solve(s, w, MISS_CHANCE, np.inf, s.saddle_steps_left, SADDLE_FOUND)


def _succeed(s: State) -> None:
    """End with success, unless the noise is so large that it may hide the minimum."""
    # The gradient's own rounding is always allowed, since the cost may be constant.
    explained = max(UNCERTAINTY * s.hessian_norm * s.point_size, 100 * s.eps * s.egrad_norm)
    if s.hessian_norm == 0 and s.cg_steps == 0:  # at a vertex, only the multipliers' signs matter
        explained = UNCERTAINTY * s.egrad_norm
    underflows = 0 < abs(s.cost) < UNDERFLOW and s.hessian_norm < UNDERFLOW
    curvature_is_known = s.screen_steps > 0 or s.hessian_norm > 0
    if underflows or (s.within_noise and s.gradient_noise > explained and curvature_is_known):
        give_up(s)
    else:
        conclude(s, CONVERGED)


def after_solve(s: State) -> None:
    s.saddle_steps_left, s.blocked = s.saddle_steps_left - s.cg_steps, False
    if s.cg_ending == NEGATIVE_CURVATURE and s.curvature < 0:
        try_step(s, min(s.max_step_ratio, 1.0) * s.point_size / 2, ESCAPE_TRIAL)
    else:
        _succeed(s)


def escape(s: State, w: Vectors) -> None:
    """Take the step along negative curvature if the cost falls, or else reverse or shorten it."""
    decrease, noise, first_order = s.cost - s.trial_cost, rounding_of_cost(s), abs(dot(w, G, S))
    if abs(decrease) <= noise and not (s.monotone and decrease < 0):
        # The slope must stand in for the cost. Over the step, the tangent space turns by about
        # length / size, and that share of the gradient shows as a slope that is not real.
        length = s.trial_step_length
        turning = s.trial_grad_norm * length / s.point_size
        decrease, noise = -dot(w, G_TRIAL, S) / 2, (2 * rounding_of_gradient(s) + turning) * length
    shortest = max(np.sqrt(s.eps) * s.length_scale, s.eps * s.point_size)
    if decrease > noise + 2 * first_order and s.trial_step_length > 0:
        if s.nit >= s.maxiter:
            finish(s, MAX_ITERATIONS)
            return
        s.least_grad_norm, s.patience, s.radius, s.kept = np.inf, PATIENCE, 0.0, 1.0
        s.holds_all, s.stage = False, ACCEPT
        s.milestone, s.milestone_nit, s.tested_length = s.trial_grad_norm, s.nit, np.inf
    elif s.t > 0:
        s.blocked = s.blocked or s.clipped
        try_step(s, -s.t, ESCAPE_TRIAL)  # a bound, or a cubic term, may close one way
    elif s.curvature * s.t > 2 * (s.gradient_noise + s.grad_norm) and -s.t > 4 * shortest:
        try_step(s, -s.t / 4, ESCAPE_TRIAL)
    elif s.blocked and not s.holds_all:
        s.holds_all = True  # look again among the directions that no bound is in the way of
        _draw(s, w)
    else:
        # That curvature was not real. Look for any that is greater.
        s.shift = -4 * s.curvature
        _draw(s, w)
