"""`minimize`: check the arguments, assemble a method, and run it."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arguments import choose, require
from ..caution import Mask, parse_mask
from ..problems.constraints import Constraint
from ..problems.objective import Differentiable, Objective
from ..problems.variables import Variables
from .fused import make_problem
from .judge import Judge
from .lagrangian import solve_constrained
from .lanes import Lanes, full
from .loop import Run, solve
from .methods import METHODS
from .problem import Iterate
from .result import Result

_SHARED_OPTIONS = {"max_time": math.inf, "preconditioner": None, "screen_steps": 20, "fused": True}


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    manifold: Any,
    *,
    args: Any = (),
    method: str | None = None,
    jac: Callable[..., Any] | bool | None = None,
    hessp: Callable[..., Any] | None = None,
    mask: Mask = "auto",
    tol: float | None = None,
    maxiter: int | None = None,
    callback: Callable[..., Any] | None = None,
    constraints: Any = (),
    batch: bool = False,
    progress: bool = False,
    options: Mapping[str, Any] | None = None,
) -> Result:
    """Minimize a cost over a manifold. The conventions are those of `scipy.optimize.minimize`.

    Args:
        fun: The cost, `fun(x, *args)`.
        x0: The start, which is first moved to the nearest point of the manifold. A tensor gets
            autograd, and keeps its dtype and device. With an array or a list, `fun` and `jac`
            take NumPy arrays. A tuple or dict holds several variables.
        manifold: A manifold, or a tuple or dict of them that matches `x0`.
        args: More arguments for `fun`, `jac` and `hessp`.
        method: "gradient-descent", "momentum", "cg", "bb", "lbfgs", "trust-regions" or "atlas".
            The default is "lbfgs".
        jac: The Euclidean gradient, `jac(x, *args)`, or True if `fun` returns (cost, gradient).
            Without it, a NumPy cost is differenced, at 2n evaluations a gradient.
        hessp: The Euclidean Hessian's product with a vector, `hessp(x, v, *args)`.
        mask: As for `CautiousManifold`, whose own mask wins. "auto" gives "momentum" and "atlas"
            the Householder mask, or the tangent one without a frame, and other methods none.
        tol: A bound on the gradient's norm, tightened in proportion if the cost varies by less
            than 1. By default the run stops about 1e-8 from the optimum, at any scale. Either way
            it succeeds once rounding allows no more.
        maxiter: The most iterations: by default 10000, or 1000 for "trust-regions" and "atlas".
        callback: Called after each iteration with the point, or with a `Result` if its parameter
            is named `intermediate_result`. It may raise StopIteration.
        constraints: Dicts {"type": "eq" or "ineq", "fun": c}, for c(x) = 0 or c(x) ≥ 0, with
            "jac" and "args" if need be.
        batch: Whether the leading axis holds independent problems. `fun` then returns a cost for
            each.
        progress: Whether to show a progress bar.
        options: "max_time" in seconds; "preconditioner", a positive definite map (x, v) -> vector
            that stands in for the inverse Hessian; "screen_steps", the Lanczos steps that look for
            a saddle; "fused", False to do without compiled kernels; and each method's own.
            Unknown keys are errors.

    Ctrl-C ends the run, and returns the best point so far.
    """
    with ExitStack() as stack:
        # Autograd is turned on again around the user's functions. NaN trial points are expected.
        for context in (torch.inference_mode(False), torch.no_grad(), np.errstate(all="ignore")):
            stack.enter_context(context)
        variables = Variables(x0, manifold, batch)
        if variables.numpy:
            # NumPy's idle threads spin, and so do torch's. Taking turns with both pools busy
            # was up to 17 times slower than leaving the cores to the user's cost.
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        name = choose("method", method or "lbfgs", METHODS)
        recipe = METHODS[name]
        maxiter = recipe.maxiter if maxiter is None else maxiter
        require(0 <= maxiter < math.inf and maxiter == int(maxiter), "maxiter", maxiter, "a count")
        require(tol is None or tol >= 0, "tol", tol, "zero or positive")
        require(callback is None or callable(callback), "callback", callback, "a function")
        own, shared = _split_options(name, options or {})
        _assign_masks(variables, name, parse_mask(mask))
        objective = Objective(fun, variables, args, jac, hessp)
        given = [constraints] if isinstance(constraints, Mapping) else constraints or ()
        require(isinstance(given, list | tuple), "constraints", given, "a dict or a list of dicts")
        rules = [Constraint(c, f"constraints[{i}]", variables) for i, c in enumerate(given)]

        def descend(
            cost: Differentiable, x: Tensor, wanted: Lanes, stiffest: Lanes
        ) -> tuple[Iterate, Lanes]:
            problem = make_problem(cost, shared["preconditioner"], shared["fused"])
            judge = Judge(variables.lanes, tol, shared["screen_steps"], stiffest)
            return solve(problem, x, recipe.build(own, problem, run.maxiter), judge, run, wanted)

        x, bar = variables.start(), None
        if progress:
            from tqdm.auto import tqdm

            bar = stack.enter_context(tqdm(total=maxiter, desc=name))
        run = Run(variables, name, int(maxiter), shared["max_time"], callback, bar)
        if rules:
            return solve_constrained(objective, rules, x, descend, run)
        return run.result(*descend(objective, x, full(variables.lanes, True), np.inf))


def _split_options(
    method: str, options: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the method's own options, and those that all methods share."""
    known = [*METHODS[method].options, *_SHARED_OPTIONS]
    own = {choose(f'option of "{method}":', key, known): value for key, value in options.items()}
    shared: dict[str, Any] = {key: own.pop(key, value) for key, value in _SHARED_OPTIONS.items()}
    seconds, preconditioner, steps, _ = shared.values()
    require(seconds is not None and seconds >= 0, "max_time", seconds, "a number of seconds")
    require(
        preconditioner is None or callable(preconditioner),
        "preconditioner",
        preconditioner,
        "a function (x, v)",
    )
    require(steps >= 0 and isinstance(steps, Integral), "screen_steps", steps, "a count")
    return own, shared


def _assign_masks(variables: Variables, method: str, mask: Mask) -> None:
    for block in variables.blocks:
        choice = mask
        if mask == "auto":
            framed = "householder" if block.manifold.has_householder_frame else "tangent"
            choice = framed if METHODS[method].masked else None
        block.mask = block.manifold.resolve_mask(choice)
    masked = any(block.mask is not None for block in variables.blocks)
    if masked and method == "trust-regions":
        raise ValueError(
            "Trust regions cannot take a mask, which would break their inner solver's conjugacy. "
            'Leave the mask at "auto", or use a line-search method such as "lbfgs".'
        )
