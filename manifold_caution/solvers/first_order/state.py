"""One problem's state in a first-order run.

The decisions hold no vectors. They see the dot products of a few stored ones, in a `Gram` matrix,
and ask for a direction by its `Weights` on them (Chen, Wang and Zhou, 2014). When they need
something, they note the request and return. So each problem of a batch moves at its own pace, and
the vectors stay on their device.
"""

from typing import TypeAlias, get_type_hints

import numpy as np

Gram: TypeAlias = np.ndarray
Weights: TypeAlias = np.ndarray
Table: TypeAlias = np.ndarray

# The stored vectors, all in the tangent space's coordinates.
G_TRIAL, S, Y = range(3)  # g⊥ at the trial point, the step to it, and the change in g⊥
G, SUM, PRECONDITIONED = range(3, 6)  # g⊥, momentum's sum, and the preconditioner's last result
PAIRS = 6  # from here on, the s and the y of each remembered step

# The rows of the `Table`, which holds short lists of numbers.
ALPHAS, RECENT_COSTS, SHORT_STEPS = range(3)

# Requests. Each is a bit, so that those of a batch can be gathered in one number.
BEGIN = 0
SCALE, PRECONDITION = 1, 2  # precondition a combination: the last y, or a direction
DIRECTION = 4  # project or mask a combination, and report its `slope` and `length`
TRIAL = 8  # evaluate the point that is reached along t times the direction
COST = 16  # and not only its gradient
ENDED = 32
CONFIRM = 64  # the present cost has been estimated for too long

GRADIENT_DESCENT, MOMENTUM, CONJUGATE_GRADIENT, BARZILAI_BORWEIN, LBFGS, ATLAS = range(6)
ARMIJO, STRONG_WOLFE, NON_MONOTONE = range(3)


class State:
    """The fields of one record of the dtype `STATE`."""

    # The settings.
    method: int
    search: int
    c2: float  # the strong Wolfe constant
    monotone: bool  # whether to refuse even a rise in cost that is only rounding
    momentum: float
    memory: int  # the number of pairs to keep
    preconditioned: bool
    rise_tolerance: float  # Atlas's
    maxiter: int
    allowance: int  # the iterations in which the gradient must fall tenfold
    patience: int  # the most iterations without a new least cost or gradient
    tol: float  # a gradient norm at which to end, or NaN
    share: float  # of the point's size, under which a step is negligible
    long_run: int  # the iterations after which it goes on until the gradient is only rounding
    has_flat: bool  # whether that size is at most the distance travelled
    least_size: float
    greatest_size: float
    max_step_ratio: float  # the longest step, as a multiple of the point's size
    eps: float
    cost_error: float  # what a differenced cost knows of its own noise
    gradient_error: float

    # The request, and what must be done before it is served.
    request: int
    is_served: bool  # whether its answer has been reported
    moves: bool  # whether the trial point becomes the present one
    leaves_best: bool  # whether the present one must first be kept, as the best
    slot: int  # the row in which to keep the step's pair, or 0
    t: float
    needs_cost: bool  # or else the trapezoid rule gives the trial's cost, to within rounding
    is_tiny: bool  # whether the trial's cost cannot differ from this one beyond rounding
    averaging: bool  # whether Atlas's step is LookAhead's

    # What is reported about a direction, and a trial point.
    slope: float
    length: float
    kept: float  # the share of coordinates that the mask kept
    trial_cost: float  # NaN unless the gradient is finite too
    trial_norm: float  # of the Riemannian gradient
    trial_slope: float  # of the cost along the retraction's curve, with respect to t
    trial_egrad_norm: float
    trial_terms: float  # rounding x changes the cost by ε times this
    trial_size: float
    trial_length: float  # of the step
    linear_change: float  # g⊥ᵀs
    clipped: bool  # whether a bound cut the step short

    # The present point.
    cost: float
    norm: float
    egrad_norm: float
    terms: float
    point_size: float  # the length of a step that would change the point altogether
    step_length: float
    curvature: float  # along the last step

    # The trapezoid rule is exact for a quadratic cost, and for any other over short steps.
    exact_length: float  # the longest step on which it has been, or NaN if it is not to be trusted
    drift: float  # the rounding that the present cost has gathered by relying on it

    # The run's progress.
    nit: int
    travelled: float
    least_curvature: float
    greatest_curvature: float
    best_cost: float
    least_norm: float
    stagnant_steps: int
    milestone: float  # the gradient's norm when it last fell tenfold
    milestone_nit: int
    is_slow: bool  # whether the run ended for want of progress

    # The direction.
    pairs: int  # how many steps it has learnt from
    scale: float  # the step that suits the preconditioned gradient
    is_steepest: bool

    # A line search narrows the bracket from `low_t` to `high_t`. A rise is from the start's cost.
    reference: float  # the cost from which the decrease is measured
    costs_seen: int  # by the non-monotone search
    attempts: int
    low_t: float
    low_rise: float
    low_slope: float
    high_t: float
    high_rise: float
    high_slope: float
    best_t: float
    best_rise: float
    takes_best: bool  # whether the trial is the best of a search that has given up


STATE = np.dtype(list(get_type_hints(State).items()), align=True)
