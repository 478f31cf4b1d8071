"""Sets of Jacobian columns, each with an integer id.

A tensor of ids says which input elements each element of a value depends on.
"""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

EMPTY, FULL = 0, 1  # the ids of the empty set and of the set of all columns

# A union that would read too many members is approximated by the full set, which keeps time and
# memory linear. One union may read its equal part of `_MAX_MEMBERS` among the unions of an op, or
# `_MAX_MEMBERS_EACH` if that is more.
_MAX_MEMBERS = 2**24
_MAX_MEMBERS_EACH = 1024
_MEMBERS_AT_ONCE = 2**20


class ColumnSets:
    """A store of subsets of `range(width)`. `singles[i]` is the id of the set `{i}`."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.singles = np.arange(width) + 2
        self._members = np.arange(width)
        self._starts = np.concatenate([[0, 0], np.arange(width)])
        self._sizes = np.concatenate([[0, width], np.ones(width, np.int64)])

    def members(self, ids: Indices) -> tuple[Indices, Indices]:
        """Return arrays `(i, column)` of all members of the sets `ids[i]`, in ascending order."""
        sizes = self._sizes[ids]
        owners = np.repeat(np.arange(len(ids)), sizes)
        skipped = self._starts[ids] - (np.cumsum(sizes) - sizes)
        return owners, self._members[np.arange(len(owners)) + skipped[owners]]

    def union(self, ids: Indices, axes: tuple[int, ...]) -> Indices:
        """Return the ids of the unions over `axes`.

        The result may have length 1 along an axis on which it is constant.
        """
        ids = without_repeats(ids)
        shape = [n for axis, n in enumerate(ids.shape) if axis not in axes]
        groups = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        owners = np.broadcast_to(np.expand_dims(groups, axes), ids.shape)
        return self.union_by(owners.ravel(), ids.ravel(), groups.size).reshape(shape)

    def union_by(self, groups: Indices, ids: Indices, count: int) -> Indices:
        """Return for each group in `range(count)` the id of the union of its sets.

        Set `ids[i]` belongs to group `groups[i]`.
        """
        used = ids != EMPTY
        groups, ids = distinct(groups[used], ids[used], len(self._sizes))
        result = np.full(count, EMPTY)
        result[groups] = ids
        is_mixed = np.bincount(groups, minlength=count) > 1
        work = np.bincount(groups, self._sizes[ids], count)
        is_full = is_mixed & (work > max(_MAX_MEMBERS_EACH, _MAX_MEMBERS / max(count, 1)))
        is_full[groups[ids == FULL]] = True
        result[is_full] = FULL
        is_new = is_mixed & ~is_full
        groups, ids = groups[is_new[groups]], ids[is_new[groups]]
        batches = (np.cumsum(work * is_new) // _MEMBERS_AT_ONCE)[groups]
        cuts = np.flatnonzero(np.diff(batches)) + 1
        for owners, part in zip(np.split(groups, cuts), np.split(ids, cuts)):
            positions, columns = self.members(part)
            owners, columns = distinct(owners[positions], columns, self.width)
            owners, sizes = np.unique(owners, return_counts=True)
            result[owners] = self._store(columns, sizes)
        return result

    def _store(self, columns: Indices, sizes: Indices) -> Indices:
        ids = len(self._sizes) + np.arange(len(sizes))
        self._starts = np.append(self._starts, len(self._members) + np.cumsum(sizes) - sizes)
        self._sizes = np.append(self._sizes, sizes)
        self._members = np.append(self._members, columns)
        return np.where(sizes == self.width, FULL, ids)


def distinct(firsts: Indices, seconds: Indices, bound: int) -> tuple[Indices, Indices]:
    """Return the distinct pairs in ascending order. All `seconds` must be less than `bound`."""
    keys = np.sort(firsts * bound + seconds)
    return np.divmod(keys[np.diff(keys, prepend=-1) != 0], max(bound, 1))


def without_repeats(x: Indices) -> Indices:
    """Return `x` cut to length 1 along each axis on which it is constant, such as channels."""
    for axis, length in enumerate(x.shape):
        first = x[(slice(None),) * axis + (slice(1),)]
        if length > 1 and (x.strides[axis] == 0 or (x == first).all()):
            x = first
    return x
