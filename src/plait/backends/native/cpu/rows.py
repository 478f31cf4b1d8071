"""Moving rows between a table and the lanes, where each lane has an address of its own.

Both directions use vectors that run along the rows. A gather loads a part of each lane's row and
transposes the parts in registers. A scatter transposes its rows out of the lanes, and adds them to
the table one lane after another, so that repeated indices are safe and sums have a fixed order.
If each example has a table of its own, that is transposed out of the lanes as a whole.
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
from plait.backends.native.llvm.buffer_assignment import LINE, BufferAssignment, rounded_up
from plait.backends.native.llvm.text import FunctionBody, LlvmValue
from plait.backends.native.scalarize.accesses import buffer_and_access, buffer_size
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import ScatterData
from plait.backends.native.target import Target


def write_gather(code: FunctionBody, buffers: BufferAssignment, x: Expr) -> None:
    """Write the stage that computes `x`, a `GATHER`."""
    (total, columns), width, size = x.data, buffers.width, BYTES[x.dtype]
    height = min(width, buffers.target.vector_bytes // size)
    across = min(columns, SEGMENT_BYTES // size)
    source, pitch = buffer_and_access(x.args[0])[0], 0
    pointers = [_address(code, buffers, y) for y in (*x.args, x)]
    if source.varying:
        pitch = _table_pitch(buffer_size(source) * size)
        lanes = PitchedMatrix(pointers[0], width * size)
        tables = PitchedMatrix(buffers.temporary(code, width * pitch), pitch)
        write_transpose(code, buffers, x.dtype, lanes, buffer_size(source), width, tables)
        pointers[0] = tables.pointer
    with (
        code.shared(pointers) as (code, (table, offsets, result), _),
        code.for_range(total // columns) as row,
        code.for_range(width, step=height) as lane,
    ):
        own = code.gep(offsets, code.add(code.mul(row, width), lane), 8)
        starts = [code.load(code.gep(own, i, 8), I64) for i in range(height)]
        first = code.gep(code.gep(result, row, columns * width * size), lane, size)
        with code.for_range(columns, step=across) as left:
            column = code.smin(left, columns - across) if columns % across else left
            part = code.gep(code.gep(table, lane, pitch), column, size)

            def row_address(i: int) -> str:
                return code.gep(code.gep(part, starts[i], size), i, pitch)

            target = PitchedMatrix(code.gep(first, column, width * size), width * size)
            transpose_tile(code, x.dtype, row_address, height, across, target)


def write_scatter(code: FunctionBody, buffers: BufferAssignment, x: Expr) -> None:
    """Write the stage for `x`, a `SCATTER_OUTPUT` or a `SCATTER`."""
    width, size = buffers.width, BYTES[x.dtype]
    row_bytes = width * rounded_up(x.data.columns * size)
    if isinstance(x.data, ScatterData):
        table = PitchedMatrix(ScatteredTables(code, buffers).of_this_slice(x.data.number), 0)
        room = buffers.temporary(code, row_bytes)
        _add_rows(code, buffers, x, x.data.size, table, room, "%count")
        return
    pitch = _table_pitch(x.data.size * size)
    room = buffers.temporary(code, row_bytes + width * pitch)
    tables = PitchedMatrix(code.gep(room, row_bytes), pitch)
    code.clear(tables.pointer, width * pitch)
    _add_rows(code, buffers, x, x.data.picked, tables, room, width)
    lanes = PitchedMatrix(buffers.address(code, x), width * size)
    write_transpose(code, buffers, x.dtype, tables, width, x.data.size, lanes)


def _address(code: FunctionBody, buffers: BufferAssignment, x: Expr) -> str:
    return buffers.address(code, buffer_and_access(x)[0])


def _table_pitch(size: int) -> int:
    """Return the bytes for one lane's table: an odd number of lines, to use all cache sets."""
    return rounded_up(size) | LINE


def _add_rows(
    code: FunctionBody,
    buffers: BufferAssignment,
    x: Expr,
    total: int,
    tables: PitchedMatrix,
    room: str,
    count: LlvmValue,
) -> None:
    """Add `total` elements of each of `count` lanes to its table. `room` holds a row of each."""
    columns, width, size = x.data.columns, buffers.width, BYTES[x.dtype]
    pitch = rounded_up(columns * size)
    pointers = [*[_address(code, buffers, y) for y in x.args], tables.pointer, room]
    with (
        code.shared(pointers, [count]) as (code, (rows, offsets, table, room), (count,)),
        code.for_range(total // columns) as row,
    ):
        lanes = PitchedMatrix(code.gep(rows, row, columns * width * size), width * size)
        is_short = min(columns, width) * size < SEGMENT_BYTES
        if not is_short:
            write_transpose(
                code, buffers, x.dtype, lanes, columns, width, PitchedMatrix(room, pitch)
            )
        own = code.gep(offsets, row, width * 8)
        with code.loop(count) as loop:
            target = code.gep(table, loop.index, tables.pitch)
            target = code.gep(target, code.load(code.gep(own, loop.index, 8), I64), size)
            if is_short:
                source = code.gep(lanes.pointer, loop.index, size)
                for column in range(columns):
                    element = code.gep(source, column, lanes.pitch)
                    _add_to(code, code.gep(target, column, size), element, x.dtype, 1)
            else:
                source = code.gep(room, loop.index, pitch)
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
