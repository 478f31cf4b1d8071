"""Moving a block between rows, as tensors hold examples, and lanes, as kernels hold them."""

from collections.abc import Sequence
from typing import NamedTuple

from plait.backends.native.kernel_ir import BYTES, ElementType, Slot
from plait.backends.native.llvm.buffer_assignment import Field, Frame, field
from plait.backends.native.llvm.text import Code, Operand, in_memory
from plait.backends.native.scalarize.expr import Expr

# Shuffles are cheap only inside pieces of this many bytes, so larger moves are left to the loads.
_PIECE = 16


class Matrix(NamedTuple):
    """Contiguous rows, `pitch` bytes apart."""

    pointer: str
    pitch: Operand


def write_input(code: Code, frame: Frame, x: Expr) -> None:
    slot = frame.form.inputs[x.data.number]
    tensor = field(code, len(Field) + x.data.number, "ptr")
    _move(code, frame, slot, tensor, x, frame.form.around_lanes(slot)[1], inward=True)


def write_export(code: Code, frame: Frame, x: Expr) -> None:
    (pack,), slot = x.args, frame.form.outputs[x.data.number]
    tensor = field(code, frame.output_field(x.data.number), "ptr")
    tensor = code.at(tensor, x.data.start, BYTES[x.dtype])
    columns = pack.data.size // frame.form.around_lanes(slot)[0]
    _move(code, frame, slot, tensor, pack, columns, inward=False)


def _move(
    code: Code, frame: Frame, slot: Slot, tensor: str, buffer: Expr, columns: int, inward: bool
) -> None:
    dtype, width, size = slot.dtype, frame.width, BYTES[slot.dtype]
    before, after = frame.form.around_lanes(slot)
    batch = field(code, Field.BATCH)
    with code.each(before) as plane:
        first = code.add(code.mul(plane, batch), "%first")
        rows = Matrix(code.at(tensor, first, after * size), after * size)
        lanes = Matrix(
            code.at(frame.address(code, buffer), plane, columns * width * size), width * size
        )
        with code.when(code.compare("eq", "%count", width)):
            if columns == after and (columns == 1 or (size > 1 and columns * size < _PIECE)):
                _shuffle(code, dtype, width, columns, rows.pointer, lanes.pointer, inward)
            elif inward:
                transpose(code, frame, dtype, rows, width, columns, lanes)
            else:
                transpose(code, frame, dtype, lanes, columns, width, rows)
        # In the last block, spare lanes repeat the last example, so they compute nothing strange.
        with code.when(code.compare("ne", "%count", width)):
            last = code.sub("%count", 1)
            with code.each(columns) as column, code.each(width if inward else "%count") as lane:
                in_row = _element(code, rows, code.least(lane, last), column, size)
                in_lane = _element(code, lanes, column, lane, size)
                source, target = (in_row, in_lane) if inward else (in_lane, in_row)
                code.store(code.load(source, in_memory(dtype)), target, in_memory(dtype))


def _element(code: Code, matrix: Matrix, row: Operand, column: Operand, size: int) -> str:
    return code.at(code.at(matrix.pointer, row, matrix.pitch), column, size)


def _shuffle(
    code: Code, dtype: ElementType, width: int, columns: int, rows: str, lanes: str, inward: bool
) -> None:
    """Rows shorter than a piece: the whole block is one long vector."""
    total, stored = width * columns, in_memory(dtype)
    source, target = (rows, lanes) if inward else (lanes, rows)
    period, stride = (width, columns) if inward else (columns, width)
    picks = [i % period * stride + i // period for i in range(total)]
    shuffled = code.shuffle(code.load(source, stored, total), "poison", stored, total, picks)
    code.store(shuffled, target, stored, total)


def transpose(
    code: Code,
    frame: Frame,
    dtype: ElementType,
    source: Matrix,
    rows: int,
    columns: int,
    target: Matrix,
) -> None:
    """Copy a matrix of `rows` by `columns` to its transpose. Tiles at the edges overlap."""
    size = BYTES[dtype]
    piece = _PIECE // size
    if size == 1 or min(rows, columns) < piece:
        with code.each(rows) as row, code.each(columns) as column:
            element = code.load(_element(code, source, row, column, size), in_memory(dtype))
            code.store(element, _element(code, target, column, row, size), in_memory(dtype))
        return
    height = min(frame.target.vector_bytes // size, 1 << (rows.bit_length() - 1))
    # One side is a block's lanes, and is unrolled.
    across = columns if columns <= frame.width else piece
    with code.each(rows, step=height) as top, code.each(columns, step=across) as left:
        row = code.least(top, rows - height) if rows % height else top
        start = code.least(left, columns - across) if columns % across else left
        corner = Matrix(_element(code, source, row, start, size), source.pitch)
        landing = Matrix(_element(code, target, start, row, size), target.pitch)
        for column in {min(at, across - piece): None for at in range(0, across, piece)}:
            pieces = [
                code.load(_element(code, corner, i, column, size), dtype, piece)
                for i in range(height)
            ]
            joined = [_concatenated(code, dtype, pieces[i::piece], piece) for i in range(piece)]
            for i, line in enumerate(_within_pieces(code, dtype, joined, height)):
                code.store(line, _element(code, landing, column + i, 0, size), dtype, height)


def _concatenated(code: Code, dtype: ElementType, parts: Sequence[str], width: int) -> str:
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2])
        parts = [code.shuffle(a, b, dtype, width, range(2 * width)) for a, b in pairs]
        width *= 2
    return parts[0]


def _within_pieces(code: Code, dtype: ElementType, lines: list[str], width: int) -> list[str]:
    """Transpose the square that the vectors form at each piece, by rounds of interleaving."""
    piece = len(lines)
    half = piece // 2
    low = [i // piece * piece + i % piece // 2 + i % 2 * width for i in range(width)]
    for _ in range(half.bit_length()):
        lines = [
            code.shuffle(lines[i], lines[i + half], dtype, width, [pick + up for pick in low])
            for i in range(half)
            for up in (0, half)
        ]
    return lines
