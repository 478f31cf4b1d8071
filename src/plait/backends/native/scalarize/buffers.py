"""Loads and stores, by which every rearrangement of a tensor is expressed.

A buffer is an input, a routine's result, a ALLOCATION that stores fill, or any expression laid out
over its own axes. A load that lies within one store is replaced by what was stored, so slicing,
stacking and reshaping cost nothing and keep their zeros, unless they truly mix looped axes.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from plait.backends.native.kernel_ir import ElementType
from plait.backends.native.scalarize.accesses import (
    AffineAccess,
    buffer_and_access,
    buffer_size,
    load,
    positions_within,
    reindexed,
)
from plait.backends.native.scalarize.expr import Expr, ExprBuilder
from plait.backends.native.scalarize.opcodes import ALLOCATION, STORE, AllocationData, Opcode
from plait.backends.native.scalarize.pieces import Piece, split_nested_pieces


def store(piece: Piece, varying: bool, op: Opcode = STORE) -> Expr:
    value, access, dynamic_offset = piece
    args = (value,) if dynamic_offset is None else (value, dynamic_offset)
    axes = access.axes | value.axes | args[-1].axes
    return value.builder.create(op, args, access, value.dtype, axes, varying)


class BufferContents:
    """`size` elements, of which `pieces` give some. The others are zero by structure."""

    def __init__(
        self, builder: ExprBuilder, dtype: ElementType, size: int, pieces: Iterable[Piece]
    ) -> None:
        self.builder, self.dtype, self.size = builder, dtype, size
        self.pieces = [piece for piece in pieces if not piece.value.is_zero]
        self._has_dynamic_offsets = any(piece.dynamic_offset for piece in self.pieces)
        self._by_access = {piece.access: piece.value for piece in self.pieces}
        self._owners: np.ndarray | None = None
        self._buffer: Expr | None = None

    def read(self, access: AffineAccess, dynamic_offset: Expr | None = None) -> Expr:
        if not self.pieces:
            return self.builder.zero(self.dtype)
        if (
            dynamic_offset is None
            and not self._has_dynamic_offsets
            and (found := self._forwarded(access)) is not None
        ):
            return found
        return load(self.buffer(), access, dynamic_offset)

    def buffer(self, varying: bool = False) -> Expr:
        """The contents in memory. If `varying`, each lane has a copy even of uniform ones."""
        if self._buffer is None or varying > self._buffer.varying:
            pieces = split_nested_pieces(self.pieces) or self.pieces
            varying |= any(
                x.varying for piece in pieces for x in (piece.value, piece.dynamic_offset) if x
            )
            covered = sum(self.builder.volume(piece.access.axes) for piece in pieces)
            data = AllocationData(self.size, self._has_dynamic_offsets or covered < self.size)
            source = None if data.is_zeroed else _already_in_place(pieces)
            if source is None or source.varying != varying:
                key = (data, varying, *pieces)
                source = self.builder.memoized(key, lambda: self._allocate(pieces, data, varying))
            self._buffer = source
        return self._buffer

    def _allocate(self, pieces: list[Piece], data: AllocationData, varying: bool) -> Expr:
        stores = tuple(store(piece, varying) for piece in pieces)
        return self.builder.create(ALLOCATION, stores, data, self.dtype, 0, varying)

    def _forwarded(self, access: AffineAccess) -> Expr | None:
        if (value := self._by_access.get(access)) is not None:
            return value
        if self._owners is None:
            self._owners = np.full(self.size, -1, np.int32)
            for number, piece in enumerate(self.pieces):
                self._owners[piece.access.addresses(self.builder)] = number
        owner = self._owners[access.offset]
        if owner < 0:
            is_empty = not access.strides or self._owners[access.addresses(self.builder)].max() < 0
            return self.builder.zero(self.dtype) if is_empty else None
        piece = self.pieces[owner]
        positions = positions_within(self.builder, access, piece.access)
        return None if positions is None else reindexed(piece.value, positions)


def _already_in_place(pieces: Sequence[Piece]) -> Expr | None:
    """The one buffer in which every piece lies just where it is to be stored, if there is one."""
    buffer = buffer_and_access(pieces[0].value)[0]
    is_same = all(buffer_and_access(piece.value) == (buffer, piece.access) for piece in pieces)
    return buffer if is_same and buffer_size(buffer) > 1 else None
