"""Loops that stand in for `solvers/vectors.py` in compiled code. `w` has a vector in each row."""

from typing import Any

from numpy.typing import NDArray

from .._private import NO_REFERENCE_COUNTS
from .jit import LEAN, VECTORISED

Array = NDArray[Any]
OPTIONS = VECTORISED | LEAN | NO_REFERENCE_COUNTS | {"forceinline": True}


def dot(w: Array, a: int, b: int) -> float:
    u, v, total = w[a], w[b], 0.0
    for i in range(u.size):
        total += u[i] * v[i]
    return total


def assign(w: Array, out: int, factor: float, a: int) -> None:
    u, v = w[out], w[a]
    if out == a:  # apart, so that each loop vectorises
        for i in range(u.size):
            u[i] *= factor
    else:
        for i in range(u.size):
            u[i] = factor * v[i]


def add(w: Array, out: int, factor: float, a: int) -> None:
    u, v = w[out], w[a]
    for i in range(u.size):
        u[i] += factor * v[i]


def add_and_dot(w: Array, out: int, factor: float, a: int, b: int) -> float:
    u, v, z, total = w[out], w[a], w[b], 0.0
    for i in range(u.size):
        u[i] = entry = u[i] + factor * v[i]
        total += entry * z[i]
    return total


def clear(w: Array, out: int) -> None:
    for i in range(w.shape[1]):
        w[out, i] = 0.0


def randomize(w: Array, out: int, seed: int) -> None:
    """SplitMix64, with the constants of `solvers/vectors.py`, so that both draw the same."""
    for i in range(w.shape[1]):
        z = (i + (seed << 40) + 1) * -7046029254386353131
        z = (z ^ (z >> 30)) * -4658895280553007687
        w[out, i] = (z ^ (z >> 27)) * -7723592293110705685 * 2.0**-63
