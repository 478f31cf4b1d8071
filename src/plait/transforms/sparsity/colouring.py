"""Colouring of a Jacobian's rows or columns, so that each colour needs only one JVP or VJP.

Both colourings are greedy, in the natural order, which is optimal for a banded matrix (Gebremedhin,
Manne and Pothen, "What color is your Jacobian?", 2005).
"""

import itertools

import numpy as np

from plait.transforms.sparsity.column_sets import EMPTY, FULL, ColumnSets, Indices, distinct


def diagonal_colours(sets: ColumnSets, rows: Indices) -> Indices:
    """Return a colour for each row, such that `i` and `j` differ if entry `(i, j)` may be nonzero.

    `rows` holds the id of each row's set of columns. Each dense row gets a colour of its own.
    """
    is_full = rows == FULL
    owners, columns = sets.members(np.where(is_full, EMPTY, rows))
    linked = (owners != columns) & ~is_full[columns]
    owners, columns = owners[linked], columns[linked]
    later, earlier = distinct(np.maximum(owners, columns), np.minimum(owners, columns), len(rows))
    found: list[int] = []
    for neighbours in _grouped(later, earlier, len(rows)):
        taken = 0
        for neighbour in neighbours:
            taken |= 1 << found[neighbour]
        found.append(_first_free(taken))
    colours = np.array(found, np.int64)
    colours[is_full] = colours[~is_full].max(initial=-1) + 1 + np.arange(is_full.sum())
    return colours


def row_colours(rows: Indices, columns: Indices, shape: tuple[int, int]) -> Indices:
    """Return a colour for each row, such that rows with an entry in the same column differ.

    The matrix has `shape`, and its entries are at `(rows, columns)`. To colour the columns, pass
    the transpose.
    """
    taken_at = [0] * shape[1]  # for each column, a bit mask of the colours that it has
    colours = []
    for entries in _grouped(*distinct(rows, columns, shape[1]), shape[0]):
        taken = 0
        for column in entries:
            taken |= taken_at[column]
        colours.append(_first_free(taken))
        for column in entries:
            taken_at[column] |= 1 << colours[-1]
    return np.array(colours, np.int64)


def _grouped(owners: Indices, items: Indices, count: int) -> list[list[int]]:
    """Return the list of `items` for each owner in `range(count)`. `owners` must be sorted."""
    ends, flat = np.searchsorted(owners, np.arange(count + 1)).tolist(), items.tolist()
    return [flat[start:stop] for start, stop in itertools.pairwise(ends)]


def _first_free(taken: int) -> int:
    """Return the position of the lowest zero bit of `taken`."""
    return (~taken & (taken + 1)).bit_length() - 1
