"""What an evaluation would ask of a GPU, counted without one: operators, waits and transfers.

The solver runs on a CPU whose tensors all deny that they are on one, and so takes a device's path.
The cost and its backward pass are not counted. Every count is over the whole solve, certificate
included, and is divided by the number of evaluations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import manifold_caution as mc

from . import registration
from .common import parser, table
from .counting import Counter

READS = {"numpy", "item", "tolist", "cpu", "equal", "__bool__", "__float__", "__int__"}


class Device(TorchFunctionMode):
    """Counts each read of a tensor as a wait, and notes the most numbers in one."""

    waits = largest = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.is_cpu.__get__:
            return False
        if func.__name__ in READS:
            self.waits += 1
            self.largest = max(self.largest, 1 if func is torch.equal else args[0].numel())
        return func(*args, **(kwargs or {}))


class Counts(NamedTuple):
    evaluations: int
    operators: float
    waits: float
    largest: int
    """The most numbers that one problem sends to the host at once."""


def count(manifold: Any, shape: tuple[int, ...], batch: int = 0, **settings: Any) -> Counts:
    """Minimize a weighted quadratic form, whose condition number is about ten."""
    generator = torch.Generator().manual_seed(0)
    x0 = torch.randn((batch, *shape) if batch else shape, generator=generator, dtype=torch.float64)
    weights = torch.linspace(1, 10, x0.numel() // max(batch, 1), dtype=x0.dtype).reshape(shape)
    target = torch.randn(x0.shape, generator=generator, dtype=x0.dtype)
    calls, device, counter = [], Device(), Counter("cpu")

    def uncounted(function: Callable) -> Callable:
        def call(*args: Any, **kwargs: Any) -> Any:
            before = counter.operators, device.waits
            found = function(*args, **kwargs)
            counter.operators, device.waits = before
            return found

        return call

    @uncounted
    def cost(x: Tensor) -> Tensor:
        calls.append(None)
        return (weights * (x - target).square()).flatten(int(batch > 0)).sum(-1)

    with patch("torch.autograd.grad", uncounted(torch.autograd.grad)), device, counter:
        result = mc.minimize(cost, x0, manifold, batch=bool(batch), **settings)
    assert torch.as_tensor(result.success).all()
    total = len(calls)
    return Counts(
        total, counter.operators / total, device.waits / total, device.largest // max(batch, 1)
    )


def registration_waits() -> list[int]:
    """Return the waits so far at each evaluation of 64 registrations, and last at the end."""
    torch.manual_seed(0)
    points, seen, start = registration.problem(64, torch.float64)
    device, waits = Device(), []

    def misfit(motion: Any) -> Tensor:
        waits.append(device.waits)
        return points @ motion[0] + motion[1] - seen

    with device:
        mc.least_squares(misfit, start, (mc.Rotations(), mc.Euclidean()), batch=True)
    return [*waits, device.waits]


PROBLEMS: dict[str, tuple[Any, tuple[int, ...], int]] = {
    "a sphere of 1000": (mc.Sphere(), (1000,), 0),
    "Stiefel, 200 × 5": (mc.Stiefel(), (200, 5), 0),
    "64 spheres of 1000": (mc.Sphere(), (1000,), 64),
    "64 on Stiefel, 200 × 5": (mc.Stiefel(), (200, 5), 64),
}


def main() -> None:
    parser(__doc__).parse_args()
    rows = []
    for name, problem in PROBLEMS.items():
        found = count(*problem)
        rows.append(
            [name, found.evaluations, f"{found.operators:.0f}", f"{found.waits:.1f}", found.largest]
        )
    table(["problem", "evaluations", "operators each", "waits each", "most numbers read"], rows)
    waits = registration_waits()
    print(f"\n64 registrations by least_squares: {len(waits) - 1} evaluations, {waits[-1]} waits")


if __name__ == "__main__":
    main()
