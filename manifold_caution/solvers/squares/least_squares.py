"""`least_squares`: check the arguments, and alternate the method with the stopping test."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn

import numpy as np

from ...manifolds import Euclidean
from ...problems.squares.losses import Loss
from ...problems.squares.objective import SumOfSquares
from ..options import LeastSquaresOptions
from ..result import Outcome
from ..run import Run, as_scipys_start, prepare
from ..status import Status
from .levenberg_marquardt import LevenbergMarquardt
from .newton import finish
from .result import LeastSquaresResult

_MESSAGES = {
    Status.MAX_ITERATIONS: "Reached maxiter before converging. Go on from this x, or start nearer.",
    Status.STALLED: (
        "No step lowers the cost, but x could not be shown to be a minimum. If the residuals are "
        "too noisy for that, compute them in float64, with a torch function or with jac. Otherwise "
        "try another start."
    ),
    Status.WRONG_GRADIENT: (
        "The derivatives do not match the residuals. With a tensor start, every term must come "
        "from x by torch operations, and not through item(), detach() or NumPy. With differences, "
        "the residuals may be too rough or too noisy: pass jac."
    ),
    Status.NOT_FINITE: (
        "The residuals at x0 are not finite, or their derivatives are not, as those of a square "
        "root are at zero. Start from another point."
    ),
}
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
    loss: str = "linear",
    f_scale: float = 1.0,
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
            search for that pattern.
        loss: "linear", or the robust "soft_l1", "huber", "cauchy" or "arctan".
        f_scale: The size of residual at which a robust loss leaves the square.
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
    with ExitStack() as stack:
        chosen, rho = LeastSquaresOptions(options, tol, maxiter), Loss(loss, f_scale)
        variables, bar = prepare(
            stack,
            as_scipys_start(x0),
            Euclidean() if manifold is None else manifold,
            False,
            chosen,
            callback,
            progress,
        )
        objective = SumOfSquares(fun, variables, args, jac, jac_sparsity, rho)
        run = Run(objective, objective.start, chosen, callback, bar, LeastSquaresResult)
        mismatch = None

        def solve() -> Any:
            nonlocal mismatch
            outcome, mismatch = _solve(objective, run)
            return run.result(outcome)

        result: Any = run.guarded(solve)
        result.message = mismatch or _MESSAGES.get(result.status, result.message)
    if chosen.disp:
        print(result)
    return result


def _solve(objective: SumOfSquares, run: Run) -> tuple[Outcome, str | None]:
    """Return the outcome, and what is wrong with the user's Jacobian if anything is."""
    x, cost = objective.start, objective.value(objective.start)
    if not np.isfinite(cost) or (objective.unknowns.count and not objective.linearize(x).is_finite):
        run.start(cost, np.nan)
        return Outcome(x, cost, np.nan, Status.NOT_FINITE, x * np.nan), None
    underflows = cost == 0 and objective.residuals(x).any()
    if underflows or not objective.unknowns.count:
        run.start(cost, 0.0)
        return Outcome(x, cost, 0.0, Status.STALLED if underflows else Status.CONVERGED), None
    method = LevenbergMarquardt(objective, run, objective.linearize(x))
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
        if outcome.status != Status.MAX_ITERATIONS or run.nit >= run.maxiter or run.halted:
            return outcome
        method.move(objective.linearize(outcome.x), afresh=True)
