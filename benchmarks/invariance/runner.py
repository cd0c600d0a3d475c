"""Run the sweep, judge each result by `rule`, and print the tables."""

import math
import statistics
import time
from dataclasses import dataclass
from typing import Any

import manifold_caution as mc

from .. import common
from . import rule
from .variants import COUNT, FAMILIES, VARIANTS, family, problem, variant

STATUSES = ("FLAT", "NOT_SMOOTH")
COLUMNS = (
    *("runs", "in reach", "solved in reach", "solved", "false successes"),
    *STATUSES,
    "median evaluations",
)


@dataclass(frozen=True)
class Record:
    """How one run went. After an exception, `status` holds its text."""

    index: int
    family: str
    variant: str
    description: str
    in_reach: bool
    threshold: float
    seconds: float
    status: str
    success: bool = False
    error: float = math.inf
    nit: int | None = None
    nfev: int | None = None
    elsewhere: bool = False  # a success at another strict local minimum

    @property
    def right(self) -> bool:
        return self.error <= self.threshold

    @property
    def solved(self) -> bool:
        return self.success and self.right

    @property
    def false_success(self) -> bool:
        return self.success and not self.right and not self.elsewhere

    def __str__(self) -> str:
        verdict = "solved" if self.solved else "another minimum" if self.elsewhere else "failure"
        return (
            f"{'FALSE SUCCESS' if self.false_success else verdict}"
            f"{'' if self.in_reach else ', out of reach'}: {self.index} [{self.description}]: "
            f"{self.status}, error {self.error:.1e}, threshold {self.threshold:.1e}, "
            f"nit {self.nit}, nfev {self.nfev}, {self.seconds:.2f} s"
        )


def run(index: int, **settings: Any) -> Record:
    """Solve one problem, with any more arguments for the solver, and judge the result."""
    case = problem(index)
    facts = index, family(index), variant(index), case.description, case.in_reach, case.threshold
    start = time.perf_counter()
    try:
        result = case.solve(**settings)
    except Exception as exception:
        text = " ".join(f"{type(exception).__name__}: {exception}".split())
        return Record(*facts, time.perf_counter() - start, text)
    seconds, success = time.perf_counter() - start, bool(result.success)
    error, z = case.error(result.x), case.natural(result.x)
    elsewhere = (
        success
        and error > case.threshold
        and rule.at_another_minimum(case.base, z, case.precision, case.differenced)
    )
    status, counts = mc.Status(result.status).name, (int(result.nit), int(result.nfev))
    return Record(*facts, seconds, status, success, error, *counts, elsewhere)


def summary(records: list[Record]) -> list[Any]:
    """Return a cell for each of `COLUMNS`."""
    reached = [record.solved for record in records if record.in_reach]
    evaluations = [record.nfev for record in records if record.nfev is not None]
    return [
        len(records),
        len(reached),
        f"{sum(reached)} ({statistics.mean(reached):.1%})" if reached else "",
        sum(record.solved for record in records),
        sum(record.false_success for record in records),
        *(sum(record.status == status for record in records) for status in STATUSES),
        f"{statistics.median(evaluations):.0f}" if evaluations else "none",
    ]


def main() -> None:
    parser = common.parser(rule.__doc__)
    parser.add_argument("--stride", type=int, default=1, help="take one run in this many")
    parser.add_argument("--start", type=int, default=0, help="the first index")
    parser.add_argument("--family", choices=FAMILIES, help="only this family")
    parser.add_argument("--list", action="store_true", help="print each run not solved")
    arguments = parser.parse_args()
    if arguments.stride < 1 or arguments.start < 0:
        parser.error("--stride must be positive, and --start must not be negative")
    indices = [i for i in range(arguments.start, COUNT) if arguments.family in (None, family(i))]
    if not indices:
        parser.error(f"no problem is selected: the last index is {COUNT - 1}")

    records = []
    for index in indices[:: arguments.stride]:
        records.append(record := run(index))
        if arguments.list and not record.solved:
            print(record, flush=True)

    for column, names in (("family", FAMILIES), ("variant", VARIANTS)):
        groups = {name: [r for r in records if getattr(r, column) == name] for name in names}
        groups["all"] = records
        rows = ([name, *summary(group)] for name, group in groups.items() if group)
        common.table([column, *COLUMNS], rows)
