"""The directions of the line-search methods, as weights on the stored vectors."""

import numpy as np

from .state import (
    ALPHAS,
    BARZILAI_BORWEIN,
    CONJUGATE_GRADIENT,
    LBFGS,
    MOMENTUM,
    PAIRS,
    PRECONDITIONED,
    SHORT_STEPS,
    SUM,
    G,
    Gram,
    State,
    Table,
    Weights,
)

ABB_THRESHOLD, ABB_WINDOW = 0.8, 5
"""The constants of the ABBmin rule (Frassoldati, Zanghirati and Zanni, 2008)."""


def pair(s: State, age: int) -> int:
    """Return the row of a pair's s, which its y follows. The newest has the age 0."""
    return PAIRS + 2 * ((s.pairs - 1 - age) % s.memory)


def _dot(gram: Gram, weights: Weights, row: int) -> float:
    """Return the dot product of a stored vector with the combination."""
    total = 0.0
    for k in range(G, len(weights)):
        if weights[k] != 0:  # the other products may be out of date
            total += weights[k] * gram[row, k]
    return total


def learn_scale(s: State, gram: Gram, table: Table) -> None:
    """Choose the step for the preconditioned gradient, from the newest pair."""
    step = pair(s, 0)
    sy = gram[step, step + 1]
    s.scale = short = sy / gram[PRECONDITIONED if s.preconditioned else step + 1, step + 1]
    if s.method == BARZILAI_BORWEIN:
        # The long step where the two agree, and else a recent short one. The long one needs the
        # preconditioner's inverse, which we do not have.
        table[SHORT_STEPS, (s.pairs - 1) % ABB_WINDOW] = short
        s.scale = short if s.preconditioned else s.step_length * s.step_length / sy
        if short < ABB_THRESHOLD * s.scale:
            for i in range(min(s.pairs, ABB_WINDOW)):
                s.scale = min(s.scale, table[SHORT_STEPS, i])


def choose_one(weights: Weights, row: int, weight: float) -> None:
    for k in range(len(weights)):
        weights[k] = weight if k == row else 0.0


def begin_direction(s: State, gram: Gram, weights: Weights, table: Table) -> None:
    """Set the weights of what is to be preconditioned: −g, after L-BFGS's first loop."""
    choose_one(weights, G, -1.0)
    if s.method == LBFGS:  # Nocedal and Wright, algorithm 7.4
        for age in range(min(s.pairs, s.memory)):
            step = pair(s, age)
            table[ALPHAS, age] = _dot(gram, weights, step) / gram[step, step + 1]
            weights[step + 1] -= table[ALPHAS, age]


def end_direction(s: State, gram: Gram, weights: Weights, table: Table) -> None:
    """Finish the direction, and leave in t the step that suits it, or NaN."""
    s.t, s.is_steepest = np.nan, False
    if not s.pairs:
        return
    if s.method == LBFGS:
        for k in range(len(weights)):
            weights[k] *= s.scale
        for age in range(min(s.pairs, s.memory) - 1, -1, -1):
            step = pair(s, age)
            beta = _dot(gram, weights, step + 1) / gram[step, step + 1]
            weights[step] += table[ALPHAS, age] - beta
        s.t = 1.0
    elif s.method == BARZILAI_BORWEIN:
        s.t = s.scale
    elif s.method == CONJUGATE_GRADIENT:
        # The hybrid of Hestenes–Stiefel and Dai–Yuan, built on the step that was taken.
        step = pair(s, 0)
        least = min(-_dot(gram, weights, step + 1), -_dot(gram, weights, G))
        weights[step] = max(least / gram[step, step + 1], 0.0)
    elif s.method == MOMENTUM:
        weights[SUM] = s.momentum
