"""NIST's nonlinear regressions, from both starts, beside SciPy's `least_squares`.

A run's digits are those of its worst parameter, against the certified values. All use their
default settings. The aim is six digits with a torch function, and four with differences. A success
is false if it has fewer than those.
"""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import torch

import manifold_caution as mc

from .common import parser, table

AIMS = {"torch": 6, "differences": 4}


def _gauss(b: Any, x: Any, m: Any) -> Any:
    peaks = (b[k] * m.exp(-(((x - b[k + 1]) / b[k + 2]) ** 2)) for k in (2, 5))
    return b[0] * m.exp(-b[1] * x) + sum(peaks)


def _enso(b: Any, x: Any, m: Any) -> Any:
    cycles = ((12, b[1], b[2]), b[3:6], b[6:9])
    angle = 2 * math.pi * x
    return b[0] + sum(
        c * m.cos(angle / period) + s * m.sin(angle / period) for period, c, s in cycles
    )


MODELS: dict[str, Callable] = {
    "Bennett5": lambda b, x, m: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": lambda b, x, m: b[0] * (1 - m.exp(-b[1] * x)),
    "Chwirut": lambda b, x, m: m.exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x, m: b[0] * x ** b[1],
    "ENSO": _enso,
    "Gauss": _gauss,
    "Kirby2": lambda b, x, m: (b[0] + b[1] * x + b[2] * x**2) / (1 + b[3] * x + b[4] * x**2),
    "Lanczos": lambda b, x, m: sum(b[k] * m.exp(-b[k + 1] * x) for k in (0, 2, 4)),
    "MGH10": lambda b, x, m: b[0] * m.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x, m: b[0] + b[1] * m.exp(-x * b[3]) + b[2] * m.exp(-x * b[4]),
    "Misra1a": lambda b, x, m: b[0] * (1 - m.exp(-b[1] * x)),
    "Misra1b": lambda b, x, m: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x, m: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x, m: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x, m: b[0] - b[1] * x[0] * m.exp(-b[2] * x[1]),
    "Rat42": lambda b, x, m: b[0] / (1 + m.exp(b[1] - b[2] * x)),
    "Roszman1": lambda b, x, m: b[0] - b[1] * x - m.arctan(b[2] / (x - b[3])) / math.pi,
}
"""Each takes the parameters, the predictors, and `numpy` or `torch`. A family shares one."""


class Regression(NamedTuple):
    name: str
    starts: np.ndarray
    certified: np.ndarray
    deviations: np.ndarray
    x: np.ndarray
    y: np.ndarray

    def residuals(self, b: Any) -> Any:
        model = MODELS.get(self.name) or MODELS[self.name[:-1]]
        if isinstance(b, torch.Tensor):
            return model(b, torch.from_numpy(self.x), torch) - torch.from_numpy(self.y)
        with np.errstate(all="ignore"):
            return model(b, self.x, np) - self.y

    def digits(self, b: Any) -> float:
        error = abs(np.asarray(b) / self.certified - 1).max()
        return float(np.clip(-np.log10(error + 1e-300), 0, 11))  # NIST certifies eleven


def read(path: Path) -> Regression:
    text = path.read_text()
    values = np.loadtxt(re.findall(r"^\s*b\d+\s*=(.*)$", text, re.MULTILINE))
    y, *x = np.loadtxt(text.rsplit("Data:", 1)[1].splitlines()[1:], unpack=True)
    y = np.log(y) if path.stem == "Nelson" else y.copy()
    return Regression(
        path.stem, values[:, :2].T.copy(), values[:, 2], values[:, 3], np.squeeze(x), y
    )


SOLVERS = {
    "ours, torch": lambda fun, start: mc.least_squares(fun, torch.from_numpy(start)),
    "ours, differences": mc.least_squares,
    "SciPy's trf, differences": scipy.optimize.least_squares,
    "SciPy's lm, differences": lambda *given: scipy.optimize.least_squares(*given, method="lm"),
}


def main() -> None:
    data = parser(__doc__, data=True).parse_args().data
    rows, runs = [], {name: [] for name in SOLVERS}
    for problem in map(read, sorted((data / "nist").glob("*.dat"))):
        for number, start in enumerate(problem.starts, 1):
            rows.append([f"{problem.name}, start {number}"])
            for name, solve in SOLVERS.items():
                result = solve(problem.residuals, start)
                runs[name].append((digits := problem.digits(result.x), result.success))
                rows[-1].append(f"{digits:.1f}" + ", no success" * (not result.success))
    table(["digits", *SOLVERS], rows)
    totals = []
    for name, found in runs.items():
        digits, success = np.array(found).T
        enough = digits >= AIMS[name.split(", ")[1]]
        counts = [
            (digits >= 6).sum(),
            (digits >= 4).sum(),
            success.sum(),
            (success * ~enough).sum(),
        ]
        totals.append([name, *map(int, counts), f"{np.median(digits):.1f}"])
    header = "six digits", "four digits", "successes", "false successes", "median digits"
    table([f"of {len(rows)} runs", *header], totals)


if __name__ == "__main__":
    main()
