"""The default call beside pymanopt's trust regions and conjugate gradients.

All three get the same cost code, start and threads. Ours gets no `tol`, and pymanopt is run to the
gradient norm that we reach, or else to the least that either of its solvers can. With `--tol`, all
must bring that norm down to 1e-6 of its first value. pymanopt's trust regions also get the exact
Hessian. Each problem is run as a torch cost with autograd, and as NumPy code with derivatives by
hand. A time is the mean over the starts of the median over the rounds.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pymanopt
import torch
from threadpoolctl import threadpool_limits

import manifold_caution as mc

from .common import machine, parser, race, table
from .problems import Problem, easy, suite

REDUCTION, PATIENCE = 1e-6, 6
MANIFOLDS = {
    "sphere": mc.Sphere(),
    "spheres": mc.Sphere(),
    "stiefel": mc.Stiefel(),
    "grassmann": mc.Grassmann(),
}
PEERS = {
    "trust regions": pymanopt.optimizers.TrustRegions,
    "CG": pymanopt.optimizers.ConjugateGradient,
}


def gradient_norm(problem: Problem, x: Any) -> float:
    x = np.array(x.tolist())
    return float(
        MANIFOLDS[problem.kind].proju(torch.tensor(x), torch.tensor(problem.jac(x))).norm()
    )


def with_ours(problem: Problem, autograd: bool, tol: float | None) -> Callable[[], Any]:
    manifold = MANIFOLDS[problem.kind]
    if autograd:
        return lambda: (
            mc.minimize(problem.torch_fun, torch.from_numpy(problem.x0), manifold, tol=tol).x
        )
    return lambda: mc.minimize(problem.fun, problem.x0, manifold, jac=problem.jac, tol=tol).x


def with_pymanopt(
    problem: Problem, autograd: bool, tol: float, optimizer: Any, norms: list[float] | None = None
) -> Callable[[], Any]:
    """With `norms`, the run is cut off after PATIENCE seconds, and lists each gradient's norm."""
    shape, kinds = problem.x0.shape, pymanopt.manifolds
    if problem.kind == "spheres":  # its products of spheres have unit columns, not rows
        manifold, flip = kinds.Oblique(*shape[::-1]), lambda x: x.T
    else:
        kind = {"sphere": kinds.Sphere, "stiefel": kinds.Stiefel, "grassmann": kinds.Grassmann}
        manifold, flip = kind[problem.kind](*shape), lambda x: x
    if autograd:
        cost = pymanopt.function.pytorch(manifold)(lambda x: problem.torch_fun(flip(x)))
        theirs = pymanopt.Problem(manifold, cost)
    else:
        wrap = pymanopt.function.numpy(manifold)
        theirs = pymanopt.Problem(
            manifold,
            wrap(lambda x: problem.fun(flip(x))),
            euclidean_gradient=wrap(lambda x: flip(problem.jac(flip(x)))),
            euclidean_hessian=wrap(lambda x, v: flip(problem.hessp(flip(x), flip(v)))),
        )
    limits = {"max_iterations": 100_000, "max_cost_evaluations": 10**9, "max_time": 20}
    if norms is not None:
        gradient, limits["max_time"] = theirs.riemannian_gradient, PATIENCE

        def noting(x: Any) -> Any:
            norms.append(float(np.linalg.norm(found := gradient(x))))
            return found

        theirs._riemannian_gradient = noting
    solver = optimizer(min_gradient_norm=tol, min_step_size=1e-16, verbosity=0, **limits)
    return lambda: flip(solver.run(theirs, initial_point=flip(problem.x0)).point)


def cost_share(run: Callable[[], Any]) -> float:
    """Return the share of our time that goes to the user's functions and to autograd."""
    from unittest.mock import patch

    from manifold_caution.problems.objective import Objective

    inside = 0.0

    def timed(function: Callable) -> Callable:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal inside
            start = time.perf_counter()
            value = function(*args, **kwargs)
            inside += time.perf_counter() - start
            return value

        return call

    def build(fun: Callable, variables: Any, args: Any, jac: Any, *rest: Any) -> Objective:
        return Objective(timed(fun), variables, args, jac and timed(jac), *rest)

    with (
        patch.dict(mc.minimize.__globals__, Objective=build),
        patch("torch.autograd.grad", timed(torch.autograd.grad)),
    ):
        start = time.perf_counter()
        run()
        return inside / (time.perf_counter() - start)


def reachable(problem: Problem, autograd: bool, wanted: float) -> dict[str, float]:
    """Return the norm to which to run the peers that can reach it: ours, or the least of any."""
    least = {}
    for name, kind in PEERS.items():
        norms: list[float] = []
        with_pymanopt(problem, autograd, wanted, kind, norms)()
        least[name] = min(norms) * (1 + 1e-9)
    goal = max(wanted, min(least.values()))
    return {name: goal for name, norm in least.items() if norm <= goal}


def compare(problem: Problem, autograd: bool, rounds: int, with_tol: bool) -> dict[str, float]:
    """Return each solver's seconds, which are infinite if it missed the accuracy."""
    first = gradient_norm(problem, problem.x0)
    runners = {"ours": with_ours(problem, autograd, REDUCTION * first if with_tol else None)}
    reached = gradient_norm(problem, runners["ours"]())
    for name, goal in reachable(
        problem, autograd, REDUCTION * first if with_tol else reached
    ).items():
        runners[name] = with_pymanopt(problem, autograd, goal, PEERS[name])
    seconds = dict.fromkeys(PEERS, np.inf) | race(runners, rounds, warm=True)
    return seconds | {"share": cost_share(runners["ours"]), "digits": np.log10(first / reached)}


def gradients(problem: Problem) -> list[Any]:
    """Count the default call's gradients, beside those of a `tol` that gives the same error."""
    settings = problem.fun, problem.x0, MANIFOLDS[problem.kind]
    default = mc.minimize(*settings, jac=problem.jac)
    given = mc.minimize(*settings, jac=problem.jac, tol=default.grad_norm * (1 + 1e-9))
    return [problem.name, default.njev, given.njev, f"{default.njev / given.njev:.2f}×"]


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--starts", type=int, default=3)
    arguments.add_argument("--rounds", type=int, default=3)
    arguments.add_argument("--tol", action="store_true", help="pass a tolerance to ours too")
    options = arguments.parse_args()
    # One thread for all. With more, pymanopt's NumPy and a torch cost would fight over the cores.
    torch.set_num_threads(1)
    threadpool_limits(1)
    machine()
    for autograd in (True, False):
        rows, ratios = [], []
        suites = (suite(options.data, seed) for seed in range(1, options.starts + 1))
        for problems in zip(*suites, strict=True):
            runs = [compare(problem, autograd, options.rounds, options.tol) for problem in problems]
            mean = {key: statistics.fmean(run[key] for run in runs) for key in runs[0]}
            ratios.append(min(mean[name] for name in PEERS) / mean["ours"])
            times = [f"{1e3 * mean[name]:.1f}" for name in ("ours", *PEERS)]
            rows.append(
                [
                    problems[0].name,
                    f"{mean['digits']:.0f}",
                    *times,
                    f"{ratios[-1]:.2f}×",
                    f"{mean['share']:.0%}",
                ]
            )
        front = "torch cost" if autograd else "NumPy cost"
        table(
            [
                front,
                "digits",
                "ours, ms",
                *(f"{name}, ms" for name in PEERS),
                "speed-up",
                "ours in the cost",
            ],
            rows,
        )
        print(
            f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}×, least {min(ratios):.2f}×"
        )
    table(["gradients", "default", "with tol", "ratio"], map(gradients, easy(1)))


if __name__ == "__main__":
    main()
