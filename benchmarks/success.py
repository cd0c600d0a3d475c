"""Is `success` true? Run `minimize` on a sweep of problems with independent answers.

The rule was fixed before any run, and is not to be changed after one:

- The distance is ‖x − answer‖, after removing any symmetry, relative to the answer's size: its
  norm, and at least 1 for flat variables and sets. In a product, the worst variable counts.
- A result is right if its distance is at most max(T, 100·L). T is the documented tolerance, 1e-6
  in float64 and 1e-3 in float32. L is the distance that LAPACK reaches on the same data in the same
  precision, or 0 where it has no routine. Where it solves only a subproblem, such as the linear
  system on the known active set, that counts.
- A problem is solved if the result claims success and is right. A false success claims it and is
  not right. Anything else is a failure, and so is an exception.

Run: python -m benchmarks.success --methods default lbfgs --stride 10 --list
"""

import math
import statistics
from dataclasses import dataclass
from typing import Any

import manifold_caution as mc

from . import common, known_answers

TOLERANCE = {"float64": 1e-6, "float32": 1e-3}
LAPACK_FACTOR = 100
METHODS = ("default", "gradient-descent", "momentum", "cg", "bb", "lbfgs", "trust-regions", "atlas")
MAXITER = 1000
COLUMNS = ("problems", "solved", "false successes", "other failures", "median evaluations")


@dataclass(frozen=True)
class Record:
    """How one method did on one problem. After an exception, `status` holds its text."""

    index: int
    method: str
    family: str
    description: str
    threshold: float
    status: str
    success: bool = False
    distance: float = math.inf
    nit: int | None = None
    nfev: int | None = None

    @property
    def right(self) -> bool:
        return self.distance <= self.threshold

    @property
    def solved(self) -> bool:
        return self.success and self.right

    @property
    def false_success(self) -> bool:
        return self.success and not self.right

    def __str__(self) -> str:
        verdict = "solved" if self.solved else "FALSE SUCCESS" if self.success else "failure"
        return (
            f"{verdict}: {self.method} on {self.index} ({self.description}): {self.status}, "
            f"distance {self.distance:.1e}, threshold {self.threshold:.1e}, nit {self.nit}"
        )


def run(index: int, method: str = "default", maxiter: int = MAXITER) -> Record:
    """Solve one problem and judge the result. `maxiter` does not apply to the default method."""
    problem = known_answers.problem(index)
    threshold = max(TOLERANCE[problem.precision], LAPACK_FACTOR * problem.lapack_distance)
    facts = index, method, problem.family, problem.description, threshold
    settings: dict[str, Any] = {} if method == "default" else {"method": method, "maxiter": maxiter}
    try:
        result = mc.minimize(problem.fun, problem.x0, problem.manifold, jac=problem.jac, **settings)
    except Exception as error:
        return Record(*facts, " ".join(f"{type(error).__name__}: {error}".split()))
    status, distance = mc.Status(result.status).name, problem.distance(result.x)
    return Record(*facts, status, bool(result.success), distance, int(result.nit), int(result.nfev))


def summary(records: list[Record]) -> list[Any]:
    """Return a cell for each of `COLUMNS`."""
    solved = sum(record.solved for record in records)
    false = sum(record.false_success for record in records)
    evaluations = [record.nfev for record in records if record.nfev is not None]
    return [
        len(records),
        f"{solved} ({solved / len(records):.1%})",
        false,
        len(records) - solved - false,
        f"{statistics.median(evaluations):.0f}" if evaluations else "none",
    ]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--stride", type=int, default=1, help="take one problem in this many")
    parser.add_argument("--start", type=int, default=0, help="the first index")
    parser.add_argument("--family", choices=known_answers.FAMILIES, help="only this family")
    parser.add_argument("--maxiter", type=int, default=MAXITER, help="for the named methods")
    parser.add_argument("--list", action="store_true", help="print each problem not solved")
    arguments = parser.parse_args()
    if arguments.stride < 1 or arguments.start < 0:
        parser.error("--stride must be positive, and --start must not be negative")
    indices = [
        index
        for index in range(arguments.start, known_answers.COUNT)
        if arguments.family in (None, known_answers.family(index))
    ][:: arguments.stride]
    if not indices:
        parser.error(f"no problem is selected: the last index is {known_answers.COUNT - 1}")

    records: dict[str, list[Record]] = {method: [] for method in arguments.methods}
    for method, done in records.items():
        for index in indices:
            done.append(record := run(index, method, arguments.maxiter))
            if record.status == "INTERRUPTED":
                raise KeyboardInterrupt
            if arguments.list and not record.solved:
                print(record, flush=True)

    common.table(["method", *COLUMNS], ([name, *summary(done)] for name, done in records.items()))
    if "default" in records:
        groups = {
            name: [record for record in records["default"] if record.family == name]
            for name in known_answers.FAMILIES
        }
        rows = ([name, *summary(group)] for name, group in groups.items() if group)
        common.table(["family, by the default method", *COLUMNS], rows)


if __name__ == "__main__":
    main()
