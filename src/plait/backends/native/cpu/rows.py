"""Moving rows between a table and the lanes, where each lane has an address of its own.

Both directions use vectors that run along the rows. A gather loads a part of each lane's row and
transposes the parts in registers. A scatter transposes its rows out of the lanes, and adds them to
the table one lane after another, so that repeated indices are safe and sums have a fixed order.
"""

from collections.abc import Iterator

from plait.backends.native.cpu.tables import ScatteredTables
from plait.backends.native.cpu.transposes import (
    SEGMENT_BYTES,
    PitchedMatrix,
    transpose_tile,
    write_transpose,
)
from plait.backends.native.kernel_ir import BYTES, I64, ElementType
from plait.backends.native.llvm.buffer_assignment import BufferAssignment, rounded_up
from plait.backends.native.llvm.text import FunctionBody, LlvmValue
from plait.backends.native.scalarize.accesses import buffer_and_access
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.target import Target


def write_gather(code: FunctionBody, buffers: BufferAssignment, x: Expr) -> None:
    """Write the stage that computes `x`, a `GATHER`."""
    (total, columns), width, size = x.data, buffers.width, BYTES[x.dtype]
    segment = SEGMENT_BYTES // size
    height = min(width, buffers.target.vector_bytes // size)
    across = min(columns, segment)
    pointers = [buffers.address(code, buffer_and_access(y)[0]) for y in (*x.args, x)]
    with (
        code.shared(pointers) as (code, (table, offsets, result), _),
        code.for_range(total // columns) as row,
        code.for_range(width, step=height) as lane,
    ):
        own = code.gep(offsets, code.add(code.mul(row, width), lane), 8)
        starts = [code.load(code.gep(own, i, 8), I64) for i in range(height)]
        lanes = code.gep(code.gep(result, row, columns * width * size), lane, size)
        with code.for_range(columns, step=across) as left:
            column = code.smin(left, columns - across) if columns % across else left
            part = code.gep(table, column, size)
            target = PitchedMatrix(code.gep(lanes, column, width * size), width * size)
            transpose_tile(
                code, x.dtype, lambda i: code.gep(part, starts[i], size), height, across, target
            )


def write_scatter(code: FunctionBody, buffers: BufferAssignment, x: Expr) -> None:
    """Write the stage that adds the rows of `x`, a `SCATTER_OUTPUT`, to the slice's own table."""
    (number, total, columns), width, size = x.data, buffers.width, BYTES[x.dtype]
    pitch = rounded_up(columns * size)
    pointers = [
        *[buffers.address(code, buffer_and_access(y)[0]) for y in x.args],
        ScatteredTables(code, buffers).of_this_slice(number),
        buffers.temporary(code, width * pitch),
    ]
    with (
        code.shared(pointers, ["%count"]) as (code, (rows, offsets, table, transposed), (count,)),
        code.for_range(total // columns) as row,
    ):
        lanes = PitchedMatrix(code.gep(rows, row, columns * width * size), width * size)
        is_short = min(columns, width) * size < SEGMENT_BYTES
        if not is_short:
            write_transpose(
                code, buffers, x.dtype, lanes, columns, width, PitchedMatrix(transposed, pitch)
            )
        own = code.gep(offsets, row, width * 8)
        with code.loop(count) as loop:
            target = code.gep(table, code.load(code.gep(own, loop.index, 8), I64), size)
            if is_short:
                source = code.gep(lanes.pointer, loop.index, size)
                for column in range(columns):
                    element = code.gep(source, column, lanes.pitch)
                    _add_to(code, code.gep(target, column, size), element, x.dtype, 1)
            else:
                source = code.gep(transposed, loop.index, pitch)
                add_row(code, target, source, x.dtype, columns, buffers.target)


def add_row(
    code: FunctionBody, row: str, terms: str, dtype: ElementType, columns: int, target: Target
) -> None:
    """Add the `columns` elements at `terms` to those at `row`."""
    for column, width in _vectors(code, columns, target.vector_bytes // BYTES[dtype]):
        sums, new = (code.gep(x, column, BYTES[dtype]) for x in (row, terms))
        _add_to(code, sums, new, dtype, width)


def _vectors(code: FunctionBody, length: int, native: int) -> Iterator[tuple[LlvmValue, int]]:
    """Yield the start and the width of vectors that cover a row, in a loop if it is long."""
    done = length - length % (4 * native) if length >= 8 * native else 0
    if done:
        with code.for_range(done, step=4 * native) as start:
            yield from ((code.add(start, i * native), native) for i in range(4))
    while done < length:
        width = min(native, 1 << (length - done).bit_length() - 1)
        yield done, width
        done += width


def _add_to(code: FunctionBody, sums: str, terms: str, dtype: ElementType, width: int) -> None:
    old, new = code.load(sums, dtype, width), code.load(terms, dtype, width)
    code.store(code.add_elements(old, new, dtype, width), sums, dtype, width)
