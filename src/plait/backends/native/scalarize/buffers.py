"""Loads and stores, by which every rearrangement of a tensor is expressed.

A buffer is an input, a routine's result, a ALLOCATION that stores fill, or any expression laid out
over its own axes. A load that lies within one store is replaced by what was stored, so slicing,
stacking and reshaping cost nothing and keep their zeros, unless they truly mix looped axes.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from plait.backends.native.kernel_ir import ElementType
from plait.backends.native.scalarize.expr import Algebra, Expr, members
from plait.backends.native.scalarize.opcodes import (
    ABS,
    ADD,
    ALLOCATION,
    BUFFERS,
    DIV,
    LOAD,
    MUL,
    SCALE,
    STORE,
    AllocationData,
    Opcode,
)

Strides = tuple[tuple[int, int], ...]  # pairs of a looped axis and its stride, sorted

_MOST_PIECES = 40
_LARGEST_PIECEWISE = 8
_REBUILT: dict[Opcode, Callable[..., Expr]] = {
    ADD: lambda _, a, b: a + b,
    MUL: lambda _, a, b: a * b,
    DIV: lambda _, a, b: a / b,
    ABS: lambda _, a: abs(a),
    SCALE: lambda x, a: x.algebra.scale(x.data, a),
}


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
    return (x.args[0], x.data) if x.op is LOAD and len(x.args) == 1 else (x, natural(x))


def size_of(buffer: Expr) -> int:
    if buffer.op in BUFFERS:
        return buffer.data.size
    return buffer.algebra.volume(buffer.axes)


def load(buffer: Expr, place: Place, shift: Expr | None = None) -> Expr:
    if shift is None:
        return buffer.algebra.make(LOAD, (buffer,), buffer.dtype, place, place.axes)
    return buffer.algebra.make(LOAD, (buffer, shift), buffer.dtype, place, place.axes | shift.axes)


def store(piece: Piece, varying: bool, op: Opcode = STORE) -> Expr:
    value, place, shift = piece
    args = (value,) if shift is None else (value, shift)
    axes = place.axes | value.axes | args[-1].axes
    return value.algebra.new(op, args, place, value.dtype, axes, varying)


def moved(place: Place, positions: dict[int, Place]) -> Place:
    """`place` with each axis in `positions` replaced by an affine function of other axes."""
    offset, strides = place.offset, []
    for axis, stride in place.strides:
        position = positions.get(axis, Place(0, ((axis, 1),)))
        offset += stride * position.offset
        strides += [(other, stride * step) for other, step in position.strides]
    return Place(offset, merged(strides))


def substituted(x: Expr, positions: dict[int, Place]) -> Expr:
    """`x` with its axes replaced, as in `moved`."""
    if all(positions.get(axis) in (None, (0, ((axis, 1),))) for axis in members(x.axes)):
        return x
    if x.op is SCALE:
        return x.algebra.scale(x.data, substituted(x.args[0], positions))
    buffer, place = located(x)
    place = moved(place, positions)
    return buffer if buffer.axes and place == natural(buffer) else load(buffer, place)


class Contents:
    """`size` elements, of which `pieces` give some. The others are zero by structure."""

    def __init__(
        self, algebra: Algebra, dtype: ElementType, size: int, pieces: Iterable[Piece]
    ) -> None:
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
            pieces = flattened(self.pieces) or self.pieces
            varying |= any(x.varying for piece in pieces for x in (piece.value, piece.shift) if x)
            covered = sum(self.algebra.volume(piece.place.axes) for piece in pieces)
            packing = AllocationData(self.size, self._is_shifted or covered < self.size)
            source = None if packing.is_zeroed else _already_in_place(pieces)
            if source is None or source.varying != varying:
                key = (packing, varying, *pieces)
                source = self.algebra.shared(key, lambda: self._pack(pieces, packing, varying))
            self._buffer = source
        return self._buffer

    def _pack(self, pieces: list[Piece], packing: AllocationData, varying: bool) -> Expr:
        stores = tuple(store(piece, varying) for piece in pieces)
        return self.algebra.new(ALLOCATION, stores, packing, self.dtype, 0, varying)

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
        positions = positions_within(self.algebra, place, piece.place)
        return None if positions is None else substituted(piece.value, positions)


def _already_in_place(pieces: Sequence[Piece]) -> Expr | None:
    """The one buffer in which every piece lies just where it is to be stored, if there is one."""
    buffer = located(pieces[0].value)[0]
    is_same = all(located(piece.value) == (buffer, piece.place) for piece in pieces)
    return buffer if is_same and size_of(buffer) > 1 else None


def positions_within(algebra: Algebra, inner: Place, outer: Place) -> dict[int, Place] | None:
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
        steps = merged((other, at[i] - origin[i]) for other, at in stepped.items() if at)
        reaches = [step * (algebra.lengths[other] - 1) for other, step in steps]
        lowest = origin[i] + sum(min(reach, 0) for reach in reaches)
        highest = origin[i] + sum(max(reach, 0) for reach in reaches)
        if lowest < 0 or highest >= algebra.lengths[axis]:
            return None
        positions[axis] = Place(origin[i], steps)
    return positions


def joined_along(x: Expr, axis: int) -> list[Piece] | None:
    """If `x` lays several values end to end along `axis`, or flattens one, their places on it."""
    if x.op is not LOAD or len(x.args) > 1 or not x.axes >> axis & 1:
        return None
    buffer, others = x.args[0], dict(x.data.strides)
    step = others.pop(axis)
    if buffer.op is ALLOCATION:
        stored = [Piece(store.args[0], store.data, *store.args[1:]) for store in buffer.args]
    elif buffer.axes.bit_count() > x.axes.bit_count():
        stored = [Piece(buffer, natural(buffer))]
    else:
        return None
    pieces, lengths = [], x.algebra.lengths
    for value, (offset, strides), shift in stored:
        own = [pair for pair in strides if pair not in others.items()]
        start = offset - x.data.offset
        if shift or len(strides) - len(own) < len(others) or step < 0 or start < 0:
            return None
        if start % step or any(stride % step for _, stride in own):
            return None
        if start + sum(stride * (lengths[a] - 1) for a, stride in own) >= step * lengths[axis]:
            return None
        pieces.append(Piece(value, Place(start // step, tuple((a, s // step) for a, s in own))))
    return pieces


def piecewise(x: Expr, axis: int) -> list[Piece] | None:
    """`x` as pieces along `axis`, if it is a little arithmetic on values that are joined alike."""
    cone, stack = {x}, [x]
    while stack and len(cone) <= _LARGEST_PIECEWISE:
        node = stack.pop()
        if node.op is not LOAD and node.op not in _REBUILT:
            return None
        if node.op is not LOAD:
            fresh = {arg for arg in node.args if arg.axes >> axis & 1} - cone
            cone |= fresh
            stack += fresh
    loads = [node for node in cone if node.op is LOAD]
    joins = {node: found for node in loads if (found := joined_along(node, axis)) is not None}
    if stack or not joins or any(len(node.args) > 1 for node in loads):
        return None
    places = {piece.place: None for node in sorted(joins, key=_age) for piece in joins[node]}
    if len(places) > _MOST_PIECES or any(place.axes & x.axes for place in places):
        return None
    if not places:
        return None
    addresses = np.concatenate([place.addresses(x.algebra).ravel() for place in places])
    if len(joins) > 1 and len(np.unique(addresses)) < len(addresses):
        return None
    stored = {(node, p.place): p.value for node, pieces in joins.items() for p in pieces}

    def at(place: Place, node: Expr) -> Expr:
        if node in joins:
            return stored.get((node, place), x.algebra.zero(node.dtype))
        if node not in cone:
            return node
        if node.op is LOAD:
            return substituted(node, {axis: place})
        return _REBUILT[node.op](node, *[at(place, arg) for arg in node.args])

    if len(addresses) < x.algebra.lengths[axis] and not at(Place(-1), x).is_zero:
        return None
    return [Piece(at(place, x), place) for place in places]


def _age(x: Expr) -> int:
    return x.id


def flattened(pieces: Sequence[Piece]) -> list[Piece]:
    """The same contents, with each piece that is itself joined replaced by its own pieces."""
    result = []
    for piece in pieces:
        value, (offset, strides), shift = piece
        is_plain = len(strides) == 1 and not shift and value.axes == piece.place.axes
        inner = piecewise(value, strides[0][0]) if is_plain else None
        if inner is None or (value.op is not LOAD and all(len(p.place.strides) < 2 for p in inner)):
            result.append(piece)
            continue
        step = strides[0][1]
        result += flattened(
            [
                Piece(part, Place(offset + at * step, tuple((a, s * step) for a, s in along)))
                for part, (at, along), _ in inner
                if not part.is_zero
            ]
        )
    return result
