"""The paper's experiments at a small scale, and two that go beyond it.

Each optimizer is tuned on a grid of rates, which grows by factors of two until the least mean
validation loss lies inside it. Five other seeds then run at that rate, so that the luck of the
tuning seeds is not in the reported figure. Each finished run is appended to a file, so the script
can be stopped and started again. `--large` runs `paper_large` instead, which is for a GPU.
"""

import json
import math
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from tqdm import tqdm

import manifold_caution as mc

from . import paper_large
from .common import parser
from .networks import Mnist, Shakespeare
from .paper_report import FINAL_SEEDS, TABLE_1, TABLE_2, TUNING_SEEDS, Setting, report

MASKS = {"": None, "C-": "ambient", "SC-": "tangent"}

FIRST_GRIDS = {
    "text": (0.00125, 0.0025, 0.005, 0.01, 0.02, 0.04),  # the last four are the paper's
    "images": (0.0025, 0.005, 0.01, 0.02, 0.04),
    "spectral": (0.01, 0.02, 0.04),
}

SETTINGS: list[Setting] = [
    *(("text", name, "") for name in TABLE_1),
    *(("images", name, decay) for name in TABLE_2 for decay in ("", "decay")),
    ("images", "SC-AdamP", "keep_norm"),
    *((task, "SC-AdamP", "householder") for task in ("text", "images")),
    *(("spectral", name, "") for name in ("Muon", "SC-Muon")),
]


class Run(NamedTuple):
    task: str
    optimizer: str
    variant: str
    lr: float
    seed: int
    size: int


def tune(loss: Callable[[float], float], grid: tuple[float, ...]) -> float:
    """Return the rate with the least loss, on a grid widened until that rate is not at an end."""
    losses = {lr: loss(lr) for lr in grid}
    while (best := min(losses, key=losses.get)) in (min(losses), max(losses)):
        if math.isinf(losses[best]):
            raise RuntimeError(f"Training diverged at every rate of {grid}.")
        beyond = best / 2 if best == min(losses) else best * 2
        losses[beyond] = loss(beyond)
    return best


def optimizers(run: Run, model: nn.Module) -> list[torch.optim.Optimizer]:
    """Build a run's optimizers, with the paper's weight decays."""
    family = run.optimizer.rpartition("-")[2]
    mask = (
        "householder" if run.variant == "householder" else MASKS[run.optimizer.removesuffix(family)]
    )
    layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.Embedding | nn.Conv2d)]
    if family == "AdamP":
        options = {
            "weight_decay": 0.01 * (run.variant == "decay"),
            "keep_norm": run.variant == "keep_norm",
        }
        return [mc.AdamP(model.parameters(), run.lr, mask=mask, **options)]
    if family == "AdamW":
        for layer in layers if run.optimizer == "SC-AdamW" else ():
            mc.constrain(layer, "weight", mc.CautiousManifold(mc.Sphere(None), retraction="decay"))
        decay = 0.1 * (run.task == "text" or run.variant == "decay")
        return [mc.AdamW(model.parameters(), run.lr, weight_decay=decay, mask=mask)]
    hidden = [layer for layer in model.blocks.modules() if layer in layers]
    for layer in hidden:
        # The radius that keeps the size of an activation's entries.
        mc.constrain(
            layer, "weight", mc.SpectralSphere(math.sqrt(layer.out_features / layer.in_features))
        )
    matrices = [layer.weight for layer in hidden]
    rest = [p for p in model.parameters() if p not in set(matrices)]
    return [mc.Cautious(torch.optim.Muon(matrices, run.lr), mask), mc.AdamW(rest, 0.01, mask=None)]


def train(run: Run, data: Path, device: str) -> dict[str, Any]:
    task = (Mnist if run.task == "images" else Shakespeare)(data, run.size, device)
    torch.manual_seed(run.seed)  # runs with one seed share their start and their batches
    model, norms = task.model(invariant=False) if run.task == "spectral" else task.model(), []
    kernels = [layer.weight for layer in model.modules() if isinstance(layer, nn.Conv2d)]

    def observe(step: int) -> None:
        if kernels and step % 10 == 0:
            norms.append(
                torch.cat([w.detach().flatten(1).norm(dim=1) for w in kernels]).mean().item()
            )

    return (
        run._asdict()
        | task.train(model, optimizers(run, model), observe=observe)
        | {"norms": norms}
    )


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("data", type=Path, nargs="?", help="the data folder")
    arguments.add_argument("--large", action="store_true", help="10M parameters, and no data")
    arguments.add_argument("--shrink", type=int, default=1, help="to rehearse --large")
    arguments.add_argument("--size", type=int, default=1, help="multiplies the width and the steps")
    arguments.add_argument("--device", help="cuda for --large at its full size, and else cpu")
    arguments.add_argument(
        "--out", type=Path, default=Path("results"), help="for the runs and the plot"
    )
    options = arguments.parse_args()
    options.device = options.device or ("cuda" if options.large and options.shrink == 1 else "cpu")
    if options.large:
        return paper_large.run(options.device, options.shrink)
    if options.data is None:
        arguments.error("the small experiments need the data folder")
    options.out.mkdir(exist_ok=True)
    log = options.out / "paper.jsonl"
    log.touch()
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    done = {Run(*(row[field] for field in Run._fields)): row for row in rows}

    def result(run: Run) -> dict[str, Any]:
        if run not in done:
            done[run] = train(run, options.data, options.device)
            with log.open("a") as file:
                file.write(json.dumps(done[run]) + "\n")
        return done[run]

    def validation_loss(setting: Setting, lr: float) -> float:
        runs = (Run(*setting, lr, seed, options.size) for seed in TUNING_SEEDS)
        return statistics.fmean(result(run)["validation loss"] for run in runs)

    rates = {}
    for setting in tqdm(SETTINGS, unit="optimizer"):
        rates[setting] = tune(partial(validation_loss, setting), FIRST_GRIDS[setting[0]])
        for seed in FINAL_SEEDS:
            result(Run(*setting, rates[setting], seed, options.size))
    rows = [row for run, row in done.items() if run.size == options.size]
    report(rows, rates, options.out / "norms.png")
    return None


if __name__ == "__main__":
    main()
