"""Writing an `OUTER_OUTPUT` stage: a sum of outer products `u ⊗ v`, such as a weight gradient.

The result is a row-major matrix, so here the vectors run along its rows and not along the examples.
Each `v` is transposed out of the lanes, into a buffer with one row for each term and example. Each
`u` stays in the lanes, from which the microkernel broadcasts its elements. It sums:

- For a per-example output, over each example's own terms, straight into the output tensor.
- For a sum over the batch, over all the block's terms and examples, into the slice's partial sums.
  If the matrix is large, the factors of several blocks are buffered and multiplied together.
"""

import math
import statistics
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from plait.backends.native.cpu.microkernel import (
    Panel,
    Tile,
    byte_offsets,
    load_from_table,
    tile_shape,
)
from plait.backends.native.cpu.partials import partial_sums
from plait.backends.native.cpu.transposes import PitchedMatrix, write_transpose
from plait.backends.native.kernel_ir import BYTES, F64, I64, ElementType
from plait.backends.native.llvm.abi import WorkerVariable, load_entry, worker_variable
from plait.backends.native.llvm.buffer_assignment import LINE, BufferAssignment, rounded_up
from plait.backends.native.llvm.text import FunctionBody, LlvmValue, constant, vector_type
from plait.backends.native.scalarize.accesses import buffer_and_access
from plait.backends.native.scalarize.expr import Expr, axes_in, split_scale

_STRIP_BYTES = 256  # of a row of the result
_MOST_TRANSPOSED_BYTES = 20 * 1024  # for one pass over a strip. More terms are taken in chunks.
_MOST_DEPTH_PER_EXAMPLE = 32
_MOST_LEFT_BYTES = 24 * 1024  # beyond which a per-example output transposes both factors
_BUFFERED_ROWS = 64  # rows to collect before adding to a large sum
_LARGEST_UNBUFFERED_BYTES = 32 * 1024


class _OuterFactors(NamedTuple):
    """One factor of every term: where it starts in scratch, and the bytes between its elements."""

    offsets: list[int]
    steps: list[int]


class _Operands(NamedTuple):
    """What one multiplication reads: `terms` left factors, and the transposed right ones."""

    scratch: str
    offsets: str  # a table, of the left factors in scratch
    steps: str | int  # a table too, unless they are all equal
    right: str  # a row for each term and lane
    terms: LlvmValue
    breadth: int  # of those rows
    pitch: int


def write_outer_output(code: FunctionBody, buffers: BufferAssignment, x: Expr) -> None:
    """Write the stage that computes `x`, an `OUTER_OUTPUT`."""
    left, right, scales = _terms(buffers, x)
    columns = breadth = x.builder.lengths[x.data.column]
    if x.data.is_summed and len(scales) * buffers.width >= _BUFFERED_ROWS:
        # A strip of columns is transposed just before it is multiplied, so that it stays in L1.
        strips = math.ceil(columns * BYTES[x.dtype] / _STRIP_BYTES)
        breadth = rounded_up(math.ceil(columns / strips), LINE // BYTES[x.dtype])
    for column, span in _spans(code, columns, breadth):
        _write_strip(code, buffers, x, (left, right, scales), column, span)


def _write_strip(
    code: FunctionBody,
    buffers: BufferAssignment,
    x: Expr,
    factors: tuple[_OuterFactors, _OuterFactors, list[float]],
    column: LlvmValue,
    breadth: int,
) -> None:
    """Write `breadth` columns of `x`, from `column` on."""
    outer, width, size = x.data, buffers.width, BYTES[x.dtype]
    height, (left, right, scales) = x.builder.lengths[outer.row], factors
    terms, scale = len(scales), statistics.mode(scales)
    pitch = rounded_up(breadth * size) | LINE  # an odd number of cache lines
    most = _MOST_TRANSPOSED_BYTES // (width * min(pitch, _STRIP_BYTES + LINE))
    most = max(1, most) if outer.is_summed else _MOST_DEPTH_PER_EXAMPLE
    chunk = math.ceil(terms / math.ceil(terms / most))
    # Each multiplication reads and writes the whole sum, so a large one waits for more rows.
    is_buffered = outer.is_summed and height * breadth * size > _LARGEST_UNBUFFERED_BYTES
    blocks = max(1, _BUFFERED_ROWS // (width * terms)) if is_buffered else 1
    chunk = terms if blocks > 1 else chunk
    term_bytes = width * pitch | LINE
    # In the lanes, each element of an example is in another cache line, and many would leave L1.
    is_deep = not outer.is_summed and chunk * height * LINE > _MOST_LEFT_BYTES
    left_pitch = rounded_up(height * size) if is_deep else 0
    left_bytes = width * left_pitch | LINE if is_deep else 0
    pending: LlvmValue = 0  # the terms of earlier blocks
    begin = code.load(worker_variable(code, WorkerVariable.SLICE_START), I64)
    block = code.assign(f"udiv i64 {code.sub('%first', begin)}, {width}")
    if blocks > 1:
        transposed = buffers.persistent(code, blocks * terms * term_bytes)
        pending = code.mul(code.assign(f"urem i64 {block}, {blocks}"), terms)
        left = _kept(code, buffers, x, left, blocks, pending)
    else:
        transposed = buffers.temporary(code, chunk * (term_bytes + left_bytes))
    lefts = code.gep(transposed, chunk * term_bytes)

    with code.for_range(terms, step=chunk) as first:
        count = code.smin(code.sub(terms, first), chunk)
        with code.for_range(count) as term:
            number = code.add(first, term)
            rows = PitchedMatrix(code.gep(transposed, code.add(pending, term), term_bytes), pitch)
            start, step = (_entry(code, numbers, number) for numbers in right)
            source = PitchedMatrix(code.gep(code.gep("%scratch", start), column, step), step)
            write_transpose(code, buffers, x.dtype, source, breadth, width, rows)
            if is_deep:
                source = PitchedMatrix(
                    code.gep("%scratch", _entry(code, left.offsets, number)),
                    _entry(code, left.steps, number),
                )
                own_rows = PitchedMatrix(code.gep(lefts, term, left_bytes), left_pitch)
                write_transpose(code, buffers, x.dtype, source, height, width, own_rows)
            if len(set(scales)) > 1:
                _rescale(
                    code, buffers, x.dtype, rows, breadth, [each / scale for each in scales], number
                )
        steps = left.steps[0] if len(set(left.steps)) == 1 else code.module.table(left.steps)
        operands = _Operands(
            "%scratch",
            code.gep(code.module.table(left.offsets), first, 8),
            steps if isinstance(steps, int) else code.gep(steps, first, 8),
            transposed,
            code.add(pending, count),
            breadth,
            pitch,
        )
        if outer.is_summed:
            stop = code.load(worker_variable(code, WorkerVariable.SLICE_STOP), I64)
            is_last = code.compare("sle", code.sub(stop, "%first"), width)
            is_full = code.compare("eq", pending, (blocks - 1) * terms)
            with code.if_then(code.assign(f"or i1 {is_full}, {is_last}")):
                sums = partial_sums(code, buffers, "%partial", outer.number)
                result = code.gep(sums, code.add(outer.start, column), size)
                # This is 0 only for the slice's first multiplication.
                earlier = code.add(code.sub(code.mul(block, terms), pending), first)
                _multiply(code, buffers, x, operands, result, scale, earlier, pending)
        else:
            tensor = load_entry(code, buffers.output_entry(outer.number), "ptr")
            elements = buffers.kernel_ir.around_lanes(buffers.kernel_ir.outputs[outer.number])[1]
            with code.for_range("%count") as lane:
                at = code.add(code.mul(code.add("%first", lane), elements), outer.start)
                own = operands._replace(
                    scratch=code.gep("%scratch", lane, size),
                    right=code.gep(transposed, lane, pitch),
                )
                if is_deep:
                    offsets = code.module.table(range(0, chunk * left_bytes, left_bytes))
                    start = code.gep(lefts, lane, left_pitch)
                    own = own._replace(scratch=start, offsets=offsets, steps=size)
                _multiply(code, buffers, x, own, code.gep(tensor, at, size), scale, first, 0)


def _terms(buffers: BufferAssignment, x: Expr) -> tuple[_OuterFactors, _OuterFactors, list[float]]:
    """Return the left factors of `x`, the right ones, and the number that scales each term."""
    axes, scales = (x.data.row, x.data.column), []
    sides = _OuterFactors([], []), _OuterFactors([], [])
    for pair in zip(x.args[::2], x.args[1::2]):
        summed = (pair[0].axes | pair[1].axes) & ~(1 << axes[0] | 1 << axes[1])
        count = x.builder.volume(summed)
        (p, u), (q, v) = map(split_scale, pair)
        scales += [p * q] * count
        for factor, axis, side in zip((u, v), axes, sides):
            buffer, access = buffer_and_access(factor)
            side.offsets.extend(byte_offsets(buffers, buffer, access, [*axes_in(summed)]).flat)
            side.steps.extend([dict(access.strides)[axis] * buffers.element_bytes(buffer)] * count)
    return *sides, scales


def _entry(code: FunctionBody, numbers: Sequence[int], index: LlvmValue) -> LlvmValue:
    """Emit `numbers[index]`."""
    if len(set(numbers)) == 1:
        return int(numbers[0])
    return load_from_table(code, code.module.table(numbers), index)


def _kept(
    code: FunctionBody,
    buffers: BufferAssignment,
    x: Expr,
    left: _OuterFactors,
    blocks: int,
    pending: LlvmValue,
) -> _OuterFactors:
    """Copy the left factors to memory that holds those of several `blocks`, and describe that."""
    height, terms = x.builder.lengths[x.data.row], len(left.offsets)
    step = buffers.element_bytes(x)
    term_bytes = rounded_up(height * step) | LINE
    kept = buffers.persistent(code, blocks * terms * term_bytes)
    with code.for_range(terms) as term:
        source = code.gep("%scratch", _entry(code, left.offsets, term))
        source_step = _entry(code, left.steps, term)
        target = code.gep(kept, code.add(pending, term), term_bytes)
        with code.for_range(height) as i:
            vector = code.load(code.gep(source, i, source_step), x.dtype, buffers.width)
            code.store(vector, code.gep(target, i, step), x.dtype, buffers.width)
    offsets = [i * term_bytes - buffers.persistent_bytes for i in range(blocks * terms)]
    return _OuterFactors(offsets, [step])


def _rescale(
    code: FunctionBody,
    buffers: BufferAssignment,
    dtype: ElementType,
    rows: PitchedMatrix,
    length: int,
    ratios: list[float],
    number: LlvmValue,
) -> None:
    """Multiply a term's transposed `rows` by `ratios[number]`, unless that is 1."""
    scaled = [struct.unpack("q", struct.pack("d", ratio))[0] for ratio in ratios]
    ratio = code.assign(f"bitcast i64 {_entry(code, scaled, number)} to double")
    with code.if_then(code.assign(f"fcmp one double {ratio}, 1.0")):
        ratio = ratio if dtype == F64 else code.assign(f"fptrunc double {ratio} to {dtype}")
        native = buffers.target.vector_bytes // BYTES[dtype]
        with code.for_range(buffers.width) as lane:
            row = code.gep(rows.pointer, lane, rows.pitch)
            for start, width in _spans(code, length, native):
                pointer, factor = (
                    code.gep(row, start, BYTES[dtype]),
                    code.splat(ratio, dtype, width),
                )
                product = _times(code, code.load(pointer, dtype, width), factor, dtype, width)
                code.store(product, pointer, dtype, width)


def _times(code: FunctionBody, a: str, b: str, dtype: ElementType, width: int) -> str:
    return code.assign(f"fmul contract {vector_type(dtype, width)} {a}, {b}")


def _multiply(
    code: FunctionBody,
    buffers: BufferAssignment,
    x: Expr,
    operands: _Operands,
    result: str,
    scale: float,
    accumulates: LlvmValue,
    pending: LlvmValue,
) -> None:
    """Write `scale` times the sum of products to `result`, or add it if `accumulates` is not 0.

    A sum over the batch takes all the lanes of the first `pending` terms, and the valid ones of the
    others. A per-example output takes the first lane.
    """
    dtype, size, lengths = x.dtype, BYTES[x.dtype], x.builder.lengths
    height, columns = lengths[x.data.row], lengths[x.data.column]
    breadth, pitch = operands.breadth, operands.pitch
    native = min(buffers.target.vector_bytes // size, 1 << breadth.bit_length() - 1)
    across, down = tile_shape(math.ceil(breadth / native), height, buffers.target.registers)
    step = operands.steps
    pointers = [operands.scratch, operands.offsets, operands.right, result]
    pointers += [] if isinstance(step, int) else [step]
    numbers = [operands.terms, accumulates, pending, "%count" if x.data.is_summed else 1]
    with code.shared(pointers, numbers) as (code, pointers, numbers):
        scratch, offsets, right, result, *steps = pointers
        terms, accumulates, pending, lanes = numbers
        for left, span in _spans(code, breadth, across * native):
            # A last vector that would pass the end of the row overlaps the one before it.
            news = [min(native, span - at) for at in range(0, span, native)]
            widths = [1 << (new - 1).bit_length() for new in news]
            starts = [i * native + new - width for i, (new, width) in enumerate(zip(news, widths))]
            for top, count in _spans(code, height, down):
                origin = code.gep(code.gep(result, top, columns * size), left, size)
                places = [
                    (code.gep(origin, i * native + j * columns, size), new, width)
                    for i, (new, width) in enumerate(zip(news, widths))
                    for j in range(count)
                ]
                if x.data.is_summed and height * columns * size > _LARGEST_UNBUFFERED_BYTES:
                    for pointer, _, _ in places:
                        code.prefetch(pointer)
                tile = Tile(code, dtype, widths, count)
                with tile.loop(terms) as term:
                    apart = load_from_table(code, steps[0], term) if steps else step
                    u = code.gep(scratch, load_from_table(code, offsets, term))
                    u = code.gep(u, top, apart)
                    v = code.gep(code.gep(right, term, buffers.width * pitch | LINE), left, size)
                    depth = lanes
                    if pending != 0:
                        is_whole = code.compare("slt", term, pending)
                        depth = code.select(is_whole, str(buffers.width), str(lanes), I64, 1)
                    tile.add_products(
                        Panel([code.gep(v, start, size) for start in starts], pitch),
                        Panel([code.gep(u, i, apart) for i in range(count)], size, True),
                        depth,
                    )
                _store(tile, places, scale, accumulates)


def _store(
    tile: Tile, places: list[tuple[str, int, int]], scale: float, accumulates: LlvmValue
) -> None:
    """Store `scale` times each sum, or add it if `accumulates` is not 0.

    Each of `places` gives an address, how many of a sum's last elements go there, and its width.
    """
    code, dtype = tile.code, tile.dtype

    def write(adds: bool) -> None:
        for (pointer, new, width), total in zip(places, tile.sums):
            if scale != 1:
                total = _times(code, total, constant(scale, dtype, width), dtype, width)
            if new < width:
                total = code.shuffle(total, "poison", dtype, width, range(width - new, width))
            if adds:
                total = code.add_elements(code.load(pointer, dtype, new), total, dtype, new)
            code.store(total, pointer, dtype, new)

    if isinstance(accumulates, int):
        write(bool(accumulates))
    else:
        for adds in (False, True):
            with code.if_then(code.compare("ne" if adds else "eq", accumulates, 0)):
                write(adds)


def _spans(code: FunctionBody, length: int, size: int) -> Iterator[tuple[LlvmValue, int]]:
    """Yield the start and size of each tile: in a loop over the whole ones, and then the rest."""
    whole = length - length % size
    if whole:
        with code.for_range(whole, step=size) as start:
            yield start, size
    if whole < length:
        yield whole, length - whole
