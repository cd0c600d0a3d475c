"""What `minimize` returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import plots
from ..problems.objective import Objective, PerProblem
from ..problems.variables import Variables
from .status import Status

_STATUSES = {int(status): status for status in Status}
HISTORY = np.dtype([(name, float) for name in ("cost", "grad_norm", "step", "time", "kept")])


class Outcome(NamedTuple):
    """Where a solve has left each problem."""

    x: Tensor
    cost: PerProblem
    grad_norm: PerProblem
    status: PerProblem = Status.RUNNING
    egrad: Tensor | None = None
    """The gradient of the user's cost at `x`, if it is at hand."""


class Answer(NamedTuple):
    """What gradients, covariances and a list of minima need to know of a solve."""

    objective: Objective
    x: Tensor
    is_isolated: PerProblem
    """Whether the certificate found the cost strictly convex there."""
    rows: Any = None
    multipliers: Any = None
    """Of those rows of the constraints."""
    model: Callable[[], Any] | None = None
    """Makes Gauss and Newton's model, if the cost has one."""


@dataclass(repr=False, eq=False)
class Result:
    """The outcome of `minimize`. In a batch, each field has one entry for each problem.

    As in SciPy, `result["x"]` is `result.x`.

    Attributes:
        x: The point, in the form, dtype and device of `x0`.
        fun: The cost at `x`.
        grad_norm: The norm of the Riemannian gradient at `x`. With constraints, the Lagrangian's.
        success: Whether `x` is stationary and feasible, and showed no negative curvature.
        status: Why the run stopped.
        message: The same in words, with the remedy.
        nit: The number of iterations.
        nfev: The number of calls to `fun`.
        njev: The number of gradients.
        method: The method that finished the run.
        violation: The largest violation of any of the `constraints`.
        multipliers: One array for each of the `constraints`, such that grad f = Σ λ·grad c.
        minima: With `starts`, the distinct minima by rising cost, each with its `x`, its `cost` and
            the `count` of starts that reached it.
    """

    x: Any
    fun: Any
    grad_norm: Any
    success: Any
    status: Any
    message: Any
    nit: Any
    nfev: Any
    njev: Any
    method: str
    _history: Any
    _jac: Any
    violation: Any = 0.0
    multipliers: list[Any] = field(default_factory=list)
    minima: list[Any] | None = None
    _answer: Answer | None = None

    _COST: ClassVar[str] = "fun"
    """The field that holds the cost."""
    _MESSAGES: ClassVar[dict[Status, str]] = {}
    """Any that replace the statuses' own."""
    _LAZY: ClassVar[tuple[str, ...]] = ("jac", "history")
    """The fields that are computed when they are first read."""

    @classmethod
    def of(
        cls,
        objective: Objective,
        outcome: Outcome,
        nit: PerProblem,
        nfev: PerProblem,
        njev: PerProblem,
        method: str,
        history: Callable[[], np.recarray],
        notes: dict[tuple[int, Status], str],
    ) -> "Result":
        variables, (x, cost, grad_norm, status, egrad) = objective.variables, outcome
        codes = np.broadcast_to(status, variables.batch_shape)
        statuses = [_STATUSES[code] for code in codes.ravel().tolist()]
        messages = [
            notes.get((k, s)) or cls._MESSAGES.get(s) or s.message for k, s in enumerate(statuses)
        ]
        return cls(
            x=variables.to_user(x),
            fun=for_user(variables, cost),
            grad_norm=for_user(variables, grad_norm),
            success=for_user(variables, codes == Status.CONVERGED),
            status=statuses if variables.batch_shape else statuses[0],
            message=messages if variables.batch_shape else messages[0],
            nit=for_user(variables, nit),
            nfev=for_user(variables, nfev),
            njev=for_user(variables, njev),
            method=method,
            _history=partial(history),
            _jac=partial(objective.as_jac, x, egrad),
        )

    def _differentiate(self, x: Tensor, cost: Tensor) -> None:
        """Take a flat point and a cost that have a graph."""
        assert self._answer is not None
        self.x, self.fun = self._answer.objective.variables.to_user(x), cost

    @property
    def history(self) -> np.recarray:
        """A row for the start and for each iteration, with a column for each problem in a batch.

        The fields are `cost`, `grad_norm`, `step` (its length), `time` (seconds since the start)
        and `kept` (the share of coordinates that the mask kept).
        """
        return self._lazily("_history")

    @property
    def jac(self) -> Any:
        """The gradient of `fun` at `x`, as `jac` would return it."""
        return self._lazily("_jac")

    def _lazily(self, name: str) -> Any:
        if isinstance(value := getattr(self, name), partial):
            setattr(self, name, value := value())
        return value

    def __getitem__(self, name: str) -> Any:
        if name not in self.keys():
            raise KeyError(name)
        return getattr(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.keys() else default

    def keys(self) -> list[str]:
        return [*(name for name in vars(self) if not name.startswith("_")), *self._LAZY]

    def values(self) -> list[Any]:
        return [self[name] for name in self]

    def items(self) -> list[tuple[str, Any]]:
        return [(name, self[name]) for name in self]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getstate__(self) -> dict[str, Any]:
        return (
            vars(self)
            | {f"_{name}": getattr(self, name) for name in self._LAZY}
            | {"_answer": None}
        )

    def plot(self) -> Any:
        """Draw the history, and return the matplotlib figure."""
        h = self.history
        return plots.convergence(h.cost, h.grad_norm, h.step, h.kept, self.method)

    def __repr__(self) -> str:
        if isinstance(self.status, list):
            tally = {code: self.status.count(code) for code in sorted(set(self.status))}
            status = ", ".join(f"{count} {code.name}" for code, count in tally.items())
            last = dict(zip(self.status, self.message, strict=True))
            message = " ".join(last[code] for code in tally if code or len(tally) == 1)
        else:
            status, message = self.status.name, self.message
        rows = {"method": self.method, "status": status, "message": message}
        for name in (
            self._COST,
            "grad_norm",
            *["violation"] * bool(self.multipliers),
            "nit",
            "nfev",
        ):
            rows[name] = _span(
                getattr(self, name), ".12g" if name in (self._COST, "nit", "nfev") else ".3g"
            )
        rows["x"] = _outline(self.x)
        if self.minima:
            listed = ", ".join(f"{m.cost:.6g} ({m.count}×)" for m in self.minima[:5])
            rows["minima"] = listed + ", …" * (len(self.minima) > 5)
        return "\n".join(f"{name:>9}: {text}" for name, text in rows.items())


def for_user(variables: Variables, values: PerProblem) -> Any:
    """Return a Python number for one problem, and for a batch an array or tensor as `x0` was."""
    if not variables.batch_shape:
        return np.asarray(values).item()
    return np.array(values) if variables.numpy else torch.from_numpy(np.array(values))


def _span(values: Any, spec: str) -> str:
    values = values.numpy(force=True) if isinstance(values, Tensor) else values
    low = np.fmin.reduce(np.asarray(values).ravel())
    high = np.fmax.reduce(np.asarray(values).ravel())
    return f"{low:{spec}}" if not low < high else f"{low:{spec}} to {high:{spec}}"


def _outline(x: Any) -> str:
    if isinstance(x, dict):
        return "{" + ", ".join(f"{key!r}: {_outline(value)}" for key, value in x.items()) + "}"
    if isinstance(x, tuple):
        return "(" + ", ".join(map(_outline, x)) + ")"
    return f"{type(x).__name__} of shape {tuple(x.shape)}, {x.dtype}"
