"""End a run, unless it has only reached the edge of an open manifold.

A metric such as that of positive definite matrices puts the edge infinitely far away. Near it any
ordinary cost is flat, to below the noise of the other directions, so a point there looks like a
minimum. The Euclidean gradient still points the way out, and one long step along it shows that.
"""

import numpy as np

from .iteration import rounding_of_cost
from .state import (
    ACCEPT,
    AMBIENT_DESCENT,
    EDGE_DIRECTION,
    EDGE_TRIAL,
    G_TRIAL,
    G,
    S,
    State,
    Vectors,
    ask,
    finish,
    try_step,
)
from .vectors import dot


def conclude(s: State, status: int) -> None:
    if s.has_edge_at_infinity and s.nit < s.maxiter:
        s.conclusion = status
        ask(s, AMBIENT_DESCENT, EDGE_DIRECTION)
    else:
        finish(s, status)


def try_direction(s: State) -> None:
    if 0 < s.length < np.inf:
        try_step(s, s.point_size / s.length, EDGE_TRIAL)
    else:
        finish(s, s.conclusion)


def assess_trial(s: State, w: Vectors) -> None:
    allowed = 0.0 if s.monotone else rounding_of_cost(s)
    first, last = dot(w, G, S), dot(w, G_TRIAL, S)
    if s.trial_cost <= s.cost + allowed and last < 2 * first < 0:  # the way down is steepening
        s.failed_tests, s.radius, s.kept, s.stage = 0, 0.0, 1.0, ACCEPT
    else:
        finish(s, s.conclusion)
