"""Register-blocked matrix products: rows times shared weights, and sums of outer products."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from plait.backends.native.cpu.transposes import Matrix, transpose
from plait.backends.native.kernel_ir import BYTES, I64, ElementType
from plait.backends.native.llvm.buffer_assignment import LINE, Frame, Note, field, note, rounded_up
from plait.backends.native.llvm.text import Code, Operand, vector
from plait.backends.native.scalarize.buffers import Place, located, natural
from plait.backends.native.scalarize.expr import Expr, members
from plait.backends.native.schedule.stages import Product

# Weights beyond this size are taken block by block. A block stays in the second-level cache while
# every row meets it, and the part of a row that meets it stays in the first.
_MOST_WEIGHT_BYTES = 128 * 1024
_BLOCK_BYTES = 128 * 1024
_BLOCK_ROWS = 32
_BLOCK_ROWS_IF_CONTIGUOUS = 1024
_MOST_OUTER_DEPTH = 128
_HELD_ROWS = 64
# For broadcasts. One would do, but LLVM may load the next early, and then spill a running sum.
_SPARE_REGISTERS = 2


class _Panel(NamedTuple):
    """The operands along one side of a tile. Each moves by `step` bytes along the summed axis."""

    pointers: list[str]
    step: int
    widths: Sequence[int] = ()  # of vectors
    ahead: int = 0  # how many bytes beyond the first operand to prefetch


def _tile(
    code: Code,
    dtype: ElementType,
    vectors: _Panel,
    scalars: _Panel,
    results: list[list[str]],
    depth: Operand,
    adds: bool | str,
) -> None:
    """`results[i][j]` becomes, or if `adds` gains, the sum of vector i times scalar j."""
    cells = [(width, at) for width, row in zip(vectors.widths, results) for at in row]
    carried = []
    for width, pointer in cells:
        kind = vector(dtype, width)
        first = code.load(pointer, dtype, width) if adds else "zeroinitializer"
        if isinstance(adds, str):
            first = code.let(f"select i1 {adds}, {kind} {first}, {kind} zeroinitializer")
        carried.append((kind, first))
    with code.loop(depth, carried=carried) as loop:
        lines = [
            code.load(code.at(pointer, loop.index, vectors.step), dtype, width)
            for pointer, width in zip(vectors.pointers, vectors.widths)
        ]
        if scalars.ahead:
            first = code.at(scalars.pointers[0], loop.index, scalars.step)
            code.prefetch(code.at(first, scalars.ahead))
        for j, pointer in enumerate(scalars.pointers):
            scalar = code.load(code.at(pointer, loop.index, scalars.step), dtype)
            splats = {width: code.splat(scalar, dtype, width) for width in vectors.widths}
            for i, (line, width) in enumerate(zip(lines, vectors.widths)):
                at = i * len(scalars.pointers) + j
                terms = (line, splats[width], loop.values[at])
                loop.values[at] = code.intrinsic("fmuladd", dtype, width, *terms)
    for (width, pointer), total in zip(cells, loop.values):
        code.store(total, pointer, dtype, width)


def _spans(code: Code, length: int, size: int) -> Iterator[tuple[Operand, int]]:
    """The start and size of each tile: a loop over the whole ones, and then what is left."""
    whole = length - length % size
    if whole:
        with code.each(whole, step=size) as start:
            yield start, size
    if whole < length:
        yield whole, length - whole


def _tile_shape(vectors: int, scalars: int, registers: int, each: int = 1) -> tuple[int, int]:
    """The quickest counts of vectors and scalars in a tile. A vector fills `each` registers."""

    def cycles(shape: tuple[int, int]) -> float:
        def parts(length: int, size: int) -> list[tuple[int, int]]:
            return [(length // size, size), (length % size > 0, length % size)]

        return sum(
            m * n * (max(a * each * b, 1.2 * (a * each + b), 9) + 0.1 * (a * each + b))
            for m, a in parts(vectors, shape[0])
            for n, b in parts(scalars, shape[1])
        )

    shapes = [
        (a, b)
        for a in range(1, 7)
        for b in range(1, 13)
        if a * each * (b + 1) + _SPARE_REGISTERS <= registers or (a, b) == (1, 1)
    ]
    return min(shapes, key=cycles)


def _offsets(frame: Frame, buffer: Expr, place: Place, axes: int) -> list[int]:
    """The byte offsets in scratch of `place`, at each position of `axes`."""
    strides = dict(place.strides)
    along = Place(place.offset, tuple((axis, strides.get(axis, 0)) for axis in members(axes)))
    addresses = along.addresses(buffer.algebra).ravel() * frame.element_bytes(buffer)
    return (addresses + frame.home(buffer)[1]).tolist()


def _looked_up(code: Code, table: str, index: Operand) -> str:
    return code.load(code.at(table, index, 8), I64)


def write_product(code: Code, frame: Frame, product: Product) -> None:
    weights, width = product.weights, frame.width
    dtype, lengths = weights.buffer.dtype, weights.buffer.algebra.lengths
    size, depth, columns = BYTES[dtype], lengths[weights.depth], lengths[weights.column]
    sources, targets = [], []
    for result, row in product.rows.items():
        others = row.axes & ~(1 << weights.depth)
        sources += _offsets(frame, *located(row), others)
        targets += _offsets(frame, result, natural(result), others)
    source_table, target_table = code.module.table(sources), code.module.table(targets)
    strides = dict(weights.place.strides)
    down, across = strides[weights.depth] * size, strides[weights.column] * size
    source_step, target_step = (
        weights.row_stride * width * size,
        weights.result_stride * width * size,
    )
    each = max(1, width * size // frame.target.vector_bytes)
    matrix = frame.address(code, weights.buffer, weights.place.offset)

    registers = frame.target.registers
    height, _ = _tile_shape(len(sources), columns, registers, each)
    is_large, chunk = depth * columns * size > _MOST_WEIGHT_BYTES, depth
    if is_large:
        most = _BLOCK_ROWS_IF_CONTIGUOUS if down == size else _BLOCK_ROWS
        chunk = math.ceil(depth / math.ceil(depth / most))

    def tile(top: Operand, first: Operand, count: int, left: Operand, span: int) -> None:
        rows, results = (
            [code.at("%scratch", _looked_up(code, table, code.add(first, i))) for i in range(count)]
            for table in (source_table, target_table)
        )
        starts = [code.at(row, top, source_step) for row in rows]
        corner = code.at(code.at(matrix, top, down), left, across)
        # The processor does not follow a walk down the columns of a large matrix.
        ahead = 2 * LINE if is_large and across == size else 0
        scalars = _Panel([code.at(corner, j, across) for j in range(span)], down, ahead=ahead)
        results = [code.at(result, left, target_step) for result in results]
        cells = [[code.at(result, j, target_step) for j in range(span)] for result in results]
        adds = chunk < depth and code.compare("ne", top, 0)
        remaining = code.least(code.sub(depth, top), chunk)
        _tile(
            code,
            dtype,
            _Panel(starts, source_step, [width] * count),
            scalars,
            cells,
            remaining,
            adds,
        )

    whole = len(sources) - len(sources) % height
    with code.each(depth, step=chunk) as top:
        for start, stop, count in (0, whole, height), (whole, len(sources), len(sources) - whole):
            if start == stop:
                continue
            breadth = min(12, max(1, (registers - _SPARE_REGISTERS) // (count * each) - 1))
            breadth = math.ceil(columns / math.ceil(columns / breadth))
            tiled = columns - columns % breadth
            block = (
                max(1, _BLOCK_BYTES // (chunk * size * breadth)) * breadth if is_large else tiled
            )
            with code.each(tiled, step=block) as edge, code.each(stop, start, count) as first:
                end = code.least(code.add(edge, block), tiled)
                with code.each(end, edge, breadth) as left:
                    tile(top, first, count, left, breadth)
            if tiled < columns:
                with code.each(stop, start, count) as first:
                    tile(top, first, count, tiled, columns - tiled)


def write_outer(code: Code, frame: Frame, x: Expr) -> None:
    """Both factors go back to rows, so the sum can run over terms, and maybe over examples."""
    outer, width, size = x.data, frame.width, BYTES[x.dtype]
    height, breadth = x.algebra.lengths[outer.row], x.algebra.lengths[outer.column]
    sides: list[tuple[list[int], list[int]]] = [([], []), ([], [])]
    for pair in zip(x.args[::2], x.args[1::2]):
        summed = (pair[0].axes | pair[1].axes) & ~(1 << outer.row | 1 << outer.column)
        for factor, axis, (offsets, steps) in zip(pair, (outer.row, outer.column), sides):
            buffer, place = located(factor)
            offsets += _offsets(frame, buffer, place, summed)
            steps += [dict(place.strides)[axis] * width * size] * (len(offsets) - len(steps))
    terms = len(sides[0][0])
    chunk = math.ceil(terms / math.ceil(terms / max(1, _MOST_OUTER_DEPTH // width)))
    left_bytes = rounded_up(height * size)
    pitch = (left_bytes + rounded_up(breadth * size)) | 64
    # One pass over a large sum is worth the rows of several blocks.
    is_held = outer.is_summed and height * breadth * size > _MOST_WEIGHT_BYTES // 4
    blocks = max(1, _HELD_ROWS // (width * terms)) if is_held else 1
    block_bytes = width * chunk * pitch
    if blocks > 1:
        held = frame.lasting(code, blocks * block_bytes)
        since = code.sub("%first", code.load(note(code, Note.SLICE_START), I64))
        waiting: Operand = code.let(f"urem i64 {since}, {blocks * width}")
    else:
        held, waiting = frame.temporary(code, block_bytes), 0
    rows = code.at(held, waiting, terms * pitch)

    with code.each(terms, step=chunk) as start:
        count = code.least(code.sub(terms, start), chunk)
        with code.each(count) as term:
            for (offsets, steps), length, shift in zip(sides, (height, breadth), (0, left_bytes)):
                number = code.add(start, term)
                pointer = code.at("%scratch", _looked_up(code, code.module.table(offsets), number))
                is_even = len(set(steps)) == 1
                step = steps[0] if is_even else _looked_up(code, code.module.table(steps), number)
                target = Matrix(code.at(code.at(rows, term, pitch), shift), code.mul(count, pitch))
                transpose(code, frame, x.dtype, Matrix(pointer, step), length, width, target)
        if outer.is_summed:
            result = code.at("%partial", frame.partials[outer.number] + outer.start * size)
            examples = code.add(waiting, "%count")
            left = code.sub(code.load(note(code, Note.SLICE_STOP), I64), "%first")
            is_full = code.compare("eq", examples, blocks * width)
            with code.when(code.let(f"or i1 {is_full}, {code.compare('sle', left, width)}")):
                depth = code.mul(count, examples)
                _multiply_rows(code, frame, x, Matrix(held, pitch), depth, result, True)
        else:
            adds = chunk < terms and code.compare("ne", start, 0)
            tensor = code.at(
                field(code, frame.output_field(outer.number), "ptr"), outer.start, size
            )
            example_bytes = frame.form.around_lanes(frame.form.outputs[outer.number])[1] * size
            with code.each("%count") as lane:
                result = code.at(tensor, code.add("%first", lane), example_bytes)
                own = Matrix(code.at(rows, lane, code.mul(count, pitch)), pitch)
                _multiply_rows(code, frame, x, own, count, result, adds)


def _multiply_rows(
    code: Code, frame: Frame, x: Expr, rows: Matrix, depth: Operand, result: str, adds: bool | str
) -> None:
    """Each of `depth` rows holds one factor and then the other. `result` gets their products."""
    size, lengths = BYTES[x.dtype], x.algebra.lengths
    height, breadth, native = (
        lengths[x.data.row],
        lengths[x.data.column],
        frame.target.vector_bytes // size,
    )
    across, down = _tile_shape(math.ceil(breadth / native), height, frame.target.registers)
    right = code.at(rows.pointer, rounded_up(height * size))
    assert isinstance(rows.pitch, int)
    for top, count in _spans(code, height, down):
        column = code.at(rows.pointer, top, size)
        scalars = _Panel([code.at(column, i, size) for i in range(count)], rows.pitch)
        for left, span in _spans(code, breadth, across * native):
            widths = [native] * (span // native) + [
                1 << b for b in range(6, -1, -1) if span % native >> b & 1
            ]
            starts = [sum(widths[:i]) for i in range(len(widths))]
            line = code.at(right, left, size)
            vectors = _Panel([code.at(line, start, size) for start in starts], rows.pitch, widths)
            corner = code.at(code.at(result, top, breadth * size), left, size)
            cells = [
                [code.at(corner, start + i * breadth, size) for i in range(count)]
                for start in starts
            ]
            _tile(code, x.dtype, vectors, scalars, cells, depth, adds)
