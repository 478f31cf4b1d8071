"""Loads and stores, by which every rearrangement of a tensor is expressed.

A buffer is an input, a routine's result, a "pack" that stores fill, or any expression laid out
over its own axes. A load that lies within one store is replaced by what was stored, so slicing,
stacking and reshaping cost nothing and keep their zeros, unless they truly mix looped axes.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from plait.backends.native.lowering.expr import Algebra, Expr, members

Strides = tuple[tuple[int, int], ...]  # pairs of a looped axis and its stride, sorted


class Place(NamedTuple):
    """The elements of a buffer at `offset` plus each axis' position times its stride."""

    offset: int
    strides: Strides = ()

    @property
    def axes(self) -> int:
        return sum(1 << axis for axis, _ in self.strides)

    def addresses(self, algebra: Algebra) -> np.ndarray:
        result = np.array(self.offset)
        for axis, stride in self.strides:
            result = result[..., None] + stride * np.arange(algebra.lengths[axis])
        return result


class Piece(NamedTuple):
    """A value to store. With a `shift`, which is known at run time, it is added to its place."""

    value: Expr
    place: Place
    shift: Expr | None = None


class Packing(NamedTuple):
    size: int
    has_gaps: bool  # if so, the buffer is zeroed first


def merged(strides: Iterable[tuple[int, int]]) -> Strides:
    totals: dict[int, int] = {}
    for axis, stride in strides:
        totals[axis] = totals.get(axis, 0) + stride
    return tuple(sorted(pair for pair in totals.items() if pair[1]))


def natural(x: Expr) -> Place:
    """Where the values of `x` lie when it is its own buffer."""
    strides, stride = [], 1
    for axis in reversed(list(members(x.axes))):
        strides.append((axis, stride))
        stride *= x.algebra.lengths[axis]
    return Place(0, tuple(reversed(strides)))


def located(x: Expr) -> tuple[Expr, Place]:
    """A buffer that holds `x`, and its place there."""
    return (x.args[0], x.data) if x.op == "load" and len(x.args) == 1 else (x, natural(x))


def size_of(buffer: Expr) -> int:
    if buffer.op in ("input", "pack", "routine"):
        return buffer.data.size
    return buffer.algebra.volume(buffer.axes)


def load(buffer: Expr, place: Place, shift: Expr | None = None) -> Expr:
    if shift is None:
        return buffer.algebra.make("load", (buffer,), buffer.dtype, place, place.axes)
    return buffer.algebra.make(
        "load", (buffer, shift), buffer.dtype, place, place.axes | shift.axes
    )


def store(piece: Piece, varying: bool, op: str = "store") -> Expr:
    value, place, shift = piece
    args = (value,) if shift is None else (value, shift)
    axes = place.axes | value.axes | args[-1].axes
    return value.algebra.new(op, args, place, value.dtype, axes, varying)


def pieces_of(pack: Expr) -> list[Piece]:
    return [Piece(store.args[0], store.data, *store.args[1:]) for store in pack.args]


def substituted(x: Expr, positions: dict[int, Place]) -> Expr:
    """`x` with each axis in `positions` replaced by an affine function of other axes."""
    if all(positions.get(axis) in (None, (0, ((axis, 1),))) for axis in members(x.axes)):
        return x
    if x.op == "scale":
        return x.algebra.scale(x.data, substituted(x.args[0], positions))
    buffer, (offset, old) = located(x)
    strides = []
    for axis, stride in old:
        position = positions.get(axis, Place(0, ((axis, 1),)))
        offset += stride * position.offset
        strides += [(other, stride * step) for other, step in position.strides]
    place = Place(offset, merged(strides))
    return buffer if buffer.axes and place == natural(buffer) else load(buffer, place)


class Contents:
    """`size` elements, of which `pieces` give some. The others are zero by structure."""

    def __init__(self, algebra: Algebra, dtype: str, size: int, pieces: Iterable[Piece]) -> None:
        self.algebra, self.dtype, self.size = algebra, dtype, size
        self.pieces = [piece for piece in pieces if not piece.value.is_zero]
        self._is_shifted = any(piece.shift for piece in self.pieces)
        self._by_place = {piece.place: piece.value for piece in self.pieces}
        self._owners: np.ndarray | None = None
        self._buffer: Expr | None = None

    def read(self, place: Place, shift: Expr | None = None) -> Expr:
        if not self.pieces:
            return self.algebra.zero(self.dtype)
        if shift is None and not self._is_shifted and (found := self._find(place)) is not None:
            return found
        return load(self.buffer(), place, shift)

    def buffer(self, varying: bool = False) -> Expr:
        """The contents in memory. If `varying`, each lane has a copy even of uniform ones."""
        if self._buffer is None or varying > self._buffer.varying:
            pieces = flattened(self.pieces)
            varying |= any(x.varying for piece in pieces for x in (piece.value, piece.shift) if x)
            covered = sum(self.algebra.volume(piece.place.axes) for piece in pieces)
            packing = Packing(self.size, self._is_shifted or covered < self.size)
            source = None if packing.has_gaps else _already_in_place(pieces)
            if source is None or source.varying != varying:
                key = (packing, varying, *pieces)
                source = self.algebra.shared(key, lambda: self._pack(pieces, packing, varying))
            self._buffer = source
        return self._buffer

    def _pack(self, pieces: list[Piece], packing: Packing, varying: bool) -> Expr:
        stores = tuple(store(piece, varying) for piece in pieces)
        return self.algebra.new("pack", stores, packing, self.dtype, 0, varying)

    def _find(self, place: Place) -> Expr | None:
        if (value := self._by_place.get(place)) is not None:
            return value
        if self._owners is None:
            self._owners = np.full(self.size, -1, np.int32)
            for number, piece in enumerate(self.pieces):
                self._owners[piece.place.addresses(self.algebra)] = number
        owner = self._owners[place.offset]
        if owner < 0:
            is_empty = not place.strides or self._owners[place.addresses(self.algebra)].max() < 0
            return self.algebra.zero(self.dtype) if is_empty else None
        piece = self.pieces[owner]
        positions = _positions(self.algebra, place, piece.place)
        return None if positions is None else substituted(piece.value, positions)


def _already_in_place(pieces: Sequence[Piece]) -> Expr | None:
    """The one buffer in which every piece lies just where it is to be stored, if there is one."""
    buffer = located(pieces[0].value)[0]
    is_same = all(located(piece.value) == (buffer, piece.place) for piece in pieces)
    return buffer if is_same and size_of(buffer) > 1 else None


def _positions(algebra: Algebra, inner: Place, outer: Place) -> dict[int, Place] | None:
    """The position along each axis of `outer` at which `inner` lies, if it stays inside."""
    by_stride = sorted(outer.strides, key=lambda pair: -pair[1])

    def coordinates(address: int) -> list[int] | None:
        rest, result = address - outer.offset, []
        for _, stride in by_stride:
            position, rest = divmod(rest, stride)
            result.append(position)
        return None if rest else result

    origin = coordinates(inner.offset)
    moved = {axis: coordinates(inner.offset + stride) for axis, stride in inner.strides}
    if origin is None or None in moved.values():
        return None
    positions = {}
    for i, (axis, _) in enumerate(by_stride):
        steps = merged((other, at[i] - origin[i]) for other, at in moved.items() if at)
        reaches = [step * (algebra.lengths[other] - 1) for other, step in steps]
        lowest = origin[i] + sum(min(reach, 0) for reach in reaches)
        highest = origin[i] + sum(max(reach, 0) for reach in reaches)
        if lowest < 0 or highest >= algebra.lengths[axis]:
            return None
        positions[axis] = Place(origin[i], steps)
    return positions


def whole_pack(x: Expr) -> Expr | None:
    """The pack that `x` reads from end to end along its one axis, if it does."""
    buffer, place = located(x)
    if buffer.op != "pack" or place.offset or [stride for _, stride in place.strides] != [1]:
        return None
    is_whole = x.algebra.volume(x.axes) == buffer.data.size
    return buffer if is_whole and all(len(store.args) == 1 for store in buffer.args) else None


def flattened(pieces: Sequence[Piece]) -> list[Piece]:
    """The same contents, with each copy of a whole pack replaced by that pack's own pieces."""
    result = []
    for piece in pieces:
        pack = whole_pack(piece.value)
        if pack is None or piece.shift or piece.place.axes != piece.value.axes:
            result.append(piece)
            continue
        offset, ((_, step),) = piece.place
        for value, place, _ in pieces_of(pack):
            strides = tuple((axis, stride * step) for axis, stride in place.strides)
            result.append(Piece(value, Place(offset + place.offset * step, strides)))
    return result
