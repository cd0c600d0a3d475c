"""Many registrations of 50 points as one layer, with its backward pass, beside Theseus.

Both get the same residuals, with autograd and their default settings, and Theseus its implicit
mode. Install it with
`pip install --no-build-isolation --no-deps theseus-ai==0.2.3 torchlie torchkin semantic-version`
and `pip install urdf-parser-py`.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import manifold_caution as mc

from .common import machine, parser, race, table


def problem(
    count: int, dtype: torch.dtype, device: str = "cpu"
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
    """Return the points, where they were seen, and the start."""
    points, spin = (torch.randn(count, rows, 3, dtype=dtype, device=device) for rows in (50, 3))
    seen = (
        points @ torch.linalg.matrix_exp(0.3 * (spin - spin.mT))
        + 1
        + 0.01 * torch.randn_like(points)
    )
    return points, seen, (0 * spin + torch.eye(3, device=device), torch.zeros_like(points[:, :1]))


def kabsch(points: Tensor, seen: Tensor) -> Tensor:
    u, _, vh = torch.linalg.svd((points - points.mean(-2, True)).mT @ seen)
    return u @ vh


def with_ours(points: Tensor, start: Any) -> Callable[[Tensor], Tensor]:
    def misfit(motion: Any, seen: Tensor) -> Tensor:
        return points @ motion[0] + motion[1] - seen

    def layer(seen: Tensor) -> Tensor:
        manifolds = mc.Rotations(), mc.Euclidean()
        result = mc.least_squares(misfit, start, manifolds, args=(seen,), batch=True)
        assert result.success.all()
        return result.x[0]

    return layer


def with_theseus(points: Tensor, start: Any) -> Callable[[Tensor], Tensor]:
    import theseus as th

    def misfit(optim_vars: Any, aux_vars: Any) -> Tensor:
        (turn, shift), (points, seen) = optim_vars, aux_vars
        return (points.tensor @ turn.tensor + shift.tensor[:, None] - seen.tensor).flatten(1)

    first = {"turn": start[0], "shift": start[1][:, 0]}
    unknown = (
        th.SO3(tensor=first["turn"], name="turn"),
        th.Vector(tensor=first["shift"], name="shift"),
    )
    known = th.Variable(points, name="points"), th.Variable(points, name="seen")
    objective, weight = th.Objective(dtype=points.dtype), th.ScaleCostWeight(points.new_ones(()))
    objective.add(th.AutoDiffCostFunction(unknown, misfit, 150, weight, known))
    solver = th.TheseusLayer(th.LevenbergMarquardt(objective)).to(points.device)
    settings = {"backward_mode": "implicit"}
    return lambda seen: solver(first | {"seen": seen}, settings)[0]["turn"]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--count", type=int, default=4096)
    arguments.add_argument("--device", default="cpu")
    arguments.add_argument("--alone", action="store_true", help="do without Theseus")
    options = arguments.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    machine()
    points, seen, start = problem(options.count, torch.float64, options.device)
    weights, found = torch.randn_like(start[0]), {}
    layers = {"ours": with_ours(points, start), "Kabsch's SVD": lambda seen: kabsch(points, seen)}
    with warnings.catch_warnings(action="ignore"):
        layers |= {} if options.alone else {"Theseus": with_theseus(points, start)}

    def run(name: str) -> None:
        turns = layers[name](seen.requires_grad_())
        found[name] = turns.detach().cpu(), torch.autograd.grad(turns, seen, weights)[0].cpu()

    seconds = race({name: lambda name=name: run(name) for name in layers}, 3)
    forward = race({"ours": lambda: layers["ours"](seen.detach()).cpu()}, 3)["ours"]
    rows = []
    for name in (name for name in layers if name != "Kabsch's SVD"):
        errors = (
            (a - b).abs().max() / b.abs().max()
            for a, b in zip(found[name], found["Kabsch's SVD"], strict=True)
        )
        rows.append(
            [
                name,
                f"{seconds[name]:.2f}",
                f"{seconds[name] / seconds['ours']:.1f}×",
                *(f"{e:.0e}" for e in errors),
            ]
        )
    table([f"{options.count} registrations", "s", "time / ours", "error", "gradient's error"], rows)
    print(f"\nOur forward pass alone takes {forward:.2f} s")


if __name__ == "__main__":
    main()
