"""A sweep by invariance: each problem again in other units, and with its origin far away.

`rule` says how a result is judged, and `variants` how a problem is transformed. To study one run:

    case = problem(40)
    result = case.solve(method="lbfgs")
    print(case.natural(result.x), case.base.answer, run(40, method="lbfgs"))
"""

from .runner import Record, run
from .variants import COUNT, FAMILIES, VARIANTS, Problem, family, problem, variant

__all__ = [
    "COUNT",
    "FAMILIES",
    "VARIANTS",
    "Problem",
    "Record",
    "family",
    "problem",
    "run",
    "variant",
]
