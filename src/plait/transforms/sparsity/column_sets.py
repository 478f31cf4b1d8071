"""A store of sets of columns. A tensor of their numbers says what each element depends on."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

NOTHING, EVERYTHING = 0, 1

# A union that would read more members than this counts as everything, which keeps time and memory
# linear. The first bound is for all the unions of one op together, and the second for each.
_MOST_MEMBERS = 2**24
_MOST_MEMBERS_EACH = 1024
_MEMBERS_AT_ONCE = 2**20


class Sets:
    """Sets of the columns `range(width)`, by number. `singles` holds those of one column each."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.singles = np.arange(width) + 2
        self._members = np.arange(width)
        self._starts = np.concatenate([[0, 0], np.arange(width)])
        self._sizes = np.concatenate([[0, width], np.ones(width, np.int64)])

    def members(self, numbers: Indices) -> tuple[Indices, Indices]:
        """Every pair of a position in `numbers` and a member of that set, in ascending order."""
        sizes = self._sizes[numbers]
        owners = np.repeat(np.arange(len(numbers)), sizes)
        skipped = self._starts[numbers] - (np.cumsum(sizes) - sizes)
        return owners, self._members[np.arange(len(owners)) + skipped[owners]]

    def union(self, numbers: Indices, axes: tuple[int, ...]) -> Indices:
        """The unions over `axes`. The result may have length 1 along an axis where it repeats."""
        numbers = without_repeats(numbers)
        shape = [n for axis, n in enumerate(numbers.shape) if axis not in axes]
        groups = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        owners = np.broadcast_to(np.expand_dims(groups, axes), numbers.shape)
        return self.union_by(owners.ravel(), numbers.ravel(), groups.size).reshape(shape)

    def union_by(self, groups: Indices, numbers: Indices, count: int) -> Indices:
        """For each of `count` groups, the union of the sets that are assigned to it."""
        used = numbers != NOTHING
        groups, numbers = distinct(groups[used], numbers[used], len(self._sizes))
        result = np.full(count, NOTHING)
        result[groups] = numbers
        is_mixed = np.bincount(groups, minlength=count) > 1
        work = np.bincount(groups, self._sizes[numbers], count)
        is_full = is_mixed & (work > max(_MOST_MEMBERS_EACH, _MOST_MEMBERS / max(count, 1)))
        is_full[groups[numbers == EVERYTHING]] = True
        result[is_full] = EVERYTHING
        is_new = is_mixed & ~is_full
        groups, numbers = groups[is_new[groups]], numbers[is_new[groups]]
        batches = (np.cumsum(work * is_new) // _MEMBERS_AT_ONCE)[groups]
        cuts = np.flatnonzero(np.diff(batches)) + 1
        for owners, part in zip(np.split(groups, cuts), np.split(numbers, cuts)):
            places, columns = self.members(part)
            owners, columns = distinct(owners[places], columns, self.width)
            owners, sizes = np.unique(owners, return_counts=True)
            result[owners] = self._store(columns, sizes)
        return result

    def _store(self, columns: Indices, sizes: Indices) -> Indices:
        numbers = len(self._sizes) + np.arange(len(sizes))
        self._starts = np.append(self._starts, len(self._members) + np.cumsum(sizes) - sizes)
        self._sizes = np.append(self._sizes, sizes)
        self._members = np.append(self._members, columns)
        return np.where(sizes == self.width, EVERYTHING, numbers)


def distinct(firsts: Indices, seconds: Indices, bound: int) -> tuple[Indices, Indices]:
    """The pairs in ascending order, each once. All `seconds` are less than `bound`."""
    keys = np.sort(firsts * bound + seconds)
    return np.divmod(keys[np.diff(keys, prepend=-1) != 0], max(bound, 1))


def without_repeats(x: Indices) -> Indices:
    """`x` cut to length 1 along each axis where it does not change, such as a layer's channels."""
    for axis, length in enumerate(x.shape):
        first = x[(slice(None),) * axis + (slice(1),)]
        if length > 1 and (x.strides[axis] == 0 or (x == first).all()):
            x = first
    return x
