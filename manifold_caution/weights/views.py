"""Views: the shape and the order in which a manifold sees a weight's entries."""

import itertools
import math
from collections.abc import Callable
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

    def stride_of_points(self, strides: Shape, length: int) -> int | None:
        """Return the distance in memory between a point's entries, or None if they are scattered.

        A point is a run of `length` entries that are seen, and the weight has these `strides`.
        """
        # Count entries in a mixed radix. A *span* (low, high) is the digit with those place values.
        spans = []
        for axis in reversed(self.order):
            low, size = math.prod(self.factors[axis + 1 :]), min(self.factors[axis], length)
            if length % size or self.factors[axis] % size:
                return None
            spans.append((low, low * size))
            length //= size
        in_memory = []
        for (low, high), (start, end, stride) in itertools.product(
            spans, _axes(self.shape, strides)
        ):
            a, b = max(low, start), min(high, end)
            if a < b and (a % low or a % start or b % a or high % b or end % b):
                return None
            in_memory += [(stride * a // start, stride * b // start)] * (a < b)
        in_memory.sort()
        if any(inner[1] != outer[0] for inner, outer in itertools.pairwise(in_memory)):
            return None
        return in_memory[0][0] if in_memory else 1


def _axes(shape: Shape, strides: Shape) -> list[tuple[int, int, int]]:
    """Return each axis's span and stride, after joining those that follow each other in memory."""
    axes = [(1, 1, 1)]
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        start, end, step = axes[-1]
        if size == 1 or stride == step * end // start:
            axes[-1] = start, end * size, step
        else:
            axes.append((end, end * size, stride))
    return axes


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
