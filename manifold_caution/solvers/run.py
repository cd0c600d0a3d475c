"""The budget, history and observers of one call to a solver, which may solve many times."""

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import Tensor

from .._arguments import require
from .._settings import clock, exact_convolutions, one_thread, step_settings
from ..problems.objective import Halted, Objective, PerProblem
from ..problems.variables import Variables
from .options import Options
from .result import HISTORY, Answer, Outcome, Result
from .second_order.certificate import Verdict
from .status import STATIONARY, Status, flat_message

_UNFINISHED = {Status.RUNNING, Status.INTERRUPTED, Status.NOT_FINITE}
"""A result with one of these takes its derivatives only if it is asked for them."""


def as_scipys_start(x0: Any) -> Any:
    """Return a start that is one bare number as a vector of one entry."""
    return np.atleast_1d(x0) if np.isscalar(x0) else x0


def prepare(
    stack: ExitStack,
    x0: Any,
    manifold: Any,
    batch: bool,
    options: Options,
    callback: Any,
    progress: bool,
) -> tuple[Variables, Any]:
    """Enter the settings under which a solver works, and return its variables and progress bar."""
    require(callback is None or callable(callback), "callback", callback, "a function")
    # Autograd is turned on again around the user's functions. NaN trial points are expected.
    for context in (step_settings(), np.errstate(all="ignore")):
        stack.enter_context(context)
    variables = Variables(x0, manifold, batch)
    if variables.numpy:
        # NumPy's idle threads spin, and so do torch's. Taking turns with both pools busy
        # was up to 17 times slower than leaving the cores to the user's cost.
        stack.enter_context(one_thread())
    else:
        stack.enter_context(exact_convolutions)
    if not progress:
        return variables, None
    from tqdm.auto import tqdm

    return variables, stack.enter_context(tqdm(total=options.maxiter, desc=options.name))


class Run:
    """One call to `minimize` or `least_squares`, from the point `x0` of the manifold.

    Attributes:
        method: The name of the method that has taken the latest step.
        nit: Each problem's iterations so far.
        halted: Why all problems must stop at once, if they must.
        is_isolated: Whether the certificate found the cost strictly convex where each has ended.
        last: The best point so far, for the result of a run that is cut short.
    """

    def __init__(
        self,
        objective: Objective,
        x0: Tensor,
        options: Options,
        callback: Callable | None,
        bar: Any,
        result_type: type[Result] = Result,
    ) -> None:
        self.objective, self.variables, self.options = objective, objective.variables, options
        self.x0, self.maxiter, self.tol, self.method = (
            x0,
            options.maxiter,
            options.tol,
            options.name,
        )
        self.callback, self.bar, self._result_type = callback, bar, result_type
        self.is_watched = callback is not None or bar is not None
        self._wants_result = callback is not None and _takes_result(callback)
        shape = self.variables.batch_shape
        self.nit: PerProblem = np.zeros(shape, int)[()]
        self.halted: Status | None = None
        self.last: Outcome | None = None
        self._rows = np.full((math.prod(shape), 128, len(HISTORY.descr)), np.nan)
        self._counts = np.zeros((2, *shape), int)
        """The evaluations and gradients by the time that each problem ended, or zero."""
        self._notes: dict[tuple[int, Status], str] = {}
        self.is_isolated = np.zeros(shape, bool)
        self._maxfev = options.maxfev(2 * self.variables.length * objective.is_differenced)
        self._started = clock()

    def guarded(self, solve: Callable[[], Result]) -> Result:
        """Return the result of the solve, or the best so far if its budget runs out.

        A KeyboardInterrupt goes on its way, with that best result on it.
        """
        self.objective.check = self._check_budget
        try:
            self.objective.check_invariance(self.x0)
            return solve()
        except KeyboardInterrupt as interrupt:
            last = self.last and self.last._replace(status=Status.INTERRUPTED)
            interrupt.result = last and self.result(last)  # type: ignore[attr-defined]
            raise
        except Halted as halt:
            last = self.last or Outcome(self.x0, self.objective.value(self.x0), np.nan)
            self.start(last.cost, last.grad_norm)
            return self.result(last._replace(status=halt.status))
        finally:
            self.objective.check = lambda: None  # the result may yet be asked for its jac

    def check(self) -> None:
        """Raise `Halted` if the run must stop. The start is always evaluated."""
        if self.objective.njev:
            self._check_budget()

    def _check_budget(self) -> None:
        if self.halt() is not None:
            raise Halted(self.halted)

    def halt(self) -> Status | None:
        """Look at the clock and the counts, and return why the run must stop, if it must."""
        if max(self.objective.nfev, self.objective.njev) >= self._maxfev:
            self.halted = self.halted or Status.MAX_ITERATIONS
        if self.options.max_time < math.inf and self.elapsed() >= self.options.max_time:
            self.halted = self.halted or Status.MAX_TIME
        return self.halted

    def elapsed(self) -> float:
        return clock() - self._started

    def count_evaluations(self, ended: PerProblem) -> None:
        """Note that later evaluations are not for these problems."""
        for row, count in enumerate((self.objective.nfev, self.objective.njev)):
            self._counts[row] = np.where(ended, count, self._counts[row])

    def explain(self, verdict: Verdict, ended: PerProblem, flat: np.ndarray) -> None:
        """Keep what the certificate has found, for the messages of the problems that have ended."""
        found = verdict.findings
        self.is_isolated = np.where(ended, found.is_convex, self.is_isolated)
        is_partial = np.ravel(~found.is_searched)
        for problem in np.flatnonzero(ended).tolist():
            self._notes[problem, Status.CONVERGED] = STATIONARY * bool(is_partial[problem])
        for problem in np.flatnonzero(ended & (verdict.status == Status.FLAT)).tolist():
            level = flat[verdict.plateau.reshape(-1, len(flat))[problem]]
            self._notes[problem, Status.FLAT] = flat_message(self.variables.names(level))

    # The history.

    def reserve(self, nit: PerProblem, iterations: int) -> np.ndarray:
        """Return the history, with room for that many iterations after `nit`."""
        if (needed := int(nit.max()) + iterations + 1) > self._rows.shape[1]:
            self._rows = np.pad(self._rows, ((0, 0), (0, needed), (0, 0)), constant_values=np.nan)
        return self._rows

    def write(self, selected: PerProblem, **columns: PerProblem) -> None:
        """Write into the latest row of some problems."""
        chosen, names = np.flatnonzero(selected), HISTORY.names or ()
        rows = self.nit.ravel()[chosen]
        for name, values in columns.items():
            values = values[chosen] if np.ndim(values) else values
            self._rows[chosen, rows, names.index(name)] = values

    def norm_at_least_cost(self) -> PerProblem:
        rows = np.nan_to_num(self._rows[..., 0], nan=np.inf).argmin(1)
        return self._rows[np.arange(len(rows)), rows, 1].reshape(self.variables.batch_shape)[()]

    def start(self, cost: PerProblem, grad_norm: PerProblem) -> None:
        """Write the history's first row, unless there is one."""
        if np.isnan(self._rows[0, 0, 3]):
            self.write(self.nit == 0, cost=cost, grad_norm=grad_norm, step=0.0, time=self.elapsed())

    def advance(
        self,
        x: Tensor,
        cost: PerProblem,
        grad_norm: PerProblem,
        step: PerProblem,
        selected: PerProblem,
    ) -> None:
        """Count an iteration of the selected problems."""
        self.reserve(self.nit, 1)
        self.nit = self.nit + selected
        self.write(selected, grad_norm=grad_norm, step=step, time=self.elapsed(), kept=1.0)
        self.show(Outcome(x, cost, grad_norm), selected)

    def show(self, now: Outcome, selected: PerProblem) -> None:
        """Record the cost after an iteration, and show it to the observers."""
        self.write(selected, cost=now.cost)
        if self.bar is not None:
            shown = {"cost": np.nanmin(now.cost), "gradient": np.nanmax(now.grad_norm)}
            self.bar.set_postfix(**shown, refresh=False)
            self.bar.update(int(np.max(self.nit)) - self.bar.n)
        try:
            if self.callback is not None and self._wants_result:
                self.callback(intermediate_result=self.result(now))
            elif self.callback is not None:
                self.callback(self.variables.to_user(now.x))
        except StopIteration:
            self.halted = Status.CALLBACK

    def result(self, outcome: Outcome) -> Result:
        rows, nit, batch_shape = self._rows, np.ravel(self.nit).copy(), self.variables.batch_shape

        def history() -> np.recarray:
            # A problem that has finished keeps its last cost, with no step.
            count = np.arange(nit.max() + 1)
            table = np.take_along_axis(rows, np.minimum(count, nit[:, None])[..., None], 1)
            table[count > nit[:, None], 2], table[count > nit[:, None], 4] = 0, np.nan
            columns = np.ascontiguousarray(table.swapaxes(0, 1)).view(HISTORY)
            return columns.reshape(len(count), *batch_shape).view(np.recarray)

        # Later, the function may have changed, as a closure in a loop does.
        if (
            self.halted is not Status.MAX_TIME
            and not set(np.ravel(outcome.status).tolist()) <= _UNFINISHED
        ):
            self.objective.check = lambda: None
            egrad = self.objective.final_gradient(outcome.x, outcome.egrad)
            outcome = outcome._replace(egrad=egrad)
        nfev, njev = (
            np.where((own > 0) & (own < own.max()), own, total)
            for own, total in zip(
                self._counts, (self.objective.nfev, self.objective.njev), strict=True
            )
        )
        facts = self.nit, nfev, njev, self.method, history, self._notes
        result = self._result_type.of(self.objective, outcome, *facts)
        result._answer = Answer(self.objective, outcome.x, self.is_isolated)
        return result


def _takes_result(callback: Callable) -> bool:
    """SciPy's convention: the parameter's name asks for a result in place of the point."""
    try:
        return set(inspect.signature(callback).parameters) == {"intermediate_result"}
    except ValueError:  # a builtin without a signature
        return False
