"""One problem's state, and the requests and stages of reverse communication.

A solver here does not call the cost. Its decisions are plain scalar code over a `State`, which run
until they need something: the cost at a trial point, say, or a projection. They then note the
request and the stage at which to go on, and return. So the same code serves a batch, in which each
problem moves at its own pace, and it runs either compiled or as it stands.
"""

from typing import Any

import numpy as np

State = Any
"""A record of the dtype `STATE`."""
Vectors = Any
"""One problem's vectors, as the rows of an array or a tensor. The names below index it."""
Table = Any
"""One problem's short lists of numbers, as the rows of an array."""

# The vectors. All but points and Euclidean gradients are in the tangent space's coordinates.
X, EGRAD, G = 0, 1, 2  # the point, its Euclidean gradient, and g⊥
X_TRIAL, EGRAD_TRIAL, G_TRIAL = 3, 4, 5  # the same at the trial point
S, Y = 6, 7  # the step to the trial point, and the change in g⊥
D, HD = 8, 9  # a direction, and the Hessian's product with it
P, R = 10, 11  # a sum of directions, and the residual of conjugate gradients
X_BEST = 12  # the best point so far, while the cost is above it
PAIRS = 13  # from here on, the two vectors of each remembered pair

# The table's rows.
RHO, ALPHA, RECENT_COSTS, SHORT_STEPS = range(4)

# Requests. Each is a bit, so that those of a batch can be gathered in one number.
NOTHING = 0
TRIAL = 1  # evaluate the point that is reached along t·D
DIFFERENCE = 2  # find HD from the gradient at the point that is reached along t·D
EVALUATIONS = TRIAL | DIFFERENCE
PERTURBATION = 4  # replace D by the tangent that changes each entry of X by the share D
PRODUCT = 8  # put the Euclidean Hessian's exact product in HD
CORRECTION = 16  # make that product Riemannian
PROJECTION = 32  # project D on the tangent space, and measure its `length`
MASK = 64  # the same, through the masks
PRECONDITIONER = 128  # apply the preconditioner to D
CASCADE = 256  # put Atlas's step in D
AMBIENT_DESCENT = 512  # put the tangent part of −∇f in D, as if the metric were the ambient one
FINISHED = 1024

# Stages: where the decisions go on. `decide.py` has the function for each.
(
    BEGIN,
    STARTED,
    ITERATE,
    ACCEPT,
    AFTER_STEP,
    CHOOSE_NEXT,
    PRECONDITIONED_GRADIENT,
    LEARN_SCALE,
    STEEPEST_DESCENT,
    SEARCH_DIRECTION,
    SEARCH_TRIAL,
    CASCADE_PROPOSED,
    CASCADE_TRIAL,
    CG_NEXT,
    CG_CONJUGATE,
    CG_PRODUCT,
    CG_STEP,
    MODEL_GRADIENT,
    NEWTON_STEP,
    NEWTON_TRIAL,
    CHECK_DIRECTION,
    CHECK_TRIAL,
    NOISE_DIRECTION,
    NOISE_SAMPLE,
    STOPPING_TEST,
    STOPPING_CHECKED,
    STOPPING_NOISE,
    STOPPING_STEP,
    STOPPING_SLOPE_NOISE,
    STOPPING_TRIAL,
    SADDLE_SEARCH,
    SADDLE_START,
    SADDLE_FOUND,
    ESCAPE_TRIAL,
    EDGE_DIRECTION,
    EDGE_TRIAL,
) = range(36)

# Methods and line searches.
GRADIENT_DESCENT, MOMENTUM, CONJUGATE_GRADIENT, BARZILAI_BORWEIN, LBFGS, TRUST_REGIONS, ATLAS = (
    range(7)
)
ARMIJO, STRONG_WOLFE, NON_MONOTONE = range(3)

_SETTINGS = {
    "method": int,
    "adapts": bool,  # whether it may hand over to trust regions
    "search": int,
    "c2": float,  # the strong Wolfe constant
    "monotone": bool,  # whether to refuse even a rise in cost that is only rounding
    "momentum": float,
    "memory": int,  # pairs for L-BFGS
    "cg_memory": int,  # directions that conjugate gradients keep conjugate
    "has_full_memory": bool,  # whether that is all of them, as in a small problem, or only one
    "max_inner": int,
    "screen_steps": int,  # the least number of steps in the search for a saddle
    "maxiter": int,
    "handover_maxiter": int,  # the most iterations after handing over
    "has_tol": bool,
    "tol": float,
    "has_goal": bool,
    "goal": float,  # a gradient norm at which to stop without the stopping test
    "rise_tolerance": float,  # Atlas's
    "masked": bool,
    "preconditioned": bool,
    "has_model": bool,  # whether the preconditioner is Gauss and Newton's model of the cost
    "has_exact": bool,  # whether exact Hessian products can be had
    "exact": bool,  # whether they are in use
    "dimension": int,  # the number of real coordinates
    "has_edge_at_infinity": bool,  # whether a metric may put the edge of the set there
    "max_step_ratio": float,  # the longest step, as a multiple of `point_size`
}
_CONTROL = {
    "request": int,
    "stage": int,
    "return_stage": int,  # the stage after the subroutine that is running
    "polishing": bool,  # whether the step is the Newton step of a test that has passed
    "status": int,
    "nit": int,
    "nfev": int,
    "next_row": int,  # the first iteration that is not yet in the history
    "t": float,  # the trial step is t·D
    "length": float,  # of D, in the metric
    "kept": float,  # the share of coordinates that the mask kept
}
# What the geometry and the cost report about a trial point.
_TRIAL = {
    "eps": float,  # the precision of the cost
    "cost_error": float,  # what a differenced cost knows of its own noise
    "gradient_error": float,
    "trial_cost": float,  # NaN unless the gradient is finite too
    "trial_grad_norm": float,  # of the Riemannian gradient
    "trial_slope": float,  # of the cost along the retraction's curve, with respect to t
    "trial_egrad_norm": float,  # of the whole gradient in coordinates, normal part included
    "trial_term_size": float,  # ‖x‖·‖∇f‖. Rounding x changes the cost by ε times this
    "trial_x_norm": float,
    "trial_size": float,  # the norm of the tangent space's `magnitudes`
    "trial_least_scale": float,  # the size of the smallest variable that has a length scale
    "trial_least_flat": float,  # the norm of the smallest variable that has none
    "trial_step_length": float,  # the length of S
    "clipped": bool,  # whether a bound cut the step short
}
_POINT = {
    "cost": float,
    "grad_norm": float,
    "egrad_norm": float,
    "term_size": float,
    "x_norm": float,
    "point_size": float,  # the length of a step that would change the point altogether
    "length_scale": float,  # the least length on which a variable is taken to matter
    "greatest_flat_norm": float,  # the greatest `trial_least_flat` so far
    "first_x_norm": float,
    "step_length": float,
    "least_curvature": float,
    "greatest_curvature": float,
    "curvature": float,  # along the last step
    "cost_noise": float,  # as measured
    "gradient_noise": float,
    "slope_noise": float,
    "resolution": float,  # how far rounding moves the point
}
_PROGRESS = {
    "best_cost": float,
    "best_grad_norm": float,  # at the best point
    "least_grad_norm": float,
    "greatest_grad_norm": float,
    "stagnant_steps": int,  # iterations without a new least cost or gradient
    "patience": int,  # how many of those call for the stopping test
    "milestone": float,  # the gradient's norm when it last fell tenfold
    "milestone_nit": int,
    "long_step_distance": float,  # the distance covered by long steps, in units of `point_size`
}
_DIRECTION = {
    "pairs": int,  # how many steps the direction has learnt from
    "scale": float,  # the step that suits the preconditioned gradient
    "sy": float,  # sᵀy for the last step
    "is_steepest": bool,
    "accepted": bool,  # whether Atlas's last step was kept
    "uphill": bool,  # whether it had a positive slope
    "averaging": bool,  # whether it is LookAhead's
}
# A line search narrows the bracket from `low_t` to `high_t`. A rise is a cost less the start's.
_LINE_SEARCH = {
    "search_failed": bool,  # whether a search along the gradient has failed here
    "slope": float,  # at t = 0
    "reference": float,  # the cost from which the decrease is measured
    "costs_seen": int,  # by the non-monotone search
    "attempts": int,
    "low_t": float,
    "low_rise": float,
    "low_slope": float,
    "high_t": float,
    "high_rise": float,
    "high_slope": float,
    "best_t": float,
    "best_rise": float,
    "takes_best": bool,  # whether the trial is the best of a search that has given up
}
_TRUST_REGIONS = {
    "radius": float,
    "holds_all": bool,  # whether projections keep every active bound, pressed or not
    "watchdog_steps": int,  # the steps that the watchdog still allows above its target
    "watchdog_target": float,  # the cost that those steps must get below
    "watchdog_length": float,  # of the step that went uphill
}
_CONJUGATE_GRADIENTS = {
    "cg_radius": float,
    "cg_target": float,  # the residual at which the solve ends
    "cg_error_level": float,  # a residual so small that it may be mostly error
    "cg_drift": float,  # the distance moved since the residual was that small
    "cg_limit": int,
    "cg_steps": int,
    "cg_retries": int,  # of the present product
    "cg_ending": int,
    "shift": float,  # added to the Hessian
    "product_norm": float,  # ‖Hd‖ / ‖d‖ for the last product
    "hessian_norm": float,  # the greatest of those since the stopping test began
    "model_curvature": float,  # pᵀHp
    "residual": float,
}
_STOPPING_TEST = {
    "in_stopping_test": bool,
    "only_stagnant": bool,  # whether nothing but a lack of progress called for the test
    "may_be_noise": bool,  # whether the gradient's norm is near that of its noise
    "within_noise": bool,  # whether the Newton step's slope is too
    "conclusion": int,  # the status, unless the point is at the manifold's edge
    "failed_tests": int,  # tests in a row that have made no progress
    "tested_cost": float,  # the least cost at any test
    "tested_length": float,  # the shortest Newton step of any test
    "samples": int,  # of the noise, or of the gradient's check
    "saddle_steps_left": int,
    "blocked": bool,  # whether a bound cut a step along negative curvature
    "check_t": float,  # the first step of the gradient's check
    "check_excess": float,  # its mismatch at the last step
}
_GROUPS = (
    *(_SETTINGS, _CONTROL, _TRIAL, _POINT, _PROGRESS, _DIRECTION, _LINE_SEARCH),
    *(_TRUST_REGIONS, _CONJUGATE_GRADIENTS, _STOPPING_TEST),
)
STATE = np.dtype([field for group in _GROUPS for field in group.items()], align=True)


def ask(s: State, request: int, stage: int) -> None:
    s.request, s.stage = request, stage


def try_step(s: State, t: float, stage: int) -> None:
    s.t, s.request, s.stage = t, TRIAL, stage


def precondition(s: State, stage: int) -> None:
    s.request, s.stage = PRECONDITIONER if s.preconditioned else NOTHING, stage


def finish(s: State, status: int) -> None:
    s.status, s.request = status, FINISHED
