"""Find where a Jacobian has entries, and fill them from a few products."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import numpy as np
import scipy.sparse

Array = np.ndarray
Pattern = Any
"""A sparse array in compressed rows, whose entries' places alone matter."""

BRANCHES = 4
"""Splitting in four takes as few products as splitting in two, and half as many colourings."""
WIDEST_ROW = 64
"""A residual that depends on more groups than this is left out. It would need a colour for each."""


def colour(pattern: Pattern) -> Array:
    """Colour columns so that none of one colour share a row (Curtis, Powell and Reid, 1974)."""
    columns, colours = pattern.tocsc(), np.full(pattern.shape[1], -1)
    arrays = pattern.indptr, pattern.indices, columns.indptr, columns.indices
    kernels = import_module(".graphs", __package__)  # Numba is slow to load
    kernels.colour_greedily(*(a.astype(np.int64, copy=False) for a in arrays), colours)
    return colours


def _by_colour(pattern: Pattern, colours: Array) -> Iterator[tuple[int, Array, Array]]:
    """Yield each colour that has entries, with their places and their rows."""
    rows = np.repeat(np.arange(pattern.shape[0]), np.diff(pattern.indptr))
    of_entries = colours.astype(np.min_scalar_type(colours.max()))[pattern.indices]
    ends = np.cumsum(np.bincount(of_entries))
    for k, places in enumerate(np.split(np.argsort(of_entries, kind="stable"), ends[:-1])):
        if len(places):
            yield k, places, rows[places]


def find_pattern(
    reached: Callable[[Array], Array], residuals: int, groups: int
) -> tuple[Pattern, Array]:
    """Return which groups each residual depends on, and whether it was too wide to follow.

    `reached(chosen)` says which residuals depend on any of the chosen groups. Runs of groups are
    split again and again, and all the runs that share no residual are tested at once.
    """
    pattern = scipy.sparse.csr_array(np.ones((residuals, 1), bool))
    wide, length, index = np.zeros(residuals, bool), 1, np.arange(groups)
    while length < groups:
        length *= BRANCHES
    while length > 1 and pattern.nnz:
        runs, length = index // length, length // BRANCHES
        branch, found = index // length % BRANCHES, np.zeros((pattern.nnz, BRANCHES), bool)
        for shade, places, rows in _by_colour(pattern, colours := colour(pattern)):
            coloured = (colours == shade)[runs]
            for k in range(BRANCHES):
                if (chosen := coloured & (branch == k)).any():
                    found[places, k] = reached(chosen)[rows]
        columns = pattern.indices[:, None] * BRANCHES + np.arange(BRANCHES)
        parts = found.ravel(), columns.ravel(), pattern.indptr * BRANCHES
        pattern = scipy.sparse.csr_array(parts, shape=(residuals, pattern.shape[1] * BRANCHES))
        pattern.eliminate_zeros()
        wide |= np.diff(pattern.indptr) > WIDEST_ROW
        pattern = without_rows(pattern, wide)
    pattern.resize(residuals, groups)
    return pattern, wide


def without_rows(matrix: Any, rows: Array) -> Any:
    """Return a sparse matrix with the entries of some rows removed."""
    if not rows.any():
        return matrix
    widths = np.diff(matrix.indptr)
    kept, starts = np.repeat(~rows, widths), np.append(0, np.cumsum(widths * ~rows))
    return scipy.sparse.csr_array((matrix.data[kept], matrix.indices[kept], starts), matrix.shape)


class Compression:
    """Recovers a matrix from its products with one vector for each colour.

    Without a pattern the matrix is dense, and each column has a colour of its own.
    """

    def __init__(self, columns: int, pattern: Pattern | None = None) -> None:
        self._columns, self.pattern = columns, pattern
        if pattern is not None:
            pattern.sort_indices()
            self._colour_of = colour(pattern)
            self._colours = list(_by_colour(pattern, self._colour_of))

    def selections(self) -> Iterator[Array]:
        """Yield, for each colour, whether each column has it."""
        if self.pattern is None:
            return (np.arange(self._columns) == k for k in range(self._columns))
        return (self._colour_of == shade for shade, *_ in self._colours)

    def recover(self, products: Iterator[Array]) -> Any:
        """Return the matrix that has these products with the `selections`."""
        if (pattern := self.pattern) is None:
            return np.array(list(products), np.float64).T
        data = np.empty(pattern.nnz)
        for (_, places, rows), product in zip(self._colours, products, strict=True):
            data[places] = product[rows]
        return scipy.sparse.csr_array((data, pattern.indices, pattern.indptr), pattern.shape)
