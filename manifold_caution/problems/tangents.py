"""Orthonormal bases of tangent spaces, on the variables' own device."""

import math

import numpy as np
import torch
from torch import Tensor

from ..manifolds import TangentSpace
from ..manifolds.linalg import from_real_view, nonzero, real_view, seeded_normal
from .point import Point
from .variables import Block


def _projected(space: TangentSpace, by_points: Tensor) -> Tensor:
    """Project a vector that has a row of real entries for each point."""
    v = from_real_view(by_points.reshape(real_view(space.x).shape), space.x)
    return real_view(space.project(v)).reshape(by_points.shape)


def _zeros(space: TangentSpace) -> Tensor:
    points = math.prod(space.x.shape[: space.x.ndim - space.ndim])
    return torch.zeros_like(real_view(space.x)).reshape(points, -1)


def dimension(space: TangentSpace) -> int:
    """Return that of one point, as the trace of the projection."""
    zeros = _zeros(space)
    axes = torch.eye(zeros.shape[1], dtype=zeros.dtype, device=zeros.device)
    diagonal = [_projected(space, zeros + axis)[:, k] for k, axis in enumerate(axes)]
    return round(float(torch.stack(diagonal).sum(0).max()))


def flat_places(block: Block) -> np.ndarray:
    """Return where one point has its flat entries."""
    return np.flatnonzero(block.flat_entries[: block.length // block.points])


def orthonormal_tangents(space: TangentSpace, count: int, flat: np.ndarray) -> Tensor:
    """Return (points, count, entries): the `flat` axes, then random vectors after Gram–Schmidt."""
    zeros = _zeros(space)
    found = zeros.new_zeros(len(zeros), count, zeros.shape[1])
    for k, place in enumerate(flat.tolist()):
        found[:, k, place] = 1
    for k in range(len(flat), count):
        v = seeded_normal(zeros, k)
        for _ in range(2):  # the second pass removes the first one's rounding
            v = _projected(space, v)
            if k:
                v = v - ((found[:, :k] * v[:, None]).sum(-1, keepdim=True) * found[:, :k]).sum(1)
            v = v / nonzero(v.norm(dim=1, keepdim=True))
        found[:, k] = v
    return found


class Tangents:
    """Dense rows that span the tangent space of a small problem, or of each in a batch.

    On a set with a boundary they are the axes, which its face must then project.

    Attributes:
        owners: The variable that each row moves.
        pools: A number for each row. It is shared by those of a curved point, which are arbitrary.
    """

    def __init__(self, point: Point) -> None:
        pools: list[int] = []
        self._dimensions, owners = [], []
        pairs = zip(point.variables.blocks, point.spaces, strict=True)
        for index, (block, space) in enumerate(pairs):
            has_axes = block.is_entrywise or space.kinks() is not None
            count = block.length // block.points if has_axes else dimension(space)
            self._dimensions.append(None if has_axes else count)
            own = np.minimum(np.arange(count), len(flat_places(block)))
            pools += (len(pools) + own + count * np.arange(block.points)[:, None]).ravel().tolist()
            owners += [index] * (count * block.points)
        self.owners, self.pools = np.array(owners, int), np.array(pools, int)

    def __len__(self) -> int:
        return len(self.owners)

    def rows(self, point: Point) -> Tensor:
        """Return (rows, *batch_shape, coordinates)."""
        x, variables = point.x, point.variables
        rows, top = x.new_zeros(len(self), *x.shape), 0
        for block, space, count in zip(
            variables.blocks, point.spaces, self._dimensions, strict=True
        ):
            height = block.length if count is None else count * block.points
            part, top = rows[top : top + height, ..., block.span], top + height
            if count is None:
                part.diagonal(dim1=0, dim2=-1).fill_(1)
            elif count:
                found = orthonormal_tangents(space, count, flat_places(block))
                found = found.unflatten(0, (*variables.batch_shape, block.points))
                by_points = part.unflatten(-1, (block.points, -1)).unflatten(0, (block.points, -1))
                by_points.diagonal(dim1=0, dim2=-2).copy_(found.movedim(-2, 0).mT)
        return rows

    def rows_on_face(self, point: Point, egrad: Tensor, holds_boxes: bool) -> Tensor:
        """Return the `rows`, less their moves across the bounds that the gradient presses."""
        rows = self.rows(point)
        for k, owner in enumerate(self.owners.tolist()):
            block = point.variables.blocks[owner]
            if point.is_bounded and not block.is_flat and (holds_boxes or not block.is_box):
                rows[k] = point.face(rows[k], egrad)
        return rows


def pooled(squares: Tensor, pools: Tensor) -> Tensor:
    """Give each number along the last axis the mean of its pool."""
    index, means = pools.expand_as(squares), torch.zeros_like(squares)
    return means.scatter_reduce_(-1, index, squares, "mean", include_self=False).gather(-1, index)
