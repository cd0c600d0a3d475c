"""Run one problem's decisions, from stage to stage, until they need something."""

import numpy as np

from . import edge, gradient_check, iteration, noise, saddles, stopping
from .methods import atlas, conjugate_gradients, directions, line_search, trust_regions
from .state import (
    ACCEPT,
    AFTER_STEP,
    ATLAS,
    BEGIN,
    CASCADE,
    CASCADE_PROPOSED,
    CASCADE_TRIAL,
    CG_CONJUGATE,
    CG_NEXT,
    CG_PRODUCT,
    CG_STEP,
    CHECK_DIRECTION,
    CHECK_TRIAL,
    CHOOSE_NEXT,
    EDGE_DIRECTION,
    EDGE_TRIAL,
    ESCAPE_TRIAL,
    ITERATE,
    LEARN_SCALE,
    MODEL_GRADIENT,
    NEWTON_STEP,
    NEWTON_TRIAL,
    NOISE_DIRECTION,
    NOISE_SAMPLE,
    PRECONDITIONED_GRADIENT,
    SADDLE_FOUND,
    SADDLE_SEARCH,
    SADDLE_START,
    SEARCH_DIRECTION,
    SEARCH_TRIAL,
    STARTED,
    STEEPEST_DESCENT,
    STOPPING_CHECKED,
    STOPPING_NOISE,
    STOPPING_SLOPE_NOISE,
    STOPPING_STEP,
    STOPPING_TEST,
    STOPPING_TRIAL,
    TRUST_REGIONS,
    D,
    State,
    Table,
    Vectors,
    ask,
    finish,
    try_step,
)
from .status import NOT_FINITE
from .vectors import clear

MODULES = (
    *(edge, gradient_check, iteration, noise, saddles, stopping),
    *(atlas, conjugate_gradients, directions, line_search, trust_regions),
)
"""Where the decisions are."""


def _start(s: State, w: Vectors) -> None:
    s.cost = np.nan
    iteration.move(s, w)
    s.best_cost = s.cost
    s.best_grad_norm = s.least_grad_norm = s.milestone = s.grad_norm
    s.first_x_norm, s.milestone_nit = s.x_norm, s.nit
    s.least_curvature, s.tested_cost, s.tested_length = np.inf, np.inf, np.inf
    s.patience, s.kept, s.curvature = iteration.PATIENCE, np.nan, np.nan
    if s.nit == 0:
        s.next_row = 0
    if not np.isnan(s.cost):
        s.in_stopping_test = True  # so that there is no step to learn from
        gradient_check.begin_check(s, w, AFTER_STEP)
    else:
        finish(s, NOT_FINITE)


def _iterate(s: State, w: Vectors, table: Table) -> None:
    s.in_stopping_test, s.kept = False, 1.0
    if s.method == TRUST_REGIONS:
        trust_regions.begin_model(s, w)
    elif s.method == ATLAS:
        ask(s, CASCADE, CASCADE_PROPOSED)
    else:
        directions.begin_direction(s, w, table)


def decide(s: State, w: Vectors, table: Table) -> None:
    """Run the present stage."""
    stage = s.stage
    if stage == BEGIN:
        clear(w, D)
        try_step(s, 0.0, STARTED)
    elif stage == STARTED:
        _start(s, w)
    elif stage == ITERATE:
        _iterate(s, w, table)
    elif stage == CHOOSE_NEXT:
        iteration.choose_next(s)
    elif stage == AFTER_STEP:
        directions.learn(s, w)
    elif stage == PRECONDITIONED_GRADIENT:
        directions.end_direction(s, w, table)
    elif stage == LEARN_SCALE:
        directions.learn_scale(s, w, table)
    elif stage == STEEPEST_DESCENT:
        directions.steepest_descent(s, w)
    elif stage == SEARCH_DIRECTION:
        line_search.begin_search(s, w, table)
    elif stage == SEARCH_TRIAL:
        line_search.assess_trial(s, w)
    elif stage == CASCADE_PROPOSED:
        atlas.try_cascade(s, w)
    elif stage == CASCADE_TRIAL:
        atlas.safe_step(s, w)
    elif stage == CG_NEXT:
        conjugate_gradients.next_direction(s, w)
    elif stage == CG_CONJUGATE:
        conjugate_gradients.conjugate(s, w, table)
    elif stage == CG_PRODUCT:
        conjugate_gradients.multiply(s, w)
    elif stage == CG_STEP:
        conjugate_gradients.step(s, w, table)
    elif stage == MODEL_GRADIENT:
        trust_regions.solve_model(s, w)
    elif stage == ACCEPT:
        iteration.accept(s, w)
    elif stage == NOISE_DIRECTION:
        try_step(s, noise.PERTURBATION_UNITS * s.eps, NOISE_SAMPLE)
    elif stage == NEWTON_STEP:
        trust_regions.try_model(s, w)
    elif stage == NEWTON_TRIAL:
        trust_regions.assess_step(s, w)
    elif stage == CHECK_DIRECTION:
        gradient_check.try_check_step(s, w)
    elif stage == CHECK_TRIAL:
        gradient_check.assess_check(s, w)
    elif stage == NOISE_SAMPLE:
        noise.add_sample(s, w)
    elif stage == STOPPING_TEST:
        stopping.begin_test(s, w)
    elif stage == STOPPING_CHECKED:
        stopping.after_check(s, w)
    elif stage == STOPPING_NOISE:
        stopping.solve_newton(s, w)
    elif stage == STOPPING_STEP:
        stopping.assess_length(s, w)
    elif stage == STOPPING_SLOPE_NOISE:
        stopping.assess_slope(s, w)
    elif stage == STOPPING_TRIAL:
        stopping.assess_newton_step(s)
    elif stage == SADDLE_SEARCH:
        saddles.begin_search_for_saddle(s, w)
    elif stage == SADDLE_START:
        saddles.solve_for_random_vector(s, w)
    elif stage == SADDLE_FOUND:
        saddles.after_solve(s)
    elif stage == ESCAPE_TRIAL:
        saddles.escape(s, w)
    elif stage == EDGE_DIRECTION:
        edge.try_direction(s)
    elif stage == EDGE_TRIAL:
        edge.assess_trial(s, w)


def record(s: State, history: Table, now: float) -> None:
    """Write the latest iteration's row of the history, if it is new."""
    if s.next_row <= s.nit:
        row, s.next_row = s.nit, s.nit + 1
        history[row, 0], history[row, 1], history[row, 2] = s.cost, s.grad_norm, s.step_length
        history[row, 3], history[row, 4] = now, s.kept
