"""A base problem, written once for NumPy and torch, and the random settings that build it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .. import known_answers

Array = np.ndarray
SEED = 1


@dataclass(frozen=True)
class Base:
    """What a family builds. Its points are in double precision, and its bounds are eighths."""

    form: str
    fun: Callable[[Any], Any]
    start: Array
    answer: Array
    unit: Any = 1.0  # each variable's natural unit
    fold: Callable[[Array], Array] = np.asarray  # a point's symmetric image nearest the answer
    jac: Callable[[Any], Any] | None = None
    bounds: tuple[Array, Array] | None = None
    box: bool = False  # whether `minimize` gets the bounds as a manifold
    constraints: tuple[Any, ...] = ()  # SciPy's objects
    residuals: bool = False  # whether `fun` gives residuals
    summed: bool = False  # whether those go to `minimize`, as half the sum of their squares
    lapack: Array | None = None  # LAPACK's solution in the problem's precision
    rough: bool = False  # whether Newton's method has yet to refine the answer
    other_minima: bool = False
    smooth: bool = True
    near: bool = True  # whether the cost leads from the start to the answer

    @property
    def least_squares(self) -> bool:
        return self.residuals and not self.summed

    def cost(self, z: Any) -> Any:
        return (self.fun(z) ** 2).sum() / 2 if self.residuals else self.fun(z)


class Draw(known_answers.Draw):
    """One base problem's settings and data, which are the same for every `gradient`.

    With the gradient "reference", the cost takes the rounded data as float64 tensors.
    """

    def __init__(self, family: int, number: int, gradient: str) -> None:
        self.rng = rng = np.random.default_rng([SEED, family, number])
        self.number, self.gradient = number, gradient
        self.single = rng.random() < 1 / 4
        self.rotated = self.pick(True, True, False)
        self.clustered = self.pick(True, False)
        self.origin = self.pick("random", "random", "saddle")
        self.size = int(rng.integers(2, 12, endpoint=True))
        self.condition = float(10 ** rng.uniform(0, 2 if self.single else 7))

    @property
    def precision(self) -> str:
        return "float32" if self.single else "float64"

    def turn(self, *choices: Any) -> Any:
        """Take the choices in turn, so that a family's few problems have them all."""
        return choices[self.number % len(choices)]

    def put(self, a: Array) -> Any:
        return torch.from_numpy(self.round(a)) if self.gradient == "reference" else super().put(a)

    def eighths(self, low: float, high: float, n: int) -> Array:
        return np.round(8 * self.rng.uniform(low, high, n)) / 8

    def signs(self, n: int) -> Array:
        return self.rng.choice([-1.0, 1.0], n)


def library(z: Any) -> Any:
    return torch if isinstance(z, torch.Tensor) else np


def up_to_sign(answer: Array) -> Callable[[Array], Array]:
    return lambda z: z if z @ answer >= 0 else -z


def warp(d: Any) -> Any:
    """Bend each axis, with a slope of 1 at 0. It always rises, so it makes no new minimum."""
    return d + d**2 / 4 + d**3 / 8
