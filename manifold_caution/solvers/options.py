"""The named methods, and the options that each takes."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral, Real
from typing import Any

from .._arguments import choose, require
from ..atlas.settings import check_settings
from .first_order import state
from .first_order.atlas import Cascade


@dataclass(frozen=True)
class Method:
    """A method's code, and its defaults.

    Args:
        code: That of a first-order method, or None.
        options: Its own options, with their defaults.
        c2: The strong Wolfe constant, should that search be used.
        monotone: Whether it refuses even a rise in cost that is only rounding.
        masked: Whether `mask="auto"` gives it a mask.
    """

    code: int | None
    options: dict[str, Any] = field(default_factory=dict)
    maxiter: int = 10_000
    c2: float = 0.9
    monotone: bool = False
    masked: bool = False


_CASCADE = {p.name: p.default for p in list(inspect.signature(Cascade).parameters.values())[2:]}
METHODS = {
    "gradient-descent": Method(state.GRADIENT_DESCENT, {"line_search": "armijo"}),
    "momentum": Method(
        state.MOMENTUM, {"momentum": 0.9, "line_search": "armijo"}, monotone=True, masked=True
    ),
    "cg": Method(state.CONJUGATE_GRADIENT, {"line_search": "wolfe"}, c2=0.1),
    "bb": Method(state.BARZILAI_BORWEIN, {"line_search": "non-monotone"}),
    "lbfgs": Method(state.LBFGS, {"memory": 10, "line_search": "wolfe"}),
    "trust-regions": Method(None, {"max_inner": 1000}, maxiter=1000),
    "atlas": Method(state.ATLAS, _CASCADE, maxiter=1000, masked=True),
}
SEARCHES = {"armijo": state.ARMIJO, "wolfe": state.STRONG_WOLFE, "non-monotone": state.NON_MONOTONE}
_SCIPY_METHODS = {"L-BFGS-B": "lbfgs", "trust-ncg": "trust-regions", "SLSQP": "sqp"}
_SCIPY_OPTIONS = {"maxiter": None, "maxfev": None, "gtol": None, "disp": False}
_SHARED = {"max_time": math.inf, "preconditioner": None, "screen_steps": 20, "fused": True}
EVALUATIONS_PER_ITERATION, DIFFERENCED_GRADIENTS = 20, 2000
"""By default a run ends after the first number of evaluations for each of 10000 iterations, or of
`maxiter` if that is more. Differences are allowed the second number of gradients on top."""


class Options:
    """The method and options of one call, checked.

    Attributes:
        asked: The name of the method that the user chose, or None.
        name: The name of the method that starts each unconstrained solve.
        adapts: Whether the choice of method is ours.
    """

    second_order_name = "trust-regions"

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
        self.handover_maxiter = METHODS["trust-regions"].maxiter if maxiter is None else maxiter
        maxiter = self.method.maxiter if maxiter is None else maxiter
        require(0 <= maxiter < math.inf and maxiter == int(maxiter), "maxiter", maxiter, "a count")
        require(self.tol is None or self.tol >= 0, "tol", self.tol, "zero or positive")
        self.maxiter, self.values = int(maxiter), values
        self.max_time, self.disp = values["max_time"], values["disp"]
        self.fused = values.get("fused", False)
        self.preconditioner: Callable | None = values.get("preconditioner")
        self.max_inner = values.get("max_inner", METHODS["trust-regions"].options["max_inner"])
        self.screen_steps = values["screen_steps"]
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
        for name, least in (("screen_steps", 0), ("memory", 1), ("max_inner", 1), ("maxfev", 1)):
            count = least if name == "maxfev" and values[name] is None else values.get(name, least)
            fits = isinstance(count, Integral) and int(count) >= least
            require(fits, name, count, "a positive integer" if least else "a count")
        require(0 <= values.get("momentum", 0) < 1, "momentum", values.get("momentum"), "in [0, 1)")
        search = SEARCHES[choose("line_search", values.get("line_search", "armijo"), SEARCHES)]
        if search == state.NON_MONOTONE:
            self.method = replace(self.method, monotone=False)
        self.first_order = {
            "method": self.method.code,
            "search": search,
            "c2": self.method.c2,
            "monotone": self.method.monotone,
            "momentum": values.get("momentum", 0.0),
            "memory": values.get("memory", 1),
            "rise_tolerance": values.get("tolerance", 0.0),
        }
        """The fields of a first-order `State` that these options fix."""
        self.cascade: Callable[..., Cascade] | None = None
        """Makes Atlas's cascade, if that is the method, from the Hessian's product."""
        if self.method.code == state.ATLAS:
            own = {name: values[name] for name in _CASCADE}
            check_settings(own | {"total_steps": max(self.maxiter, 1)})
            self.cascade = partial(Cascade, max(self.maxiter, 1), **own)
            if given is not None:
                raise ValueError('"atlas" scales its own steps, and takes no preconditioner.')

    def changed(self, **limits: float) -> "Options":
        """Return a copy with another `maxiter` or `max_time`."""
        options = copy.copy(self)
        vars(options).update(limits)
        return options

    def maxfev(self, per_gradient: int) -> int:
        """Return the most evaluations, if each gradient takes this many by differences."""
        default = EVALUATIONS_PER_ITERATION * max(self.maxiter, Method.maxiter)
        return self.values["maxfev"] or default + DIFFERENCED_GRADIENTS * per_gradient


class LeastSquaresOptions(Options):
    """The options of one call to `least_squares`, checked."""

    second_order_name = "levenberg-marquardt"

    def __init__(self, options: Mapping[str, Any] | None, tol: Any, maxiter: Any) -> None:
        self.asked, self.adapts, self.name = None, False, "levenberg-marquardt"
        self.method = Method(None, maxiter=2000)
        shared = {name: _SHARED[name] for name in ("max_time", "screen_steps")}
        self._read(shared | _SCIPY_OPTIONS, options, tol, maxiter)
