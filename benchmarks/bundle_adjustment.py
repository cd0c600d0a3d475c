"""A bundle adjustment of 50 cameras and 5000 points beside GTSAM, on one thread.

Both have the same cost and start. GTSAM is told the structure, has its gauge held by priors, and
stops at its default tolerance. Our time includes the search for sparsity and the certificate.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

import manifold_caution as mc

from .common import machine, parser, race, table

FOCAL, VIEWS = 500.0, 6
MANIFOLDS = mc.Rotations(), mc.Euclidean(), mc.Euclidean()


class Scene(NamedTuple):
    """For each sighting a camera, a point and a pixel. The start has turns, places and points."""

    camera: Tensor
    point: Tensor
    pixels: Tensor
    start: tuple[Tensor, Tensor, Tensor]

    def residuals(self, x: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        turns, places, points = x
        rays = ((points[self.point] - places[self.camera])[:, None] @ turns[self.camera])[:, 0]
        return FOCAL * rays[:, :2] / rays[:, 2:] - self.pixels


def scene(cameras: int, points: int) -> Scene:
    """Cameras on a sphere look at a cloud in its centre, with a pixel of noise."""
    torch.manual_seed(0)
    turns = mc.Rotations().random(cameras, 3, 3, dtype=torch.float64).data
    truth = turns, -8 * turns[..., 2], torch.randn(points, 3, dtype=torch.float64)
    camera = torch.rand(points, cameras).argsort(1)[:, :VIEWS].flatten()
    point = torch.arange(points).repeat_interleave(VIEWS)
    pixels = Scene(camera, point, torch.zeros(()), truth).residuals(truth)
    noisy = (
        part + size * torch.randn_like(part)
        for part, size in zip(truth, (0.02, 0.1, 0.1), strict=True)
    )
    start = tuple(m.projx(part) for m, part in zip(MANIFOLDS, noisy, strict=True))
    return Scene(camera, point, pixels + torch.randn_like(pixels), start)


def with_gtsam(made: Scene) -> Callable[[], float]:
    import gtsam
    from gtsam.symbol_shorthand import L, X

    graph, start, noise = gtsam.NonlinearFactorGraph(), gtsam.Values(), gtsam.noiseModel
    turns, places, points = (part.numpy() for part in made.start)
    for k, (turn, place) in enumerate(zip(turns, places, strict=True)):
        start.insert(X(k), gtsam.Pose3(gtsam.Rot3(turn), place))
    for k, point in enumerate(points):
        start.insert(L(k), point)
    lens, pixel = gtsam.Cal3_S2(FOCAL, FOCAL, 0, 0, 0), noise.Unit.Create(2)
    for seen, k, j in zip(
        made.pixels.numpy(), made.camera.tolist(), made.point.tolist(), strict=True
    ):
        graph.add(gtsam.GenericProjectionFactorCal3_S2(seen, pixel, X(k), L(j), lens))
    graph.add(gtsam.PriorFactorPose3(X(0), start.atPose3(X(0)), noise.Unit.Create(6)))
    graph.add(gtsam.PriorFactorPoint3(L(0), points[0], noise.Unit.Create(3)))
    return lambda: graph.error(gtsam.LevenbergMarquardtOptimizer(graph, start).optimize())


def main() -> None:
    parser(__doc__).parse_args()
    torch.set_num_threads(1)
    machine()
    made = scene(50, 5000)

    def ours(**settings: Any) -> Any:
        result = mc.least_squares(made.residuals, made.start, MANIFOLDS, **settings)
        assert result.success, result
        return result

    pattern = ours().jac_sparsity
    runners = {
        "ours": lambda: ours().cost,
        "ours, given the pattern": lambda: ours(jac_sparsity=pattern).cost,
        "GTSAM": with_gtsam(made),
    }
    with threadpool_limits(1):
        costs, seconds = {name: run() for name, run in runners.items()}, race(runners, 3, True)
    rows = [
        [n, np.round(costs[n], 2), f"{s:.2f}", f"{s / seconds['GTSAM']:.1f}×"]
        for n, s in seconds.items()
    ]
    table(["bundle adjustment", "cost", "s", "time / GTSAM's"], rows)


if __name__ == "__main__":
    main()
