"""Grouping rows or columns so that one sum over each group gives their entries apart.

Both colourings are greedy, in the natural order, which is the best there is for a band
(Gebremedhin, Manne and Pothen, "What color is your Jacobian?", 2005).
"""

import itertools

import numpy as np

from plait.transforms.sparsity.column_sets import EVERYTHING, NOTHING, Indices, Sets, distinct


def diagonal_colours(sets: Sets, rows: Indices) -> Indices:
    """Colours that differ for `i` and `j` if entry `(i, j)` may be nonzero."""
    is_full = rows == EVERYTHING
    owners, columns = sets.members(np.where(is_full, NOTHING, rows))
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


def line_colours(lines: Indices, places: Indices, shape: tuple[int, int]) -> Indices:
    """Colours that differ for two lines with an entry at the same place.

    The entries are at `(lines, places)` in a matrix of `shape`.
    """
    taken_at = [0] * shape[1]  # a bit for each colour
    colours = []
    for entries in _grouped(*distinct(lines, places, shape[1]), shape[0]):
        taken = 0
        for place in entries:
            taken |= taken_at[place]
        colours.append(_first_free(taken))
        for place in entries:
            taken_at[place] |= 1 << colours[-1]
    return np.array(colours, np.int64)


def _grouped(owners: Indices, items: Indices, count: int) -> list[list[int]]:
    """The items of each of `count` owners, which are sorted."""
    ends, flat = np.searchsorted(owners, np.arange(count + 1)).tolist(), items.tolist()
    return [flat[start:stop] for start, stop in itertools.pairwise(ends)]


def _first_free(taken: int) -> int:
    return (~taken & (taken + 1)).bit_length() - 1
