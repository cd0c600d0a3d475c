"""SciPy's `bounds`: a `Box` in place of flat space, and inequalities on any other manifold."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..caution import CautiousManifold, as_cautious
from ..manifolds import Box, Euclidean
from .variables import Variables, _spread


class VariableBounds(NamedTuple):
    """The constraint low ≤ x ≤ high on the variable at this position among all the variables."""

    position: int
    low: np.ndarray
    high: np.ndarray


def apply_bounds(bounds: Any, x0: Any, manifold: Any) -> tuple[Any, list[VariableBounds]]:
    """Return the manifold with a `Box` for each bounded flat variable, and the other bounds."""
    extra: list[VariableBounds] = []
    positions = itertools.count()

    def visit(bounds: Any, x0: Any, manifold: Any, path: str) -> Any:
        name = f"bounds{path}"
        if isinstance(manifold, Mapping):
            bounds = {} if bounds is None else bounds
            if not isinstance(x0, Mapping) or set(x0) != set(manifold):
                return manifold  # `Variables` reports this
            if not isinstance(bounds, Mapping) or not set(bounds) <= set(manifold):
                raise ValueError(f"{name} must be a dict with keys among {list(manifold)}.")
            return {
                key: visit(bounds.get(key), x0[key], inner, f"{path}[{key!r}]")
                for key, inner in manifold.items()
            }
        if isinstance(manifold, tuple | list):
            bounds = [None] * len(manifold) if bounds is None else bounds
            if not isinstance(x0, tuple | list) or len(x0) != len(manifold):
                return manifold
            if not isinstance(bounds, tuple | list) or len(bounds) != len(manifold):
                raise ValueError(
                    f"{name} must be a tuple of {len(manifold)}, with the bounds of each variable "
                    "or None."
                )
            return tuple(
                visit(bounds[i], x0[i], inner, f"{path}[{i}]") for i, inner in enumerate(manifold)
            )
        position = next(positions)
        if bounds is None:
            return manifold
        cautious = as_cautious(manifold)
        point = None if cautious.takes_tuples else cautious.pack(x0, f"x0{path}")
        if point is None or point.is_complex():
            raise TypeError(
                f"{name} needs a variable that is one real array. Write a constraint instead."
            )
        low, high = _limits(bounds, tuple(point.shape), name)
        geometry = cautious.geometry
        if cautious.is_plugged or type(geometry) not in (Euclidean, Box):
            extra.append(VariableBounds(position, low, high))
            return manifold
        if isinstance(geometry, Box):
            low, high = (
                np.maximum(low, geometry.low.numpy()),
                np.minimum(high, geometry.high.numpy()),
            )
        box = Box(low, high)
        return CautiousManifold(box, manifold.mask) if manifold is cautious else box

    return visit(bounds, x0, _spread(manifold, x0), ""), extra


def _limits(bounds: Any, shape: tuple[int, ...], name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds as arrays that broadcast to `shape`."""
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):
        sides = bounds.lb, bounds.ub
    else:
        bounds = list(bounds) if isinstance(bounds, Iterator) else bounds  # such as zip(low, high)
        pairs = np.array(bounds.tolist() if isinstance(bounds, Tensor) else bounds, dtype=object)
        if pairs.shape[-1:] != (2,) or any(np.ndim(entry) for entry in pairs.flat):
            raise ValueError(
                f"{name} must be SciPy's Bounds or a sequence of (low, high) pairs, with None for "
                "no bound."
            )
        sides = pairs[..., 0], pairs[..., 1]
    low, high = (
        _shaped(side, default, shape, name)
        for side, default in zip(sides, (-np.inf, np.inf), strict=True)
    )
    check_limits(low, high, name)
    return low, high


def _shaped(side: Any, default: float, shape: tuple[int, ...], name: str) -> np.ndarray:
    entries = np.array(side, dtype=object)
    limit = np.array([default if entry is None else entry for entry in entries.flat], dtype=float)
    limit = limit.reshape(entries.shape)
    trailing = shape[max(len(shape) - limit.ndim, 0) :]
    given: tuple[int, ...] = limit.shape
    if len(given) <= len(shape) and all(a in (1, b) for a, b in zip(given, trailing, strict=True)):
        return limit
    for flattened in (shape, shape[1:]):  # the second is one problem of a batch
        if limit.shape == (np.prod(flattened),):
            return limit.reshape(flattened)
    raise ValueError(
        f"{name} has shape {limit.shape}, but its variable has shape {shape}. Give one bound for "
        "each entry, or bounds that broadcast."
    )


def check_limits(low: np.ndarray, high: np.ndarray, name: str) -> None:
    if not np.all((low <= high) & (low < np.inf) & (high > -np.inf)):
        raise ValueError(f"{name} allows no value. Each entry needs low ≤ high, without NaN.")


def box_limits(variables: Variables) -> tuple[Tensor, Tensor]:
    """Return the bounds of all the `Box` variables as flat vectors, infinite elsewhere."""
    low, high = (torch.full_like(variables.given, limit) for limit in (-torch.inf, torch.inf))
    for block in (block for block in variables.blocks if block.is_box):
        box = block.manifold.geometry
        assert isinstance(box, Box)
        for flat, limit in zip((low, high), box.bounds(low), strict=True):
            flat[..., block.span] = limit.expand(block.shape).reshape(*variables.batch_shape, -1)
    return low, high
