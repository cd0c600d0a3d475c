"""Atlas beside AdamW on the MNIST subset: test loss against the rate, or time and memory.

All runs have 400 steps under a cosine schedule, and no weight decay. Runs with one seed share their
start and their batches.
"""

import os
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import manifold_caution as mc

from .common import machine, mean_and_error, parser, race, table
from .networks import Mnist

RATES = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3)
OPTIMIZERS = {
    "Atlas": lambda p, lr, steps: mc.Atlas(p, lr, steps),
    "Atlas, no mask": lambda p, lr, steps: mc.Atlas(p, lr, steps, mask=None),
    "AdamW": lambda p, lr, steps: torch.optim.AdamW(p, lr, weight_decay=0),
}


def test_loss(task: Any, name: str, lr: float, seed: int) -> float:
    torch.manual_seed(seed)
    model = task.model()
    optimizer = OPTIMIZERS[name](model.parameters(), lr, task.steps)
    return task.train(model, [optimizer], schedule=name == "AdamW")["test loss"]


def sweep(task: Any, seeds: int, picture: Path) -> None:
    losses = np.empty((len(OPTIMIZERS), len(RATES), seeds))
    for i, j, seed in tqdm(list(np.ndindex(losses.shape)), unit="run"):
        losses[i, j, seed] = test_loss(task, list(OPTIMIZERS)[i], RATES[j], seed)
    rows = (
        [lr, *(mean_and_error(runs, ".3f") for runs in losses[:, j])] for j, lr in enumerate(RATES)
    )
    table(["lr", *OPTIMIZERS], rows)
    figure, panel = plt.subplots(figsize=(5.5, 3.6), layout="constrained")
    for name, runs in zip(OPTIMIZERS, losses, strict=True):
        panel.errorbar(
            RATES, runs.mean(1), runs.std(1, ddof=1) / seeds**0.5, marker=".", label=name
        )
    panel.set(xscale="log", yscale="log", xlabel="learning rate", ylabel="test loss")
    panel.grid(alpha=0.3, which="both")
    panel.legend()
    picture.parent.mkdir(exist_ok=True)
    figure.savefig(picture, dpi=100)


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def cost(task: Any, steps: int = 1000, block: int = 50) -> None:
    """Time whole runs, in blocks that take turns, so that each phase and probe has its share."""
    seconds, memory = dict.fromkeys(OPTIMIZERS, 0.0), []

    def trainer(model: nn.Module, name: str) -> Any:
        optimizer = OPTIMIZERS[name](model.parameters(), 0.01, steps)
        return lambda: [optimizer.step(task.closure(model)) for _ in range(block)]

    race({name: trainer(task.model(), name) for name in OPTIMIZERS}, 1, warm=True)  # warms up
    runners = {name: trainer(task.model(), name) for name in OPTIMIZERS}
    for _ in range(steps // block):
        for name, time in race(runners, 1, warm=True).items():
            seconds[name] += time
        memory.append(resident_megabytes())
    rows = (
        [name, f"{1e3 * t / steps:.1f}", f"{t / seconds['AdamW']:.2f}×"]
        for name, t in seconds.items()
    )
    table(["optimizer", f"ms for a step on {task.batch_size} digits", "time / AdamW's"], rows)
    print(
        f"\nResident MB: {memory[1]:.0f} after {2 * block} steps, {memory[-1]:.0f} after {steps}."
    )


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--cost", action="store_true", help="measure time and memory (on Linux)")
    arguments.add_argument("--seeds", type=int, default=5)
    arguments.add_argument("--plot", type=Path, default=Path("results/atlas-rates.png"))
    options = arguments.parse_args()
    task = Mnist(options.data, 1, "cpu")
    machine()
    if options.cost:
        cost(task)
        task.batch_size = 256
        cost(task, steps=200, block=20)
    else:
        sweep(task, options.seeds, options.plot)


if __name__ == "__main__":
    main()
