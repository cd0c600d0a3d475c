"""Views: the shape and the order in which a manifold sees a weight's entries."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]
Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d


class View(NamedTuple):
    """A weight of this `shape` is split into `factors`, put in this `order`, and shaped as `seen`.

    Either map can keep one axis before those, along which weights are `stacked`.
    """

    shape: Shape
    factors: Shape
    order: Shape
    seen: Shape

    @classmethod
    def reshaping(cls, shape: Shape, seen: Shape) -> "View":
        return cls(tuple(shape), (math.prod(shape),), (0,), tuple(seen))

    def apply(self, tensor: Tensor, stacked: bool = False) -> Tensor:
        return _rearranged(tensor, self.shape, self.factors, self.order, self.seen, stacked)

    def invert(self, tensor: Tensor, stacked: bool = False) -> Tensor:
        factors = tuple(self.factors[axis] for axis in self.order)
        order = tuple(map(self.order.index, range(len(factors))))
        return _rearranged(tensor, self.seen, factors, order, self.shape, stacked)

    @property
    def only_reshapes(self) -> bool:
        return len(self.order) == 1

    @property
    def is_identity(self) -> bool:
        return self.only_reshapes and self.seen == self.shape

    def point(self, ndim: int) -> torch.Size:
        """Return the shape of one point, which has the last `ndim` axes of what is seen."""
        return torch.Size(self.seen[len(self.seen) - ndim :])

    def rows_hold_points(self, ndim: int) -> bool:
        """Whether each of the weight's rows is a list of whole points."""
        length, row = self.point(ndim).numel(), math.prod(self.shape[1:])
        return not ndim or (
            self.only_reshapes and bool(self.shape) and length > 0 and row % length == 0
        )

    def keeps_runs(self, strides: Shape, length: int) -> bool:
        """Whether each run of `length` entries that is seen is in one piece in memory."""
        return _keeps_runs(self, strides, length)


@lru_cache(maxsize=1024)
def _keeps_runs(view: View, strides: Shape, length: int) -> bool:
    steps = [stride for stride, size in zip(strides, view.shape, strict=True) if size > 1]
    if view.only_reshapes and steps == sorted(steps, reverse=True):
        return True
    pieces = _indices(math.prod(view.shape)).floor_divide_(length).as_strided(view.shape, strides)
    seen = view.apply(pieces).reshape(-1, length)
    return bool((seen == seen[:, :1]).all())


def _indices(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.int32 if count < 2**31 else torch.int64, device="cpu")


def _rearranged(
    tensor: Tensor, shape: Shape, factors: Shape, order: Shape, result: Shape, stacked: bool
) -> Tensor:
    lead = tensor.shape[:1] if stacked else ()
    if len(order) > 1:
        axes = (0, *(axis + 1 for axis in order)) if stacked else order
        return tensor.reshape((*lead, *factors)).permute(axes).reshape((*lead, *result))
    return tensor if shape == result else tensor.reshape((*lead, *result))


def as_matrix(shape: Shape) -> View:
    """Return the view (first axis, everything else)."""
    return View.reshaping(shape, shape if len(shape) <= 2 else (shape[0], math.prod(shape[1:])))


def default_view(module: nn.Module, leaf: str, shape: Shape, name: str) -> View:
    """Return the view of a matrix, a vector or an ordinary convolution. Nothing else has one."""
    is_convolution = isinstance(module, Convolution) and leaf == "weight"
    if len(shape) <= 2 or is_convolution:
        return as_matrix(shape)
    first, second = (f"{shape[k]} × {math.prod(shape) // max(shape[k], 1)}" for k in (0, 1))
    raise ValueError(
        f"{name} has shape {tuple(shape)}, so say how the manifold is to see it:\n"
        f"  view=lambda w: w, for a stack of {shape[-2]} × {shape[-1]} matrices\n"
        f"  view=lambda w: w.flatten(1), for one {first} matrix\n"
        f"  view=lambda w: w.transpose(0, 1).flatten(1), for one {second} matrix, which has a row "
        "for each output of a transposed convolution"
    )


def traced_view(function: Callable[[Tensor], Tensor], shape: Shape, name: str) -> View:
    """Call the user's `view` once, on the entries' own indices, and return what it did."""
    count = math.prod(shape)
    indices, middle = _indices(count), count // 2
    try:
        seen = function(indices.view(shape) - middle)  # of both signs, so that abs() would show
    except (RuntimeError, IndexError) as error:
        raise ValueError(
            f"The view does not fit {name}, of shape {tuple(shape)}: {error}"
        ) from error
    if isinstance(seen, Tensor) and seen.dtype == indices.dtype and seen.numel() == count:
        seen = seen + middle
        view = _read_off(seen.flatten(), tuple(shape), tuple(seen.shape))
        if math.prod(view.factors) == count and torch.equal(view.apply(indices.view(shape)), seen):
            return view
    raise ValueError(
        f"The view of {name} must only split, permute and join its axes, and so return each entry "
        "once, unchanged. To constrain a part of a weight, make that part a parameter of its own."
    )


def _read_off(indices: Tensor, shape: Shape, seen: Shape) -> View:
    """Find the lengths and the strides of the arithmetic runs in `indices`, innermost first."""
    runs = []
    while len(indices) > 1:
        stride = int(indices[1])
        breaks = indices.diff() != stride
        length = int(breaks.byte().argmax()) + 1 if breaks.any() else len(indices)
        runs.append((stride, length))
        indices = indices[:: max(length, 2)]
    if len(runs) <= 1:
        return View.reshaping(shape, seen)
    by_stride = sorted(runs, reverse=True)
    order = tuple(by_stride.index(run) for run in reversed(runs))
    factors = tuple(length for _, length in by_stride)
    return View(shape, factors, order if len(set(order)) == len(order) else (), seen)
