"""The scalarization rules for gathers and scatters.

Where each example has indices of its own, whole rows are moved: by a `GATHER`, by a `SCATTER` to
the example's own table, or by a `SCATTER_OUTPUT` to one that all share. Anything else is a load or
a store of single elements at a dynamic offset.
"""

from collections.abc import Sequence

import numpy as np
import torch

from plait.backends.native.kernel_ir import BOOL, I64, LANES, Axes, Instruction
from plait.backends.native.scalarize.accesses import AffineAccess, load
from plait.backends.native.scalarize.buffers import BufferContents
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import (
    EQ,
    GATHER,
    INPUT,
    SCATTER,
    SCATTER_OUTPUT,
    GatherData,
    ScatterData,
    TableData,
)
from plait.backends.native.scalarize.pieces import Piece
from plait.backends.native.scalarize.registry import SizeLimit, scalarizes
from plait.backends.native.scalarize.rules import scattered_positions
from plait.backends.native.scalarize.tensors import (
    IndexSpace,
    ScalarizedTensor,
    boxed,
    map_elements,
)
from plait.ir.sizes import is_symbolic
from plait.ops.checks import CheckBounds
from plait.ops.indexing import Gather, Scatter, ScatterAdd

# Rows of an example's own table are moved whole if they have this many elements, and if the table,
# which must be transposed for that, is at most this many times as large as what is picked.
_SHORTEST_ROW, _LARGEST_TABLE_RATIO = 4, 2


def _checked(index: Expr, length: Expr) -> Expr:
    """Return an index counted from the front. Bail out, and return 0, if it is out of range."""
    index = (index < 0).where(index + length, index)
    is_outside = (index < 0) | ~(index < length)
    index.builder.bailouts.append(is_outside)
    return is_outside.where(0, index)


class _Indexing:
    """The addresses of the picked elements in a dense table, whose bounds it also checks.

    `operands` are the indices, and then any lengths that are given at run time. The first
    `batch_rank` dimensions are common to the table and the indices.
    """

    def __init__(
        self,
        space: IndexSpace,
        table: Axes,
        picked: Axes,
        batch_rank: int,
        operands: Sequence[ScalarizedTensor],
    ) -> None:
        self.space, self.table, self.picked, self.batch_rank = space, table, picked, batch_rank
        self.index_axes = operands[0].axes
        rest = picked[len(self.index_axes) :]
        indexed = table[batch_rank : len(table) - len(rest)]
        given = [x.array.item() for x in operands[len(indexed) :]]
        lengths = given or [space.builder.const(space.extent(axis), I64) for axis in indexed]
        self.has_fixed_lengths = not given
        self.columns = space.size(rest)

        def offset(*indices: Expr) -> Expr:
            row = space.builder.zero(I64)
            for index, length in zip(indices, lengths):
                row = row * length + _checked(index, length)
            return row * self.columns

        # For each index, the start of its row within the table of its batch position.
        self.offsets = map_elements(offset, *[x.array for x in operands[: len(indexed)]])

    def elements(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each picked expression's access in the table, and its dynamic offset."""
        space, rank, count = self.space, len(self.index_axes), self.batch_rank
        strides = [
            *space.dense_strides(self.table)[:count],
            *[0] * (rank - count),
            *space.dense_strides(self.picked)[rank:],
        ]
        offsets = self.offsets[(..., *[None] * (len(self.picked) - rank))]
        return space.accesses(self.picked, strides), offsets

    def row_starts(self) -> Expr:
        """Return a varying buffer with the offset of each picked row in the whole table."""
        space, starts = self.space, self.offsets
        for axis, stride in zip(
            self.index_axes[: self.batch_rank], space.dense_strides(self.table)
        ):
            if space.extent(axis) == 1:  # as for the lanes
                continue
            positions = space.positions(axis, self.index_axes)
            starts = map_elements(lambda at, i, step: at + i * step, starts, positions, stride)
        return space.contents(ScalarizedTensor(starts, self.index_axes, I64)).buffer(varying=True)

    def moves_rows(self, is_shared: bool) -> bool:
        """Return whether to move whole rows of a table, which the examples may share."""
        if self.space.builder.for_gpu or not any(offset.varying for offset in self.offsets.flat):
            return False
        if is_shared:
            return self.columns > 1
        ratio = self.space.size(self.table) / self.space.size(self.picked)
        return self.columns >= _SHORTEST_ROW and ratio <= _LARGEST_TABLE_RATIO

    @property
    def has_lanes_along_picks(self) -> bool:
        lengths = self.space.builder.lengths
        return any(lengths[axis] == LANES for axis in self.index_axes[self.batch_rank :])


def _batch_rank(op: Gather | Scatter | ScatterAdd) -> tuple[int]:
    return (op.batch_rank,)


def _with_offset_folded(
    access: AffineAccess, dynamic_offset: Expr
) -> tuple[AffineAccess, Expr | None]:
    """Move a constant dynamic offset into the access."""
    if dynamic_offset.is_constant:
        return access._replace(offset=access.offset + dynamic_offset.data), None
    return access, dynamic_offset


@scalarizes(Gather, attributes=_batch_rank)
def scalarize_gather(
    space: IndexSpace,
    instruction: Instruction,
    table: ScalarizedTensor,
    *operands: ScalarizedTensor,
) -> np.ndarray | ScalarizedTensor:
    (batch_rank,), axes, dtype = instruction.attributes, instruction.results[0].axes, table.dtype
    indexing = _Indexing(space, table.axes, axes, batch_rank, operands)
    contents = space.contents(table)
    if indexing.has_fixed_lengths:
        buffer = None
    else:
        buffer = table.array.flat[0].args[0]
        assert buffer.op is INPUT, buffer  # any other buffer would hold only the first row
    is_shared = not any(piece.value.varying for piece in contents.pieces)
    if contents.pieces and indexing.moves_rows(is_shared) and dtype != BOOL:
        args = (buffer or contents.buffer(), indexing.row_starts())
        data = GatherData(space.size(axes), indexing.columns)
        rows = space.builder.intern(GATHER, args, dtype, data, 0)
        return space.read(lambda access: load(rows, access), axes, dtype)

    def element(access: AffineAccess, offset: Expr) -> Expr:
        if buffer is None:
            return contents.read(*_with_offset_folded(access, offset))
        return load(buffer, access, offset)

    return map_elements(element, *indexing.elements())


@scalarizes(
    ScatterAdd, attributes=_batch_rank, applies=lambda node: node.outputs[0].dtype != torch.bool
)
def scalarize_scatter_add(
    space: IndexSpace,
    instruction: Instruction,
    picked: ScalarizedTensor,
    *operands: ScalarizedTensor,
) -> np.ndarray | ScalarizedTensor:
    """Return the table. If it is a sum over the batch, each entry is one `SCATTER_OUTPUT`.

    Such a table can only be an output of the kernel, and `outputs.py` fills in its number.
    """
    (batch_rank,), axes = instruction.attributes, instruction.results[0].axes
    indexing = _Indexing(space, axes, picked.axes, batch_rank, operands)
    rows, sizes = space.contents(picked), (space.size(picked.axes), indexing.columns)
    if indexing.has_lanes_along_picks:
        args = (rows.buffer(varying=True), indexing.row_starts())
        output = space.builder.intern(SCATTER_OUTPUT, args, rows.dtype, ScatterData(-1, *sizes), 0)
        return boxed(output, len(axes))
    if rows.pieces and indexing.moves_rows(is_shared=False):
        args = (rows.buffer(varying=True), indexing.row_starts())
        data = TableData(space.size(axes), *sizes)
        table = space.builder.intern(SCATTER, args, rows.dtype, data, 0)
        return space.read(lambda access: load(table, access), axes, rows.dtype)
    accesses, offsets = indexing.elements()
    index_axes = space.loops_among(indexing.index_axes[batch_rank:])
    exprs = zip(*[x.flat for x in np.broadcast_arrays(picked.array, accesses, offsets)])
    if index_axes or not all(offset.is_constant for offset in offsets.flat):
        # A store loops over the axes of its access, so the indices' axes go there, with stride 0.
        index_strides = tuple((axis, 0) for axis in picked.axes if index_axes >> axis & 1)
        pieces = [
            Piece(x, AffineAccess(at.offset, at.strides + index_strides), offset)
            for x, at, offset in exprs
        ]
    else:
        by_access: dict[AffineAccess, list[Expr]] = {}
        for x, access, offset in exprs:
            by_access.setdefault(_with_offset_folded(access, offset)[0], []).append(x)
        pieces = [
            Piece(space.builder.add_all(xs, picked.dtype), at) for at, xs in by_access.items()
        ]
    contents = BufferContents(space.builder, picked.dtype, space.size(axes), pieces)
    return space.read(contents.read, axes, picked.dtype)


@scalarizes(
    Scatter,
    attributes=_batch_rank,
    limit=SizeLimit(scattered_positions, 16, "it writes at too many positions"),
)
def scalarize_scatter(
    space: IndexSpace,
    instruction: Instruction,
    table: ScalarizedTensor,
    picked: ScalarizedTensor,
    *indices: ScalarizedTensor,
) -> np.ndarray:
    """Overwrite by one select over the whole table per index, so partitioning allows only a few."""
    (batch_rank,) = instruction.attributes
    index_dims = range(batch_rank, len(indices[0].axes))
    _Indexing(space, table.axes, picked.axes, batch_rank, indices)  # for its bounds checks
    values = space.unrolled(picked, index_dims).array
    wanted = [space.unrolled(index, index_dims).array for index in indices]
    result, front = table.array, (slice(None),) * batch_rank
    for position in np.ndindex(*wanted[0].shape[batch_rank:]):
        hit = boxed(space.builder.const(True, BOOL), 0)
        for axis, index in zip(table.axes[batch_rank:], wanted):
            at = index[(*front, *position, ..., *[None] * (len(table.axes) - batch_rank))]
            hit = map_elements(
                _also_hits, hit, at, space.positions(axis, table.axes), space.extent(axis)
            )
        new = values[(*front, *position, *[None] * len(indices), ...)]
        result = map_elements(Expr.where, hit, new, result)
    return result


def _also_hits(so_far: Expr, index: Expr, position: Expr, length: int) -> Expr:
    return so_far & (index < 0).where(index + length, index).apply(EQ, position)


@scalarizes(CheckBounds, attributes=lambda op: () if is_symbolic(op.length) else (op.length,))
def scalarize_bounds(
    space: IndexSpace, instruction: Instruction, index: ScalarizedTensor, *given: ScalarizedTensor
) -> tuple[()]:
    length = given[0].array if given else space.builder.const(instruction.attributes[0], I64)
    map_elements(_checked, index.array, length)
    return ()
