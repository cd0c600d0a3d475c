"""One problem's iteration: choose a direction, search along it, and learn from the step."""

import numpy as np

from . import directions
from .line_search import ACCEPTED, FAILED, GOES_ON, actual_decrease, assess_trial, begin_search
from .state import (
    ATLAS,
    BARZILAI_BORWEIN,
    CONJUGATE_GRADIENT,
    DIRECTION,
    ENDED,
    LBFGS,
    MOMENTUM,
    PRECONDITION,
    PRECONDITIONED,
    SCALE,
    TRIAL,
    G,
    Gram,
    S,
    State,
    Table,
    Weights,
    Y,
)

USABLE_COSINE = 1e-10
"""A pair whose s and y are nearer to orthogonal would make L-BFGS indefinite, to rounding."""
FADING = 0.8
"""Old extremes of curvature fade by this factor a step, so that the start sets no scale."""
RESOLVED = 1e-14
"""A gradient under this share of ‖H‖·‖x‖ is as small as a backward stable solver leaves it."""
NEAR_ZERO = 1e-7
"""A flat point that is heading for zero keeps this share of the distance travelled as its size."""


def resume(
    s: State, gram: Gram, weights: Weights, table: Table, history: Table, now: float
) -> None:
    """Take in the answer to the last request, and make the next."""
    s.moves, s.leaves_best, s.slot, answered = False, False, 0, s.request
    failed = answered == DIRECTION and not s.slope < 0
    if answered == TRIAL and s.method == ATLAS:
        _safe_step(s, gram)
    elif answered == TRIAL:
        outcome = assess_trial(s, gram)
        if outcome == GOES_ON:
            return
        s.moves, failed = outcome == ACCEPTED, outcome == FAILED
    if answered == DIRECTION and s.method == ATLAS:
        s.t, s.request = 1.0, TRIAL
    elif failed and s.is_steepest:
        s.is_slow, s.request = True, ENDED
    elif failed:  # an empty mask or a stale memory says nothing about the point. The gradient does
        directions.choose_one(weights, G, -1.0)
        s.t, s.is_steepest, s.pairs, s.request = np.nan, True, 0, DIRECTION
    elif answered == DIRECTION:
        begin_search(s, table)
        s.request = TRIAL
    elif answered == PRECONDITION:
        directions.choose_one(weights, PRECONDITIONED, 1.0)
        directions.end_direction(s, gram, weights, table)
        s.request = DIRECTION
    else:
        if answered == TRIAL:
            _count(s, gram, history, now)
        _iterate(s, gram, weights, table)


def _safe_step(s: State, gram: Gram) -> None:
    allowed = np.inf if s.averaging else s.rise_tolerance * abs(s.cost)
    s.moves = actual_decrease(s, gram) >= -allowed
    s.nit -= s.averaging  # it is part of the iteration before, whose row it replaces


def _count(s: State, gram: Gram, history: Table, now: float) -> None:
    """End an iteration: take the step if it is accepted, and write the history's row."""
    s.nit, s.stagnant_steps, s.step_length = s.nit + 1, s.stagnant_steps + 1, 0.0
    if s.moves:
        if s.trial_cost < s.best_cost or s.trial_norm < s.least_norm:
            s.stagnant_steps = 0
        s.leaves_best = s.cost <= s.best_cost < s.trial_cost
        s.best_cost, s.least_norm = min(s.best_cost, s.trial_cost), min(s.least_norm, s.trial_norm)
        s.cost, s.norm, s.step_length = s.trial_cost, s.trial_norm, s.trial_length
        s.egrad_norm, s.terms = s.trial_egrad_norm, s.trial_terms
        s.point_size, s.travelled = max(s.trial_size, s.least_size), s.travelled + s.trial_length
        _learn(s, gram)
    history[s.nit, 0], history[s.nit, 1], history[s.nit, 2] = s.cost, s.norm, s.step_length
    history[s.nit, 3], history[s.nit, 4] = now, s.kept


def _learn(s: State, gram: Gram) -> None:
    """Take in the step, and the change that it made to the gradient."""
    length, sy, change = s.step_length, gram[S, Y], np.sqrt(gram[Y, Y])
    if length > 0 and not s.clipped:
        s.curvature = sy / (length * length)
        faded = s.least_curvature / FADING if s.least_curvature > 0 else np.inf
        s.least_curvature = min(abs(s.curvature), faded)
        s.greatest_curvature = max(change / length, FADING * s.greatest_curvature)
    if s.method == MOMENTUM:
        s.pairs += 1
    elif CONJUGATE_GRADIENT <= s.method <= LBFGS and sy > USABLE_COSINE * length * change:
        s.pairs += 1
        s.slot = directions.pair(s, 0)
    elif s.method != LBFGS:
        s.pairs = 0
    # The products follow the vectors, which are about to be copied.
    for source in range(G if s.slot else 1):
        row = s.slot + source - S if source else G
        for k in range(len(gram)):
            gram[row, k] = gram[k, row] = gram[source, k]
        gram[row, row] = gram[source, source]


def _iterate(s: State, gram: Gram, weights: Weights, table: Table) -> None:
    has_scale = s.method == LBFGS or s.method == BARZILAI_BORWEIN
    if s.request != SCALE and _ends(s):
        s.request = ENDED
        return
    if has_scale and s.slot > 0 and s.preconditioned:
        directions.choose_one(weights, s.slot + 1, 1.0)
        s.request = SCALE
        return
    if has_scale and (s.slot > 0 or s.request == SCALE):
        directions.learn_scale(s, gram, table)
    directions.begin_direction(s, gram, weights, table)
    s.request = PRECONDITION if s.preconditioned else DIRECTION
    if not s.preconditioned:
        directions.end_direction(s, gram, weights, table)


def _ends(s: State) -> bool:
    """Whether the certificate is likely to pass, or the method can do no more."""
    if not s.point_size < s.greatest_size:
        return True
    if s.norm <= s.milestone / 10:
        s.milestone, s.milestone_nit = s.norm, s.nit
    size = (
        max(min(s.point_size, s.travelled), NEAR_ZERO * s.travelled) if s.has_flat else s.point_size
    )
    negligible = max(s.share * size, 2 * s.eps * s.point_size)
    if s.tol >= 0:
        enough, shortest = s.tol, 2 * s.eps * s.point_size
    else:
        # ‖g‖ / curvature bounds the Newton step. Steps overstate the least curvature, hence the 4.
        # A step may be short by chance, hence the 100.
        enough, shortest = negligible * s.least_curvature / 4, negligible / 100
        if s.nit > s.long_run:  # the least curvature is then too costly to bound
            enough = min(enough, RESOLVED / 4 * s.greatest_curvature * s.point_size)
            shortest = s.eps * s.point_size
    noise = max(2 * s.eps * s.egrad_norm, s.gradient_error)
    if s.norm <= noise or s.norm <= enough < np.inf or 0 < s.step_length <= shortest:
        return True
    s.is_slow = s.stagnant_steps >= s.patience or s.nit - s.milestone_nit >= s.allowance
    s.is_slow |= s.nit >= s.maxiter
    return s.is_slow
