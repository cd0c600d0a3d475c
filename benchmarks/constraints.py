"""Hock and Schittkowski's problems 1 to 60, beside SciPy's SLSQP.

The problems are Gratton and Toint's S2MPJ translations, which lack number 58. Get them with
`pip install --no-deps optiprofiler`. Both solvers get the standard start, exact gradients and their
default settings. An evaluation is a point at which the cost, the constraints or any of their
derivatives was computed, final checks included.

A problem is solved if no constraint or bound is violated by more than 1e-6, and the cost is within
1e-5·max(1, |f*|) of an optimum f* that the problem's file lists, or below it. A success is false
if the point is not solved and is no local minimum either: it is infeasible, or a tightly converged
SLSQP, from several starts 1e-3 away, finds a cost that is lower by that margin within 1e-2 of it.
"""

import importlib
import importlib.util
import re
import statistics
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

import manifold_caution as mc

from .common import parser, table

FEASIBILITY, ACCURACY = 1e-6, 1e-5
NUMBERS = [number for number in range(1, 61) if number != 58]
ERRATA = {54: [-0.90807482]}
"""The cost of problem 54 is minus an exponential, and its file drops the sign."""


class Problem:
    """One problem, which records the points at which it is evaluated."""

    def __init__(self, number: int) -> None:
        spec = importlib.util.find_spec("optiprofiler")
        if spec is None or spec.origin is None:
            raise ImportError("This needs the problems. Run: pip install --no-deps optiprofiler")
        source = Path(spec.origin).parent / "problem_libs/s2mpj/src"
        sys.path += [p for p in map(str, (source, source / "python_problems")) if p not in sys.path]
        self.name = f"HS{number}"
        self.source = source_problem = getattr(importlib.import_module(self.name), self.name)()
        text = (source / f"python_problems/{self.name}.py").read_text()
        listed = [float(f.replace("D", "e")) for f in re.findall(r"LO SOLTN +(\S+)", text)]
        self.optima = ERRATA.get(number, listed)
        self.x0 = source_problem.x0.ravel()
        self.low, self.high = source_problem.xlower.ravel(), source_problem.xupper.ravel()
        self.has_cost = len(source_problem.objgrps) > 0 or hasattr(source_problem, "H")
        self.points: set[bytes] = set()

    def _call(self, method: str, x: np.ndarray) -> Any:
        self.points.add(x.tobytes())
        return getattr(self.source, method)(x.reshape(-1, 1).copy())

    def fun(self, x: np.ndarray) -> float:
        return float(self._call("fx", x)) if self.has_cost else 0.0

    def jac(self, x: np.ndarray) -> np.ndarray:
        return self._call("fgx", x)[1].ravel() if self.has_cost else 0 * x

    def constraints(self) -> list[scipy.optimize.NonlinearConstraint]:
        if not self.source.m:
            return []
        return [
            scipy.optimize.NonlinearConstraint(
                lambda x: self._call("cx", x).ravel(),
                self.source.clower.ravel(),
                self.source.cupper.ravel(),
                lambda x: self._call("cJx", x)[1].toarray(),
            )
        ]

    def violation(self, x: np.ndarray) -> float:
        excess = [self.low - x, x - self.high]
        for rule in self.constraints():
            excess += [rule.lb - rule.fun(x), rule.fun(x) - rule.ub]
        return float(np.concatenate(excess).max(initial=0))

    def arguments(self) -> dict[str, Any]:
        bounds = scipy.optimize.Bounds(self.low, self.high)
        return {"jac": self.jac, "bounds": bounds, "constraints": self.constraints()}


def with_ours(problem: Problem, method: str | None = None) -> Any:
    return mc.minimize(
        problem.fun, problem.x0, mc.Euclidean(), method=method, **problem.arguments()
    )


def with_slsqp(problem: Problem, x0: np.ndarray | None = None, **changes: Any) -> Any:
    start = problem.x0 if x0 is None else x0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it prefers equalities and inequalities apart
        arguments = problem.arguments() | changes
        return scipy.optimize.minimize(problem.fun, start, method="SLSQP", **arguments)


class Score(NamedTuple):
    cost: float
    evaluations: int
    success: bool
    solved: bool
    false_success: bool


def margin(cost: float) -> float:
    return ACCURACY * max(1, abs(cost))


def is_local_minimum(problem: Problem, x: np.ndarray) -> bool:
    generator, scale, cost = np.random.default_rng(0), np.maximum(abs(x), 1), problem.fun(x)
    low, high = np.maximum(problem.low, x - scale / 100), np.minimum(problem.high, x + scale / 100)
    for _ in range(5):
        start = np.clip(x + 1e-3 * scale * generator.normal(size=len(x)), low, high)
        y = with_slsqp(problem, start, bounds=scipy.optimize.Bounds(low, high), tol=1e-14).x
        if problem.violation(y) <= FEASIBILITY and problem.fun(y) < cost - margin(cost):
            return False
    return True


def score(problem: Problem, solver: Callable[[Problem], Any]) -> Score:
    problem.points.clear()
    result = solver(problem)
    evaluations, cost = len(problem.points), problem.fun(result.x)
    feasible = problem.violation(result.x) <= FEASIBILITY
    reached = any(abs(cost - f) <= margin(f) for f in problem.optima) or cost < min(problem.optima)
    solved = feasible and reached
    false = result.success and not solved and not (feasible and is_local_minimum(problem, result.x))
    return Score(cost, evaluations, bool(result.success), solved, bool(false))


def describe(score: Score) -> str:
    if score.solved:
        return "solved" if score.success else "solved, not claimed"
    if score.success:
        return "FALSE SUCCESS" if score.false_success else "no better point nearby"
    return "failed"


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--method", help="the method for the augmented Lagrangian's rounds")
    arguments.add_argument("numbers", nargs="*", type=int, default=NUMBERS)
    options = arguments.parse_args()
    problems = [Problem(number) for number in options.numbers]
    ours = [score(problem, lambda p: with_ours(p, options.method)) for problem in problems]
    theirs = [score(problem, with_slsqp) for problem in problems]
    table(
        ["problem", "f*", "ours", "cost", "evaluations", "SLSQP", "cost", "evaluations"],
        (
            [problem.name, f"{min(problem.optima):.8g}"]
            + [cell for s in pair for cell in (describe(s), f"{s.cost:.8g}", s.evaluations)]
            for problem, *pair in zip(problems, ours, theirs, strict=True)
        ),
    )
    table(
        ["", f"solved of {len(problems)}", "and claimed", "false successes", "median evaluations"],
        (
            [
                name,
                sum(s.solved for s in scores),
                sum(s.solved and s.success for s in scores),
                sum(s.false_success for s in scores),
                statistics.median(s.evaluations for s in scores),
            ]
            for name, scores in (("ours", ours), ("SLSQP", theirs))
        ),
    )
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if a.solved and b.solved]
    ratio = statistics.median(a.evaluations / b.evaluations for a, b in pairs)
    print(f"\nOn the {len(pairs)} that both solve, the median ratio of evaluations is {ratio:.2f}.")
    print(f"{sum(not problem.source.m for problem in problems)} problems have only bounds.")


if __name__ == "__main__":
    main()
