"""The Oxford dinosaur at rank 4, by variable projection from random starts, for 5 s at most."""

import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

import manifold_caution as mc

from .common import machine, parser, table

BEST = 1.084673
"""The least known root mean square of the residuals (Hong and Fitzgibbon, 2015)."""


def read(data: Path) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows, columns and values of the entries that were seen."""
    file = scipy.io.loadmat(data / "factorization" / "dino_trimmed.mat")
    rows, columns = np.nonzero(file["W"])
    return torch.tensor(rows), torch.tensor(columns), torch.tensor(file["M"][rows, columns])


def fit(seen: tuple[Tensor, Tensor, Tensor], seed: int, **settings: Any) -> tuple[float, mc.Result]:
    (rows, columns, values), rng = seen, np.random.default_rng(seed)
    start = tuple(torch.tensor(rng.normal(size=(int(k.max()) + 1, 4))) for k in (rows, columns))

    def misfit(factors: tuple[Tensor, Tensor]) -> Tensor:
        return (factors[0][rows] * factors[1][columns]).sum(1) - values

    result = mc.least_squares(misfit, start, linear=1, **settings)
    return result.fun.square().mean().sqrt().item(), result


def main() -> None:
    seen, runs = read(parser(__doc__, data=True).parse_args().data), []
    torch.set_num_threads(1)
    machine()
    with threadpool_limits(1):
        for seed in range(20):
            began = time.perf_counter()
            error, result = fit(seen, seed, options={"max_time": 5})
            runs.append((error, time.perf_counter() - began, result.status.name, result.nit))
    table(
        ["error", "s", "status", "iterations"],
        ([f"{e:.6f}", f"{s:.1f}", *rest] for e, s, *rest in runs),
    )
    times = [seconds for error, seconds, *_ in runs if error < BEST + 1e-6]
    print(f"\n{len(times)} of 20 reached {BEST}")
    print(f"in a median of {statistics.median(times):.1f} s, and at most {max(times):.1f} s")


if __name__ == "__main__":
    main()
