"""Writing a `Matmul` stage: varying rows times a matrix, such as a layer's weights.

Every element of a row is a vector with one example in each lane, so a uniform weight is a scalar
that is broadcast. A tile of the microkernel covers a few rows and a few columns. The matrix is read
in place through its strides, so a transposed one needs no copy. The rows may lie anywhere in
scratch, and constant tables give their offsets. For each matrix of a stack, the loops are:

    for each chunk of the summed axis:            (only one, unless the matrix is large)
        for each cache block of columns:          (likewise)
            for each tile of rows:
                for each tile of columns: microkernel

Rows and columns that are left over get smaller tiles of their own.
"""

import math

import numpy as np

from plait.backends.native.cpu.microkernel import (
    SPARE_REGISTERS,
    Panel,
    Tile,
    byte_offsets,
    load_from_table,
    tile_shape,
)
from plait.backends.native.kernel_ir import BYTES
from plait.backends.native.llvm.buffer_assignment import LINE, BufferAssignment
from plait.backends.native.llvm.text import FunctionBody, LlvmValue, vector_type
from plait.backends.native.scalarize.accesses import (
    along_axis,
    buffer_and_access,
    composed,
    dense_access,
)
from plait.backends.native.scalarize.expr import axes_in
from plait.backends.native.schedule.stages import Matmul, MatmulWeights

# Larger weights are cache-blocked. A cache block stays in L2 while all rows are multiplied by
# it, and the matching chunk of a row stays in L1.
_MOST_WEIGHT_BYTES = 128 * 1024
_CACHE_BLOCK_BYTES = 128 * 1024
_CHUNK_DEPTH = 32
_CHUNK_DEPTH_IF_CONTIGUOUS = 1024
# The rows of a tile stay in L1 while a varying matrix, which takes far more room, passes through.
_MOST_ROW_TILE_BYTES = 24 * 1024
# Vectors that are a multiple of this far apart fall into few sets of L1, and evict each other.
_CONFLICTING_STEP = 512


def write_matmul(code: FunctionBody, buffers: BufferAssignment, matmul: Matmul) -> None:
    """Write the stage that computes all the sums of `matmul`."""
    weights, sources, targets = matmul.weights, [], []
    stack = weights.access.axes & ~(1 << weights.summed_axis | 1 << weights.column_axis)
    matrices = byte_offsets(buffers, weights.buffer, weights.access, [*axes_in(stack)]).ravel()
    for result, row in matmul.rows.items():
        axes = [*axes_in(stack), *axes_in(row.axes & ~weights.access.axes)]
        sources.append(byte_offsets(buffers, *buffer_and_access(row), axes))
        targets.append(byte_offsets(buffers, result, dense_access(result), axes))
    tables = [
        np.hstack([offsets.reshape(len(matrices), -1) for offsets in side])
        for side in (sources, targets)
    ]
    total, names = tables[0].shape[1], [code.module.table(t.ravel().tolist()) for t in tables]
    first = buffers.address(code, weights.buffer, weights.access.offset)
    with code.for_range(len(matrices)) as i:
        offset = i and load_from_table(code, code.module.table(matrices - matrices[0]), i)
        pointers = ["%scratch", code.gep(first, offset)]
        pointers += [code.gep(name, i, 8 * total) for name in names]
        if weights.buffer.varying:
            pointers.append(buffers.temporary(code, _MOST_ROW_TILE_BYTES))
        with code.shared(pointers) as (body, pointers, _):
            _write_products(body, buffers, weights, total, _is_gram(matmul), *pointers)


def _is_gram(matmul: Matmul) -> bool:
    """Return whether the rows are the matrix's own columns, so that the result is symmetric."""
    weights, (row, *others) = matmul.weights, matmul.rows.values()
    own = [*axes_in(row.axes & ~weights.access.axes)]
    if others or len(own) != 1 or row.builder.lengths[own[0]] != weights.columns:
        return False
    buffer, access = buffer_and_access(row)
    as_columns = composed(access, {own[0]: along_axis(weights.column_axis)})
    return buffer is weights.buffer and as_columns == weights.access


def _write_products(
    code: FunctionBody,
    buffers: BufferAssignment,
    weights: MatmulWeights,
    total: int,
    is_gram: bool,
    *pointers: str,
) -> None:
    """Write the loops for `total` rows. The two tables have the offsets of rows and of results.

    With `is_gram`, the tiles below the diagonal are skipped, and filled in from those above it.
    """
    (scratch, matrix, source_table, target_table, *temporary), width = pointers, buffers.width
    dtype, lengths = weights.buffer.dtype, weights.buffer.builder.lengths
    size, depth = buffers.element_bytes(weights.buffer), lengths[weights.summed_axis]
    columns, vector = weights.columns, width * BYTES[dtype]
    strides, varying = dict(weights.access.strides), weights.buffer.varying
    depth_step = strides[weights.summed_axis] * size
    column_step = strides[weights.column_axis] * size
    source_step, target_step = weights.row_stride * vector, weights.result_stride * vector
    registers_per_vector = max(1, vector // buffers.target.vector_bytes)

    registers = buffers.target.registers
    height, _ = tile_shape(total, columns, registers, registers_per_vector, is_streamed=varying)
    is_large, most = not varying and depth * columns * size > _MOST_WEIGHT_BYTES, depth
    if is_large:
        most = _CHUNK_DEPTH_IF_CONTIGUOUS if depth_step == size else _CHUNK_DEPTH
    elif varying:
        most = _MOST_ROW_TILE_BYTES // (height * vector)
    chunk = math.ceil(depth / math.ceil(depth / most))
    is_packed = varying and source_step % _CONFLICTING_STEP == 0 and chunk > 8 and columns > 12

    def addresses(table: str, first: LlvmValue, count: int) -> list[str]:
        offsets = [load_from_table(code, table, code.add(first, i)) for i in range(count)]
        return [code.gep(scratch, offset) for offset in offsets]

    def row_panel(top: LlvmValue, first: LlvmValue, count: int) -> Panel:
        """Return the chunk at `top` of `count` rows from `first`, copied together if need be."""
        starts = [code.gep(row, top, source_step) for row in addresses(source_table, first, count)]
        if not is_packed:
            return Panel(starts, source_step)
        packed = Panel([code.gep(temporary[0], i, vector) for i in range(count)], count * vector)
        with code.for_range(code.smin(code.sub(depth, top), chunk)) as k:
            for source, target in zip(starts, packed.pointers):
                value = code.load(code.gep(source, k, source_step), dtype, width)
                code.store(value, code.gep(target, k, packed.step), dtype, width)
        return packed

    def write_tile(
        rows: Panel, top: LlvmValue, first: LlvmValue, left: LlvmValue, span: int
    ) -> None:
        """Multiply the `rows` from `first` by `span` columns from `left`, in the chunk at `top`."""
        count = len(rows.pointers)
        origin = code.gep(code.gep(matrix, top, depth_step), left, column_step)
        # The hardware prefetcher does not follow the long strides down a large matrix.
        prefetch_bytes = 2 * LINE if is_large and column_step == size else 0
        starts = [code.gep(origin, j, column_step) for j in range(span)]
        results = [code.gep(y, left, target_step) for y in addresses(target_table, first, count)]
        places = [code.gep(result, j, target_step) for result in results for j in range(span)]
        tile = Tile(code, dtype, [width] * count, span)
        if chunk < depth:
            is_later, kind = code.compare("ne", top, 0), vector_type(dtype, width)
            tile.sums = [
                code.assign(f"select i1 {is_later}, {kind} {old}, {kind} zeroinitializer")
                for old in (code.load(place, dtype, width) for place in places)
            ]
        remaining = code.smin(code.sub(depth, top), chunk)
        tile.add_products(rows, Panel(starts, depth_step, not varying, prefetch_bytes), remaining)
        for place, value in zip(places, tile.sums):
            code.store(value, place, dtype, width)

    whole = total - total % height
    with code.for_range(depth, step=chunk) as top:
        for start, stop, count in (0, whole, height), (whole, total, total - whole):
            if start == stop:
                continue
            breadth = min(
                12, max(1, (registers - SPARE_REGISTERS) // (count * registers_per_vector) - 1)
            )
            breadth = math.ceil(columns / math.ceil(columns / breadth))
            tiled = columns - columns % breadth
            cache_block = (
                max(1, _CACHE_BLOCK_BYTES // (chunk * size * breadth)) * breadth
                if is_large
                else tiled
            )
            with (
                code.for_range(tiled, step=cache_block) as edge,
                code.for_range(stop, start, count) as first,
            ):
                rows = row_panel(top, first, count)
                end = code.smin(code.add(edge, cache_block), tiled)
                if is_gram:
                    edge = code.mul(code.assign(f"udiv i64 {first}, {breadth}"), breadth)
                with code.for_range(end, edge, breadth) as left:
                    write_tile(rows, top, first, left, breadth)
                if tiled < columns:
                    with code.if_then(code.compare("eq", end, tiled)):
                        write_tile(rows, top, first, tiled, columns - tiled)
    if is_gram:
        with code.for_range(total) as i, code.for_range(i) as j:
            (lower,), (upper,) = addresses(target_table, i, 1), addresses(target_table, j, 1)
            value = code.load(code.gep(upper, i, target_step), dtype, width)
            code.store(value, code.gep(lower, j, target_step), dtype, width)
