"""x"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from plait.backends.native.scalarize.expr import Expr, ExprBuilder, axes_in
from plait.backends.native.scalarize.opcodes import BUFFERS, LOAD, SCALE

Strides = tuple[tuple[int, int], ...]  # pairs of a looped axis and its stride, sorted


class AffineAccess(NamedTuple):
    """The elements of a buffer at `offset` plus each axis' position times its stride."""

    offset: int
    strides: Strides = ()

    @property
    def axes(self) -> int:
        return sum(1 << axis for axis, _ in self.strides)

    def addresses(self, builder: ExprBuilder) -> np.ndarray:
        result = np.array(self.offset)
        for axis, stride in self.strides:
            result = result[..., None] + stride * np.arange(builder.lengths[axis])
        return result


def merged_strides(strides: Iterable[tuple[int, int]]) -> Strides:
    totals: dict[int, int] = {}
    for axis, stride in strides:
        totals[axis] = totals.get(axis, 0) + stride
    return tuple(sorted(pair for pair in totals.items() if pair[1]))


def dense_access(x: Expr) -> AffineAccess:
    """Where the values of `x` lie when it is its own buffer."""
    strides, stride = [], 1
    for axis in reversed(list(axes_in(x.axes))):
        strides.append((axis, stride))
        stride *= x.builder.lengths[axis]
    return AffineAccess(0, tuple(reversed(strides)))


def buffer_and_access(x: Expr) -> tuple[Expr, AffineAccess]:
    """A buffer that holds `x`, and its place there."""
    return (x.args[0], x.data) if x.op is LOAD and len(x.args) == 1 else (x, dense_access(x))


def buffer_size(buffer: Expr) -> int:
    if buffer.op in BUFFERS:
        return buffer.data.size
    return buffer.builder.volume(buffer.axes)


def load(buffer: Expr, access: AffineAccess, dynamic_offset: Expr | None = None) -> Expr:
    if dynamic_offset is None:
        return buffer.builder.intern(LOAD, (buffer,), buffer.dtype, access, access.axes)
    return buffer.builder.intern(
        LOAD, (buffer, dynamic_offset), buffer.dtype, access, access.axes | dynamic_offset.axes
    )


def composed(access: AffineAccess, positions: dict[int, AffineAccess]) -> AffineAccess:
    """`place` with each axis in `positions` replaced by an affine function of other axes."""
    offset, strides = access.offset, []
    for axis, stride in access.strides:
        position = positions.get(axis, AffineAccess(0, ((axis, 1),)))
        offset += stride * position.offset
        strides += [(other, stride * step) for other, step in position.strides]
    return AffineAccess(offset, merged_strides(strides))


def reindexed(x: Expr, positions: dict[int, AffineAccess]) -> Expr:
    """`x` with its axes replaced, as in `moved`."""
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
    """The position along each axis of `outer` at which `inner` lies, if it stays inside."""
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
