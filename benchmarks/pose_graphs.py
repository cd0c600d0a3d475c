"""`least_squares` on pose graphs, beside GTSAM, `minimize` and pymanopt, on one thread.

All start from the odometry. Our time includes the search for sparsity and the stopping test, but
not the loading of compiled code. GTSAM runs its Levenberg–Marquardt with its default tolerances,
on a graph that is already built, with one pose anchored. Its cost differs slightly from ours: it
measures a pose's error by the logarithm, with the file's full information matrices. Get it with
`pip install gtsam`.

`minimize` and pymanopt's trust regions get our cost with autograd, and twelve times our time.
"""

import multiprocessing
import time
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import pymanopt
import torch
from threadpoolctl import threadpool_limits

import manifold_caution as mc

from .common import machine, parser, race, table
from .pose_graph_files import MANIFOLDS, OPTIMA, PoseGraph, chain, distance, read

LARGE = ("intel", "parking-garage", "sphere2500")
PATIENCE = 12


def with_ours(graph: PoseGraph, **settings: Any) -> Callable[[], Any]:
    start = graph.odometry()
    return lambda: mc.least_squares(graph.residuals, start, MANIFOLDS, **settings)


def with_gtsam(path: Path, graph: PoseGraph) -> Callable[[], Any]:
    import gtsam

    rotations, positions = (part.numpy() for part in graph.odometry())
    if is_spatial := positions.shape[1] == 3:
        poses = [gtsam.Pose3(gtsam.Rot3(r), t) for r, t in zip(rotations, positions, strict=True)]
    else:
        angles = np.arctan2(rotations[:, 1, 0], rotations[:, 0, 0])
        poses = [gtsam.Pose2(*t, angle) for t, angle in zip(positions, angles, strict=True)]
    factors, start = gtsam.readG2o(str(path), is_spatial)[0], gtsam.Values()
    for key, pose in enumerate(poses):
        start.insert(key, pose)
    anchor = gtsam.PriorFactorPose3 if is_spatial else gtsam.PriorFactorPose2
    factors.add(anchor(0, poses[0], gtsam.noiseModel.Isotropic.Sigma(6 if is_spatial else 3, 1e-3)))
    return lambda: gtsam.LevenbergMarquardtOptimizer(factors, start).optimize()


def first_order(graph: PoseGraph, optimum: float, seconds: float) -> list[str]:
    """Return when `minimize` and pymanopt came within 1e-6 of the optimum, or how near they got."""
    start, cells = graph.odometry(), []
    mc.minimize(graph.sum_of_squares, start, MANIFOLDS, maxiter=1)  # to load its compiled code
    count, dimension = start[1].shape
    kinds = pymanopt.manifolds
    product = kinds.Product(
        [kinds.SpecialOrthogonalGroup(dimension, k=count), kinds.Euclidean(count, dimension)]
    )

    def cost(*poses: torch.Tensor) -> torch.Tensor:
        nonlocal least
        value = graph.sum_of_squares(poses)
        least = min(least, value.item() / optimum - 1)
        if least <= 1e-6 or time.perf_counter() > began + seconds:
            raise TimeoutError
        return value

    problem = pymanopt.Problem(product, pymanopt.function.pytorch(product)(lambda r, t: cost(r, t)))
    theirs = pymanopt.optimizers.TrustRegions(verbosity=0)
    for solve in (
        lambda: mc.minimize(lambda poses: cost(*poses), start, MANIFOLDS),
        lambda: theirs.run(problem, initial_point=[part.numpy() for part in start]),
    ):
        least, began = np.inf, time.perf_counter()
        try:
            solve()
        except TimeoutError:
            taken = f"{time.perf_counter() - began:.1f} s"
        cells.append(taken if least <= 1e-6 else f"{least:.0e} above after {taken}")
    return cells


def compare(data: Path, rounds: int, peers: bool) -> None:
    rows, ratios = [], []
    for name in LARGE:
        graph = read(path := data / "pose_graphs" / f"{name}.g2o")
        runners = {"ours": with_ours(graph), "GTSAM": with_gtsam(path, graph)}
        result, seconds = runners["ours"](), race(runners, rounds)
        assert result.success, result
        ratios.append(seconds["ours"] / seconds["GTSAM"])
        rows.append([name, f"{2 * result.cost:.7g}", *(f"{s:.2f} s" for s in seconds.values())])
        others = first_order(graph, OPTIMA[name], PATIENCE * seconds["ours"]) if peers else "––"
        rows[-1] += [f"{ratios[-1]:.1f}×", *others]
    header = "sum of squares", "ours", "GTSAM", "ours / GTSAM", "`minimize`", "pymanopt"
    table(["graph", *header], rows)
    print(f"\nGeometric mean {geometric_mean(ratios):.2f}× GTSAM's time")


def false_closures(data: Path) -> None:
    graph = read(data / "pose_graphs" / "intel.g2o")
    clean, spoilt, rows = with_ours(graph)().x[1], graph.with_false_closures(0.1, seed=0), []
    for loss, scale in (("linear", 1), ("cauchy", 1), ("cauchy", 0.3), ("cauchy", 0.1)):
        result = with_ours(spoilt, loss=loss, f_scale=scale)()
        rows.append(
            [loss, scale, result.status.name, result.nit, f"{distance(result.x[1], clean):.1%}"]
        )
    table(["intel with false closures", "f_scale", "status", "iterations", "error"], rows)


def solve_chain(poses: int) -> tuple[str, int, float, float]:
    """Return the status, the iterations, the seconds, and the rise in the process's peak MB."""
    import resource

    torch.set_num_threads(1)
    threadpool_limits(1)
    with_ours(chain(100))()
    graph = chain(poses)
    start, before = graph.odometry(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    began = time.perf_counter()
    result = mc.least_squares(graph.local_residuals, start, MANIFOLDS)
    rise = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return result.status.name, result.nit, time.perf_counter() - began, rise / 1e3  # Linux's units


def growth() -> None:
    # A fresh process for each, since a library's memory shows only in the process's peak.
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        sizes = (10**4, 10**5)
        small, large = pool.map(solve_chain, sizes, chunksize=1)
    rows = [
        [n, *row[:2], f"{row[2]:.1f}", f"{row[3]:.0f}"]
        for n, row in zip(sizes, (small, large), strict=True)
    ]
    rows.append(["growth", "", "", *(f"{large[k] / small[k]:.1f}×" for k in (2, 3))])
    table(["poses in a chain", "status", "iterations", "s", "MB"], rows)


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--rounds", type=int, default=5)
    arguments.add_argument("--quick", action="store_true", help="only the race with GTSAM")
    options = arguments.parse_args()
    torch.set_num_threads(1)
    threadpool_limits(1)
    machine()
    compare(options.data, options.rounds, peers=not options.quick)
    if not options.quick:
        false_closures(options.data)
        growth()


if __name__ == "__main__":
    main()
