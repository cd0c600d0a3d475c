"""`least_squares`: check the arguments, and alternate the method with the stopping test."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ..._arguments import require
from ...manifolds import Euclidean
from ...problems.squares.batch import BatchOfSquares
from ...problems.squares.objective import FEW_UNKNOWNS, SumOfSquares
from .. import implicit
from ..descent import Descent
from ..options import LeastSquaresOptions
from ..result import Outcome, Result
from ..run import Run, as_scipys_start, prepare
from ..starts import best_of_starts
from ..status import Status
from . import lockstep
from .levenberg_marquardt import LevenbergMarquardt
from .model import Model, Workspace
from .newton import ITERATIONS, finish, suits_newton_alone
from .result import LeastSquaresResult
from .separable import VariableProjection, check_linearity, linear_positions
from .valleys import descend_valleys

_FROM_SCIPY = {
    "bounds": "Pass Box(low, high) as the manifold.",
    "gtol": "Pass tol.",
    "max_nfev": "Pass maxiter.",
    "verbose": "Pass progress=True.",
    "kwargs": "Bind them with functools.partial.",
}


def least_squares(
    fun: Callable[..., Any],
    x0: Any,
    manifold: Any = None,
    *,
    args: Any = (),
    jac: Callable[..., Any] | str | None = None,
    jac_sparsity: Any = None,
    loss: Any = "linear",
    f_scale: Any = 1.0,
    loss_ndim: Any = 0,
    linear: Any = None,
    batch: bool = False,
    starts: Any = None,
    differentiable: bool | None = None,
    tol: float | None = None,
    maxiter: int | None = None,
    callback: Callable[..., Any] | None = None,
    progress: bool = False,
    options: Mapping[str, Any] | None = None,
    **unknown: NoReturn,
) -> LeastSquaresResult:
    """Minimize half a sum of squares over a manifold, as `scipy.optimize.least_squares` would.

    The method is Levenberg and Marquardt's, on a Jacobian whose sparsity is found for you.

    Args:
        fun: The residuals, `fun(x, *args)`: a tensor or an array of any shape, or a tuple of
            them, real or complex.
        x0: The start, as for `minimize`. A tensor gets autograd. With an array or a list, `fun`
            and `jac` take NumPy arrays. A tuple or dict holds several variables.
        manifold: A manifold, or a tuple or dict of them that matches `x0`. None is flat space.
        args: More arguments for `fun` and `jac`.
        jac: The Jacobian, `jac(x, *args)`, dense or sparse, with a row for each residual and a
            column for each entry of x, both flattened. Without it a NumPy function is
            differenced, as any is with "3-point" or "2-point", which are the same here.
        jac_sparsity: A matrix of that shape, nonzero wherever the Jacobian can be. It saves the
            search for that pattern. An earlier result has one, as its `jac_sparsity`.
        loss: "linear", the robust "soft_l1", "huber", "cauchy", "arctan" or "tukey", or a function
            as in SciPy. For a tuple of residuals, this and the next two may be tuples.
        f_scale: The size of residual at which a robust loss leaves the square.
        loss_ndim: The number of trailing axes of the residuals that make one observation. The loss
            acts on its norm.
        linear: The key or position of a flat variable that enters the residuals linearly, or a list
            of those. It is solved for exactly after each step, which is variable projection.
        batch: Whether the leading axis of the variables and the residuals holds independent
            problems.
        starts, differentiable: As for `minimize`.
        tol: A bound on the gradient's norm, as for `minimize`. By default the run stops when a
            Newton step is under 1e-8 of the variables' sizes, or the noise allows no more.
        maxiter: The most iterations, by default 2000.
        callback: As for `minimize`.
        progress: Whether to show a progress bar.
        options: "max_time", "screen_steps", "maxiter", "gtol" and "disp", as for `minimize`.

    Ctrl-C raises KeyboardInterrupt as usual, with the best result so far as its attribute `result`.
    """
    for name in unknown:
        cure = _FROM_SCIPY.get(name, "Leave it out.")
        raise TypeError(f"least_squares() has no argument {name!r}. {cure}")
    chosen, x0 = LeastSquaresOptions(options, tol, maxiter), as_scipys_start(x0)
    manifold, losses = Euclidean() if manifold is None else manifold, (loss, f_scale, loss_ndim)
    args = tuple(args) if isinstance(args, list) else args
    is_attached = implicit.is_wanted(differentiable, x0, args, f_scale)
    if batch and jac_sparsity is not None:
        raise ValueError("A batch has a dense Jacobian for each problem. Leave jac_sparsity out.")

    def solve(fun: Callable[..., Any], x0: Any, batch: bool, **limits: float) -> Any:
        with ExitStack() as stack:
            own = chosen.changed(**limits)
            variables, bar = prepare(stack, x0, manifold, batch, own, callback, progress)
            positions, given = (
                linear_positions(variables, linear),
                (fun, variables, args, jac, losses),
            )
            objective = BatchOfSquares(*given) if batch else SumOfSquares(*given, jac_sparsity)
            check_linearity(objective, objective.start, positions)
            run = Run(objective, objective.start, own, callback, bar, LeastSquaresResult)
            result: Any = run.guarded(
                partial(_solve_batch if batch else _solve_one, run, positions)
            )
            if not run.halted:  # a start may hide a curvature, as a zero does in a product
                check_linearity(objective, result._answer.x, positions)
        return result

    if starts is None:
        result = solve(fun, x0, batch)
    else:
        require(not batch, "batch", batch, "False with starts, for a function of one problem")
        is_plain = not (jac or callback or callable(loss)) and jac_sparsity is None
        settings: Any = {
            "suits_batch": lambda variables: is_plain and variables.length <= FEW_UNKNOWNS,
            "kept": partial(linear_positions, linear=linear),
            "max_time": chosen.max_time,
        }
        result = best_of_starts(solve, fun, x0, manifold, args, starts, **settings)
    if is_attached:
        implicit.attach(result)
    if chosen.disp:
        print(result)
    return result


def _solve_batch(run: Run, linear: list[int]) -> Result:
    objective: Any = run.objective
    x = lockstep.descend(objective, run, linear) if lockstep.fits(objective) else objective.start
    run.check()
    descent = Descent(run, objective, np.full(len(x), True))
    return run.result(descent.solve(x, is_solved=x is not objective.start))


def _solve_one(run: Run, linear: list[int]) -> Result:
    objective: Any = run.objective
    outcome, mismatch = _solve(objective, run, linear)
    result: Any = run.result(outcome)
    result.message = mismatch or result.message
    workspace = Workspace(objective.unknowns)
    result._answer = result._answer._replace(
        model=lambda: Model(objective.linearize(outcome.x), workspace, 0.0)
    )
    return result


def _solve(objective: SumOfSquares, run: Run, linear: list[int]) -> tuple[Outcome, str | None]:
    """Return the outcome, and what is wrong with the user's Jacobian if anything is."""
    x, cost = objective.start, objective.value(objective.start)
    if not np.isfinite(cost) or (objective.unknowns.count and not objective.linearize(x).is_finite):
        run.start(cost, np.nan)
        return Outcome(x, cost, np.nan, Status.NOT_FINITE, x * np.nan), None
    underflows = cost == 0 and objective.residuals(x).any()
    if underflows or not objective.unknowns.count:
        run.start(cost, 0.0)
        return Outcome(x, cost, 0.0, Status.STALLED if underflows else Status.CONVERGED), None
    if suits_newton_alone(objective, objective.linearize(x)):
        outcome = Descent(run, objective, np.True_, maxiter=min(ITERATIONS, run.maxiter)).solve(x)
        if outcome.status == Status.CONVERGED or run.halted or run.nit >= run.maxiter:
            return outcome, None
        x = outcome.x
    if 0 < len(set(linear)) < len(objective.variables.blocks):
        method: LevenbergMarquardt = VariableProjection(
            objective, run, objective.linearize(x), linear
        )
    else:
        method = LevenbergMarquardt(
            objective, run, objective.linearize(x), Workspace(objective.unknowns)
        )
    outcome = method.outcome(Status.RUNNING)
    # An entry that is wrong may be zero at the start, so the end is tested too.
    if (mismatch := objective.mismatch(x)) is None:
        outcome = _alternate(method, run)
        mismatch = None if run.halted else objective.mismatch(outcome.x)
    return (outcome._replace(status=Status.WRONG_GRADIENT) if mismatch else outcome), mismatch


def _alternate(method: LevenbergMarquardt, run: Run) -> Outcome:
    objective = method.objective
    while True:
        method.descend()
        if run.halted is not None:
            return method.outcome(run.halted)
        outcome = finish(objective, method.model, run)
        if run.nit >= run.maxiter or run.halted:
            return outcome
        if outcome.status in (Status.CONVERGED, Status.STALLED) and not run.is_isolated:
            lower = descend_valleys(objective, outcome.x)
            if lower is not outcome.x and method.go_to(lower, afresh=True):
                continue
        if outcome.status != Status.MAX_ITERATIONS:
            return outcome
        if objective.mismatch(outcome.x):  # which would make every round as slow
            return outcome
        method.hands_over_early = False
        method.move(objective.linearize(outcome.x), afresh=True)
