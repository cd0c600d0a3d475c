"""Train a small transformer with Muon: beside torch's, and on each manifold with huge gradients.

Without a GPU, `--products` takes the path that one would: float16 products, and no factorization.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

import manifold_caution as mc
from manifold_caution.manifolds import spectral_steps

from .common import machine, parser, table
from .counting import Accelerator

WIDTH, DIGITS, LENGTH = 32, 10, 8
HIDDEN = ["*.in_proj_weight", "*.out_proj.weight", "*.linear?.weight"]
MANIFOLDS = {
    "none": None,
    "Frobenius spheres": mc.Sphere(None, 2),
    '`"rescale"`': mc.CautiousManifold(mc.SpectralSphere(), retraction="rescale"),
    "spectral spheres": mc.SpectralSphere(),
    "spectral balls": mc.SpectralBall(),
    "Stiefel": mc.Stiefel(),
}


class Sorter(nn.Module):
    """Reads some digits, and writes them in order."""

    def __init__(self) -> None:
        super().__init__()
        self.digits, self.places = nn.Embedding(DIGITS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        layer = nn.TransformerEncoderLayer(
            WIDTH, 4, 2 * WIDTH, 0.0, batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, digits: Tensor) -> Tensor:
        scores = self.head(self.encoder(self.digits(digits) + self.places.weight))
        return nn.functional.cross_entropy(scores.mT, digits.sort().values)


def ours(model: Sorter) -> list[Any]:
    return [mc.Muon(model)]


def torchs(model: Sorter) -> list[Any]:
    matrices = [p for p in (*model.encoder.parameters(), model.head.weight) if p.ndim == 2]
    others = [p for p in model.parameters() if p not in set(matrices)]
    adamw = torch.optim.AdamW(others, 3e-4, (0.9, 0.95), weight_decay=0.1)
    return [torch.optim.Muon(matrices, 0.02), adamw]


def train(
    make: Callable[[Sorter], list[Any]],
    manifold: Any,
    steps: int,
    *,
    spikes: bool = False,
    products: bool = False,
    seed: int = 0,
    device: str = "cpu",
) -> tuple[float, float]:
    """Return the test loss, and the worst violation that was seen."""
    torch.manual_seed(seed)
    model = Sorter().to(device)
    model = mc.constrain(model, HIDDEN, manifold) if manifold else model
    optimizers, worst = make(model), torch.zeros(())
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(o, steps) for o in optimizers]
    for step in range(steps):
        model.zero_grad()
        loss = model(torch.randint(DIGITS, (32, LENGTH), device=device))
        (loss * (1e8 if spikes and step % 100 == 50 else 1)).backward()
        with ExitStack() as stack:
            if products:
                stack.enter_context(patch.object(spectral_steps, "LARGEST_FACTORIZED", 1))
                stack.enter_context(Accelerator())
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                schedule.step()
        if step % 10 == 0:
            worst = torch.tensor([worst, *mc.violations(model).values()]).max()
    return model(torch.randint(DIGITS, (2048, LENGTH), device=device)).item(), worst.item()


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--products", action="store_true")
    arguments.add_argument("--device", default="cpu")
    options = arguments.parse_args()
    torch.set_num_threads(1)
    machine()
    run = partial(train, products=options.products, device=options.device)
    rows = []
    for name, make in (("`mc.Muon`", ours), ("torch's Muon and AdamW", torchs)):
        losses = torch.tensor([run(make, None, 200, seed=seed)[0] for seed in range(5)])
        rows.append([name, f"{losses.mean():.4f} ± {losses.std() / 5**0.5:.4f}"])
    table(["200 steps, five seeds", "test loss"], rows)
    found = {name: run(ours, manifold, 2000, spikes=True) for name, manifold in MANIFOLDS.items()}
    rows = [[name, math.isfinite(loss), f"{worst:.0e}"] for name, (loss, worst) in found.items()]
    table(["2000 steps with huge gradients", "finite", "worst violation"], rows)


if __name__ == "__main__":
    main()
