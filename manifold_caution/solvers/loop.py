"""The one loop that every method runs in."""

import inspect
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from ..problems.variables import Variables
from .descent import Method
from .judge import Judge
from .lanes import Lanes, full, some, where
from .problem import Iterate, Problem
from .result import HISTORY, RUNNING, Result, Status
from .scales import Scales


class Run:
    """The budget, history and observers of one call to `minimize`, which may solve many times."""

    def __init__(
        self,
        variables: Variables,
        method: str,
        maxiter: int,
        max_time: float,
        callback: Callable | None,
        bar: Any,
    ) -> None:
        self.variables = variables
        self.method = method
        self.maxiter = maxiter
        self.max_time = max_time
        self.callback, self.bar = callback, bar
        self._wants_result = callback is not None and _takes_result(callback)
        self.nit, self.nfev = full(variables.lanes, 0), full(variables.lanes, 0)
        self.started, self.rows = time.perf_counter(), list[tuple]()
        self.halted: Status | None = None
        """Why all problems must stop at once, if they must."""
        self.shown_cost: Callable[[Iterate], Lanes] = lambda here: here.cost

    def record(self, here: Iterate, step: Lanes, kept: Lanes) -> None:
        elapsed = time.perf_counter() - self.started
        self.rows.append((self.shown_cost(here), here.grad_norm, step, elapsed, kept))

    def advance(self, before: Iterate, here: Iterate, running: Lanes, step: Lanes) -> None:
        """Count an iteration, and show it to the observers."""
        kept = where(running, before.kept_share(), np.nan) if before.problem.masked else 1.0
        self.record(here, step, kept)
        self.nit = self.nit + running
        cost, grad_norm, _, elapsed, _ = self.rows[-1]
        if elapsed >= self.max_time:
            self.halted = Status.MAX_TIME
        if self.bar is not None:
            self.bar.set_postfix(cost=np.nanmin(cost), gradient=np.nanmax(grad_norm), refresh=False)
            self.bar.update()
        try:
            if self.callback is not None and self._wants_result:
                self.callback(intermediate_result=self.result(here, RUNNING))
            elif self.callback is not None:
                self.callback(self.variables.to_user(here.x))
        except StopIteration:
            self.halted = Status.CALLBACK

    def result(self, here: Iterate, status: Lanes) -> Result:
        rows, count, lanes = self.rows, len(self.rows), self.variables.lanes

        def history() -> np.recarray:
            table = np.recarray((count, *lanes), HISTORY)
            for index, name in enumerate(HISTORY.names or ()):
                values = [row[index] for row in rows[:count]]
                table[name] = [np.broadcast_to(v, lanes) for v in values] if lanes else values
            return table

        return Result.of(
            self.variables,
            here.x,
            self.shown_cost(here),
            here.grad_norm,
            status,
            self.nit,
            self.nfev,
            self.method,
            history,
        )


def solve(
    problem: Problem, x: Tensor, method: Method, judge: Judge, run: Run, wanted: Lanes
) -> tuple[Iterate, Lanes]:
    """Iterate from `x` until each `wanted` problem has a status. Return the point and statuses."""
    counted = problem.objective.nfev

    def charge(lanes: Lanes) -> None:
        """Count the latest calls of the cost against the problems that they served."""
        nonlocal counted
        run.nfev = run.nfev + where(lanes, problem.objective.nfev - counted, 0)
        counted = problem.objective.nfev

    best = here = problem.at(x)
    status = where(wanted, RUNNING, Status.CONVERGED)
    if not run.rows:
        run.record(here, 0.0, np.nan)
    try:
        scales = Scales(here)
        status = where(wanted, judge.admit(here, scales), status)
        stuck = nobody = full(problem.variables.lanes, False)
        paused = judge.pauses(here, nobody, nobody, scales)
        undecided = np.equal(status, RUNNING)
        while some(undecided) and run.halted is None:
            spent = run.nit >= run.maxiter
            running, before = undecided & ~(paused | stuck | spent), here
            if some(running):
                here, failed = method.step(here, running, scales)
                secant = here.since(before)
                method.learn(secant)
                stuck = stuck | failed
            else:
                # A verdict costs the whole batch some evaluations, so all wait for it together.
                here, verdict, running = judge.verdict(
                    here, undecided, stuck, spent, run.nit, scales
                )
                status, paused, stuck = where(undecided, verdict, status), nobody, nobody
                charge(undecided)
                undecided = np.equal(status, RUNNING)
                if not some(running):
                    continue
                method.forget(running)
                secant = here.since(before)
            scales.learn(secant)
            charge(running)
            paused = paused | (running & judge.pauses(here, running, secant.moved, scales))
            best = here.merged(best.cost + scales.noise < here.cost, best)
            run.advance(before, here, running, secant.length)
    except KeyboardInterrupt:
        run.halted = Status.INTERRUPTED
        here = here.merged(np.equal(status, RUNNING) & (best.cost < here.cost), best)
        if not np.array_equal(run.rows[-1][1], here.grad_norm, equal_nan=True):
            run.record(here, np.nan, np.nan)
    charge(wanted)
    return here, where(np.equal(status, RUNNING), run.halted or RUNNING, status)


def _takes_result(callback: Callable) -> bool:
    """SciPy's convention: the parameter's name asks for a result in place of the point."""
    try:
        return set(inspect.signature(callback).parameters) == {"intermediate_result"}
    except ValueError:  # a builtin without a signature
        return False
