"""A problem, the register of families, and what the families share."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

import manifold_caution as mc

Array = np.ndarray
Rng = np.random.Generator
EPS, EPS32 = 2.0**-52, 2.0**-23
SEEDS = range(10)


@dataclass
class Problem:
    """One call of a solver, and how to judge the point that it returns."""

    fun: Callable[[Any], Any]
    x0: Any
    answer: Any  # a minimiser in float64 arrays, or None if there is none
    unit: Any = 1.0  # each variable's natural unit
    distance: Callable[[Any], float] | None = None  # replaces `unit`, as under a symmetry
    manifold: Any = field(default_factory=mc.Euclidean)
    kwargs: dict[str, Any] = field(default_factory=dict)  # jac, bounds and constraints
    solver: str = "minimize"
    single: bool = False  # whether the arithmetic is float32
    floor: float = 0.0  # the error that the data and the arithmetic force

    @property
    def threshold(self) -> float:
        """The largest error of a right result."""
        return max(1e-3 if self.single else 1e-6, 100 * self.floor)

    def error(self, x: Any) -> float:
        """Return the error of x, which is infinite if there is no minimum."""
        if self.answer is None:
            return np.inf
        if self.distance is not None:
            return float(self.distance(arrays(x)))
        return largest((arrays(x) - self.answer) / self.unit)


Builder = Callable[[Rng, int], Problem]


@dataclass(frozen=True)
class Family:
    """A maker of problems, and whether they are smooth with a minimum in reach."""

    build: Builder
    smooth: bool


FAMILIES: dict[str, Family] = {}


def family(*, smooth: bool = True) -> Callable[[Builder], Builder]:
    """Register a family under its function's name."""

    def register(build: Builder) -> Builder:
        FAMILIES[build.__name__] = Family(build, smooth)
        return build

    return register


def problem(name: str, seed: int) -> Problem:
    """Build one instance of a family."""
    return FAMILIES[name].build(np.random.default_rng([zlib.crc32(name.encode()), seed]), seed)


def arrays(x: Any) -> Any:
    """Convert a point, or a tuple or dict of them, to float64 arrays."""
    if isinstance(x, dict):
        return {key: arrays(part) for key, part in x.items()}
    if isinstance(x, tuple):
        return tuple(arrays(part) for part in x)
    return np.asarray(x.detach().numpy() if isinstance(x, torch.Tensor) else x, dtype=float)


def largest(*parts: Array) -> float:
    """Return the largest magnitude of any entry, or NaN if there is one."""
    return float(np.max([np.abs(part).max() for part in parts]))


def orthogonal(rng: Rng, n: int) -> Array:
    """Draw an orthogonal matrix."""
    return np.linalg.qr(rng.normal(size=(n, n)))[0]
