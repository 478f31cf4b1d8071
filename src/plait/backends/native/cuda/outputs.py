"""Writing the stages that produce a thread's results.

A tensor holds each example as a row, so threads that wrote their own rows would each touch another
cache line. The warp therefore transposes up to 32 columns at a time, through a *tile* in on-chip
memory. For a sum over the batch, each thread adds up one column of that tile. This leaves a partial
sum for each warp, and a second launch adds those in a fixed order.
"""

import math
from collections.abc import Iterator, Sequence

from plait.backends.native.cuda.buffers import ThreadBuffers
from plait.backends.native.cuda.threads import (
    BLOCK,
    WARP,
    on_chip_memory,
    special_register,
    sync_block,
    sync_warp,
)
from plait.backends.native.kernel_ir import BYTES, FLOATS, KernelIR
from plait.backends.native.llvm.text import FunctionBody, LlvmValue, constant, storage_type
from plait.backends.native.scalarize.accesses import buffer_and_access
from plait.backends.native.scalarize.expr import Expr, axes_in, split_scale

_LONGEST_DIRECT_BYTES = 16  # of a row that its thread writes itself
PARTIAL_BYTES = 8  # for one warp's sum of one element, of any type


def summed_ranges(kernel_ir: KernelIR) -> dict[int, range]:
    """Return the positions among all summed elements, for the number of each summed output."""
    ranges, start = {}, 0
    for number, ref in enumerate(kernel_ir.outputs):
        if ref.value in kernel_ir.summed:
            ranges[number] = range(start, start := start + kernel_ir.around_lanes(ref)[1])
    return ranges


class OutputWriter:
    """Writes output stages, which all threads of a warp must reach together.

    It uses the values that `codegen` defines for a thread: `%lane`, `%warp`, `%warps`, `%example`
    and `%examples`. With `may_fail`, a thread whose check has failed writes NaN for every float.
    """

    def __init__(self, code: FunctionBody, buffers: ThreadBuffers, may_fail: bool) -> None:
        self.code, self.buffers, self.may_fail = code, buffers, may_fail
        self.kernel_ir = buffers.kernel_ir

    def write_allocation(self, x: Expr) -> None:
        """Write the stage for an `OUTPUT`."""
        code, (allocation,) = self.code, x.args
        planes = self.kernel_ir.around_lanes(self.kernel_ir.outputs[x.data.number])[0]
        columns, is_local = allocation.data.size // planes, self.buffers.is_local(allocation)
        for plane, _ in _spans(code, planes, 1, is_local):
            for left, span in _spans(code, columns, WARP, is_local):
                first = code.add(code.mul(plane, columns), left)
                values = [self._element(allocation, code.add(first, i)) for i in range(span)]
                self._write_columns(x, plane, left, values)

    def write_outer_products(self, x: Expr) -> None:
        """Write the stage for an `OUTER_OUTPUT`, a part of one row of the matrix at a time."""
        code, lengths, outer = self.code, x.builder.lengths, x.data
        with code.for_range(lengths[outer.row]) as row:
            for left, span in _spans(code, lengths[outer.column], WARP, False):
                sums = [constant(0, x.dtype)] * span
                for u, v in zip(x.args[::2], x.args[1::2]):
                    sums = self._add_products(sums, u, v, {outer.row: row}, outer.column, left)
                start = code.add(code.mul(row, lengths[outer.column]), left)
                self._write_columns(x, 0, start, sums)

    def write_scatter(self, x: Expr) -> None:
        """Write the stage for a `SCATTER_OUTPUT`, which adds to zeros with atomic instructions."""
        code, (number, size, columns), dtype = self.code, x.data, x.dtype
        rows, offsets = (buffer_and_access(arg)[0] for arg in x.args)
        is_local = self.buffers.is_local(rows)
        add, align = "fadd" if dtype in FLOATS else "add", BYTES[dtype]
        with code.if_then(code.compare("slt", "%lane", "%examples")):
            for row, _ in _spans(code, size // columns, 1, is_local):
                start = code.gep(self.buffers.output(number), self._element(offsets, row), align)
                for column, _ in _spans(code, columns, 1, is_local):
                    value = self._element(rows, code.add(code.mul(row, columns), column))
                    (value,), target = self._poisoned([value], x), code.gep(start, column, align)
                    code.assign(
                        f'atomicrmw {add} ptr {target}, {dtype} {value} syncscope("device") '
                        f"monotonic, align {align}"
                    )

    def _element(self, buffer: Expr, index: LlvmValue) -> str:
        start, pitch = self.buffers.address(self.code, buffer), self.buffers.element_bytes(buffer)
        return self.code.load(self.code.gep(start, index, pitch), storage_type(buffer.dtype))

    def _add_products(
        self,
        sums: list[str],
        u: Expr,
        v: Expr,
        fixed: dict[int, LlvmValue],
        column: int,
        left: LlvmValue,
    ) -> list[str]:
        """Add `u * v` to `sums`, from position `left` along the axis `column`.

        The axes that are not `fixed` are summed over.
        """
        code, dtype = self.code, u.dtype
        summed = [axis for axis in axes_in(u.axes | v.axes) if axis not in (*fixed, column)]
        lengths = [u.builder.lengths[axis] for axis in summed]
        (p, u), (q, v) = split_scale(u), split_scale(v)

        def at(factor: Expr, indices: dict[int, LlvmValue]) -> str:
            buffer, access = buffer_and_access(factor)
            index: LlvmValue = access.offset
            for axis, stride in access.strides:
                index = code.add(index, code.mul(indices[axis], stride))
            return self._element(buffer, index)

        with code.loop(math.prod(lengths), carried=[(dtype, total) for total in sums]) as loop:
            indices = fixed | dict(zip(summed, code.unravel(loop.index, lengths)))
            scaled = code.assign(f"fmul {dtype} {at(u, indices)}, {constant(p * q, dtype)}")
            terms = [at(v, indices | {column: code.add(left, i)}) for i in range(len(sums))]
            loop.values = [
                code.intrinsic("fmuladd", dtype, 1, scaled, term, total)
                for term, total in zip(terms, loop.values)
            ]
        return loop.values

    def _poisoned(self, values: list[str], x: Expr) -> list[str]:
        if not self.may_fail or x.dtype not in FLOATS:
            return values
        failed, nan = self.buffers.has_failed(self.code, True), constant(math.nan, x.dtype)
        return [self.code.select(failed, nan, value, x.dtype, 1) for value in values]

    def _write_columns(self, x: Expr, plane: LlvmValue, left: LlvmValue, values: list[str]) -> None:
        """Write this example's `values` to the output of `x`, from column `left` of its range."""
        code, number, values = self.code, x.data.number, self._poisoned(values, x)
        dtype, size, left = storage_type(x.dtype), BYTES[x.dtype], code.add(left, x.data.start)
        if x.data.is_summed:
            self._write_sums(code.add(left, summed_ranges(self.kernel_ir)[number].start), x, values)
            return
        row_bytes = self.kernel_ir.around_lanes(self.kernel_ir.outputs[number])[1] * size
        start = code.gep(self.buffers.output(number), code.mul(plane, "%batch"), row_bytes)
        start = code.gep(start, left, size)
        if len(values) * size <= _LONGEST_DIRECT_BYTES:
            with code.if_then(code.compare("slt", "%lane", "%examples")):
                row = code.gep(start, "%example", row_bytes)
                for i, value in enumerate(values):
                    code.store(value, code.gep(row, i, size), dtype)
            return
        tile, pitch = self._fill_tile(x, values)
        start = code.gep(start, "%warp", WARP * row_bytes)
        with code.for_range(code.mul("%examples", len(values)), "%lane", WARP) as position:
            example, column = code.unravel(position, [WARP, len(values)])
            value = code.load(code.gep(code.gep(tile, example, pitch), column, size), dtype)
            code.store(value, code.gep(code.gep(start, example, row_bytes), column, size), dtype)
        sync_warp(code)

    def _write_sums(self, first: LlvmValue, x: Expr, values: list[str]) -> None:
        """Write the warp's sums of `values`, as the summed elements from position `first` on."""
        code, (tile, pitch) = self.code, self._fill_tile(x, values)
        with code.if_then(code.compare("slt", "%lane", len(values))):
            total = _sum(code, code.gep(tile, "%lane", BYTES[x.dtype]), "%examples", pitch, x.dtype)
            place = code.add(code.mul(code.add(first, "%lane"), "%warps"), "%warp")
            code.store(total, code.gep("%partial", place, PARTIAL_BYTES), x.dtype)
        sync_warp(code)

    def _fill_tile(self, x: Expr, values: Sequence[str]) -> tuple[str, int]:
        """Store `values` as this thread's row of the tile. Return its address and its pitch."""
        code, size = self.code, BYTES[x.dtype]
        tile_bytes = WARP * (WARP + 1) * max(BYTES[y.dtype] for y in self.kernel_ir.outputs)
        tiles = on_chip_memory(code, "tiles", BLOCK // WARP * tile_bytes)
        warp = code.assign(f"udiv i64 {special_register(code, 'tid')}, {WARP}")
        # With an odd pitch, the threads of a warp write to different banks.
        tile, pitch = code.gep(tiles, warp, tile_bytes), (len(values) | 1) * size
        row = code.gep(tile, "%lane", pitch)
        for i, value in enumerate(values):
            code.store(value, code.gep(row, i, size), storage_type(x.dtype))
        sync_warp(code)
        return tile, pitch


def write_final_sums(code: FunctionBody, buffers: ThreadBuffers) -> None:
    """Write the launch in which each block adds the warps' partial sums of one element."""
    element, thread = special_register(code, "ctaid"), special_register(code, "tid")
    totals = on_chip_memory(code, "totals", BLOCK * PARTIAL_BYTES)
    partials = code.gep("%partial", code.mul(element, "%warps"), PARTIAL_BYTES)
    for number, elements in summed_ranges(buffers.kernel_ir).items():
        dtype = buffers.kernel_ir.outputs[number].dtype
        position = code.sub(element, elements.start)
        with code.if_then(code.compare("ult", position, len(elements))):
            with code.if_then(code.compare("slt", thread, "%warps")):
                count = code.assign(
                    f"udiv i64 {code.sub(code.add('%warps', BLOCK - 1), thread)}, {BLOCK}"
                )
                first = code.gep(partials, thread, PARTIAL_BYTES)
                total = _sum(code, first, count, BLOCK * PARTIAL_BYTES, dtype)
                code.store(total, code.gep(totals, thread, PARTIAL_BYTES), dtype)
            sync_block(code)
            with code.if_then(code.compare("eq", thread, 0)):
                total = _sum(code, totals, code.smin("%warps", BLOCK), PARTIAL_BYTES, dtype)
                code.store(total, code.gep(buffers.output(number), position, BYTES[dtype]), dtype)


def _sum(code: FunctionBody, first: str, count: LlvmValue, pitch: int, dtype: str) -> str:
    """Emit the sum of `count` elements that are `pitch` bytes apart. There must be at least one."""
    with code.loop(count, carried=[(dtype, constant(0, dtype))]) as loop:
        term = code.load(code.gep(first, loop.index, pitch), dtype)
        loop.values = [code.add_elements(loop.values[0], term, dtype, 1)]
    return loop.values[0]


def _spans(
    code: FunctionBody, length: int, most: int, is_unrolled: bool
) -> Iterator[tuple[LlvmValue, int]]:
    """Yield the start and the length of pieces of at most `most` that cover `length`."""
    whole = length - length % most
    if is_unrolled:
        yield from ((start, most) for start in range(0, whole, most))
    elif whole:
        with code.for_range(whole, step=most) as start:
            yield start, most
    if whole < length:
        yield whole, length - whole
