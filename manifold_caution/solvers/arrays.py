"""Arithmetic on a batch of flat vectors, which are NumPy arrays or tensors on any device.

A number for each problem is always on the host, in double precision.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ..problems.objective import PerProblem
from ..problems.point import on_host, wide

Vector = Any
"""An array or a tensor whose last axis holds a problem's coordinates."""

LONGEST_IN_BLAS = 10_000
"""On longer vectors, BLAS wakes threads that would fight with those of the user's cost."""
LONGEST_CACHED = 2**16


def namespace(v: Vector) -> Any:
    return np if type(v) is np.ndarray else torch


def host(v: Vector) -> np.ndarray:
    return on_host(v) if isinstance(v, torch.Tensor) else v


def like(values: np.ndarray, v: Vector) -> Vector:
    """Return numbers from the host in the form of `v`, without waiting for its device."""
    if type(v) is np.ndarray:
        return values
    dtype = torch.bool if values.dtype == bool else v.dtype
    return torch.from_numpy(np.array(values)).to(dtype).to(v.device, non_blocking=True)


def scaled(factors: PerProblem, v: Vector) -> Vector:
    return v * (like(factors[..., None], v) if getattr(factors, "ndim", 0) else float(factors))


def choose(chosen: PerProblem, these: Vector, others: Vector | None = None) -> Vector:
    """Take the chosen problems' vectors from `these`, and the rest from `others` or as zero."""
    if chosen.all() if chosen.ndim else chosen:
        return these
    mask = like(np.asarray(chosen)[..., None], these)
    return namespace(these).where(mask, these, 0.0 if others is None else others)


def where(chosen: PerProblem, these: PerProblem, others: PerProblem) -> PerProblem:
    """Do as `np.where`, and keep one problem's number a scalar, which is far faster."""
    if getattr(chosen, "ndim", 0):
        return np.where(chosen, these, others)
    found = these if chosen else others
    return found if hasattr(found, "ndim") else np.asarray(found)[()]


def some(chosen: PerProblem) -> bool:
    """Do as `any`, which takes twenty times as long on a scalar."""
    return chosen.any() if chosen.ndim else chosen


def dots(*pairs: tuple[Vector, Vector]) -> Any:
    """Return the dot product of each pair, with one wait for the device."""
    if type(first := pairs[0][0]) is not np.ndarray:
        return on_host(torch.stack([torch.linalg.vecdot(wide(a), wide(b)) for a, b in pairs]))
    if first.shape[-1] > LONGEST_IN_BLAS:
        return [np.einsum("...i,...i->...", a, b) for a, b in pairs]
    return [np.vecdot(a, b) for a, b in pairs]


def dot(a: Vector, b: Vector) -> PerProblem:
    return dots((a, b))[0]


def norm(v: Vector) -> PerProblem:
    if type(v) is np.ndarray:
        return np.sqrt(np.vecdot(v, v) if v.shape[-1] <= LONGEST_IN_BLAS else dot(v, v))
    return on_host(torch.linalg.vector_norm(wide(v), dim=-1))


def unit(v: Vector) -> Vector:
    """Return `v` with the length 1, or zero if it has none. It does not wait for the device."""
    if type(v) is np.ndarray:
        length = norm(v)
        return scaled(1 / (length + (length == 0)), v)
    length = torch.linalg.vector_norm(wide(v), dim=-1, keepdim=True)
    return (v / length.clamp_min(torch.finfo(length.dtype).tiny).to(v.device)).to(v.dtype)


def random(seed: int, v: Vector) -> Vector:
    """Return numbers between ½ and 1 in magnitude, the same for every call and every problem."""
    count, is_array = v.shape[-1], type(v) is np.ndarray
    draw = _draw if count > LONGEST_CACHED else _cached_draw
    numbers = draw(seed, count, torch.device("cpu") if is_array else v.device)
    if not is_array:
        return numbers.to(v).expand_as(v)
    return numbers.numpy() if v.ndim == 1 else np.tile(numbers.numpy(), (len(v), 1))


def _draw(seed: int, count: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(0x2545F491 + seed)
    numbers = wide(torch.rand(count, device=device, dtype=torch.float32, generator=generator) - 0.5)
    return numbers + torch.full_like(numbers, 0.5).copysign(numbers)


_cached_draw = lru_cache(32)(_draw)
