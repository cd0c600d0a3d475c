"""Is `result.success` true? Thirty families of ten problems, written without running the solver.

The rule, fixed before the first run:

- Each instance has an independent answer: a closed form, a construction, LAPACK, or Newton's
  method. It is the only local minimiser, up to symmetry.
- The error is the largest over the variables, each in its natural unit, with symmetry removed.
- A result is right if its error is at most 1e-6 in float64 and 1e-3 in float32, or 100 times the
  floor where that is more. The floor is the error that the precision of the data and arithmetic
  forces. A family's docstring states it, unless it is too small to matter.
- A run is solved if it claims success and is right. It is a false success if it claims success
  and is not right. Where there is no minimum, any success is false.
- A family is marked smooth if it is smooth with a minimum in reach, and then each run should be
  solved. In the others, to claim no success is acceptable. An exception is always a failure.
- The solver has its default options, and 20 seconds.
"""

import argparse
import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

import manifold_caution as mc

from . import FAMILIES, SEEDS, Problem, problem


@dataclass
class Outcome:
    """What came of one run."""

    family: str
    seed: int
    threshold: float
    status: str = ""
    success: bool = False
    raised: bool = False
    error: float = math.nan
    nit: int = 0
    nfev: int = 0
    seconds: float = 0.0

    @property
    def solved(self) -> bool:
        """Whether it claims success and is right."""
        return self.success and self.error <= self.threshold

    @property
    def false(self) -> bool:
        """Whether it claims success and is not right."""
        return self.success and not self.solved


def solve(p: Problem) -> Any:
    """Return the solver's result for a problem."""
    return getattr(mc, p.solver)(p.fun, p.x0, p.manifold, **p.kwargs, options={"max_time": 20})


def run(family: str, seed: int) -> Outcome:
    """Solve one instance, and judge the result."""
    p = problem(family, seed)
    out = Outcome(family, seed, p.threshold)
    start = time.perf_counter()
    with np.errstate(all="ignore"):
        try:
            result = solve(p)
        except Exception as error:
            out.raised, out.status = True, " ".join(repr(error).split())[:120]
        else:
            out.success, out.status = bool(result.success), result.status.name
            out.error, out.nit, out.nfev = p.error(result.x), int(result.nit), int(result.nfev)
    out.seconds = time.perf_counter() - start
    return out


def row(*cells: object) -> None:
    """Print a row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    """Print the head of a Markdown table."""
    row(*cells)
    row(*["---"] * len(cells))


def tally(name: str, smooth: str, runs: list[Outcome]) -> None:
    """Print the counts for some runs."""
    counts = (sum(getattr(o, key) for o in runs) for key in ("solved", "false", "raised"))
    row(name, smooth, len(runs), *counts)


def main() -> None:
    """Run the families, and print the tables."""
    parser = argparse.ArgumentParser(description="Test whether the solvers' success is true.")
    parser.add_argument("--family", nargs="+", action="extend", choices=FAMILIES, metavar="NAME")
    parser.add_argument("--list", action="store_true", help="list each unsolved or false run")
    args = parser.parse_args()
    runs: list[Outcome] = []
    header("family", "smooth, minimum in reach", "runs", "solved", "false successes", "exceptions")
    for name in args.family or FAMILIES:
        runs += [run(name, seed) for seed in SEEDS]
        tally(name, "yes" if FAMILIES[name].smooth else "no", runs[-len(SEEDS) :])
    tally("**smooth**", "yes", [o for o in runs if FAMILIES[o.family].smooth])
    tally("**others**", "no", [o for o in runs if not FAMILIES[o.family].smooth])
    tally("**total**", "", runs)
    if args.list:
        print()
        header(
            "family", "seed", "verdict", "status", "error", "threshold", "nit", "nfev", "seconds"
        )
        for o in runs:
            if not o.solved:
                verdict = "FALSE" if o.false else "exception" if o.raised else "unsolved"
                errors = f"{o.error:.1e}", f"{o.threshold:.1e}"
                row(o.family, o.seed, verdict, o.status, *errors, o.nit, o.nfev, f"{o.seconds:.2f}")


if __name__ == "__main__":
    main()
