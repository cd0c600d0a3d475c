"""Complete a 1000 × 1000 matrix of rank 5 from 5% of its entries, beside pymanopt.

All solvers get the same sparse NumPy cost and gradient, the same start matrix and one thread, and
must bring the relative error of the whole matrix down to 1e-8. An untimed run finds the first
iteration at which each does so, and the timed runs stop there. A solver that gives up or runs out
of time first is shown as "missed", with the least error that it reached.

There are three starts: the truncated SVD of the entries seen, a random matrix, and "rank by rank".
In the last, each solver begins at zero, and adds the residual's leading singular pair every ten
iterations until the rank is full. Its time and counts include all that.

pymanopt runs conjugate gradients on FixedRankEmbedded, with each of its two line searches. Their
first trial step is the estimated distance to the answer, as the default of 1 is far too short. Its
trust regions need a Hessian, which that manifold cannot convert. Its time includes its vector
transport, which forms the whole matrix.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pymanopt
import scipy.sparse
import scipy.sparse.linalg
import torch
from pymanopt.optimizers.line_search import AdaptiveLineSearcher, BackTrackingLineSearcher
from threadpoolctl import threadpool_limits

import manifold_caution as mc

from .common import machine, parser, peak_bytes, race, table

SIZE, RANK, SEEN = 1000, 5, 50_000
CONDITIONS = (1, 1000)
ACCURACY = 1e-8
STAGE_ITERATIONS = 10
MEMORY_ITERATIONS = 30

Pair = tuple[np.ndarray, np.ndarray]
Svd = tuple[np.ndarray, np.ndarray, np.ndarray]
Watcher = Callable[[Pair], None]
Solver = Callable[..., Pair]


class Completion:
    """Half the squared error of L @ R.T on `seen` entries of a random matrix."""

    def __init__(self, size: int, seen: int, condition: float, seed: int) -> None:
        self.size, self.rng = size, np.random.default_rng(seed)
        self.truth = self._basis() * np.geomspace(1, 1 / condition, RANK) * size, self._basis()
        places = np.sort(self.rng.choice(size * size, seen, replace=False))
        self.rows, self.columns = np.divmod(places, size)
        self.values = self._entries(self.truth)
        self._sparse = scipy.sparse.csr_array(
            (self.values, (self.rows, self.columns)), shape=(size, size)
        )
        self._last: tuple[Pair, np.ndarray] | None = None
        self.costs = self.gradients = 0

    def _basis(self) -> np.ndarray:
        return np.linalg.qr(self.rng.standard_normal((self.size, RANK))).Q

    def _entries(self, x: Pair) -> np.ndarray:
        return np.einsum("ij,ij->i", x[0].take(self.rows, 0), x[1].take(self.columns, 0))

    def _residual(self, x: Pair) -> np.ndarray:
        """Keep the last result, since solvers ask for the cost and the gradient in turn."""
        if self._last is None or not all(map(np.array_equal, x, self._last[0])):
            self._last = (x[0].copy(), x[1].copy()), self._entries(x) - self.values
        return self._last[1]

    def cost(self, x: Pair) -> float:
        self.costs += 1
        residual = self._residual(x)
        return residual @ residual / 2

    def products(self, x: Pair, by: Pair) -> Pair:
        """Return S @ by[1] and S.T @ by[0], for the sparse residual S at `x`."""
        self.gradients += 1
        self._sparse.data = self._residual(x)
        return self._sparse @ by[1], self._sparse.T @ by[0]

    def error(self, x: Pair) -> float:
        """Return the whole matrix's relative error, by QR, as Gram matrices would lose it."""
        left = np.linalg.qr(np.hstack([x[0], -self.truth[0]]), mode="r")
        right = np.linalg.qr(np.hstack([x[1], self.truth[1]]), mode="r")
        return float(np.linalg.norm(left @ right.T) / np.linalg.norm(self.truth[0]))

    def distance(self, x: Pair) -> float:
        """Estimate the distance to the answer, from the entries seen."""
        return float(np.linalg.norm(self._residual(x))) * self.size / math.sqrt(len(self.values))

    def zero(self) -> Pair:
        return np.zeros((self.size, 0)), np.zeros((self.size, 0))

    def widened(self, x: Pair, extra: int) -> Svd:
        """Add to `x` the leading part of what it misses, divided by the share that is seen."""
        self._sparse.data = -self._residual(x) * self.size**2 / len(self.values)
        u, s, vt = scipy.sparse.linalg.svds(self._sparse, extra, v0=np.ones(self.size))
        left, right = np.linalg.qr(np.hstack([x[0], u * s])), np.linalg.qr(np.hstack([x[1], vt.T]))
        u, s, vt = np.linalg.svd(left.R @ right.R.T)
        return left.Q @ u, s, vt @ right.Q.T

    def spectral_start(self) -> Svd:
        return self.widened(self.zero(), RANK)

    def random_start(self) -> Svd:
        """Return the SVD of a random matrix whose entries are as large as those seen."""
        value = self.size * math.sqrt(np.mean(self.values**2) / RANK)
        return self._basis(), np.full(RANK, value), self._basis().T


def with_ours(
    problem: Completion, start: Svd, iterations: int, limit: float, watch: Watcher | None = None
) -> Pair:
    u, s, vt = start
    return mc.minimize(
        problem.cost,
        (u * s**0.5, vt.T * s**0.5),
        mc.FixedRank(),
        jac=lambda x: problem.products(x, x),
        tol=0,
        maxiter=iterations,
        callback=watch,
        options={"max_time": limit},
    ).x


def with_pymanopt(
    search: type,
    problem: Completion,
    start: Svd,
    iterations: int,
    limit: float,
    watch: Watcher | None = None,
) -> Pair:
    manifold = pymanopt.manifolds.FixedRankEmbedded(problem.size, problem.size, len(start[1]))

    @pymanopt.function.numpy(manifold)
    def cost(u: np.ndarray, s: np.ndarray, vt: np.ndarray) -> float:
        return problem.cost((u * s, vt.T))

    @pymanopt.function.numpy(manifold)
    def gradient(u: np.ndarray, s: np.ndarray, vt: np.ndarray) -> Any:
        # Projected here: pymanopt's own conversion divides by gaps between singular values.
        if watch is not None and u is not start[0]:
            watch((u * s, vt.T))
        sv, stu = problem.products((u * s, vt.T), (u, vt.T))
        middle = u.T @ sv
        return tangent(sv - u @ middle, middle, stu - vt.T @ middle.T)

    tangent = type(manifold.zero_vector(start))
    solver = pymanopt.optimizers.ConjugateGradient(
        line_searcher=search(initial_step_size=problem.distance((start[0] * start[1], start[2].T))),
        max_iterations=iterations + 1,  # it counts the start
        max_time=limit,
        min_gradient_norm=0,
        min_step_size=1e-16,
        verbosity=0,
    )
    theirs = pymanopt.Problem(manifold, cost, riemannian_gradient=gradient)
    u, s, vt = solver.run(theirs, initial_point=start).point
    return u * s, vt.T


SOLVERS: dict[str, Solver] = {
    "ours": with_ours,
    "pymanopt CG, adaptive": partial(with_pymanopt, AdaptiveLineSearcher),
    "pymanopt CG, backtracking": partial(with_pymanopt, BackTrackingLineSearcher),
}


def rank_by_rank(solve: Solver, problem: Completion, *last_stage: Any) -> Pair:
    x = problem.zero()
    for _ in range(RANK - 1):
        x = solve(problem, problem.widened(x, 1), STAGE_ITERATIONS, math.inf)
    return solve(problem, problem.widened(x, 1), *last_stage)


@dataclass
class Outcome:
    iterations: int
    costs: int
    gradients: int
    error: float


def scout(solve: Solver, problem: Completion, limit: float) -> Outcome:
    """Find the first accurate iteration, and count the calls of a run that stops there."""
    errors = []

    def watch(x: Pair) -> None:
        errors.append(problem.error(x))
        if errors[-1] <= ACCURACY:
            raise StopIteration

    problem.costs = problem.gradients = 0
    with contextlib.suppress(StopIteration):
        solve(10**9, limit, watch)
    error = min(errors, default=math.nan)
    if error <= ACCURACY:
        problem.costs = problem.gradients = 0
        error = problem.error(solve(len(errors), math.inf))
    return Outcome(len(errors), problem.costs, problem.gradients, error)


def compare(problem: Completion, start: Svd | None, rounds: int, limit: float) -> list[list[Any]]:
    """Return a row for each solver. Without a start, they go rank by rank."""
    solvers = {
        name: partial(solve, problem, start) if start else partial(rank_by_rank, solve, problem)
        for name, solve in SOLVERS.items()
    }
    earlier = 0 if start else (RANK - 1) * STAGE_ITERATIONS
    outcomes = {name: scout(solve, problem, limit) for name, solve in solvers.items()}
    runners = {
        name: partial(solvers[name], outcome.iterations, math.inf)
        for name, outcome in outcomes.items()
        if outcome.error <= ACCURACY
    }
    seconds, rows = race(runners, rounds, warm=True), []
    for name, outcome in outcomes.items():
        time = f"{1e3 * seconds[name]:.0f}" if name in seconds else "missed"
        both = name in seconds and "ours" in seconds
        ratio = f"{seconds[name] / seconds['ours']:.2f}×" if both else "–"
        counts = earlier + outcome.iterations, outcome.costs, outcome.gradients
        rows.append([name, time, *counts, f"{outcome.error:.1e}", ratio])
    return rows


def memory_row(scale: int, seed: int) -> list[Any]:
    """Measure our peak, which includes the cost's temporaries but not the problem's data."""
    size, seen = scale * SIZE, scale * SEEN
    problem = Completion(size, seen, max(CONDITIONS), seed)
    run = partial(with_ours, problem, problem.spectral_start(), MEMORY_ITERATIONS, math.inf)
    run()  # so that compiling is not counted
    peak = peak_bytes(run)
    return [f"{size} × {size}", seen, f"{peak / 1e6:.1f}", round(peak / seen), 8 * size**2 // 10**6]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=3)
    arguments.add_argument("--limit", type=float, default=30, help="seconds for a solver")
    arguments.add_argument("--seed", type=int, default=0)
    options = arguments.parse_args()
    torch.set_num_threads(1)
    threadpool_limits(1)
    machine()
    rows = []
    for condition in CONDITIONS:
        problem = Completion(SIZE, SEEN, condition, options.seed)
        starts = {"spectral": problem.spectral_start(), "random": problem.random_start()}
        for name, start in (starts | {"rank by rank": None}).items():
            results = compare(problem, start, options.rounds, options.limit)
            rows += [[condition, name, *result] for result in results]
    counts = ["iterations", "costs", "gradients"]
    table(["condition", "start", "solver", "ms", *counts, "error", "time over ours"], rows)
    table(
        ["matrix", "entries seen", "our peak, MB", "bytes per entry seen", "dense matrix, MB"],
        [memory_row(scale, options.seed) for scale in (1, 10)],
    )


if __name__ == "__main__":
    main()
