"""The vector arithmetic that decisions do, over torch. `kernels/vectors.py` has it compiled."""

import numpy as np
import torch

from .state import Vectors

# The multipliers of SplitMix64 (Steele, Lea and Flood), as signed integers.
_MIXERS = (-7046029254386353131, -4658895280553007687, -7723592293110705685)


def dot(w: Vectors, a: int, b: int) -> float:
    value = torch.dot(w[a], w[b]).item()
    # Squares of float32 gradients leave its range long before the gradients do.
    if w.dtype == torch.float32 and not 1e-30 < abs(value) < 1e38:
        value = torch.dot(w[a].cpu().double(), w[b].cpu().double()).item()
    return np.float64(value)  # which divides by zero as compiled code does


def assign(w: Vectors, out: int, factor: float, a: int) -> None:
    """Set w[out] to factor·w[a]."""
    torch.mul(w[a], float(factor), out=w[out])


def add(w: Vectors, out: int, factor: float, a: int) -> None:
    """Add factor·w[a] to w[out]."""
    if abs(factor) < 1e38:
        w[out].add_(w[a], alpha=float(factor))
    else:  # torch refuses an alpha beyond float32's range
        w[out].add_(w[a] * float(factor))


def add_and_dot(w: Vectors, out: int, factor: float, a: int, b: int) -> float:
    """Add factor·w[a] to w[out], and return the result's dot product with w[b]."""
    add(w, out, factor, a)
    return dot(w, out, b)


def clear(w: Vectors, out: int) -> None:
    w[out].zero_()


def randomize(w: Vectors, out: int, seed: int) -> None:
    """Fill w[out] with numbers that are uniform in (−1, 1), and the same on every call."""
    z = (torch.arange(w.shape[1], device=w.device) + (int(seed) << 40) + 1) * _MIXERS[0]
    z = (z ^ (z >> 30)) * _MIXERS[1]
    z = (z ^ (z >> 27)) * _MIXERS[2]
    w[out].copy_(z).mul_(2.0**-63)
