"""Writing an `OUTER_OUTPUT` stage: a sum of outer products, such as a weight gradient.

The result is a row-major matrix, so here the vectors run along its rows and not along the examples.
The factors `u` and `v` of each term are first transposed out of the lanes, into a buffer with one
row `[u | v]` for each example and term. The microkernel then computes `Uᵀ V` over those rows:

- For a per-example output, over each example's own rows, straight into the output tensor.
- For a sum over the batch, over the rows of all the block's examples, into the slice's partial
  sums. If the matrix is large, the rows of several blocks are buffered and multiplied together.
"""

import math
from collections.abc import Iterator

from plait.backends.native.cpu.microkernel import (
    Panel,
    load_from_table,
    scratch_offsets,
    tile_shape,
    write_tile,
)
from plait.backends.native.cpu.transposes import PitchedMatrix, write_transpose
from plait.backends.native.kernel_ir import BYTES, I64
from plait.backends.native.llvm.abi import WorkerVariable, load_entry, worker_variable
from plait.backends.native.llvm.buffer_assignment import BufferAssignment, rounded_up
from plait.backends.native.llvm.text import FunctionBody, LlvmValue
from plait.backends.native.scalarize.accesses import buffer_and_access
from plait.backends.native.scalarize.expr import Expr

_MOST_OUTER_DEPTH = 128  # rows transposed at a time. More terms are taken in chunks.
_BUFFERED_ROWS = 64  # rows to collect before adding to a large sum
_LARGEST_UNBUFFERED_BYTES = 32 * 1024


def write_outer_output(code: FunctionBody, buffers: BufferAssignment, x: Expr) -> None:
    """Write the stage that computes `x`, an `OUTER_OUTPUT`."""
    outer, width, size = x.data, buffers.width, BYTES[x.dtype]
    height, breadth = x.builder.lengths[outer.row], x.builder.lengths[outer.column]
    # For the left factors and then the right: where each term starts in scratch, and its stride.
    sides: list[tuple[list[int], list[int]]] = [([], []), ([], [])]
    for pair in zip(x.args[::2], x.args[1::2]):
        summed = (pair[0].axes | pair[1].axes) & ~(1 << outer.row | 1 << outer.column)
        for factor, axis, (offsets, steps) in zip(pair, (outer.row, outer.column), sides):
            buffer, access = buffer_and_access(factor)
            offsets += scratch_offsets(buffers, buffer, access, summed)
            steps += [dict(access.strides)[axis] * width * size] * (len(offsets) - len(steps))
    terms = len(sides[0][0])
    chunk = math.ceil(terms / math.ceil(terms / max(1, _MOST_OUTER_DEPTH // width)))
    left_bytes = rounded_up(height * size)
    pitch = (left_bytes + rounded_up(breadth * size)) | 64  # an odd number of cache lines
    # Each multiplication reads and writes the whole sum, so a large one waits for more rows.
    is_buffered = outer.is_summed and height * breadth * size > _LARGEST_UNBUFFERED_BYTES
    blocks = max(1, _BUFFERED_ROWS // (width * terms)) if is_buffered else 1
    block_bytes = width * chunk * pitch
    if blocks > 1:
        buffered = buffers.persistent(code, blocks * block_bytes)
        since = code.sub(
            "%first", code.load(worker_variable(code, WorkerVariable.SLICE_START), I64)
        )
        pending_examples: LlvmValue = code.assign(f"urem i64 {since}, {blocks * width}")
    else:
        buffered, pending_examples = buffers.temporary(code, block_bytes), 0
    rows = code.gep(buffered, pending_examples, terms * pitch)

    with code.for_range(terms, step=chunk) as start:
        count = code.smin(code.sub(terms, start), chunk)
        with code.for_range(count) as term:
            for (offsets, steps), length, offset in zip(sides, (height, breadth), (0, left_bytes)):
                number = code.add(start, term)
                pointer = code.gep(
                    "%scratch", load_from_table(code, code.module.table(offsets), number)
                )
                has_one_step = len(set(steps)) == 1
                step = (
                    steps[0]
                    if has_one_step
                    else load_from_table(code, code.module.table(steps), number)
                )
                target = PitchedMatrix(
                    code.gep(code.gep(rows, term, pitch), offset), code.mul(count, pitch)
                )
                write_transpose(
                    code, buffers, x.dtype, PitchedMatrix(pointer, step), length, width, target
                )
        if outer.is_summed:
            result = code.gep(
                "%partial", buffers.partial_offsets[outer.number] + outer.start * size
            )
            examples = code.add(pending_examples, "%count")
            remaining = code.sub(
                code.load(worker_variable(code, WorkerVariable.SLICE_STOP), I64), "%first"
            )
            is_full = code.compare("eq", examples, blocks * width)
            with code.if_then(
                code.assign(f"or i1 {is_full}, {code.compare('sle', remaining, width)}")
            ):
                depth = code.mul(count, examples)
                with code.shared([buffered, result], [depth]) as (body, (own, sums), (depth,)):
                    _multiply_rows(body, buffers, x, PitchedMatrix(own, pitch), depth, sums, True)
        else:
            accumulates = chunk < terms and code.compare("ne", start, 0)
            tensor = code.gep(
                load_entry(code, buffers.output_entry(outer.number), "ptr"), outer.start, size
            )
            example_bytes = (
                buffers.kernel_ir.around_lanes(buffers.kernel_ir.outputs[outer.number])[1] * size
            )
            with code.for_range("%count") as lane:
                result = code.gep(tensor, code.add("%first", lane), example_bytes)
                its = PitchedMatrix(code.gep(rows, lane, code.mul(count, pitch)), pitch)
                _multiply_rows(code, buffers, x, its, count, result, accumulates)


def _multiply_rows(
    code: FunctionBody,
    buffers: BufferAssignment,
    x: Expr,
    rows: PitchedMatrix,
    depth: LlvmValue,
    result: str,
    accumulates: bool | str,
) -> None:
    """Write `Uᵀ V` to `result`, or add it if `accumulates`, for `depth` rows `[u | v]`."""
    size, lengths = BYTES[x.dtype], x.builder.lengths
    height, breadth = lengths[x.data.row], lengths[x.data.column]
    native = buffers.target.vector_bytes // size
    across, down = tile_shape(math.ceil(breadth / native), height, buffers.target.registers)
    right = code.gep(rows.pointer, rounded_up(height * size))
    assert isinstance(rows.pitch, int)
    for top, count in _spans(code, height, down):
        column = code.gep(rows.pointer, top, size)
        scalars = Panel([code.gep(column, i, size) for i in range(count)], rows.pitch)
        for left, span in _spans(code, breadth, across * native):
            # Whole registers, and then narrower vectors for what is left.
            widths = [native] * (span // native) + [
                1 << b for b in range(6, -1, -1) if span % native >> b & 1
            ]
            starts = [sum(widths[:i]) for i in range(len(widths))]
            line = code.gep(right, left, size)
            vectors = Panel([code.gep(line, start, size) for start in starts], rows.pitch, widths)
            origin = code.gep(code.gep(result, top, breadth * size), left, size)
            addresses = [
                [code.gep(origin, start + i * breadth, size) for i in range(count)]
                for start in starts
            ]
            write_tile(code, x.dtype, vectors, scalars, addresses, depth, accumulates)


def _spans(code: FunctionBody, length: int, size: int) -> Iterator[tuple[LlvmValue, int]]:
    """Yield the start and size of each tile: in a loop over the whole ones, and then the rest."""
    whole = length - length % size
    if whole:
        with code.for_range(whole, step=size) as start:
            yield start, size
    if whole < length:
        yield whole, length - whole
