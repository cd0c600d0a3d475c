"""The named methods, and the options that each takes."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from .._arguments import choose, require
from ..problems.objective import Differentiable
from ..problems.variables import Variables
from . import state
from .methods.atlas import Cascade


@dataclass(frozen=True)
class Method:
    """A method's code, and its defaults.

    Args:
        options: Its own options, with their defaults.
        c2: The strong Wolfe constant, should that search be used.
        monotone: Whether it refuses even a rise in cost that is only rounding.
        masked: Whether `mask="auto"` gives it a mask.
    """

    code: int
    options: dict[str, Any] = field(default_factory=dict)
    maxiter: int = 10_000
    c2: float = 0.9
    monotone: bool = False
    masked: bool = False


_CASCADE = {p.name: p.default for p in list(inspect.signature(Cascade).parameters.values())[1:]}
METHODS = {
    "gradient-descent": Method(state.GRADIENT_DESCENT, {"line_search": "armijo"}),
    "momentum": Method(
        state.MOMENTUM, {"momentum": 0.9, "line_search": "armijo"}, monotone=True, masked=True
    ),
    "cg": Method(state.CONJUGATE_GRADIENT, {"line_search": "wolfe"}, c2=0.1),
    "bb": Method(state.BARZILAI_BORWEIN, {"line_search": "non-monotone"}),
    "lbfgs": Method(state.LBFGS, {"memory": 10, "line_search": "wolfe"}),
    "trust-regions": Method(state.TRUST_REGIONS, {"max_inner": 1000}, maxiter=1000),
    "atlas": Method(state.ATLAS, _CASCADE, maxiter=1000, masked=True),
}
SEARCHES = {"armijo": state.ARMIJO, "wolfe": state.STRONG_WOLFE, "non-monotone": state.NON_MONOTONE}
_SCIPY_METHODS = {"L-BFGS-B": "lbfgs", "trust-ncg": "trust-regions", "SLSQP": "sqp"}
_SCIPY_OPTIONS = {"maxiter": None, "gtol": None, "disp": False}
_SHARED = {"max_time": math.inf, "preconditioner": None, "screen_steps": 20, "fused": True}


class Options:
    """The method and options of one call, checked.

    Attributes:
        asked: The name of the method that the user chose, or None.
        name: The name of the method that starts each unconstrained solve.
        adapts: Whether the choice of method is ours.
    """

    def __init__(
        self, method: str | None, options: Mapping[str, Any] | None, tol: Any, maxiter: Any
    ) -> None:
        self.asked = (
            None if method is None else choose("method", method, [*METHODS, "sqp", *_SCIPY_METHODS])
        )
        self.asked = _SCIPY_METHODS.get(self.asked or "", self.asked)
        self.adapts = self.asked in (None, "sqp")
        self.name = "lbfgs" if self.adapts else str(self.asked)
        self.method = METHODS[self.name]
        values: dict[str, Any] = self.method.options | _SHARED | _SCIPY_OPTIONS
        if self.adapts:
            values |= METHODS["trust-regions"].options
        self._read(values, options, tol, maxiter)

    def _read(self, values: dict[str, Any], options: Any, tol: Any, maxiter: Any) -> None:
        """Put the user's `options` over the default `values`, and check them."""
        require(isinstance(options, Mapping | None), "options", options, "a dict")
        for key, value in (options or {}).items():
            values[choose(f'option of "{self.name}":', key, values)] = value
        # As in SciPy, an option wins over the argument.
        maxiter = maxiter if values["maxiter"] is None else values["maxiter"]
        self.tol = tol if values["gtol"] is None else values["gtol"]
        self._handover_maxiter = METHODS["trust-regions"].maxiter if maxiter is None else maxiter
        maxiter = self.method.maxiter if maxiter is None else maxiter
        require(0 <= maxiter < math.inf and maxiter == int(maxiter), "maxiter", maxiter, "a count")
        require(self.tol is None or self.tol >= 0, "tol", self.tol, "zero or positive")
        self.maxiter, self.values = int(maxiter), values
        self.max_time, self.disp = values["max_time"], values["disp"]
        self.fused = values.get("fused", False)
        self.preconditioner: Callable | None = values.get("preconditioner")
        self._check()

    def _check(self) -> None:
        values, seconds, given = self.values, self.max_time, self.preconditioner
        require(
            isinstance(seconds, Real) and self.max_time >= 0,
            "max_time",
            seconds,
            "a number of seconds",
        )
        require(given is None or callable(given), "preconditioner", given, "a function (x, v)")
        for name, least in (("screen_steps", 0), ("memory", 1), ("max_inner", 1)):
            count = values.get(name, least)
            fits = isinstance(count, Integral) and int(count) >= least
            require(fits, name, count, "a positive integer" if least else "a count")
        require(0 <= values.get("momentum", 0) < 1, "momentum", values.get("momentum"), "in [0, 1)")
        self._search = SEARCHES[
            choose("line_search", values.get("line_search", "armijo"), SEARCHES)
        ]
        if self.cascade() is not None and given is not None:
            raise ValueError('"atlas" scales its own steps, and takes no preconditioner.')

    def cascade(self) -> Cascade | None:
        if self.name != "atlas":
            return None
        return Cascade(max(self.maxiter, 1), **{name: self.values[name] for name in _CASCADE})

    def settings(self, variables: Variables, cost: Differentiable) -> dict[str, Any]:
        """Return the fields of a `State` that these options fix."""
        values, method = self.values, self.method
        return {
            "method": method.code,
            "adapts": self.adapts and not variables.is_masked,
            "search": self._search,
            "c2": method.c2,
            "monotone": method.monotone and self._search != state.NON_MONOTONE,
            "momentum": values.get("momentum", 0.0),
            "memory": values.get("memory", 1),
            "max_inner": values.get("max_inner", METHODS["trust-regions"].options["max_inner"]),
            "screen_steps": values["screen_steps"],
            "maxiter": self.maxiter,
            "handover_maxiter": self._handover_maxiter,
            "has_tol": self.tol is not None,
            "tol": self.tol or 0.0,
            "rise_tolerance": values.get("tolerance", 0.0),
            "masked": variables.is_masked,
            "preconditioned": bool(
                self.preconditioner or cost.precondition or not variables.orthonormal
            ),
            "has_model": cost.precondition is not None,
            "has_exact": cost.has_hessian,
            "exact": cost.hessp is not None or (cost.has_hessian and self.name == "trust-regions"),
        }


class LeastSquaresOptions(Options):
    """The options of one call to `least_squares`, checked."""

    def __init__(self, options: Mapping[str, Any] | None, tol: Any, maxiter: Any) -> None:
        self.asked, self.adapts, self.name = None, False, "levenberg-marquardt"
        self.method = Method(state.TRUST_REGIONS, maxiter=2000)
        shared = {name: _SHARED[name] for name in ("max_time", "screen_steps")}
        self._read(shared | _SCIPY_OPTIONS, options, tol, maxiter)
