"""Buffer contents, with store-to-load forwarding.

A rule rearranges a tensor by describing a buffer that holds it (`BufferContents`), and reading that
with other strides. The buffer is not allocated yet. A read that lies within one stored piece gives
that piece's value, reindexed, and a read of elements that no piece fills gives a structural zero:

    contents:  [0:16] = a[i]   [16:32] = b[i]   [32:48] unfilled
    read [16:32]  ->  b[i]
    read [32:48]  ->  0
    read [8:24]   ->  LOAD(ALLOCATION(STORE(a), STORE(b)))

Only the last kind of read, or a dynamic offset, makes an allocation. So slicing, stacking and
reshaping usually emit no code, and keep their structural zeros.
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
    """Return the `STORE` or `ACCUMULATE` that writes a piece to an allocation."""
    value, access, dynamic_offset = piece
    args = (value,) if dynamic_offset is None else (value, dynamic_offset)
    axes = access.axes | value.axes | args[-1].axes
    return value.builder.create(op, args, access, value.dtype, axes, varying)


class BufferContents:
    """A buffer of `size` elements, some filled by `pieces`. The others are structural zeros."""

    def __init__(
        self, builder: ExprBuilder, dtype: ElementType, size: int, pieces: Iterable[Piece]
    ) -> None:
        self.builder, self.dtype, self.size = builder, dtype, size
        self.pieces = [piece for piece in pieces if not piece.value.is_zero]
        self._has_dynamic_offsets = any(piece.dynamic_offset for piece in self.pieces)
        self._by_access = {piece.access: piece.value for piece in self.pieces}
        self._owners: np.ndarray | None = None  # for each element, its piece's number or -1
        self._buffer: Expr | None = None

    def read(self, access: AffineAccess, dynamic_offset: Expr | None = None) -> Expr:
        """Return the elements at `access`: forwarded if possible, and otherwise as a load."""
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
        """Return a buffer in memory with these contents, allocating one if none exists.

        If `varying` is true, each lane has its own copy even of uniform contents.
        """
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
        """Return the value at `access` if it lies within one piece or outside all, else None."""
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
    """Return the buffer from which every piece is loaded at its own access, if there is one."""
    buffer = buffer_and_access(pieces[0].value)[0]
    is_same = all(buffer_and_access(piece.value) == (buffer, piece.access) for piece in pieces)
    return buffer if is_same and buffer_size(buffer) > 1 else None
