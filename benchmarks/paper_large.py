"""The optimizers on a transformer with 10.6M parameters in its blocks, sized for one H100.

The text is torch's own Python source, as bytes. Each optimizer runs at three rates with one seed,
for 500 steps of 128 windows of 256 bytes. Validation picks the rate.

AdamP differs from AdamW only on scale-invariant weights, so its rows train a network that has them,
and are to be compared with each other. Muon takes the blocks' matrices, and the cautious AdamW
takes the rest.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import manifold_caution as mc

from .common import table
from .networks import Transformer

WIDTH, DEPTH, CONTEXT, BATCH, STEPS, BYTES = 384, 6, 256, 128, 500, 24_000_000
ADAM_RATES, MUON_RATES = (1e-3, 2e-3, 4e-3), (0.01, 0.02, 0.04)


def _radius(w: Tensor) -> float:
    return (w.shape[0] / w.shape[1]) ** 0.5


def _adam(kind: Any, mask: str | None) -> Callable[[nn.Module, float], Any]:
    decay = 0.1 if kind is mc.AdamW else 0.0  # as in the paper
    return lambda model, lr: kind(
        model.parameters(), lr, (0.9, 0.95), weight_decay=decay, mask=mask
    )


def _muon(
    on: Callable[[Tensor], Any], mask: str | None = None
) -> Callable[[nn.Module, float], Any]:
    def build(model: nn.Module, lr: float) -> Any:
        mc.constrain(model, "blocks.*.weight", lambda w: on(w) if w.ndim == 2 else None)
        matrices, rest = [], []
        for name, weight in model.named_parameters():
            (matrices if name.startswith("blocks") and weight.ndim == 2 else rest).append(weight)
        groups = [
            {"params": matrices, "mask": mask},
            {"params": rest, "use_muon": False, "lr": 2e-3},
        ]
        return mc.Muon(groups, lr)

    return build


ROWS = {
    "AdamW": (_adam(mc.AdamW, None), ADAM_RATES),
    "C-AdamW": (_adam(mc.AdamW, "tangent"), ADAM_RATES),
    "AdamP": (_adam(mc.AdamP, None), ADAM_RATES),
    "C-AdamP": (_adam(mc.AdamP, "ambient"), ADAM_RATES),
    "SC-AdamP": (_adam(mc.AdamP, "tangent"), ADAM_RATES),
    "Muon": (_muon(lambda w: None), MUON_RATES),
    "C-Muon": (_muon(lambda w: None, "tangent"), MUON_RATES),
    "Muon on Frobenius spheres": (_muon(lambda w: mc.Sphere(None, 2)), MUON_RATES),
    "Muon on spectral spheres": (_muon(lambda w: mc.SpectralSphere(_radius(w))), MUON_RATES),
    "Muon on Stiefel": (_muon(lambda w: mc.Stiefel(_radius(w))), MUON_RATES),
}


def texts(device: str) -> tuple[Tensor, ...]:
    """Return the text to train on, and those for validation and for the test."""
    files = sorted(Path(torch.__file__).parent.rglob("*.py"))
    joined = b"".join(
        files[k].read_bytes() for k in np.random.default_rng(0).permutation(len(files))
    )
    text = torch.frombuffer(bytearray(joined[:BYTES]), dtype=torch.uint8).to(device)
    return text.tensor_split([int(share * len(text)) for share in (0.9, 0.95)])


def train(name: str, lr: float, splits: tuple[Tensor, ...], shrink: int) -> list[float]:
    """Return the validation loss and the test loss."""
    torch.manual_seed(0)
    device, steps, context = splits[0].device, STEPS // shrink, CONTEXT // shrink
    model = Transformer(256, context, WIDTH // shrink, name.endswith("AdamP"), DEPTH).to(device)
    optimizer = ROWS[name][0](model, lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda k: min(20 * (k + 1) / steps, 1, 2 - 2 * k / steps)
    )

    def loss(text: Tensor) -> Tensor:
        starts = torch.randint(len(text) - context, (BATCH // shrink, 1), device=device)
        windows = text[starts + torch.arange(context + 1, device=device)].long()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    for _ in range(steps):
        optimizer.zero_grad()
        loss(splits[0]).backward()
        optimizer.step()
        schedule.step()
    torch.manual_seed(1)
    with torch.no_grad():
        means = torch.stack(
            [torch.stack([loss(text) for _ in range(20)]).mean() for text in splits[1:]]
        )
    return means.nan_to_num(torch.inf).tolist()


def run(device: str, shrink: int) -> None:
    splits, rows, began = texts(device), [], time.perf_counter()
    for name, (_, rates) in ROWS.items():
        found = {lr: train(name, lr, splits, shrink) for lr in rates}
        best = min(found, key=lambda lr: found[lr][0])
        tried = ", ".join(f"{losses[0]:.3f}" for losses in found.values())
        print(f"{name}: {tried}, after {time.perf_counter() - began:.0f} s", flush=True)
        rows.append(
            [
                name,
                "invariant" if name.endswith("AdamP") else "plain",
                tried,
                f"{best:g}" + " (an end)" * (best != rates[1]),
                f"{found[best][1]:.3f}",
            ]
        )
    table(["optimizer", "network", "validation loss at each rate", "best rate", "test loss"], rows)
    print(f"\n{time.perf_counter() - began:.0f} s")
