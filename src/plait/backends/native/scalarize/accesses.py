"""Affine accesses, and the loads that use them.

Slicing, flipping, reshaping and taking diagonals along looped axes are all loads with other offsets
and strides. Any value can be loaded from: it then acts as a buffer, laid out densely over its own
axes. The scheduler puts such a value in memory.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from plait.backends.native.scalarize.expr import Expr, ExprBuilder, axes_in
from plait.backends.native.scalarize.opcodes import BUFFERS, LOAD, SCALE

Strides = tuple[tuple[int, int], ...]  # pairs of a looped axis and its stride, sorted


class AffineAccess(NamedTuple):
    """The element address `offset + sum(position[axis] * stride)`, a function of loop indices."""

    offset: int
    strides: Strides = ()

    @property
    def axes(self) -> int:
        """The axes that it names, as a bit set."""
        return sum(1 << axis for axis, _ in self.strides)

    def addresses(self, builder: ExprBuilder) -> np.ndarray:
        """Return every address, as an array with one dimension for each axis."""
        result = np.array(self.offset)
        for axis, stride in self.strides:
            result = result[..., None] + stride * np.arange(builder.lengths[axis])
        return result


def along_axis(axis: int) -> AffineAccess:
    """Return the affine function that is just the position along `axis`."""
    return AffineAccess(0, ((axis, 1),))


def merged_strides(strides: Iterable[tuple[int, int]]) -> Strides:
    """Add up the strides of each axis, drop those that are zero, and sort by axis."""
    totals: dict[int, int] = {}
    for axis, stride in strides:
        totals[axis] = totals.get(axis, 0) + stride
    return tuple(sorted(pair for pair in totals.items() if pair[1]))


def dense_access(x: Expr) -> AffineAccess:
    """Return the layout of `x` as its own buffer: row-major over its axes."""
    strides, stride = [], 1
    for axis in reversed(list(axes_in(x.axes))):
        strides.append((axis, stride))
        stride *= x.builder.lengths[axis]
    return AffineAccess(0, tuple(reversed(strides)))


def buffer_and_access(x: Expr) -> tuple[Expr, AffineAccess]:
    """Return where `x` lies in memory: the source of an affine load, or else `x` itself."""
    return (x.args[0], x.data) if x.op is LOAD and len(x.args) == 1 else (x, dense_access(x))


def buffer_size(buffer: Expr) -> int:
    """Return the number of elements for one example, in a buffer or a value."""
    if buffer.op in BUFFERS:
        return buffer.data.size
    return buffer.builder.volume(buffer.axes)


def load(buffer: Expr, access: AffineAccess, dynamic_offset: Expr | None = None) -> Expr:
    """Return the elements of `buffer` at `access`, plus an offset computed at run time if given."""
    if dynamic_offset is None:
        return buffer.builder.intern(LOAD, (buffer,), buffer.dtype, access, access.axes)
    return buffer.builder.intern(
        LOAD, (buffer, dynamic_offset), buffer.dtype, access, access.axes | dynamic_offset.axes
    )


def composed(access: AffineAccess, positions: dict[int, AffineAccess]) -> AffineAccess:
    """Return `access` with each axis in `positions` replaced by an affine function of others."""
    offset, strides = access.offset, []
    for axis, stride in access.strides:
        position = positions.get(axis, along_axis(axis))
        offset += stride * position.offset
        strides += [(other, stride * step) for other, step in position.strides]
    return AffineAccess(offset, merged_strides(strides))


def reindexed(x: Expr, positions: dict[int, AffineAccess]) -> Expr:
    """Return `x` with its axes replaced as in `composed`, which in general is a load from `x`."""
    if all(positions.get(axis) in (None, (0, ((axis, 1),))) for axis in axes_in(x.axes)):
        return x
    if x.op is SCALE:
        return x.builder.scale(x.data, reindexed(x.args[0], positions))
    buffer, access = buffer_and_access(x)
    access = composed(access, positions)
    return buffer if buffer.axes and access == dense_access(buffer) else load(buffer, access)


def positions_within(
    builder: ExprBuilder, inner: AffineAccess, outer: AffineAccess
) -> dict[int, AffineAccess] | None:
    """Return `positions` such that `composed(outer, positions)` addresses what `inner` does.

    Return None if no affine positions within the lengths of `outer`'s axes are found. For example,
    if `outer` is `4 i + j` over a 4 by 4 matrix and `inner` is `5 k`, the result is `{i: k, j: k}`.
    """
    by_stride = sorted(outer.strides, key=lambda pair: -pair[1])

    def coordinates(address: int) -> list[int] | None:
        rest, result = address - outer.offset, []
        for _, stride in by_stride:
            position, rest = divmod(rest, stride)
            result.append(position)
        return None if rest else result

    origin = coordinates(inner.offset)
    stepped = {axis: coordinates(inner.offset + stride) for axis, stride in inner.strides}
    if origin is None or None in stepped.values():
        return None
    positions = {}
    for i, (axis, _) in enumerate(by_stride):
        steps = merged_strides((other, at[i] - origin[i]) for other, at in stepped.items() if at)
        reaches = [step * (builder.lengths[other] - 1) for other, step in steps]
        lowest = origin[i] + sum(min(reach, 0) for reach in reaches)
        highest = origin[i] + sum(max(reach, 0) for reach in reaches)
        if lowest < 0 or highest >= builder.lengths[axis]:
            return None
        positions[axis] = AffineAccess(origin[i], steps)
    return positions
