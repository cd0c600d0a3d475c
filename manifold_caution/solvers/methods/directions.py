"""The directions of the line-search methods. Each is built in D, from its earlier steps."""

import numpy as np

from ..state import (
    ALPHA,
    ATLAS,
    BARZILAI_BORWEIN,
    CHOOSE_NEXT,
    CONJUGATE_GRADIENT,
    GRADIENT_DESCENT,
    LBFGS,
    LEARN_SCALE,
    MASK,
    MOMENTUM,
    PAIRS,
    PRECONDITIONED_GRADIENT,
    PROJECTION,
    SEARCH_DIRECTION,
    SHORT_STEPS,
    TRUST_REGIONS,
    D,
    G,
    P,
    S,
    State,
    Table,
    Vectors,
    Y,
    ask,
    precondition,
)
from ..vectors import add, add_and_dot, assign, dot

USABLE_COSINE = 1e-10
"""A pair whose s and y are nearer to orthogonal would make L-BFGS indefinite, to rounding."""
ABB_THRESHOLD, ABB_WINDOW = 0.8, 5
"""The constants of the ABBmin rule (Frassoldati, Zanghirati and Zanni, 2008)."""


def learn(s: State, w: Vectors) -> None:
    """Take in the step S, and the change Y that it made to the gradient."""
    if s.method in (TRUST_REGIONS, ATLAS, GRADIENT_DESCENT) or s.in_stopping_test:
        s.stage = CHOOSE_NEXT
    elif s.method == MOMENTUM:
        s.pairs += 1
        s.stage = CHOOSE_NEXT
    elif s.preconditioned and s.method != CONJUGATE_GRADIENT:
        assign(w, D, 1.0, Y)
        precondition(s, LEARN_SCALE)
    else:
        s.stage = LEARN_SCALE


def learn_scale(s: State, w: Vectors, table: Table) -> None:
    """With a preconditioner M, D holds M·y."""
    yy = dot(w, Y, Y)
    if not s.sy > USABLE_COSINE * s.trial_step_length * np.sqrt(yy):
        s.pairs = s.pairs if s.method == LBFGS else 0
    elif s.method == CONJUGATE_GRADIENT:
        s.pairs = 1
    else:
        s.scale = s.sy / (dot(w, Y, D) if s.preconditioned else yy)
        if s.method == LBFGS:
            slot = s.pairs % s.memory
            # Scaled so that sᵀy = 1, pairs stay in range whatever the cost's scale.
            assign(w, PAIRS + 2 * slot, 1 / np.sqrt(s.sy), S)
            assign(w, PAIRS + 2 * slot + 1, 1 / np.sqrt(s.sy), Y)
        else:
            _alternate(s, table)
        s.pairs += 1
    s.stage = CHOOSE_NEXT


def _alternate(s: State, table: Table) -> None:
    """Barzilai and Borwein's long step where the two agree, and else a recent short one."""
    short = table[SHORT_STEPS, s.pairs % ABB_WINDOW] = s.scale
    # The long step needs the preconditioner's inverse, which we do not have.
    s.scale = short if s.preconditioned else s.trial_step_length**2 / s.sy
    if short < ABB_THRESHOLD * s.scale:
        for i in range(min(s.pairs + 1, ABB_WINDOW)):
            s.scale = min(s.scale, table[SHORT_STEPS, i])


def _pair(s: State, age: int) -> int:
    """Return the row of a pair's s, which its y follows. The newest has the age 0."""
    return PAIRS + 2 * ((s.pairs - 1 - age) % s.memory)


def begin_direction(s: State, w: Vectors, table: Table) -> None:
    assign(w, D, -1.0, G)
    count = min(s.pairs, s.memory) if s.method == LBFGS else 0
    # The first of L-BFGS's two loops (Nocedal and Wright, algorithm 7.4).
    alpha = dot(w, D, _pair(s, 0)) if count else 0.0
    for age in range(count):
        table[ALPHA, age] = alpha
        alpha = add_and_dot(w, D, -alpha, _pair(s, age) + 1, _pair(s, min(age + 1, count - 1)))
    precondition(s, PRECONDITIONED_GRADIENT)


def end_direction(s: State, w: Vectors, table: Table) -> None:
    """Finish the direction, and leave in t the step that suits it, or NaN."""
    s.t, s.is_steepest = np.nan, False
    if s.method == LBFGS and s.pairs:
        count = min(s.pairs, s.memory)
        assign(w, D, s.scale, D)
        beta = dot(w, D, _pair(s, count - 1) + 1)
        for age in range(count - 1, -1, -1):
            following = _pair(s, max(age - 1, 0)) + 1
            beta = add_and_dot(w, D, table[ALPHA, age] - beta, _pair(s, age), following)
        s.t = 1.0
    elif s.method == BARZILAI_BORWEIN and s.pairs:
        s.t = s.scale
    elif s.method == CONJUGATE_GRADIENT and s.pairs:
        # The hybrid of Hestenes–Stiefel and Dai–Yuan, built on the step that was taken.
        add(w, D, max(min(-dot(w, D, Y), -dot(w, D, G)) / s.sy, 0.0), S)
    elif s.method == MOMENTUM:
        if s.pairs:
            add(w, D, s.momentum, P)
        assign(w, P, 1.0, D)
    ask(s, MASK if s.masked else PROJECTION, SEARCH_DIRECTION)


def steepest_descent(s: State, w: Vectors) -> None:
    """An empty mask or a stale memory says nothing about the point. The gradient does."""
    assign(w, D, -1.0, G)
    assign(w, P, 0.0, G)
    s.t, s.is_steepest, s.pairs = np.nan, True, 0
    ask(s, PROJECTION, SEARCH_DIRECTION)
