"""Numbers that exist once for each problem, and the flat vectors that they scale.

A single problem has NumPy scalars and vectors of shape (n,). A batch has arrays of shape (b,) and
vectors of shape (b, n). The solvers are written once for both. Their decisions are taken on the
host, where a scalar operation costs a twentieth of a tensor operation.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Lanes = Any
"""A NumPy scalar, or an array with one entry for each problem."""


def full(shape: tuple[int, ...], value: Any) -> Lanes:
    return np.full(shape, value)[()]


def some(flags: Lanes) -> Any:
    return flags.any() if isinstance(flags, np.ndarray) else flags


def where(flags: Lanes, a: Lanes, b: Lanes) -> Lanes:
    if isinstance(flags, np.ndarray):
        return np.where(flags, a, b)
    chosen = a if flags else b
    return np.float64(chosen) if type(chosen) is float else chosen  # which divides by zero


def larger(a: Lanes, b: Lanes) -> Lanes:
    """Return the larger, or `b` where `a` is NaN."""
    return where(a > b, a, b)


def smaller(a: Lanes, b: Lanes) -> Lanes:
    """Return the smaller, or `b` where `a` is NaN."""
    return where(a < b, a, b)


def to_host(values: Tensor) -> Lanes:
    return values.numpy(force=True).astype(np.float64)[()]


def dot(a: Tensor, b: Tensor) -> Lanes:
    if a.ndim == 1:
        value = np.float64(torch.dot(a, b).item())
    else:
        value = to_host(torch.linalg.vecdot(a, b))
    # Squares of float32 gradients leave its range long before the gradients do.
    if a.dtype == torch.float32 and some((abs(value) < 1e-30) | (abs(value) > 1e38)):
        return dot(a.cpu().double(), b.cpu().double())
    return value


def norm(a: Tensor) -> Lanes:
    return np.sqrt(dot(a, a))


def column(values: np.ndarray, like: Tensor) -> Tensor:
    dtype = torch.bool if values.dtype == bool else like.dtype
    return torch.from_numpy(values[:, None]).to(like.device, dtype)


def scaled(factor: Lanes, v: Tensor) -> Tensor:
    if isinstance(factor, np.ndarray):
        return v * column(factor, v)
    return v if factor == 1 else v * float(factor)


def plus(u: Tensor, factor: Lanes, v: Tensor) -> Tensor:
    """Return u + factor·v."""
    if isinstance(factor, np.ndarray):
        return torch.addcmul(u, v, column(factor, v))
    return u.add(v, alpha=float(factor)) if abs(factor) < 1e38 else u + v * float(factor)


def pick(flags: Lanes, a: Tensor, b: Tensor) -> Tensor:
    """Return `a` for the flagged problems and `b` for the others."""
    if isinstance(flags, np.ndarray):
        return a if flags.all() else torch.where(column(flags, a), a, b)
    return a if flags else b
