"""`minimize`: check the arguments, assemble a method, and run it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from .._arguments import require
from ..caution import HOUSEHOLDER, NO_MASK, TANGENT, Mask, MaskChoice, parse_mask
from ..manifolds import Euclidean
from ..problems.bounds import apply_bounds
from ..problems.constraints import Constraint, parse_constraints
from ..problems.interior import open_repelling_simplices
from ..problems.objective import Objective
from ..problems.variables import Variables
from . import implicit
from .constrained import solve_constrained
from .descent import Descent
from .options import Options
from .result import Result
from .run import Run, as_scipys_start, prepare
from .starts import best_of_starts


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    manifold: Any = None,
    *,
    args: Any = (),
    method: str | None = None,
    jac: Callable[..., Any] | bool | str | None = None,
    hessp: Callable[..., Any] | None = None,
    riemannian: bool = False,
    mask: MaskChoice = "auto",
    tol: float | None = None,
    maxiter: int | None = None,
    callback: Callable[..., Any] | None = None,
    bounds: Any = None,
    constraints: Any = (),
    batch: bool = False,
    starts: Any = None,
    differentiable: bool | None = None,
    progress: bool = False,
    options: Mapping[str, Any] | None = None,
) -> Result:
    """Minimize a cost over a manifold. The conventions are those of `scipy.optimize.minimize`.

    Args:
        fun: The cost, `fun(x, *args)`.
        x0: The start, which is first moved to the nearest point of the manifold. A tensor gets
            autograd, and keeps its dtype and device. With an array or a list, `fun` and `jac`
            take NumPy arrays. A tuple or dict holds several variables.
        manifold: A manifold, or a tuple or dict of them that matches `x0`. Without one, every
            variable is flat.
        args: More arguments for `fun`, `jac` and `hessp`.
        method: "gradient-descent", "momentum", "cg", "bb", "lbfgs", "trust-regions" or "atlas".
            The default starts as "lbfgs", and hands over to "trust-regions" if progress is slow.
            With few constraints it is "sqp". SciPy's names for these work too.
        jac: The Euclidean gradient, `jac(x, *args)`, or True if `fun` returns (cost, gradient).
            Without it, a NumPy cost is differenced, at 2n evaluations a gradient, as any cost is
            with "3-point". "2-point" takes n, until its error begins to matter.
        hessp: The Euclidean Hessian's product with a vector, `hessp(x, v, *args)`.
        riemannian: Whether `jac` and `hessp` are the manifold's own gradient and Hessian.
        mask: As for `CautiousManifold`, whose own mask wins. "auto" gives "momentum" and "atlas"
            the Householder mask, or the tangent one without a frame, and other methods none.
        tol: A bound on the gradient's norm, tightened in proportion if the cost varies by less
            than 1. By default the run stops when a Newton step is under 1e-8 of the point's size.
            Either way it succeeds once the measured noise allows no more.
        maxiter: The most iterations: by default 10000, or 1000 for "trust-regions" and "atlas",
            and 1000 more once the default method has handed over.
        callback: Called after each iteration with the point, or with a `Result` if its parameter
            is named `intermediate_result`. It may raise StopIteration.
        bounds: SciPy's `Bounds`, or a (low, high) pair for each entry.
        constraints: Dicts {"type": "eq" or "ineq", "fun": c}, for c(x) = 0 or c(x) ≥ 0, with
            "jac" and "args" if need be. Or SciPy's `LinearConstraint` and `NonlinearConstraint`.
        batch: Whether the leading axis holds independent problems. `fun` then returns a cost for
            each.
        starts: A count n, to solve from `x0` and n − 1 random points, or a list of further starts.
            The result is the best, and lists the distinct `minima`.
        differentiable: Whether `x` and `fun` carry gradients to every tensor that the cost and the
            constraints use. By default they do if a tensor in `args` requires a gradient.
        progress: Whether to show a progress bar.
        options: "max_time" in seconds; "preconditioner", a positive definite map (x, v) -> vector
            that stands in for the inverse Hessian; "screen_steps", the least number of steps in
            the search for a saddle; "fused", False to do without compiled code; SciPy's "maxiter",
            "gtol" and "disp"; and each method's own. Unknown keys are errors.

    Ctrl-C raises KeyboardInterrupt as usual, with the best result so far as its attribute `result`.
    """
    chosen, x0 = Options(method, options, tol, maxiter), as_scipys_start(x0)
    manifold = Euclidean() if manifold is None else manifold
    manifold, extra = (manifold, []) if bounds is None else apply_bounds(bounds, x0, manifold)
    is_attached = implicit.is_wanted(differentiable, x0, args, constraints)

    def solve(fun: Callable[..., Any], x0: Any, batch: bool, **limits: float) -> Result:
        with ExitStack() as stack:
            own = chosen.changed(**limits)
            variables, bar = prepare(stack, x0, manifold, batch, own, callback, progress)
            _assign_masks(variables, own, parse_mask(mask))
            objective = Objective(fun, variables, args, jac, hessp, riemannian)
            rules = parse_constraints(constraints, variables) + parse_constraints(extra, variables)
            run = Run(objective, variables.start(), own, callback, bar)
            return run.guarded(lambda: _solve(objective, rules, run))

    if starts is None:
        result = solve(fun, x0, batch)
    else:
        require(not batch, "batch", batch, "False with starts, for a function of one problem")
        is_plain = not (jac or hessp or constraints or extra or callback or chosen.preconditioner)
        settings: Any = {"suits_batch": lambda _: is_plain, "max_time": chosen.max_time}
        result = best_of_starts(solve, fun, x0, manifold, args, starts, **settings)
    if is_attached:
        implicit.attach(result)
    if chosen.disp:
        print(result)
    return result


def _solve(objective: Objective, rules: list[Constraint], run: Run) -> Result:
    if rules:
        return solve_constrained(objective, rules, run.x0, run)
    run.x0 = open_repelling_simplices(objective, run.x0)
    everyone = np.full(run.variables.batch_shape, True)[()]
    return run.result(Descent(run, objective, everyone).solve(run.x0))


def _assign_masks(variables: Variables, options: Options, mask: Mask | None) -> None:
    for block in variables.blocks:
        framed = HOUSEHOLDER if block.manifold.has_householder_frame else TANGENT
        default = framed if options.method.masked else NO_MASK
        block.mask = block.manifold.resolve_mask(mask or default)
    if variables.is_masked and options.method.code is None:
        raise ValueError(
            "Trust regions cannot take a mask, which would break their inner solver's conjugacy. "
            'Leave the mask at "auto", or use a line-search method such as "lbfgs".'
        )
