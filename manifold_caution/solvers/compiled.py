"""The decisions and the commonest geometry, compiled into one call for each evaluation."""

import inspect
from typing import Any

import numpy as np
from numba.extending import overload, register_jitable

from .._private import NO_REFERENCE_COUNTS
from ..kernels import geometry
from ..kernels import vectors as kernels
from ..kernels.jit import LEAN, cached
from . import decide, state, vectors
from .state import (
    CORRECTION,
    DIFFERENCE,
    EGRAD,
    EGRAD_TRIAL,
    EVALUATIONS,
    FINISHED,
    G_TRIAL,
    HD,
    NOTHING,
    PERTURBATION,
    PROJECTION,
    TRIAL,
    X_TRIAL,
    D,
    G,
    S,
    State,
    X,
    Y,
)

_DECISIONS = (*decide.MODULES, decide, state)


def _register() -> None:
    """Let compiled code call the decisions, with the kernels in place of torch's arithmetic."""
    for module in _DECISIONS:
        for function in vars(module).values():
            if inspect.isfunction(function) and function.__module__ == module.__name__:
                register_jitable(error_model="numpy", **NO_REFERENCE_COUNTS, **LEAN)(function)
    for name in ("dot", "assign", "add", "add_and_dot", "clear", "randomize"):
        kernel = getattr(kernels, name)
        overload(getattr(vectors, name), jit_options=kernels.OPTIONS, strict=False)(
            lambda *_, kernel=kernel: kernel
        )


@register_jitable(**kernels.OPTIONS)
def _store_gradient(s: State, w: Any, egrad: Any) -> None:
    """Store the gradient at the trial point, or the difference that it makes."""
    if s.request == DIFFERENCE:
        for i in range(egrad.size):
            w[HD, i] = (egrad[i] - w[EGRAD, i]) * (1 / s.t)
        return
    egrad_square = 0.0
    for i in range(egrad.size):
        w[EGRAD_TRIAL, i] = w[G_TRIAL, i] = egrad[i]
        egrad_square += egrad[i] * egrad[i]
    s.trial_egrad_norm = np.sqrt(egrad_square)


@register_jitable(**kernels.OPTIONS)
def _measure(s: State, w: Any, blocks: Any, cost: float) -> None:
    """Report on the trial point, as `TorchGeometry.measure` does."""
    grad_square = slope = step_square = 0.0
    for i in range(w.shape[1]):
        g, step = w[G_TRIAL, i], w[X_TRIAL, i] - w[X, i]
        w[S, i], w[Y, i] = step, g - w[G, i]
        grad_square, slope, step_square = (
            grad_square + g * g,
            slope + g * w[D, i],
            step_square + step * step,
        )
    s.trial_size, s.trial_least_scale, s.trial_least_flat = geometry.sizes(w[X_TRIAL], blocks)
    s.trial_grad_norm, s.trial_slope, s.trial_step_length = (
        np.sqrt(grad_square),
        slope,
        np.sqrt(step_square),
    )
    s.trial_x_norm, s.trial_term_size = s.trial_size, s.trial_egrad_norm * s.trial_size
    s.trial_cost = cost if abs(cost) < np.inf and grad_square < np.inf else np.nan


@cached
def advance(
    states: Any,
    all_vectors: Any,
    tables: Any,
    history: Any,
    blocks: Any,
    points: Any,
    costs: Any,
    egrads: Any,
    evaluated: bool,
    now: float,
) -> int:
    """Run every problem until it needs what only Python can give. Return all those requests.

    With no `blocks`, all geometry is left to Python. Otherwise `points` is filled with the
    points to evaluate, and `costs` and `egrads` hold the results if they were `evaluated`.
    """
    pending = 0
    for problem in range(len(states)):
        s, w = states[problem], all_vectors[problem]
        if evaluated and s.request & EVALUATIONS and len(blocks):
            _store_gradient(s, w, egrads[problem])
            if s.request == TRIAL:
                geometry.project(w[G_TRIAL], w[X_TRIAL], blocks)
                _measure(s, w, blocks, costs[problem])
            s.request = CORRECTION if s.request == DIFFERENCE else NOTHING
        s.nfev += evaluated and s.request != FINISHED
        while True:
            if s.request == NOTHING:
                decide.decide(s, w, tables[problem])
                decide.record(s, history[problem], now)
                if len(blocks) and s.request & EVALUATIONS:
                    geometry.retract(points[problem], w[X], w[D], s.t, blocks)
                    for i in range(w.shape[1]):
                        w[X_TRIAL, i] = points[problem, i]
            elif len(blocks) and s.request & (PROJECTION | PERTURBATION):
                for i in range(w.shape[1] if s.request == PERTURBATION else 0):
                    w[D, i] *= w[X, i]
                geometry.project(w[D], w[X], blocks)
                s.length, s.request = np.sqrt(vectors.dot(w, D, D)), NOTHING
            elif len(blocks) and s.request == CORRECTION:
                geometry.correct(w[HD], w[X], w[EGRAD], w[D], blocks)
                s.request = NOTHING
            else:
                break
        pending |= s.request
    return pending


_register()
