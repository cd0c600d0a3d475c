"""Loops over the patterns of sparse matrices, given in compressed form."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.jit import cached

Array = NDArray[Any]


@cached
def colour_greedily(
    row_starts: Array, columns: Array, column_starts: Array, rows: Array, colours: Array
) -> None:
    """Give each column the lowest colour that no column which shares a row with it has."""
    taken_for = colours.copy()  # both start at −1
    for column in range(len(colours)):
        for i in range(column_starts[column], column_starts[column + 1]):
            for j in range(row_starts[rows[i]], row_starts[rows[i] + 1]):
                if colours[columns[j]] >= 0:
                    taken_for[colours[columns[j]]] = column
        colour = 0
        while taken_for[colour] == column:
            colour += 1
        colours[column] = colour


@cached
def fill_is_within(starts: Array, indices: Array, most_entries: float, most_work: float) -> bool:
    """Whether a symmetric matrix's Cholesky factor is within these limits, in its present order.

    Each row of the factor is a subtree of the elimination tree (Liu, 1990), which is walked here.
    """
    n = len(starts) - 1
    parent, seen_by, count = np.empty((3, n), np.int64)
    entries = work = 0
    for row in range(n):
        parent[row], seen_by[row], count[row] = -1, row, 0
        for i in range(starts[row], starts[row + 1]):
            column = np.int64(indices[i])
            while column < row and seen_by[column] != row:
                if parent[column] < 0:
                    parent[column] = row
                seen_by[column] = row
                count[column] += 1
                entries, work = entries + 1, work + count[column]
                column = parent[column]
        if entries > most_entries or work > most_work:
            return False
    return True


@cached
def upper_gram(
    row_starts: Array,
    columns: Array,
    by_rows: Array,
    column_starts: Array,
    rows: Array,
    by_columns: Array,
) -> tuple[Array, Array, Array]:
    """Return the compressed columns of the upper triangle of AᵀA, given A in both forms.

    Unlike SciPy's product, this keeps the diagonal and any entry that happens to be zero, so the
    pattern does not change with the values. A's rows must be sorted.
    """
    n = len(column_starts) - 1
    starts, place = np.zeros(n + 1, np.int64), np.zeros(n, np.int64) - 1
    data, indices, end = np.empty(len(rows) + n), np.empty(len(rows) + n, np.int64), 0
    for column in range(n):
        if end + column >= len(data):
            data, indices = np.concatenate((data, data)), np.concatenate((indices, indices))
        place[column], indices[end], data[end], end = end, column, 0.0, end + 1
        for i in range(column_starts[column], column_starts[column + 1]):
            for j in range(row_starts[rows[i]], row_starts[rows[i] + 1]):
                other = columns[j]
                if other > column:
                    break
                if place[other] < starts[column]:
                    place[other], indices[end], data[end], end = end, other, 0.0, end + 1
                data[place[other]] += by_rows[j] * by_columns[i]
        starts[column + 1] = end
    return data[:end], indices[:end], starts
