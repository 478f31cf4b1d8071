"""Copying a block of examples between a tensor and scratch, which is a transpose.

A tensor holds each example as a row (array of structures). Scratch holds each element as a vector
with one example in each lane (structure of arrays).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from plait.backends.native.kernel_ir import BLOCKED_MULTIPLE, BYTES, ElementType, ValueRef
from plait.backends.native.llvm.abi import TableEntry, load_entry
from plait.backends.native.llvm.buffer_assignment import BufferAssignment
from plait.backends.native.llvm.text import FunctionBody, LlvmValue, storage_type
from plait.backends.native.scalarize.expr import Expr

# Shuffles are cheap only within 128-bit segments of a register, so loads do the larger moves.
SEGMENT_BYTES = 16


class PitchedMatrix(NamedTuple):
    """A matrix in memory whose rows are contiguous, and start `pitch` bytes apart."""

    pointer: str
    pitch: LlvmValue


def write_input(code: FunctionBody, buffers: BufferAssignment, x: Expr) -> None:
    """Write the stage that copies the block's part of `x`, a varying `INPUT`, to scratch."""
    ref = buffers.kernel_ir.inputs[x.data.number]
    tensor = load_entry(code, len(TableEntry) + x.data.number, "ptr")
    _copy_block(
        code, buffers, ref, tensor, x, buffers.kernel_ir.around_lanes(ref)[1], is_input=True
    )


def write_output(code: FunctionBody, buffers: BufferAssignment, x: Expr) -> None:
    """Write the stage that copies the allocation of `x`, a varying `OUTPUT`, to its tensor."""
    (allocation,), ref = x.args, buffers.kernel_ir.outputs[x.data.number]
    tensor = load_entry(code, buffers.output_entry(x.data.number), "ptr")
    tensor = code.gep(tensor, x.data.start, BYTES[x.dtype])
    columns = allocation.data.size // buffers.kernel_ir.around_lanes(ref)[0]
    _copy_block(code, buffers, ref, tensor, allocation, columns, is_input=False)


def _copy_block(
    code: FunctionBody,
    buffers: BufferAssignment,
    ref: ValueRef,
    tensor: str,
    buffer: Expr,
    columns: int,
    is_input: bool,
) -> None:
    """Copy `columns` elements of each example, from `tensor` if `is_input` and else to it."""
    width, size = buffers.width, BYTES[ref.dtype]
    before, after = buffers.kernel_ir.around_lanes(ref)
    batch = load_entry(code, TableEntry.BATCH)
    if ref.value in buffers.kernel_ir.blocked:
        end = code.assign(f"and i64 {batch}, {-BLOCKED_MULTIPLE}")
        with code.if_then(code.compare("slt", "%first", end)):
            pointers = [tensor, buffers.address(code, buffer)]
            with code.shared(pointers, ["%first"]) as (body, (blocks, lanes), (first,)):
                _copy_blocked(body, buffers, ref, blocks, lanes, first, is_input)
            code.emit("ret void")
            code.start_block(code.new_name())
    with code.for_range(before) as plane:
        rows = code.gep(tensor, code.add(code.mul(plane, batch), "%first"), after * size)
        lanes = code.gep(buffers.address(code, buffer), plane, columns * width * size)
        if after * size < SEGMENT_BYTES:  # a call would take as long as the copy
            _copy_plane(code, buffers, ref, rows, lanes, "%count", columns, is_input)
        else:
            with code.shared([rows, lanes], ["%count"]) as (body, (rows, lanes), (count,)):
                _copy_plane(body, buffers, ref, rows, lanes, count, columns, is_input)


def _copy_blocked(
    code: FunctionBody,
    buffers: BufferAssignment,
    ref: ValueRef,
    tensor: str,
    lanes: str,
    first: LlvmValue,
    is_input: bool,
) -> None:
    """Copy a block of a value that is in lane order already, with one register of examples each."""
    size, columns = BYTES[ref.dtype], buffers.kernel_ir.around_lanes(ref)[1]
    assert BLOCKED_MULTIPLE % buffers.width == 0
    stored = buffers.target.vector_bytes // size
    width = min(stored, buffers.width)
    lane = code.assign(f"and i64 {first}, {stored - 1}")
    start = code.gep(code.gep(tensor, code.sub(first, lane), columns * size), lane, size)
    unrolled = max(n for n in range(1, 9) if columns % n == 0)
    for part in range(0, buffers.width, width):
        outside = PitchedMatrix(code.gep(start, part * columns * size), stored * size)
        inside = PitchedMatrix(code.gep(lanes, part * size), buffers.width * size)
        source, target = (outside, inside) if is_input else (inside, outside)
        with code.for_range(columns, step=unrolled) as left:
            for column in (code.add(left, i) for i in range(unrolled)):
                value = code.load(_element(code, source, column, 0, size), ref.dtype, width)
                code.store(value, _element(code, target, column, 0, size), ref.dtype, width)


def _copy_plane(
    code: FunctionBody,
    buffers: BufferAssignment,
    ref: ValueRef,
    in_rows: str,
    in_lanes: str,
    count: LlvmValue,
    columns: int,
    is_input: bool,
) -> None:
    """Copy `columns` elements of `count` examples, between their rows and their lanes."""
    dtype, width, size = ref.dtype, buffers.width, BYTES[ref.dtype]
    after = buffers.kernel_ir.around_lanes(ref)[1]
    rows, lanes = PitchedMatrix(in_rows, after * size), PitchedMatrix(in_lanes, width * size)
    with code.if_then(code.compare("eq", count, width)):
        if columns == after and (columns == 1 or (size > 1 and columns * size < SEGMENT_BYTES)):
            _shuffle(code, dtype, width, columns, rows.pointer, lanes.pointer, is_input)
        elif is_input:
            _transpose(code, buffers, dtype, rows, width, columns, lanes)
        else:
            _transpose(code, buffers, dtype, lanes, columns, width, rows)
    # In a partial block, spare lanes repeat the last example, so that they hold valid data.
    with code.if_then(code.compare("ne", count, width)):
        last = code.sub(count, 1)
        with (
            code.for_range(columns) as column,
            code.for_range(width if is_input else count) as lane,
        ):
            in_row = _element(code, rows, code.smin(lane, last), column, size)
            in_lane = _element(code, lanes, column, lane, size)
            source, target = (in_row, in_lane) if is_input else (in_lane, in_row)
            code.store(code.load(source, storage_type(dtype)), target, storage_type(dtype))


def _element(
    code: FunctionBody, matrix: PitchedMatrix, row: LlvmValue, column: LlvmValue, size: int
) -> str:
    return code.gep(code.gep(matrix.pointer, row, matrix.pitch), column, size)


def _shuffle(
    code: FunctionBody,
    dtype: ElementType,
    width: int,
    columns: int,
    rows: str,
    lanes: str,
    is_input: bool,
) -> None:
    """Transpose rows shorter than a segment, by one shuffle of the whole block."""
    total, stored = width * columns, storage_type(dtype)
    source, target = (rows, lanes) if is_input else (lanes, rows)
    period, stride = (width, columns) if is_input else (columns, width)
    indices = [i % period * stride + i // period for i in range(total)]
    shuffled = code.shuffle(code.load(source, stored, total), "poison", stored, total, indices)
    code.store(shuffled, target, stored, total)


def write_transpose(
    code: FunctionBody,
    buffers: BufferAssignment,
    dtype: ElementType,
    source: PitchedMatrix,
    rows: int,
    columns: int,
    target: PitchedMatrix,
) -> None:
    """Copy a matrix of `rows` by `columns` to its transpose, in a function that is shared."""
    pointers, pitches = [source.pointer, target.pointer], [source.pitch, target.pitch]
    with code.shared(pointers, pitches) as (body, names, numbers):
        source, target = map(PitchedMatrix, names, numbers)
        _transpose(body, buffers, dtype, source, rows, columns, target)


def _transpose(
    code: FunctionBody,
    buffers: BufferAssignment,
    dtype: ElementType,
    source: PitchedMatrix,
    rows: int,
    columns: int,
    target: PitchedMatrix,
) -> None:
    """Copy a matrix of `rows` by `columns` to its transpose. Tiles at the edges overlap."""
    size = BYTES[dtype]
    segment = SEGMENT_BYTES // size
    if size == 1 or min(rows, columns) < segment:
        with code.for_range(rows) as row, code.for_range(columns) as column:
            element = code.load(_element(code, source, row, column, size), storage_type(dtype))
            code.store(element, _element(code, target, column, row, size), storage_type(dtype))
        return
    height = min(buffers.target.vector_bytes // size, 1 << (rows.bit_length() - 1))
    # One dimension is the lanes of a block. If it is the columns, they are all unrolled.
    across = columns if columns <= buffers.width else segment
    with code.for_range(rows, step=height) as top, code.for_range(columns, step=across) as left:
        row = code.smin(top, rows - height) if rows % height else top
        start = code.smin(left, columns - across) if columns % across else left
        corner = _element(code, source, row, start, size)
        target_tile = PitchedMatrix(_element(code, target, start, row, size), target.pitch)
        transpose_tile(
            code, dtype, lambda i: code.gep(corner, i, source.pitch), height, across, target_tile
        )


def transpose_tile(
    code: FunctionBody,
    dtype: ElementType,
    row_address: Callable[[int], str],
    height: int,
    columns: int,
    target: PitchedMatrix,
) -> None:
    """Copy `height` rows, which may lie anywhere, to the columns of `target`, in straight code.

    `height` is a power of two.
    """
    size = BYTES[dtype]
    segment = SEGMENT_BYTES // size
    read = min(columns, segment)
    for column in {min(at, columns - read): None for at in range(0, columns, read)}:
        segments = [
            _load_segment(code, code.gep(row_address(i), column, size), dtype, read)
            for i in range(height)
        ]
        segments *= max(1, segment // height)
        joined = [_concatenated(code, dtype, segments[i::segment], segment) for i in range(segment)]
        for i, line in enumerate(_transposed_segments(code, dtype, joined, len(segments))[:read]):
            if height < segment:
                line = code.shuffle(line, "poison", dtype, segment, range(height))
            code.store(line, _element(code, target, column + i, 0, size), dtype, height)


def _load_segment(code: FunctionBody, pointer: str, dtype: ElementType, count: int) -> str:
    """Return a segment that starts with `count` elements. Nothing after those is read."""
    segment = SEGMENT_BYTES // BYTES[dtype]
    if count == segment:
        return code.load(pointer, dtype, segment)
    indices = [min(i, count) for i in range(segment)]
    return code.shuffle(code.load(pointer, dtype, count), "poison", dtype, count, indices)


def _concatenated(code: FunctionBody, dtype: ElementType, parts: Sequence[str], width: int) -> str:
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2])
        parts = [code.shuffle(a, b, dtype, width, range(2 * width)) for a, b in pairs]
        width *= 2
    return parts[0]


def _transposed_segments(
    code: FunctionBody, dtype: ElementType, lines: list[str], width: int
) -> list[str]:
    """Transpose the square that `lines` form in each segment, by rounds of interleaving."""
    segment = len(lines)
    half = segment // 2
    low = [i // segment * segment + i % segment // 2 + i % 2 * width for i in range(width)]
    for _ in range(half.bit_length()):
        lines = [
            code.shuffle(lines[i], lines[i + half], dtype, width, [index + up for index in low])
            for i in range(half)
            for up in (0, half)
        ]
    return lines
