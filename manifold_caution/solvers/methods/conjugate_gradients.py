"""Truncated conjugate gradients on the Hessian (Steihaug, 1983), for the residual in R.

Trust regions, the stopping test and the search for a saddle all use this. Each direction is made
conjugate to the last `cg_memory` explicitly (Notay's flexible form, 2000), which tolerates
products that come from differences. A small problem remembers them all, and so ends within its
dimension however badly it is conditioned.
"""

import numpy as np

from ..iteration import negligible_length, rounding_of_gradient
from ..state import (
    CG_CONJUGATE,
    CG_NEXT,
    CG_PRODUCT,
    CG_STEP,
    DIFFERENCE,
    HD,
    PAIRS,
    PRODUCT,
    PROJECTION,
    RHO,
    D,
    P,
    R,
    State,
    Table,
    Vectors,
    ask,
    precondition,
)
from ..vectors import add, add_and_dot, assign, clear, dot

# How a solve ends.
SOLVED, AT_BOUNDARY, NEGATIVE_CURVATURE, OUT_OF_STEPS, BELOW_ERROR_LEVEL = range(5)

WIDEST = 0.1
"""The widest difference, as a share of `length_scale`. Truncation errs by about this share."""
FLAT_SHARE = 1e-3
"""A direction that leads to the boundary is left for the next step if it holds less than this share
of the gradient. It may be a symmetry, along which a long move would only undo the rest."""
PRODUCT_ERROR = 1e-5
"""The share of the first residual that errors in the products can leave: ε^(1/3), for a difference
that is wider than the best."""
WIDTH_SLACK = 30
"""A difference is taken again if its width was this many times off the best, which costs it more
than a digit."""


def begin_solve(
    s: State, w: Vectors, target: float, radius: float, limit: int, return_stage: int
) -> None:
    """Minimize RᵀP + ½·Pᵀ(H + shift)P within `radius`, until the residual is under `target`."""
    clear(w, P)
    s.cg_target, s.cg_radius, s.cg_limit, s.return_stage = target, radius, limit, return_stage
    s.cg_steps, s.model_curvature, s.pairs, s.stage = 0, 0.0, 0, CG_NEXT
    s.cg_error_level, s.cg_drift = 0.0, 0.0
    s.residual, s.product_norm = np.sqrt(dot(w, R, R)), s.greatest_curvature


def _end(s: State, ending: int) -> None:
    s.cg_ending, s.stage = ending, s.return_stage


def next_direction(s: State, w: Vectors) -> None:
    if not s.residual > (0.0 if s.has_model and not s.cg_steps else s.cg_target):
        _end(s, SOLVED)
    elif s.cg_steps >= s.cg_limit:
        _end(s, OUT_OF_STEPS)
    else:
        assign(w, D, -1 / s.residual, R)
        precondition(s, CG_CONJUGATE)


def conjugate(s: State, w: Vectors, table: Table) -> None:
    # A full memory starts afresh once it has spanned the space, to correct its own errors.
    count = s.cg_steps % s.cg_memory if s.has_full_memory else min(s.cg_steps, 1)
    overlap = dot(w, D, PAIRS + 1) if count else 0.0
    for i in range(count):
        following = PAIRS + 2 * min(i + 1, count - 1) + 1
        overlap = add_and_dot(w, D, -overlap * table[RHO, i], PAIRS + 2 * i, following)
    # Rounding leaves the tangent space, and the Hessian means nothing outside it.
    ask(s, PROJECTION, CG_PRODUCT)


def _seeks_saddle(s: State) -> bool:
    """Whether this solve only looks for negative curvature, and so has no radius and no step."""
    return s.cg_radius == np.inf


def _best_width(s: State) -> float:
    """Balance noise / width against ‖Hd‖·width / length_scale (Moré and Wild, 2012)."""
    widest = WIDEST * s.length_scale
    width = np.sqrt(rounding_of_gradient(s) * s.length_scale / s.product_norm)
    return max(width if width < widest else widest, 16 * s.eps * s.point_size)


def _width_suits(s: State) -> bool:
    return 1 / WIDTH_SLACK < _best_width(s) / s.t < WIDTH_SLACK


def _has_exact_products(s: State) -> bool:
    # The search for a saddle does not trust a user's Hessian, which may be Gauss and Newton's.
    # With a model, exact products are autograd's and never the user's.
    return s.exact and (s.has_model or not _seeks_saddle(s))


def _ask_product(s: State) -> None:
    s.t = _best_width(s)
    ask(s, PRODUCT if _has_exact_products(s) else DIFFERENCE, CG_STEP)


def multiply(s: State, w: Vectors) -> None:
    if s.preconditioned and not s.cg_steps and not 0 < s.length < np.inf:
        s.preconditioned, s.stage = False, CG_NEXT  # the preconditioner is singular here
        return
    # Once the directions span the space, conjugation leaves only the rounding of a unit vector.
    if not s.length > (0 if s.preconditioned else 16 * s.eps):
        _end(s, SOLVED)
        return
    assign(w, D, 1 / s.length, D)
    s.cg_retries = 0
    _ask_product(s)


def _retry_product(s: State) -> None:
    """Second derivatives of norms can be NaN where the cost is smooth, and a domain can end."""
    s.cg_retries += 1
    if _has_exact_products(s):
        s.exact = False
        _ask_product(s)
    elif s.cg_retries <= 4:  # the other way, and then both ways over a shorter width
        s.t = -s.t if s.cg_retries % 2 else -s.t / 100
        ask(s, DIFFERENCE, CG_STEP)
    else:
        _end(s, OUT_OF_STEPS)


def step(s: State, w: Vectors, table: Table) -> None:
    """Take one step along D, whose product with the Hessian is in HD."""
    product_norm = np.sqrt(dot(w, HD, HD))
    if not product_norm < np.inf:
        _retry_product(s)
        return
    s.product_norm = product_norm
    if not (_has_exact_products(s) or _width_suits(s)) and s.cg_retries < 2:
        s.cg_retries += 1
        _ask_product(s)
        return
    s.hessian_norm = max(s.hessian_norm, product_norm)
    s.greatest_curvature = max(s.greatest_curvature, product_norm)
    if s.shift > 0:
        add(w, HD, s.shift, D)
    slope, curvature = dot(w, R, D), dot(w, D, HD)
    slot, s.cg_steps = s.cg_steps % s.cg_memory, s.cg_steps + 1
    if _seeks_saddle(s) and not curvature > 0:
        s.curvature = curvature - s.shift
        _end(s, NEGATIVE_CURVATURE)
        return
    t, leaves = -slope / curvature, False
    # Along a symmetry the curvature is zero, and dividing by it magnifies the residual's error.
    # So the solve ends before such a step, unless the stopping test wants it as a sample of noise.
    if s.residual <= s.cg_error_level or s.cg_drift > 0:
        s.cg_drift += abs(t)
    drifted = not s.cg_drift <= negligible_length(s) / 2
    # With a short memory even a negligible drift can undo the solve, so a second try allows none.
    retrying = s.cg_drift > 0 and not s.has_full_memory and s.failed_tests > 0
    if (drifted or retrying) and not s.may_be_noise:
        _end(s, BELOW_ERROR_LEVEL)
        return
    if not _seeks_saddle(s):
        pd, dd, room = dot(w, P, D), dot(w, D, D), s.cg_radius**2 - dot(w, P, P)
        leaves = not (curvature > 0 and t * (2 * pd + t * dd) < room)
        if leaves and abs(slope) < FLAT_SHARE * s.grad_norm:
            t = 0.0
        elif leaves:
            root = np.sqrt(pd * pd + dd * max(room, 0.0))
            t = ((root if slope <= 0 else -root) - pd) / dd
        add(w, P, t, D)
        s.model_curvature += t * t * curvature
    if leaves or drifted:
        _end(s, AT_BOUNDARY if leaves else BELOW_ERROR_LEVEL)
        return
    s.least_curvature = min(s.least_curvature, curvature)
    s.residual = np.sqrt(add_and_dot(w, R, t, HD, R))
    assign(w, PAIRS + 2 * slot, 1.0, D)
    assign(w, PAIRS + 2 * slot + 1, 1.0, HD)
    table[RHO, slot], s.stage = 1 / curvature, CG_NEXT
