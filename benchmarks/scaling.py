"""How time and memory grow with size, and what a batch gains over a loop."""

from collections.abc import Callable
from typing import Any

import geoopt
import numpy as np
import pymanopt
import torch

import manifold_caution as mc

from .common import machine, parser, peak_bytes, race, table
from .problems import quadratic, symmetric
from .solvers import PEERS, with_pymanopt

ITERATIONS = 30


def householder_step(n: int) -> Callable[[], Any]:
    manifold = mc.CautiousManifold(mc.Sphere(), mask="householder")
    x, update, grad = manifold.random(n), torch.randn(n), torch.randn(n)
    return lambda: manifold.step(x, update, grad, 0.1)


def geoopt_step(n: int) -> Callable[[], Any]:
    manifold = geoopt.Sphere()
    x, update = manifold.random(n), torch.randn(n)
    return lambda: manifold.retr(x, -0.1 * manifold.proju(x, update))


def stiefel_solve(n: int) -> Callable[[], Any]:
    x0 = mc.Stiefel().random(n, 10, dtype=torch.float64)
    weights = torch.linspace(1, 2, n, dtype=torch.float64)[:, None] * torch.arange(1, 11)

    def run() -> None:
        result = mc.minimize(
            lambda x: (weights * x * x).sum(), x0, mc.Stiefel(), maxiter=ITERATIONS
        )
        assert result.nit == ITERATIONS

    return run


def growth(
    work: str, build: Callable[[int], Callable], sizes: tuple[int, int], per: int
) -> list[str]:
    runners = {f"{size}": build(size) for size in sizes}
    small, large = (1e3 * seconds / per for seconds in race(runners, 5).values())
    least, most = (peak_bytes(run) / 1e6 for run in runners.values())
    times, memory = f"{small:.1f} → {large:.1f}", f"{least:.0f} → {most:.0f}"
    return [work, times, f"{large / small:.1f}×", memory, f"{most / least:.1f}×"]


def batch(count: int = 256, n: int = 20, tol: float = 1e-6) -> list[list[str]]:
    """Find the least eigenvector of each of `count` matrices, to the same gradient norm."""
    matrices = np.stack([symmetric(n, seed) for seed in range(count)])
    problems = [quadratic("", "sphere", a, None, count + i) for i, a in enumerate(matrices)]
    x0, least = np.stack([problem.x0 for problem in problems]), np.linalg.eigvalsh(matrices)[:, 0]

    def jac(x: np.ndarray) -> np.ndarray:
        return 2 * np.matvec(matrices, x)

    def ours() -> np.ndarray:
        return mc.minimize(
            lambda x: np.vecdot(x, jac(x)) / 2, x0, mc.Sphere(), jac=jac, tol=tol, batch=True
        ).x

    def loop(optimizer: pymanopt.optimizers.optimizer.Optimizer) -> Callable[[], np.ndarray]:
        solvers = [with_pymanopt(problem, False, tol, optimizer) for problem in problems]
        return lambda: np.stack([solve() for solve in solvers])

    runners = {"ours": ours} | {
        f"pymanopt's {name}, in a loop": loop(kind) for name, kind in PEERS.items()
    }
    errors = {
        name: abs(np.vecdot(x := run(), jac(x)) / 2 - least).max() for name, run in runners.items()
    }
    seconds = race(runners, 3, warm=True)
    return [
        [name, f"{1e3 * time:.0f}", f"{time / seconds['ours']:.1f}×", f"{errors[name]:.0e}"]
        for name, time in seconds.items()
    ]


def main() -> None:
    parser(__doc__).parse_args()
    torch.manual_seed(0)
    machine()
    rows = [
        growth("a Householder step on a sphere, 10⁶ → 10⁷", householder_step, (10**6, 10**7), 1),
        growth("geoopt's unmasked step, 10⁶ → 10⁷", geoopt_step, (10**6, 10**7), 1),
        growth("a Householder step on a sphere, 10⁷ → 10⁸", householder_step, (10**7, 10**8), 1),
        growth(
            "an L-BFGS iteration on Stiefel, 10⁴×10 → 10⁵×10",
            stiefel_solve,
            (10**4, 10**5),
            ITERATIONS,
        ),
    ]
    table(["work", "ms", "growth", "peak MB", "growth"], rows)
    table(["256 eigenproblems of order 20", "ms", "time / ours", "worst error"], batch())


if __name__ == "__main__":
    main()
