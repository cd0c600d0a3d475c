"""Masks against methods: gradients to bring the gradient down to 1e-6 of its first value.

Each entry is the median over three starts. A run that has not got there in 3000 iterations counts
as infinite, and the number of such runs follows in brackets.
"""

import statistics
from collections.abc import Iterator

import numpy as np
import scipy.stats

import manifold_caution as mc

from .common import parser, table
from .problems import Problem, quadratic, thomson
from .solvers import MANIFOLDS, REDUCTION, gradient_norm

METHODS = ("momentum", "cg", "bb", "lbfgs")
MASKS = (None, "tangent", "householder", "vector", "ambient")


def problems(seed: int) -> Iterator[Problem]:
    aligned, turn = np.diag(np.logspace(0, 2, 50)), scipy.stats.ortho_group.rvs(50, random_state=0)
    for name, a in (("axis-aligned", aligned), ("rotated", turn @ aligned @ turn.T)):
        yield quadratic(f"Sphere, {name}", "sphere", a, None, seed)
        yield quadratic(f"Stiefel, {name}", "stiefel", a, 3, seed, np.array([3.0, 2, 1]))
    yield thomson(32, seed)


def gradients(problem: Problem, method: str, mask: str | None) -> float:
    settings = {"tol": REDUCTION * gradient_norm(problem, problem.x0), "maxiter": 3000}
    manifold = MANIFOLDS[problem.kind]
    result = mc.minimize(
        problem.fun, problem.x0, manifold, jac=problem.jac, method=method, mask=mask, **settings
    )
    return result.njev if result.success else np.inf


def entry(starts: tuple[Problem, ...], method: str, mask: str | None) -> str:
    counts = [gradients(problem, method, mask) for problem in starts]
    failures = counts.count(np.inf)
    return f"{statistics.median(counts):.0f}" + f" ({failures})" * bool(failures)


def main() -> None:
    parser(__doc__).parse_args()
    rows = [
        [starts[0].name, method, *(entry(starts, method, mask) for mask in MASKS)]
        for starts in zip(*map(problems, range(3)), strict=True)
        for method in METHODS
    ]
    table(["problem", "method", *(mask or "no mask" for mask in MASKS)], rows)


if __name__ == "__main__":
    main()
