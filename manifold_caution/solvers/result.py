"""What `minimize` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import plots
from ..problems.variables import Variables
from .lanes import Lanes

HISTORY = np.dtype([(name, float) for name in ("cost", "grad_norm", "step", "time", "kept")])


class Status(IntEnum):
    """Why a problem stopped. Only `CONVERGED` is a success."""

    RUNNING = -1
    CONVERGED = 0
    MAX_ITERATIONS = 1
    MAX_TIME = 2
    STALLED = 3
    WRONG_GRADIENT = 4
    NOT_FINITE = 5
    INFEASIBLE = 6
    CALLBACK = 7
    INTERRUPTED = 8
    DIVERGED = 9

    @property
    def message(self) -> str:
        return _MESSAGES[self]


RUNNING = Status.RUNNING

_MESSAGES = {
    Status.RUNNING: "Still running.",
    Status.CONVERGED: "The gradient is within tolerance, or as small as rounding allows.",
    Status.MAX_ITERATIONS: "Reached maxiter before converging. Raise it, or go on from this x.",
    Status.MAX_TIME: "Reached max_time before converging. Raise it, or go on from this x.",
    Status.STALLED: (
        "No step lowers the cost, though the gradient is not small. The cost may be noisy or have "
        "a kink here, or its gradient may be inexact: run check_gradient()."
    ),
    Status.WRONG_GRADIENT: (
        "The gradient does not match the cost. jac must return the Euclidean gradient of fun: "
        "check its sign and scale with check_gradient()."
    ),
    Status.NOT_FINITE: (
        "The cost at x0 is not finite, or its gradient is not, as autograd's is at a zero distance "
        "or at tied eigenvalues. Start from another point."
    ),
    Status.DIVERGED: "x or the cost is running off to infinity. Is the cost bounded below?",
    Status.INFEASIBLE: (
        "The constraints could not be met. They may contradict each other or the manifold, or "
        "need another start."
    ),
    Status.CALLBACK: "The callback raised StopIteration.",
    Status.INTERRUPTED: "Interrupted. x is the best point so far, and you can go on from it.",
}


@dataclass(repr=False, eq=False)
class Result:
    """The outcome of `minimize`. In a batch, each field has one entry for each problem.

    Attributes:
        x: The point, in the form, dtype and device of `x0`.
        fun: The cost at `x`.
        grad_norm: The norm of the Riemannian gradient at `x`. With constraints, the Lagrangian's.
        success: Whether `x` is stationary and feasible, and showed no negative curvature.
        status: Why the run stopped.
        message: The same in words, with the remedy.
        nit: The number of iterations.
        nfev: The number of calls to `fun`.
        method: The method that was used.
        violation: The largest violation of any of the `constraints`.
        multipliers: One array for each of the `constraints`, such that grad f = Σ λ·grad c.
    """

    x: Any
    fun: Any
    grad_norm: Any
    success: Any
    status: Any
    message: Any
    nit: Any
    nfev: Any
    method: str
    _history: Any
    violation: Any = 0.0
    multipliers: list[Any] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        variables: Variables,
        x: Tensor,
        cost: Lanes,
        grad_norm: Lanes,
        status: Lanes,
        nit: Lanes,
        nfev: Lanes,
        method: str,
        history: Callable[[], np.recarray],
    ) -> "Result":
        codes = np.broadcast_to(status, variables.lanes)
        statuses = [Status(code) for code in codes.ravel()]
        messages = [code.message for code in statuses]
        return cls(
            x=variables.to_user(x),
            fun=for_user(variables, cost),
            grad_norm=for_user(variables, grad_norm),
            success=for_user(variables, codes == Status.CONVERGED),
            status=statuses if variables.lanes else statuses[0],
            message=messages if variables.lanes else messages[0],
            nit=for_user(variables, nit),
            nfev=for_user(variables, nfev),
            method=method,
            _history=history,
        )

    @property
    def history(self) -> np.recarray:
        """A row for the start and for each iteration, with a column for each problem in a batch.

        The fields are `cost`, `grad_norm`, `step` (its length), `time` (seconds since the start)
        and `kept` (the share of coordinates that the mask kept).
        """
        if callable(self._history):
            self._history = self._history()
        return self._history

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_history": self.history}

    def plot(self) -> Any:
        """Draw the history, and return the matplotlib figure."""
        h = self.history
        return plots.convergence(h.cost, h.grad_norm, h.step, h.kept, self.method)

    def __repr__(self) -> str:
        if isinstance(self.status, list):
            tally = {code: self.status.count(code) for code in sorted(set(self.status))}
            status = ", ".join(f"{count} {code.name}" for code, count in tally.items())
            message = " ".join(code.message for code in tally if code or len(tally) == 1)
        else:
            status, message = self.status.name, self.message
        rows = {"method": self.method, "status": status, "message": message}
        for name in ("fun", "grad_norm", *["violation"] * bool(self.multipliers), "nit", "nfev"):
            rows[name] = _span(
                getattr(self, name), ".12g" if name in ("fun", "nit", "nfev") else ".3g"
            )
        rows["x"] = _outline(self.x)
        return "\n".join(f"{name:>9}: {text}" for name, text in rows.items())


def for_user(variables: Variables, values: Lanes) -> Any:
    """Return a Python number for one problem, and for a batch an array or tensor as `x0` was."""
    if not variables.lanes:
        return np.asarray(values).item()
    return np.array(values) if variables.numpy else torch.tensor(np.array(values))


def _span(values: Any, spec: str) -> str:
    low = np.fmin.reduce(np.asarray(values).ravel())
    high = np.fmax.reduce(np.asarray(values).ravel())
    return f"{low:{spec}}" if not low < high else f"{low:{spec}} to {high:{spec}}"


def _outline(x: Any) -> str:
    if isinstance(x, dict):
        return "{" + ", ".join(f"{key!r}: {_outline(value)}" for key, value in x.items()) + "}"
    if isinstance(x, tuple):
        return "(" + ", ".join(map(_outline, x)) + ")"
    return f"{type(x).__name__} of shape {tuple(x.shape)}, {x.dtype}"
