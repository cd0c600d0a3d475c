"""The decisions and the commonest geometry, compiled into one call for each evaluation."""

import inspect
from typing import Any

import numpy as np
from numba.extending import register_jitable

from ..._private import NO_REFERENCE_COUNTS
from ...kernels import geometry
from ...kernels.jit import LEAN, cached, internal_uncounted
from . import directions, iteration, line_search
from .state import (
    CONFIRM,
    COST,
    DIRECTION,
    ENDED,
    G_TRIAL,
    MOMENTUM,
    PAIRS,
    SUM,
    TRIAL,
    G,
    S,
    State,
    Y,
)

Array = np.ndarray

X, EGRAD, D, X_BEST = range(4)
"""The rows of `held`: the point, its Euclidean gradient, the direction, and the best point."""
MOST_DRIFT = 64
"""An estimated cost is compared with the real one before it can be off by this many roundings."""

for module in (directions, iteration, line_search):
    for function in vars(module).values():
        if inspect.isfunction(function) and function.__module__ == module.__name__:
            register_jitable(error_model="numpy", **NO_REFERENCE_COUNTS, **LEAN)(function)


@internal_uncounted
def _measure(s: State, stored: Array, held: Array, gram: Array, x: Array, egrad: Array) -> float:
    """Report on the trial point `x`, whose g⊥ is in place. Return the trapezoid rule's rise."""
    slope = change = rise = x_square = egrad_square = 0.0
    g, step, y = stored[G_TRIAL], stored[S], stored[Y]
    for i in range(len(x)):
        step[i] = x[i] - held[X, i]
    for i in range(len(x)):
        y[i] = g[i] - stored[G, i]
    for i in range(len(x)):
        slope, change = slope + g[i] * held[D, i], change + stored[G, i] * step[i]
        x_square, egrad_square = x_square + x[i] * x[i], egrad_square + egrad[i] * egrad[i]
        rise += (egrad[i] + held[EGRAD, i]) * step[i]
    for k in range(G + 1):
        row, with_g, with_s, with_y = stored[k], 0.0, 0.0, 0.0
        for i in range(len(x)):
            with_g += row[i] * g[i]
            with_s += row[i] * step[i]
            with_y += row[i] * y[i]
        gram[G_TRIAL, k], gram[S, k], gram[Y, k] = with_g, with_s, with_y
    # No direction needs the new step's products with older pairs.
    for k in range(PAIRS, PAIRS + 2 * min(s.pairs, s.memory), 2):
        old_s, old_y, sg, sy, yg, yy = stored[k], stored[k + 1], 0.0, 0.0, 0.0, 0.0
        for i in range(len(x)):
            sg, sy = sg + old_s[i] * g[i], sy + old_s[i] * y[i]
            yg, yy = yg + old_y[i] * g[i], yy + old_y[i] * y[i]
        gram[G_TRIAL, k], gram[G_TRIAL, k + 1], gram[Y, k], gram[Y, k + 1] = sg, yg, sy, yy
    s.trial_norm, s.trial_length = np.sqrt(gram[G_TRIAL, G_TRIAL]), np.sqrt(gram[S, S])
    s.trial_size, s.trial_egrad_norm = np.sqrt(x_square), np.sqrt(egrad_square)
    s.trial_slope, s.linear_change, s.trial_terms = slope, change, s.trial_size * s.trial_egrad_norm
    return rise / 2


@internal_uncounted
def _take_cost(s: State, gram: Array, given: float, rise: float) -> None:
    """Note the trial's cost, which is `given` if it was asked for, and learn if it need be."""
    cost, rounding = given, line_search.rounding_of_cost(s)
    if s.is_tiny and not s.needs_cost:
        cost = s.cost + (s.linear_change + gram[G_TRIAL, S]) / 2
    elif not s.needs_cost:
        cost, s.drift = s.cost + rise, s.drift + rounding
    elif abs(s.cost + rise - given) <= rounding + s.drift and s.trial_length > s.exact_length:
        s.exact_length = s.trial_length
    s.trial_cost = cost if abs(cost) < np.inf and s.trial_norm < np.inf else np.nan


@internal_uncounted
def _copy(out: Array, v: Array) -> None:
    for i in range(len(v)):
        out[i] = v[i]


@internal_uncounted
def _combine(out: Array, weights: Array, stored: Array) -> None:
    for i in range(len(out)):
        out[i] = weights[G] * stored[G, i]
    for k in range(SUM, len(weights), 2):
        a, b, first, second = weights[k], weights[k + 1], stored[k], stored[k + 1]
        if a != 0 or b != 0:
            for i in range(len(out)):
                out[i] += a * first[i] + b * second[i]


@internal_uncounted
def _describe(s: State, d: Array, g: Array) -> None:
    slope = square = 0.0
    for i in range(len(d)):
        slope, square = slope + g[i] * d[i], square + d[i] * d[i]
    s.slope, s.length = slope, np.sqrt(square)


@cached
def advance(
    states: Any,
    grams: Array,
    weights: Array,
    tables: Array,
    history: Array,
    now: float,
    blocks: Array,
    all_stored: Array,
    all_held: Array,
    points: Array,
    costs: Array,
    egrads: Array,
) -> int:
    """Resume every problem that is being served, and return all their requests.

    With no `blocks`, the vectors are left to the caller. Otherwise `costs` and `egrads` hold the
    values at `points`, which are then replaced by the next to evaluate.
    """
    pending = 0
    for problem in range(len(states)):
        s, gram, has_vectors = states[problem], grams[problem], len(blocks) > 0
        if has_vectors and s.request == TRIAL:
            stored, x = all_stored[problem], points[problem]
            _copy(stored[G_TRIAL], egrads[problem])
            geometry.project(stored[G_TRIAL], x, blocks)
            rise = _measure(s, stored, all_held[problem], gram, x, egrads[problem])
            _take_cost(s, gram, costs[problem], rise)
        while s.request != ENDED and (has_vectors or s.is_served):
            iteration.resume(s, gram, weights[problem], tables[problem], history[problem], now)
            if not has_vectors:
                break
            stored, held, x = all_stored[problem], all_held[problem], points[problem]
            if s.leaves_best:
                _copy(held[X_BEST], held[X])
            if s.moves:
                _copy(held[X], x)
                _copy(held[EGRAD], egrads[problem])
                _copy(stored[G], stored[G_TRIAL])
            if s.slot:
                _copy(stored[s.slot], stored[S])
                _copy(stored[s.slot + 1], stored[Y])
            if s.request == DIRECTION:
                _combine(held[D], weights[problem], stored)
                if s.method == MOMENTUM:
                    _copy(stored[SUM], held[D])
                geometry.project(held[D], held[X], blocks)
                _describe(s, held[D], stored[G])
            elif s.request == TRIAL:
                rounding, length = line_search.rounding_of_cost(s), s.t * s.length
                s.is_tiny = (
                    -s.slope * s.t <= rounding / 64 and (length / s.point_size) ** 3 <= s.eps
                )
                s.needs_cost = s.monotone or not (s.is_tiny or length <= s.exact_length)
                pending |= COST * s.needs_cost | CONFIRM * (s.drift > MOST_DRIFT * rounding)
                geometry.retract(x, held[X], held[D], s.t, blocks)
                break
        pending |= s.request
    return pending
