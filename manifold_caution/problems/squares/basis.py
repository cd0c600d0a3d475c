"""The unknowns of a linearized problem: a tangent basis for each small point, or else entries."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ...manifolds import Euclidean, TangentSpace
from ...manifolds.linalg import from_real_view, nonzero, real_view, seeded_normal
from ..point import Point, on_host
from ..variables import Block, Variables

SMALL_POINT, SMALL_BASES = 32, 2**14
"""A point gets a basis if it has at most this many entries, or if all its variable's bases do."""
SHORT_ROW = 16
"""Without a basis, the entries of a row this short are taken to reach the same residuals."""


class Span(NamedTuple):
    """One variable's unknowns: `dimension` of them for each of `groups` runs of `size` entries."""

    groups: int
    size: int
    dimension: int
    has_basis: bool
    projects: bool
    """Whether the unknowns are entries that a projection must keep tangent."""
    is_bounded: bool = False
    is_coupled: bool = False
    """Whether each of those entries moves its whole run."""


def _span(block: Block, space: TangentSpace, differenced: bool) -> Span:
    size = block.length // block.points
    small = size <= SMALL_POINT or block.length * size <= SMALL_BASES
    if small and space.kinks() is None and not block.is_flat:
        return Span(block.points, size, _dimension(space, size), True, False)
    if differenced and space.kinks() is not None and not block.manifold.is_entrywise:
        # To stay in the set, a difference in one entry moves all of its point.
        return Span(block.points, size, size, False, True, True, True)
    row = block.shape[-1] if len(block.shape) > 1 and block.shape[-1] <= SHORT_ROW else 1
    size = row * (1 + block.is_complex)
    return Span(
        block.length // size, size, size, False, not block.is_flat, space.kinks() is not None
    )


def _dimension(space: TangentSpace, size: int) -> int:
    """Return the trace of the projection at a point that has `size` real entries."""
    shape, trace = real_view(space.x).shape, space.x.real.new_zeros(())
    for k in range(size):
        axis = space.x.real.new_zeros(shape.numel() // size, size)
        axis[:, k] = 1
        image = space.project(from_real_view(axis.view(shape), space.x))
        trace = trace + real_view(image).reshape(-1, size)[:, k]
    return round(float(trace.max()))


def _orthonormal_tangents(space: TangentSpace, count: int) -> list[Tensor]:
    """Project random vectors, and apply Gram–Schmidt at each point."""
    found: list[Tensor] = []
    shape = real_view(space.x).shape
    points = math.prod(space.x.shape[: space.x.ndim - space.ndim])
    while len(found) < count:
        v = real_view(space.project(seeded_normal(space.x, len(found)))).reshape(points, -1)
        for u in found * 2:  # the second pass removes the first one's rounding
            v = v - u * torch.linalg.vecdot(u, v)[:, None]
        found.append(v / nonzero(v.norm(dim=1, keepdim=True)))
    return [from_real_view(v.view(shape), space.x) for v in found]


class Unknowns:
    """How the unknowns are laid out, which is the same at every point.

    Attributes:
        spans: One for each variable.
        count: The number of unknowns.
        group_of: Each unknown's group. Sparsity is found group by group.
        entry_group: The same for each entry of x.
        slots: An entry of x for each unknown, in its group. Without a basis, the unknown itself.
    """

    def __init__(self, variables: Variables, x: Tensor, differenced: bool) -> None:
        self.spans = [
            _span(*pair, differenced)
            for pair in zip(variables.blocks, variables.spaces(x), strict=True)
        ]
        groups = [span.groups for span in self.spans]
        sizes = np.repeat([span.size for span in self.spans], groups)
        dimensions = np.repeat([span.dimension for span in self.spans], groups)
        self.groups, self.count = sum(groups), int(dimensions.sum())
        self.group_of = np.repeat(np.arange(self.groups), dimensions)
        self.entry_group = np.repeat(np.arange(self.groups), sizes)
        first_entry, first_unknown = (np.cumsum(n) - n for n in (sizes, dimensions))
        self.slots = np.arange(self.count) + (first_entry - first_unknown)[self.group_of]
        self.has_basis, self.is_bounded, self._is_coupled = (
            np.repeat([getattr(span, name) for span in self.spans], groups)[self.group_of]
            for name in ("has_basis", "is_bounded", "is_coupled")
        )
        flat = [block.is_flat or block.manifold.is_entrywise for block in variables.blocks]
        self.is_entrywise = np.repeat(flat, groups)[self.group_of]
        self.projects = any(span.projects for span in self.spans)
        # The pattern of a matrix with a column for each unknown and a row for each entry.
        heights = np.where(self.has_basis, sizes[self.group_of], 1)
        tops = np.where(self.has_basis, first_entry[self.group_of], self.slots)
        self._starts = np.append(0, np.cumsum(heights))
        self._rows = np.arange(self._starts[-1]) + np.repeat(tops - self._starts[:-1], heights)

    def pattern(self, by_entries: Any) -> Any:
        """Turn a pattern with a column for each entry of x into one for the unknowns."""
        entries = np.arange(len(self.entry_group))
        by_groups = by_entries @ scipy.sparse.csr_array(
            (entries + 1.0, (entries, self.entry_group))
        )
        choice = np.where(
            self.has_basis | self._is_coupled, len(entries) + self.group_of, self.slots
        )
        return scipy.sparse.hstack([by_entries, by_groups], format="csr")[:, choice]

    def matrix(self, data: np.ndarray) -> Any:
        """Return the sparse matrix whose columns hold `data`."""
        shape = len(self.entry_group), self.count
        return scipy.sparse.csc_array((data, self._rows, self._starts), shape=shape)


class Basis:
    """The direction in which each unknown moves one point.

    Attributes:
        point: The point.
        chart: The same, but with a flat space for each large and smooth variable. The unknowns
            are orthonormal in its coordinates.
    """

    def __init__(self, unknowns: Unknowns, point: Point) -> None:
        self.unknowns, self.point = unknowns, point
        self.chart, pairs = (
            Point(point.variables, point.x),
            zip(unknowns.spans, point.spaces, strict=True),
        )
        self.chart.spaces = [
            space if span.has_basis or span.is_bounded else Euclidean().at(space.x)
            for span, space in pairs
        ]
        self._tangents = [
            _orthonormal_tangents(space, span.dimension * span.has_basis)
            for span, space in zip(unknowns.spans, point.spaces, strict=True)
        ]

    def _matrix(self, method: str | None) -> Any:
        """Return the columns, after a method of the tangent space has mapped each."""
        data = []
        for span, space, found in zip(
            self.unknowns.spans, self.point.spaces, self._tangents, strict=True
        ):
            columns = np.ones(span.groups * span.size)
            if span.has_basis:
                columns = np.zeros((span.groups, span.dimension, span.size))
            for k, v in enumerate(found):
                v = v if method is None else getattr(space, method)(v)
                columns[:, k] = real_view(v).reshape(span.groups, -1).numpy(force=True)
            data.append(columns.ravel())
        return self.unknowns.matrix(np.concatenate(data))

    @cached_property
    def coordinates(self) -> Any:
        """The columns in the chart's coordinates."""
        return self._matrix(None)

    @cached_property
    def vectors(self) -> Any:
        """The columns as ambient vectors."""
        return self._matrix("vector")

    @cached_property
    def duals(self) -> Any:
        """The columns whose dot products with an ambient tangent vector give its unknowns."""
        return self._matrix("pushforward")

    def tensor(self, flat: np.ndarray) -> Tensor:
        return torch.from_numpy(flat).to(self.point.x)

    def step(self, z: np.ndarray) -> Tensor:
        """Return the step for these values of the unknowns, in the tangent space's coordinates."""
        return self.point.coordinates(self.tensor(self.vectors @ z))

    def magnitudes(self) -> np.ndarray:
        """Return the change in each unknown that would change its entry or its point altogether."""
        parts = []
        for span, space in zip(self.unknowns.spans, self.chart.spaces, strict=True):
            sizes = abs(on_host(real_view(space.magnitudes).reshape(span.groups, -1)))
            if span.has_basis:
                mean = np.linalg.norm(sizes, axis=1, keepdims=True) / max(span.dimension, 1) ** 0.5
                sizes = np.repeat(mean, span.dimension, 1)
            parts.append(sizes.ravel())
        return np.concatenate(parts)

    def on_face(self, z: np.ndarray, egrad: Tensor, adjoint: bool = False) -> np.ndarray:
        """Project unknowns that are entries on the tangent moves which keep the pressed bounds."""

        def project(space: TangentSpace, u: Tensor, gradient: Tensor) -> Tensor:
            if space.kinks() is not None:
                return space.face(u, gradient)
            if adjoint:
                return space.pushforward(space.covector(u))
            return space.vector(space.project(space.coordinates(u)))

        unknowns, variables, z = self.unknowns, self.point.variables, z.copy()
        start = 0
        for span, space, gradient in zip(
            unknowns.spans, self.point.spaces, variables.split(egrad), strict=True
        ):
            part = z[start : (start := start + span.groups * span.dimension)]
            if span.projects:
                u = from_real_view(self.tensor(part).view(real_view(space.x).shape), space.x)
                part[:] = on_host(real_view(project(space, u, gradient))).ravel()
        return z
