"""A loop nest as a function. With no loops it is straight-line code."""

import itertools
import math
from contextlib import ExitStack

from plait.backends.native.kernel_ir import BOOL, BYTES, I32, I64, ElementType
from plait.backends.native.llvm import arithmetic
from plait.backends.native.llvm.buffer_assignment import (
    LINE,
    Field,
    Frame,
    Lines,
    Note,
    field,
    note,
)
from plait.backends.native.llvm.text import Code, Operand, constant, in_memory, vector
from plait.backends.native.scalarize.buffers import Place, natural
from plait.backends.native.scalarize.expr import Expr, members
from plait.backends.native.scalarize.opcodes import (
    ACCUMULATE,
    ADD,
    BAIL_OUT,
    BATCH_INDEX,
    DIV,
    LOAD,
    LOOP_INDEX,
    LT,
    MUL,
    POW,
    REDUCE_SUM,
    REDUCTIONS,
    SCALE,
    STORE,
    STORES,
)
from plait.backends.native.schedule.stages import Nest, is_leaf

_LONGEST_TILED_BODY = 48
_PREFETCH_GAP = 6  # the fewest nodes for each prefetch

# Within a tile, the position along each tiled axis.
Corner = tuple[tuple[int, int], ...]


def write_nest(code: Code, frame: Frame, nest: Nest, prefetched: list[Lines]) -> None:
    _Writer(code, frame, nest).write(prefetched)


class _Writer:
    def __init__(self, code: Code, frame: Frame, nest: Nest) -> None:
        self.code, self.frame, self.nest = code, frame, nest
        otherwise = -1, frame.width if nest.nodes[0].varying else 1
        self.along, self.width = nest.vector_axis(frame.target) or otherwise
        self.lengths = nest.nodes[0].algebra.lengths
        self.reductions = [x for x in nest.nodes if x.op in REDUCTIONS]
        self.indices: dict[int, Operand] = {}
        self.values: dict[tuple[Expr, Corner], str] = {}
        self.loaded: dict[tuple[Expr, Corner], str] = {}  # the most recently used last
        self.pointers: dict[object, str] = {}
        # A place may also move with the sweep that the nest is in.
        self.position = code.load(note(code, Note.POSITION), I64) if nest.nodes[0].varying else ""
        self.valid = ""  # which lanes hold an example

    def write(self, prefetched: list[Lines]) -> None:
        code, nest, width = self.code, self.nest, self.width
        tile = self._tile()
        spans = [range(0, size, width if axis == self.along else 1) for axis, size in tile.items()]
        corners = [tuple(zip(tile, at)) for at in itertools.product(*spans)]
        self._prepare()
        starts = {lines.address(code, self.frame): lines.length for lines in prefetched}
        with ExitStack() as outer:
            for axis in members(nest.outer):
                length, step = self.lengths[axis], tile.get(axis, 1)
                index = outer.enter_context(code.each(length, step=step))
                # The last tile overlaps the one before it.
                self.indices[axis] = code.least(index, length - step) if length % step else index
            sums = [(x, corner) for x in self.reductions for corner in corners]
            kinds = [vector(x.dtype, width) for x, _ in sums]
            totals = [arithmetic.neutral(x.op, x.dtype, width) for x, _ in sums]
            with ExitStack() as inner:
                loops = []
                for axis in members(nest.inner):
                    step, carried = tile.get(axis, 1), list(zip(kinds, totals))
                    loops.append(
                        inner.enter_context(code.loop(self.lengths[axis], 0, step, carried))
                    )
                    self.indices[axis], totals = loops[-1].index, loops[-1].values
                running = dict(zip(sums, totals))
                body = self._body(corners)
                lines = self._lines_of_iteration(starts, tile)[: len(body) // _PREFETCH_GAP]
                due = {i * len(body) // len(lines): line for i, line in enumerate(lines)}
                for i, (x, corner) in enumerate(body):
                    if i in due:
                        code.prefetch(due[i])
                    self._emit(x, corner, running)
                for loop in loops:
                    loop.values = list(running.values())
            self._finish(running)

    def _body(self, corners: list[Corner]) -> list[tuple[Expr, Corner]]:
        """Iterations take turns, but a product's sums leave no registers for many loads at once."""
        nodes = self.nest.nodes
        if self.reductions and all(x.op in (MUL, SCALE, REDUCE_SUM) for x in nodes):
            return [(x, corner) for corner in corners for x in nodes]
        return list(itertools.product(nodes, corners))

    def _tile(self) -> dict[int, int]:
        """Axes to unroll, so that independent work hides latency and shares its operands."""
        nest, frame = self.nest, self.frame
        if not nest.outer | nest.inner:
            return {}
        registers = max(1, self.width * BYTES[nest.nodes[-1].dtype] // frame.target.vector_bytes)
        room = nest.copies // registers
        if self.reductions:
            free = frame.target.accumulators // registers // len(self.reductions)
            room = min(free, max(room, _LONGEST_TILED_BODY // len(nest.nodes)))
        room = max(room, 1)
        outer = list(members(nest.outer))[-2 if self.reductions else -1 :]
        if self.along >= 0:
            return {self.along: min(room, 4, self.lengths[self.along] // self.width) * self.width}
        adds = any(x.op is ACCUMULATE or (x.op is STORE and len(x.args) > 1) for x in nest.nodes)
        if adds or not outer:  # tiles must not overlap
            last = (nest.inner or nest.outer).bit_length() - 1
            return {last: max(n for n in range(1, min(room, 4) + 1) if self.lengths[last] % n == 0)}
        across = math.isqrt(room) if len(outer) > 1 else min(room, 8)
        sizes = [room // across, across][-len(outer) :]
        return {axis: min(size, self.lengths[axis]) for axis, size in zip(outer, sizes)}

    def _lines_of_iteration(self, starts: dict[str, int], tile: dict[int, int]) -> list[str]:
        """This iteration's part in prefetching some number of lines from each start."""
        code, iterations = self.code, 1
        position: Operand = 0
        for axis, index in self.indices.items():
            step = tile.get(axis, 1)
            count = -(-self.lengths[axis] // step)
            turn = index if isinstance(index, int) else code.let(f"udiv i64 {index}, {step}")
            position, iterations = code.add(code.mul(position, count), turn), iterations * count
        lines = []
        for start, length in starts.items():
            pitch = -(-length * LINE // iterations // 8) * 8
            first = code.at(start, position, pitch)
            lines += [code.at(first, offset) for offset in range(0, pitch, LINE)]
        return lines

    def _prepare(self) -> None:
        """Fetch, before any loop, the addresses that are in the table."""
        code = self.code
        for x in self.nest.nodes:
            if x.op is ACCUMULATE and not self.valid:
                count = code.splat(code.let("trunc i64 %count to i32"), I32, self.width)
                self.valid = arithmetic.compare(code, LT, self._lanes(I32), count, I32, self.width)
            loaded = [arg.args[0] for arg in (x, *x.args) if arg.op is LOAD]
            for buffer in [*loaded, self.frame.packs[x]] if x in self.frame.packs else loaded:
                base = self.frame.home(buffer)[0]
                if base not in self.pointers and isinstance(base, int):
                    self.pointers[base] = field(code, base, "ptr")

    def _finish(self, running: dict[tuple[Expr, Corner], str]) -> None:
        totals: dict[tuple[Expr, Corner], str] = {}
        for (x, corner), total in running.items():
            key = (x, self._own(x, corner))
            if key in totals:
                total = arithmetic.reduce(self.code, x.op, totals[key], total, x.dtype, self.width)
            totals[key] = total
        for (x, corner), total in totals.items():
            self._put(total, x, natural(x), corner)

    @staticmethod
    def _own(x: Expr, corner: Corner) -> Corner:
        return corner and tuple(pair for pair in corner if x.axes >> pair[0] & 1)

    def _emit(self, x: Expr, corner: Corner, running: dict[tuple[Expr, Corner], str]) -> None:
        code, width = self.code, self.width
        if x.op in REDUCTIONS:
            term = self._value(x.args[0], corner)
            running[x, corner] = arithmetic.reduce(
                code, x.op, running[x, corner], term, x.dtype, width
            )
        elif x.op in STORES:
            self._write(x, corner)
        elif x.op is BAIL_OUT:
            with code.when(code.any(self._value(x.args[0], corner), width)):
                code.store(1, code.at("%table", int(Field.FAULT), 8), I64)
        else:
            value = self.values[x, corner] = self._compute(x, corner)
            if x in self.nest.kept:
                self._put(value, x, natural(x), corner)

    def _compute(self, x: Expr, corner: Corner) -> str:
        code, width = self.code, self.width
        if x.op is LOOP_INDEX:
            index = code.splat(
                code.add(self.indices[x.data], dict(corner).get(x.data, 0)), I64, width
            )
            return code.plus(index, self._lanes(I64), I64, width) if x.data == self.along else index
        if x.op is BATCH_INDEX:
            last = code.splat(code.sub("%count", 1), I64, width)
            lanes = code.intrinsic("smin", I64, width, self._lanes(I64), last)
            return code.plus(code.splat("%first", I64, width), lanes, I64, width)
        if x.op is LOAD:
            return self._fetch_shifted(x.args[0], x.data, x.args[1], corner)[0]
        args = [self._operand(arg, x, corner) for arg in x.args]
        return arithmetic.compute(code, x, args, width, self.frame.target.has_fma)

    def _operand(self, x: Expr, user: Expr, corner: Corner) -> str:
        """`b - a` is held as `-(a - b)`. Where the sign of a zero can show, it is put right."""
        value = self._value(x, corner)
        is_difference = x.op is SCALE and x.data < 0 and x.args[0].op is ADD
        if is_difference and (user.op is POW or (user.op is DIV and x is user.args[1])):
            return self.code.plus(value, constant(0, x.dtype, self.width), x.dtype, self.width)
        return value

    def _value(self, x: Expr, corner: Corner) -> str:
        if x.is_constant:
            return constant(x.data, x.dtype, self.width)
        key = (x, self._own(x, corner))
        if key in self.values:
            return self.values[key]
        # Loading again is cheaper than the spill that keeping every loaded value would cause.
        value = self.loaded.pop(key, None)
        if value is None:
            buffer, place = (x.args[0], x.data) if is_leaf(x) else (x, natural(x))
            value = self._fetch(buffer, place, corner)
        self.loaded[key] = value
        if len(self.loaded) > self.frame.target.registers // 2:
            del self.loaded[next(iter(self.loaded))]
        return value

    def _address(self, buffer: Expr, place: Place, corner: Corner) -> str:
        code, size = self.code, self.frame.element_bytes(buffer)
        base, offset = self.frame.home(buffer)
        key = (base, size, place.strides)
        if key not in self.pointers:
            pointer = base if isinstance(base, str) else self.pointers[base]
            for axis, stride in place.strides:
                pointer = code.at(pointer, self.indices.get(axis, self.position), stride * size)
            self.pointers[key] = pointer
        within = sum(at * dict(place.strides).get(axis, 0) for axis, at in corner)
        return code.at(self.pointers[key], offset + (place.offset + within) * size)

    def _fetch(self, buffer: Expr, place: Place, corner: Corner) -> str:
        return self._load(buffer, self._address(buffer, place, corner), self._step(buffer, place))

    def _put(self, value: str, buffer: Expr, place: Place, corner: Corner) -> None:
        self._store(value, buffer, self._address(buffer, place, corner), self._step(buffer, place))

    def _step(self, buffer: Expr, place: Place) -> int:
        """How many elements apart in memory two neighbouring lanes are."""
        return 1 if buffer.varying else dict(place.strides).get(self.along, 0)

    def _load(self, buffer: Expr, pointer: str, step: int) -> str:
        code, stored, size = self.code, in_memory(buffer.dtype), BYTES[buffer.dtype]
        if step not in (0, 1):
            return self._gather(
                buffer, [code.at(pointer, i * step, size) for i in range(self.width)]
            )
        width = self.width if step else 1
        alignment = min(64, self.frame.element_bytes(buffer))
        # "volatile" keeps LLVM from merging it with an earlier load.
        value = code.let(f"load volatile {vector(stored, width)}, ptr {pointer}, align {alignment}")
        return self._from_memory(code.splat(value, stored, self.width // width), buffer)

    def _gather(self, buffer: Expr, pointers: list[str]) -> str:
        code, stored, result = self.code, in_memory(buffer.dtype), "poison"
        for lane, pointer in enumerate(pointers):
            element = f"{stored} {code.load(pointer, stored)}, i64 {lane}"
            result = code.let(f"insertelement {vector(stored, self.width)} {result}, {element}")
        return self._from_memory(result, buffer)

    def _from_memory(self, value: str, buffer: Expr) -> str:
        if buffer.dtype != BOOL:
            return value
        return self.code.let(f"icmp ne {vector('i8', self.width)} {value}, zeroinitializer")

    def _store(self, value: str, buffer: Expr, pointer: str, step: int) -> None:
        code, width, stored = self.code, self.width, in_memory(buffer.dtype)
        if buffer.dtype == BOOL:
            value = code.let(f"zext {vector(BOOL, width)} {value} to {vector('i8', width)}")
        if step == 1 or width == 1:
            # "volatile" spares LLVM a search for stores to merge, which takes half its time.
            alignment = min(64, self.frame.element_bytes(buffer))
            code.do(
                f"store volatile {vector(stored, width)} {value}, ptr {pointer}, align {alignment}"
            )
        else:
            self._scatter(
                value,
                stored,
                [code.at(pointer, i * step, BYTES[buffer.dtype]) for i in range(width)],
            )

    def _scatter(self, value: str, dtype: str, pointers: list[str]) -> None:
        for lane, pointer in enumerate(pointers):
            element = self.code.let(
                f"extractelement {vector(dtype, self.width)} {value}, i64 {lane}"
            )
            self.code.store(element, pointer, dtype)

    def _write(self, x: Expr, corner: Corner) -> None:
        code, width, pack = self.code, self.width, self.frame.packs[x]
        value = self._value(x.args[0], corner)
        if len(x.args) > 1:
            old, pointers = self._fetch_shifted(pack, x.data, x.args[1], corner)
            total = code.plus(old, value, x.dtype, width)
            if len(pointers) == 1:
                self._store(total, pack, pointers[0], 1)
            else:
                self._scatter(total, x.dtype, pointers)
            return
        if x.op is ACCUMULATE:
            value = code.select(self.valid, value, "zeroinitializer", x.dtype, width)
            value = code.plus(self._fetch(pack, x.data, corner), value, x.dtype, width)
        self._put(value, pack, x.data, corner)

    def _fetch_shifted(
        self, buffer: Expr, place: Place, shift: Expr, corner: Corner
    ) -> tuple[str, list[str]]:
        """The elements at a shifted place, and their address, or one address for each lane."""
        code, width, size = self.code, self.width, self.frame.element_bytes(buffer)
        start, shifts = self._address(buffer, place, corner), self._value(shift, corner)

        def pointer(lane: int) -> str:
            if width == 1:
                return code.at(start, shifts, size)
            at = code.at(
                start, code.let(f"extractelement <{width} x i64> {shifts}, i64 {lane}"), size
            )
            return code.at(at, lane * BYTES[buffer.dtype] * buffer.varying)

        pointers = [pointer(lane) for lane in range(width if shift.varying else 1)]
        if shift.varying:
            return self._gather(buffer, pointers), pointers
        return self._load(buffer, pointers[0], self._step(buffer, place)), pointers

    def _lanes(self, dtype: ElementType) -> str:
        return "<" + ", ".join(f"{dtype} {lane}" for lane in range(self.width)) + ">"
