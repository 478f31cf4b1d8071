"""Writing a `LoopNest` as the body of an LLVM function.

The loops are tiled by unroll-and-jam: the body is emitted once for each point of a small tile, so
that independent iterations hide each other's latency and share their loads. Reductions are carried
in registers through the inner loops, and stored after them. A varying nest has one example in each
lane. A uniform nest is vectorized along its last outer axis if it can be, and is otherwise scalar.
"""

import itertools
import math
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from plait.backends.native.kernel_ir import BOOL, BYTES, I32, I64, ElementType
from plait.backends.native.llvm import arithmetic
from plait.backends.native.llvm.abi import load_entry
from plait.backends.native.llvm.buffer_assignment import LINE, BufferAssignment
from plait.backends.native.llvm.text import (
    FunctionBody,
    LlvmValue,
    constant,
    storage_type,
    vector_type,
)
from plait.backends.native.llvm.zeros import with_positive_zeros
from plait.backends.native.scalarize.accesses import AffineAccess, dense_access
from plait.backends.native.scalarize.expr import Expr, axes_in
from plait.backends.native.scalarize.opcodes import (
    ACCUMULATE,
    BAIL_OUT,
    BATCH_INDEX,
    LOAD,
    LOOP_INDEX,
    LT,
    MUL,
    REDUCE_SUM,
    REDUCTIONS,
    SCALE,
    STORE,
    STORES,
)
from plait.backends.native.schedule.stages import LoopNest, is_leaf

_LONGEST_TILED_BODY = 48  # nodes in a tile, up to which a reduction is unrolled further
_PREFETCH_GAP = 6  # the fewest nodes between two prefetches

# Within a tile, the position along each tiled axis.
TilePoint = tuple[tuple[int, int], ...]


class PrefetchRange(NamedTuple):
    """`length` cache lines, from line `first` on, of the next block's part of a tensor."""

    entry: int  # of the table, where the tensor's address is
    row_bytes: int
    first: int
    length: int

    def address(self, code: FunctionBody, buffers: BufferAssignment) -> str:
        tensor = load_entry(code, self.entry, "ptr")
        block = code.gep(tensor, code.add("%first", buffers.width), self.row_bytes)
        return code.gep(block, self.first, LINE)


def write_nest(
    code: FunctionBody, buffers: BufferAssignment, nest: LoopNest, prefetched: list[PrefetchRange]
) -> None:
    """Write the stage for `nest`, with the prefetches spread over its iterations."""
    _NestWriter(code, buffers, nest).write(prefetched)


def write_nest_at(
    code: FunctionBody, buffers: BufferAssignment, nest: LoopNest, indices: dict[int, LlvmValue]
) -> None:
    """Write one iteration of the outer loops of `nest`, given the index along each."""
    writer = _NestWriter(code, buffers, replace(nest, outer=0))
    writer.indices.update(indices)
    writer.write([])


class _NestWriter:
    """The state of writing one nest: its loop indices, and the values at each tile point."""

    def __init__(self, code: FunctionBody, buffers: BufferAssignment, nest: LoopNest) -> None:
        self.code, self.buffers, self.nest = code, buffers, nest
        # `vector_axis` is -1 unless the lanes lie along a loop.
        otherwise = -1, buffers.width if nest.nodes[0].varying else 1
        self.vector_axis, self.width = nest.vector_axis(buffers.target) or otherwise
        self.lengths = nest.nodes[0].builder.lengths
        self.reductions = [x for x in nest.nodes if x.op in REDUCTIONS]
        self.indices: dict[int, LlvmValue] = {}
        self.values: dict[tuple[Expr, TilePoint], str] = {}
        self.loaded: dict[tuple[Expr, TilePoint], str] = {}  # the most recently used last
        self.pointers: dict[object, str] = {}
        # An access with an axis that this nest does not loop over moves with the enclosing loop.
        self.fused_index = code.load(buffers.loop_index(code, nest.nodes[0].varying), I64)
        self.valid_lanes = ""  # the mask of lanes that hold an example

    def write(self, prefetched: list[PrefetchRange]) -> None:
        code, nest, width = self.code, self.nest, self.width
        tile = self._tile()
        spans = [
            range(0, size, width if axis == self.vector_axis else 1) for axis, size in tile.items()
        ]
        points = [tuple(zip(tile, at)) for at in itertools.product(*spans)]
        self._hoist_invariants()
        starts = {lines.address(code, self.buffers): lines.length for lines in prefetched}
        with ExitStack() as outer:
            for axis in axes_in(nest.outer):
                length, step = self.lengths[axis], tile.get(axis, 1)
                index = outer.enter_context(code.for_range(length, step=step))
                # The last tile overlaps the one before it, so no remainder loop is needed.
                self.indices[axis] = code.smin(index, length - step) if length % step else index
            sums = [(x, point) for x in self.reductions for point in points]
            kinds = [vector_type(x.dtype, width) for x, _ in sums]
            totals = [arithmetic.reduction_identity(x.op, x.dtype, width) for x, _ in sums]
            with ExitStack() as inner:
                loops = []
                for axis in axes_in(nest.inner):
                    step, carried = tile.get(axis, 1), list(zip(kinds, totals))
                    loops.append(
                        inner.enter_context(code.loop(self.lengths[axis], 0, step, carried))
                    )
                    self.indices[axis], totals = loops[-1].index, loops[-1].values
                running = dict(zip(sums, totals))
                body = self._body(points)
                lines = self._prefetch_addresses(starts, tile)[: len(body) // _PREFETCH_GAP]
                due = {i * len(body) // len(lines): line for i, line in enumerate(lines)}
                for i, (x, point) in enumerate(body):
                    if i in due:
                        code.prefetch(due[i])
                    self._emit(x, point, running)
                for loop in loops:
                    loop.values = list(running.values())
            self._store_reductions(running)

    def _body(self, points: list[TilePoint]) -> list[tuple[Expr, TilePoint]]:
        """Return each node at each point of the tile, in the order in which to emit them.

        The points are normally interleaved node by node. A body of only products and sums goes
        point by point, since its accumulators leave no registers for the loads of many points.
        """
        nodes = self.nest.nodes
        if self.reductions and all(x.op in (MUL, SCALE, REDUCE_SUM) for x in nodes):
            return [(x, point) for point in points for x in nodes]
        return list(itertools.product(nodes, points))

    def _tile(self) -> dict[int, int]:
        """Return the tile's size along each unrolled axis, as large as the registers allow."""
        nest, buffers = self.nest, self.buffers
        if not nest.outer | nest.inner:
            return {}
        registers = max(1, self.width * BYTES[nest.nodes[-1].dtype] // buffers.target.vector_bytes)
        max_points = nest.interleave // registers
        if self.reductions:
            free = buffers.target.accumulators // registers // len(self.reductions)
            max_points = min(free, max(max_points, _LONGEST_TILED_BODY // len(nest.nodes)))
        max_points = max(max_points, 1)
        outer = list(axes_in(nest.outer))[-2 if self.reductions else -1 :]
        if self.vector_axis >= 0:
            vectors = min(max_points, 4, self.lengths[self.vector_axis] // self.width)
            return {self.vector_axis: vectors * self.width}
        adds = any(x.op is ACCUMULATE or (x.op is STORE and len(x.args) > 1) for x in nest.nodes)
        adds |= not buffers.in_place.isdisjoint(nest.nodes)
        if adds or not outer:  # overlapping tiles would add some terms twice
            last = (nest.inner or nest.outer).bit_length() - 1
            divisors = [n for n in range(1, min(max_points, 4) + 1) if self.lengths[last] % n == 0]
            return {last: max(divisors)}
        across = math.isqrt(max_points) if len(outer) > 1 else min(max_points, 8)
        sizes = [max_points // across, across][-len(outer) :]
        return {axis: min(size, self.lengths[axis]) for axis, size in zip(outer, sizes)}

    def _prefetch_addresses(self, starts: dict[str, int], tile: dict[int, int]) -> list[str]:
        """Return this iteration's share of the lines to prefetch.

        `starts` maps the address of each range to its number of lines.
        """
        code, iterations = self.code, 1
        position: LlvmValue = 0
        for axis, index in self.indices.items():
            step = tile.get(axis, 1)
            count = -(-self.lengths[axis] // step)
            number = index if isinstance(index, int) else code.assign(f"udiv i64 {index}, {step}")
            position = code.add(code.mul(position, count), number)
            iterations *= count
        lines = []
        for start, length in starts.items():
            pitch = -(-length * LINE // iterations // 8) * 8
            first = code.gep(start, position, pitch)
            lines += [code.gep(first, offset) for offset in range(0, pitch, LINE)]
        return lines

    def _hoist_invariants(self) -> None:
        """Before any loop, load addresses from the table and compute the mask of valid lanes."""
        code = self.code
        for x in self.nest.nodes:
            if x.op is ACCUMULATE and not self.valid_lanes:
                count = code.splat(code.assign("trunc i64 %count to i32"), I32, self.width)
                self.valid_lanes = arithmetic.compare(
                    code, LT, self._lane_numbers(I32), count, I32, self.width
                )
            accessed = [arg.args[0] for arg in (x, *x.args) if arg.op is LOAD]
            if x in self.buffers.allocations:
                accessed.append(self.buffers.allocations[x])
            for buffer in accessed:
                base = self.buffers.base_and_offset(buffer)[0]
                if base not in self.pointers and isinstance(base, int):
                    self.pointers[base] = load_entry(code, base, "ptr")

    def _store_reductions(self, running: dict[tuple[Expr, TilePoint], str]) -> None:
        """Combine the accumulators that belong to one element of a result, and store them."""
        totals: dict[tuple[Expr, TilePoint], str] = {}
        for (x, point), total in running.items():
            key = (x, self._restricted(x, point))
            if key in totals:
                total = arithmetic.reduction_step(
                    self.code, x.op, totals[key], total, x.dtype, self.width
                )
            totals[key] = total
        for (x, point), total in totals.items():
            self._put(total, x, dense_access(x), point)

    @staticmethod
    def _restricted(x: Expr, point: TilePoint) -> TilePoint:
        """Return `point` without the axes that `x` lacks, along which its value is the same."""
        return point and tuple(pair for pair in point if x.axes >> pair[0] & 1)

    def _emit(self, x: Expr, point: TilePoint, running: dict[tuple[Expr, TilePoint], str]) -> None:
        """Emit one node at one point. `running` holds the accumulators of the reductions."""
        code, width = self.code, self.width
        if x.op in REDUCTIONS:
            term = self._value(x.args[0], point)
            running[x, point] = arithmetic.reduction_step(
                code, x.op, running[x, point], term, x.dtype, width
            )
        elif x.op in STORES:
            self._emit_store(x, point)
        elif x.op is BAIL_OUT:
            with code.if_then(code.any(self._value(x.args[0], point), width)):
                self.buffers.bail_out(code, x.varying, x.data)
        else:
            value = self.values[x, point] = self._compute(x, point)
            if x in self.nest.live_out:
                self._put(value, x, dense_access(x), point)

    def _compute(self, x: Expr, point: TilePoint) -> str:
        code, width = self.code, self.width
        if x.op is LOOP_INDEX:
            position = code.add(self.indices[x.data], dict(point).get(x.data, 0))
            index = code.splat(position, I64, width)
            if x.data != self.vector_axis:
                return index
            return code.add_elements(index, self._lane_numbers(I64), I64, width)
        if x.op is BATCH_INDEX:
            last = code.splat(code.sub("%count", 1), I64, width)
            lanes = code.intrinsic("smin", I64, width, self._lane_numbers(I64), last)
            return code.add_elements(code.splat("%first", I64, width), lanes, I64, width)
        if x.op is LOAD:
            return self._fetch_dynamic(x.args[0], x.data, x.args[1], point)[0]
        args = [self._value(arg, point) for arg in x.args]
        args = with_positive_zeros(self.code, x, args, self.width)
        return arithmetic.write_pointwise(code, x, args, width, self.buffers.target)

    def _value(self, x: Expr, point: TilePoint) -> str:
        """Return the value of `x`: a constant, one computed in this nest, or a load."""
        if x.is_constant:
            return constant(x.data, x.dtype, self.width)
        key = (x, self._restricted(x, point))
        if key in self.values:
            return self.values[key]
        # Loading again is cheaper than the spill that keeping every loaded value would cause.
        value = self.loaded.pop(key, None)
        if value is None:
            buffer, access = (x.args[0], x.data) if is_leaf(x) else (x, dense_access(x))
            value = self._fetch(buffer, access, point)
        self.loaded[key] = value
        if len(self.loaded) > self.buffers.target.registers // 2:
            del self.loaded[next(iter(self.loaded))]
        return value

    def _address(self, buffer: Expr, access: AffineAccess, point: TilePoint) -> str:
        code, size = self.code, self.buffers.element_bytes(buffer)
        base, offset = self.buffers.base_and_offset(buffer)
        key = (base, size, access.strides)
        if key not in self.pointers:
            pointer = base if isinstance(base, str) else self.pointers[base]
            for axis, stride in access.strides:
                pointer = code.gep(pointer, self.indices.get(axis, self.fused_index), stride * size)
            self.pointers[key] = pointer
        within = sum(at * dict(access.strides).get(axis, 0) for axis, at in point)
        return code.gep(self.pointers[key], offset + (access.offset + within) * size)

    def _fetch(self, buffer: Expr, access: AffineAccess, point: TilePoint) -> str:
        return self._load(
            buffer, self._address(buffer, access, point), self._lane_stride(buffer, access)
        )

    def _put(self, value: str, buffer: Expr, access: AffineAccess, point: TilePoint) -> None:
        self._store(
            value, buffer, self._address(buffer, access, point), self._lane_stride(buffer, access)
        )

    def _lane_stride(self, buffer: Expr, access: AffineAccess) -> int:
        """Return how many elements apart in memory two neighbouring lanes are."""
        return 1 if buffer.varying else dict(access.strides).get(self.vector_axis, 0)

    def _load(self, buffer: Expr, pointer: str, step: int) -> str:
        """Load a vector whose lanes are `step` elements apart. A step of 0 broadcasts."""
        code, stored, size = self.code, storage_type(buffer.dtype), BYTES[buffer.dtype]
        if step not in (0, 1):
            return self._gather(
                buffer, [code.gep(pointer, i * step, size) for i in range(self.width)]
            )
        width = self.width if step else 1
        kind, alignment = vector_type(stored, width), self.buffers.alignment(buffer)
        value = code.assign(f"load {code.module.volatile}{kind}, ptr {pointer}, align {alignment}")
        return self._from_memory(code.splat(value, stored, self.width // width), buffer)

    def _gather(self, buffer: Expr, pointers: list[str]) -> str:
        code, stored, result = self.code, storage_type(buffer.dtype), "poison"
        for lane, pointer in enumerate(pointers):
            element = f"{stored} {code.load(pointer, stored)}, i64 {lane}"
            result = code.assign(
                f"insertelement {vector_type(stored, self.width)} {result}, {element}"
            )
        return self._from_memory(result, buffer)

    def _from_memory(self, value: str, buffer: Expr) -> str:
        if buffer.dtype != BOOL:
            return value
        return self.code.assign(f"icmp ne {vector_type('i8', self.width)} {value}, zeroinitializer")

    def _store(self, value: str, buffer: Expr, pointer: str, step: int) -> None:
        code, width, stored = self.code, self.width, storage_type(buffer.dtype)
        if buffer.dtype == BOOL:
            value = code.assign(
                f"zext {vector_type(BOOL, width)} {value} to {vector_type('i8', width)}"
            )
        if step == 1 or width == 1:
            kind, alignment = vector_type(stored, width), self.buffers.alignment(buffer)
            code.emit(
                f"store {code.module.volatile}{kind} {value}, ptr {pointer}, align {alignment}"
            )
        else:
            pointers = [code.gep(pointer, i * step, BYTES[buffer.dtype]) for i in range(width)]
            self._scatter(value, stored, pointers)

    def _scatter(self, value: str, dtype: str, pointers: list[str]) -> None:
        for lane, pointer in enumerate(pointers):
            element = self.code.assign(
                f"extractelement {vector_type(dtype, self.width)} {value}, i64 {lane}"
            )
            self.code.store(element, pointer, dtype)

    def _emit_store(self, x: Expr, point: TilePoint) -> None:
        code, width, allocation = self.code, self.width, self.buffers.allocations[x]
        value = self._value(x.args[0], point)
        if len(x.args) > 1:
            old, pointers = self._fetch_dynamic(allocation, x.data, x.args[1], point)
            total = code.add_elements(old, value, x.dtype, width)
            if len(pointers) == 1:
                self._store(total, allocation, pointers[0], 1)
            else:
                self._scatter(total, x.dtype, pointers)
            return
        if x.op is ACCUMULATE:
            value = code.select(self.valid_lanes, value, "zeroinitializer", x.dtype, width)
            value = code.add_elements(self._fetch(allocation, x.data, point), value, x.dtype, width)
        self._put(value, allocation, x.data, point)

    def _fetch_dynamic(
        self, buffer: Expr, access: AffineAccess, dynamic_offset: Expr, point: TilePoint
    ) -> tuple[str, list[str]]:
        """Load at a dynamic offset. Return the value, and one address or one for each lane."""
        code, width, size = self.code, self.width, self.buffers.element_bytes(buffer)
        start, offsets = self._address(buffer, access, point), self._value(dynamic_offset, point)

        def pointer(lane: int) -> str:
            if width == 1:
                return code.gep(start, offsets, size)
            at = code.gep(
                start, code.assign(f"extractelement <{width} x i64> {offsets}, i64 {lane}"), size
            )
            return code.gep(at, lane * BYTES[buffer.dtype] * buffer.varying)

        pointers = [pointer(lane) for lane in range(width if dynamic_offset.varying else 1)]
        if dynamic_offset.varying and width > 1:
            return self._gather(buffer, pointers), pointers
        return self._load(buffer, pointers[0], self._lane_stride(buffer, access)), pointers

    def _lane_numbers(self, dtype: ElementType) -> str:
        if self.width == 1:
            return "0"
        return "<" + ", ".join(f"{dtype} {lane}" for lane in range(self.width)) + ">"
