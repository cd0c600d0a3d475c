"""The unknowns of a linearized problem: a tangent basis for each small point, or else entries."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ...manifolds import Euclidean, TangentSpace
from ...manifolds.linalg import from_real_view, real_view
from ..point import Point, on_host
from ..tangents import dimension, flat_places, orthonormal_tangents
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
    flat: Any = np.zeros(0, int)
    """With a basis, the places in a run of the entries that are flat. Their axes come first."""


def _span(block: Block, space: TangentSpace, differenced: bool) -> Span:
    size = block.length // block.points
    small = size <= SMALL_POINT or block.length * size <= SMALL_BASES
    if small and space.kinks() is None and not block.is_flat:
        return Span(block.points, size, dimension(space), True, False, flat=flat_places(block))
    if differenced and space.kinks() is not None and not block.manifold.is_entrywise:
        # To stay in the set, a difference in one entry moves all of its point.
        return Span(block.points, size, size, False, True, True, True)
    row = block.shape[-1] if len(block.shape) > 1 and block.shape[-1] <= SHORT_ROW else 1
    size = row * (1 + block.is_complex)
    return Span(
        block.length // size, size, size, False, not block.is_flat, space.kinks() is not None
    )


class Unknowns:
    """How the unknowns are laid out, which is the same at every point.

    Attributes:
        spans: One for each variable.
        count: The number of unknowns.
        group_of: Each unknown's group. Sparsity is found group by group.
        entry_group: The same for each entry of x.
        owners: Each unknown's variable.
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
        places = [np.r_[s.flat, np.setdiff1d(np.arange(s.size), s.flat)] for s in self.spans]
        pairs = list(zip(self.spans, places, strict=True))
        within = np.concatenate([np.tile(own[: s.dimension], s.groups) for s, own in pairs])
        self.slots = first_entry[self.group_of] + within
        self.owners = np.repeat(np.arange(len(groups)), groups)[self.group_of]
        # The random vectors of a point's basis share a pool, and any other unknown has its own.
        apart = np.array([len(s.flat) if s.has_basis else s.size for s in self.spans])
        first, index = first_unknown[self.group_of], np.arange(self.count)
        self.pools = np.minimum(index, first + apart[self.owners])
        self.has_basis, self.is_bounded, self._is_coupled = (
            np.repeat([getattr(span, name) for span in self.spans], groups)[self.group_of]
            for name in ("has_basis", "is_bounded", "is_coupled")
        )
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

    def by_entries(self, pattern: Any) -> Any:
        """The inverse of `pattern`."""
        return pattern.astype(float) @ self.matrix(np.ones(len(self._rows))).T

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
            orthonormal_tangents(space, span.dimension, span.flat) if span.has_basis else None
            for span, space in zip(unknowns.spans, point.spaces, strict=True)
        ]

    def _matrix(self, method: str | None) -> Any:
        """Return the columns, after a method of the tangent space has mapped each."""
        data = []
        for span, space, found in zip(
            self.unknowns.spans, self.point.spaces, self._tangents, strict=True
        ):
            if found is not None and method and not space.manifold.has_ambient_coordinates:
                shape, apply = real_view(space.x).shape, getattr(space, method)
                vectors = (from_real_view(v.reshape(shape), space.x) for v in found.unbind(1))
                found = torch.stack(
                    [real_view(apply(v)).reshape(span.groups, -1) for v in vectors], 1
                )
            data.append(
                np.ones(span.groups * span.size) if found is None else on_host(found).ravel()
            )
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
                curved, count = np.delete(sizes, span.flat, 1), span.dimension - len(span.flat)
                mean = np.linalg.norm(curved, axis=1, keepdims=True) / max(count, 1) ** 0.5
                sizes = np.hstack([sizes[:, span.flat], np.repeat(mean, count, 1)])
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
