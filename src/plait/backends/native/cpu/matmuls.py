"""Writing a `Matmul` stage: varying rows times a uniform matrix of weights.

Every element of a row is a vector with one example in each lane, so a weight is a scalar that is
broadcast. A tile of the microkernel covers a few rows and a few columns. The weights are read in
place through their strides, so a transposed matrix needs no copy. The rows may lie anywhere in
scratch, and constant tables give their offsets. The loops are:

    for each chunk of the summed axis:            (only one, unless the weights are large)
        for each cache block of columns:          (likewise)
            for each tile of rows:
                for each tile of columns: microkernel

Rows and columns that are left over get smaller tiles of their own.
"""

import math

from plait.backends.native.cpu.microkernel import (
    SPARE_REGISTERS,
    Panel,
    load_from_table,
    scratch_offsets,
    tile_shape,
    write_tile,
)
from plait.backends.native.kernel_ir import BYTES
from plait.backends.native.llvm.buffer_assignment import LINE, BufferAssignment
from plait.backends.native.llvm.text import FunctionBody, LlvmValue
from plait.backends.native.scalarize.accesses import buffer_and_access, dense_access
from plait.backends.native.schedule.stages import Matmul, MatmulWeights

# Larger weights are cache-blocked. A cache block stays in L2 while all rows are multiplied by
# it, and the matching chunk of a row stays in L1.
_MOST_WEIGHT_BYTES = 128 * 1024
_CACHE_BLOCK_BYTES = 128 * 1024
_CHUNK_DEPTH = 32
_CHUNK_DEPTH_IF_CONTIGUOUS = 1024


def write_matmul(code: FunctionBody, buffers: BufferAssignment, matmul: Matmul) -> None:
    """Write the stage that computes all the sums of `matmul`."""
    weights, sources, targets = matmul.weights, [], []
    for result, row in matmul.rows.items():
        others = row.axes & ~(1 << weights.summed_axis)
        sources += scratch_offsets(buffers, *buffer_and_access(row), others)
        targets += scratch_offsets(buffers, result, dense_access(result), others)
    matrix = buffers.address(code, weights.buffer, weights.access.offset)
    pointers = ["%scratch", matrix, code.module.table(sources), code.module.table(targets)]
    with code.shared(pointers) as (body, pointers, _):
        _write_products(body, buffers, weights, len(sources), *pointers)


def _write_products(
    code: FunctionBody,
    buffers: BufferAssignment,
    weights: MatmulWeights,
    total: int,
    *pointers: str,
) -> None:
    """Write the loops for `total` rows. The two tables have the offsets of rows and of results."""
    (scratch, matrix, source_table, target_table), width = pointers, buffers.width
    dtype, lengths = weights.buffer.dtype, weights.buffer.builder.lengths
    size, depth, columns = BYTES[dtype], lengths[weights.summed_axis], lengths[weights.column_axis]
    strides = dict(weights.access.strides)
    depth_step = strides[weights.summed_axis] * size
    column_step = strides[weights.column_axis] * size
    source_step = weights.row_stride * width * size
    target_step = weights.result_stride * width * size
    registers_per_vector = max(1, width * size // buffers.target.vector_bytes)

    registers = buffers.target.registers
    height, _ = tile_shape(total, columns, registers, registers_per_vector)
    is_large, chunk = depth * columns * size > _MOST_WEIGHT_BYTES, depth
    if is_large:
        most = _CHUNK_DEPTH_IF_CONTIGUOUS if depth_step == size else _CHUNK_DEPTH
        chunk = math.ceil(depth / math.ceil(depth / most))

    def tile(top: LlvmValue, first: LlvmValue, count: int, left: LlvmValue, span: int) -> None:
        """Write `count` rows from `first` by `span` columns from `left`, for the chunk at `top`."""
        rows, results = (
            [
                code.gep(scratch, load_from_table(code, table, code.add(first, i)))
                for i in range(count)
            ]
            for table in (source_table, target_table)
        )
        starts = [code.gep(row, top, source_step) for row in rows]
        origin = code.gep(code.gep(matrix, top, depth_step), left, column_step)
        # The hardware prefetcher does not follow the long strides down a large matrix.
        prefetch_bytes = 2 * LINE if is_large and column_step == size else 0
        scalars = Panel(
            [code.gep(origin, j, column_step) for j in range(span)],
            depth_step,
            prefetch_bytes=prefetch_bytes,
        )
        results = [code.gep(result, left, target_step) for result in results]
        addresses = [[code.gep(result, j, target_step) for j in range(span)] for result in results]
        accumulates = chunk < depth and code.compare("ne", top, 0)
        remaining = code.smin(code.sub(depth, top), chunk)
        vectors = Panel(starts, source_step, [width] * count)
        write_tile(code, dtype, vectors, scalars, addresses, remaining, accumulates)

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
                end = code.smin(code.add(edge, cache_block), tiled)
                with code.for_range(end, edge, breadth) as left:
                    tile(top, first, count, left, breadth)
            if tiled < columns:
                with code.for_range(stop, start, count) as first:
                    tile(top, first, count, tiled, columns - tiled)
