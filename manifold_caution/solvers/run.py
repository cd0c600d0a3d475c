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
from ..problems.differences import OutOfTime
from ..problems.objective import Differentiable, Objective, PerProblem
from ..problems.variables import Variables
from .loop import Outcome, Solve
from .options import METHODS, Options
from .result import HISTORY, Result
from .state import FINISHED
from .status import Status

_NAMES = {method.code: name for name, method in METHODS.items()}
_UNFINISHED = (Status.RUNNING, Status.MAX_TIME, Status.INTERRUPTED, Status.NOT_FINITE)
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
    """One call to `minimize` or `least_squares`.

    Attributes:
        method: The name of the method that has taken the latest step.
        nit: Each problem's iterations so far.
        halted: Why all problems must stop at once, if they must.
        last: The best point so far, for the result of an interrupted run.
    """

    def __init__(
        self,
        objective: Objective,
        options: Options,
        callback: Callable | None,
        bar: Any,
        result_type: type[Result] = Result,
    ) -> None:
        self.objective, self.variables, self.options = objective, objective.variables, options
        self.maxiter, self.tol = options.maxiter, options.tol
        self.asked, self.adapts, self.method = options.asked, options.adapts, options.name
        self.callback, self.bar, self._result_type = callback, bar, result_type
        self._wants_result = callback is not None and _takes_result(callback)
        self.nit: PerProblem = np.zeros(self.variables.batch_shape, int)[()]
        self.halted: Status | None = None
        self.last: Outcome | None = None
        self._rows = np.full(
            (math.prod(self.variables.batch_shape), 128, len(HISTORY.descr)), np.nan
        )
        self._evaluations_for_others = np.zeros(self.variables.batch_shape, int)
        """The evaluations that were made for other problems, after each had finished."""
        self._started = clock()

    def guarded(self, x: Tensor, solve: Callable[[], Result]) -> Result:
        """Return the result of solving from `x`, or the best so far if time runs out.

        A KeyboardInterrupt goes on its way, with that best result on it.
        """
        self.objective.deadline = self._started + self.options.max_time
        try:
            self.objective.check_invariance(x)
            return solve()
        except KeyboardInterrupt as interrupt:
            last = self.last and self.last._replace(status=Status.INTERRUPTED)
            interrupt.result = last and self.result(last)  # type: ignore[attr-defined]
            raise
        except OutOfTime:  # in the middle of a differenced gradient
            last = self.last or Outcome(x, self.objective.value(x), np.nan, Status.MAX_TIME)
            self.start(last.cost, last.grad_norm)
            return self.result(last._replace(status=Status.MAX_TIME))
        finally:
            self.objective.deadline = np.inf  # the result may yet be asked for its jac

    def halt(self) -> Status | None:
        """Look at the clock, and return why the run must stop, if it must."""
        if self._elapsed() >= self.options.max_time:
            self.halted = self.halted or Status.MAX_TIME
        return self.halted

    def _elapsed(self) -> float:
        return clock() - self._started

    def _reserve(self, iterations: int) -> None:
        """Make room in the history for that many more."""
        if (needed := int(np.max(self.nit)) + iterations + 1) > self._rows.shape[1]:
            self._rows = np.pad(self._rows, ((0, 0), (0, needed), (0, 0)), constant_values=np.nan)

    def _write(self, selected: PerProblem, **columns: PerProblem) -> None:
        """Write into the latest row of some problems."""
        chosen = np.flatnonzero(selected)
        for name, values in columns.items():
            place = chosen, np.ravel(self.nit)[chosen], (HISTORY.names or ()).index(name)
            self._rows[place] = np.broadcast_to(values, self.variables.batch_shape).ravel()[chosen]

    def start(self, cost: PerProblem, grad_norm: PerProblem) -> None:
        """Write the history's first row, unless there is one."""
        if np.isnan(self._rows[:, 0, 3]).all():
            self._write(
                self.nit == 0, cost=cost, grad_norm=grad_norm, step=0.0, time=self._elapsed()
            )

    def advance(
        self,
        x: Tensor,
        cost: PerProblem,
        grad_norm: PerProblem,
        step: PerProblem,
        selected: PerProblem,
    ) -> None:
        """Count an iteration that was not taken by `descend`, and show it to the observers."""
        self._reserve(1)
        self.nit = self.nit + selected
        self._write(
            selected, cost=cost, grad_norm=grad_norm, step=step, time=self._elapsed(), kept=1.0
        )
        self._show(Outcome(x, cost, grad_norm, Status.RUNNING))
        self.halt()

    def _show(self, now: Outcome) -> None:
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

    def descend(
        self, cost: Differentiable, x: Tensor, wanted: PerProblem, *, goal: PerProblem | None = None
    ) -> Outcome:
        """Minimize `cost` from `x` in the `wanted` problems, without constraints.

        With a `goal`, stop at that norm of the gradient, without the stopping test.
        """
        settings = {"nit": self.nit}
        if goal is not None:
            settings |= {"has_goal": True, "goal": goal}
        if cost is not self.objective:
            settings["adapts"] = False  # a penalty on inequalities has no second derivative
        solve = Solve(cost, x, wanted, self.options, settings)
        try:
            self._iterate(solve, wanted)
        except OutOfTime:
            self.halted = Status.MAX_TIME
            if not solve.has_started:
                value = self.objective.value(x)
                self.start(value, np.nan)
                return Outcome(x, value, np.nan * value, self.halted, x * np.nan)
        except KeyboardInterrupt:
            if cost is self.objective and solve.has_started:
                self.nit, self.last = (
                    solve.geometry.field("nit").copy()[()],
                    solve.outcome(best=True),
                )
                self._write(wanted, cost=self.last.cost, grad_norm=self.last.grad_norm)
            raise
        field = solve.geometry.field
        self.nit, self.method = field("nit").copy()[()], _NAMES[solve.states["method"].max()]
        self._evaluations_for_others += field("nfev").max() - field("nfev")
        uphill = self.halted is Status.MAX_TIME or field("watchdog_steps").any()
        if not uphill or cost is not self.objective:
            return solve.outcome(self.halted)
        best = solve.outcome(self.halted, best=True)
        self._write(wanted, cost=best.cost, grad_norm=best.grad_norm)
        return best

    def _iterate(self, solve: Solve, wanted: PerProblem) -> None:
        user_cost = getattr(solve.cost, "user_cost", None)
        observed = self.callback is not None or self.bar is not None or user_cost is not None
        max_time, nit = self.options.max_time, solve.geometry.field("nit")
        evaluated, room = False, 0  # the rows that are left in the history
        unseen = wanted & (self.nit == 0)
        while True:
            if room < 8:  # one call to `advance` counts fewer iterations than that
                self.nit, room = self.nit if observed else nit.copy()[()], 100
                self._reserve(room)
            now, room = self._elapsed(), room - 1
            pending = solve.advance(self._rows, evaluated, now)
            if observed and solve.has_started and ((moved := nit > self.nit) | unseen).any():
                self.nit, here = nit.copy()[()], solve.outcome()
                if user_cost is not None:
                    here = here._replace(cost=user_cost(here.x))
                    self._write(moved | unseen, cost=here.cost)
                unseen = np.False_
                if moved.any():
                    self._show(here._replace(status=Status.RUNNING))
            if now >= max_time and solve.has_started:
                self.halted = self.halted or Status.MAX_TIME
            if pending == FINISHED or self.halted is not None:
                return
            evaluated = solve.serve(pending)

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
        if not np.isin(outcome.status, _UNFINISHED).all():
            outcome = outcome._replace(
                egrad=self.objective.final_gradient(outcome.x, outcome.egrad)
            )
        counts = (self.objective.nfev, self.objective.njev)
        nfev, njev = (
            np.maximum(count - self._evaluations_for_others, min(count, 1)) for count in counts
        )
        return self._result_type.of(
            self.objective, outcome, self.nit, nfev, njev, self.method, history
        )


def _takes_result(callback: Callable) -> bool:
    """SciPy's convention: the parameter's name asks for a result in place of the point."""
    try:
        return set(inspect.signature(callback).parameters) == {"intermediate_result"}
    except ValueError:  # a builtin without a signature
        return False
