"""Where a kernel keeps things: its table of arguments, and the slots of its scratch memory."""

import enum
from collections.abc import Iterable
from typing import NamedTuple

from plait.backends.native.kernel_ir import BYTES, KernelIR
from plait.backends.native.llvm.text import Code
from plait.backends.native.scalarize.buffers import size_of
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import INPUT, OUTPUT
from plait.backends.native.schedule.scheduler import Schedule, Stage
from plait.backends.native.schedule.stages import Unit, reads, writes
from plait.backends.native.target import Target

LINE = 64  # bytes

# Every unit is a function of these. `first` and `count` are the examples of the current block.
PARAMETERS = "ptr noalias %scratch, ptr %shared, ptr %table, ptr %partial, i64 %first, i64 %count"


class Field(enum.IntEnum):
    """The table's 64-bit entries. The inputs' addresses follow, and then the outputs'."""

    BATCH = 0
    SLICES = 1
    THREADS = 2
    MEMORY = 3
    FAULT = 4
    # Functions of OpenMP and of the C library. With their addresses, object code needs no linking.
    PARALLEL = 5
    THREAD_NUMBER = 6
    SIN = 7
    COS = 8
    POW = 9
    FMOD = 10


class Note(enum.IntEnum):
    """A worker's own 64-bit numbers, by their offsets from its scratch."""

    SLICE_START = -8  # the first example of its slice
    SLICE_STOP = -16  # the end of the slice's last block
    POSITION = -24  # of the sweep that is running
    CLAIMED = -32  # how many of its jobs have been taken, by any worker


def note(code: Code, which: Note, scratch: str = "%scratch") -> str:
    return code.at(scratch, int(which))


def field(code: Code, number: int, kind: str = "i64") -> str:
    return code.let(f"load {kind}, ptr {code.at('%table', int(number), 8)}, align 8")


def rounded_up(size: int, unit: int = LINE) -> int:
    return -(-size // unit) * unit


class Frame:
    """Memory is `shared` by the whole call, a worker's own `scratch`, or a slice's `partial` sums.

    A varying element is one vector, so a buffer's strides are the same in every region.
    """

    def __init__(self, form: KernelIR, schedule: Schedule, target: Target, width: int) -> None:
        self.form, self.target, self.width, self.packs = form, target, width, schedule.packs
        self.offsets: dict[Expr, int] = {}
        self.shared_bytes = self.scratch_bytes = self.partial_bytes = self.temporary_bytes = 0
        self.lasting_bytes = LINE

        self.partials: dict[int, int] = {}
        for number, slot in enumerate(form.outputs):
            if slot.value in form.summed:
                self.partials[number] = self.partial_bytes
                self.partial_bytes += rounded_up(form.around_lanes(slot)[1] * BYTES[slot.dtype])

        units = [unit for stage in schedule.per_block for unit in stage.units]
        exports = [unit for unit in schedule.once + units if _is_export(unit)]
        self.totals = [x for x in exports if isinstance(x, Expr) and x.data.is_summed]
        self._outputs = {x.args[0]: x for x in exports if isinstance(x, Expr) and not x.varying}
        for x in (x for unit in schedule.once for x in writes(unit, self.packs)):
            if x not in self.offsets and x.op is not INPUT:
                self.offsets[x] = self.shared_bytes
                self.shared_bytes += rounded_up(size_of(x) * BYTES[x.dtype], 8)
        self.shared_bytes = rounded_up(self.shared_bytes)
        self._allocate(schedule.per_block, [x.args[0] for x in self.totals])

    @property
    def worker_bytes(self) -> int:
        """Workers' slots must not meet, even through a prefetch of the next line."""
        return rounded_up(self.lasting_bytes + self.scratch_bytes + self.temporary_bytes + 128)

    def element_bytes(self, x: Expr) -> int:
        return BYTES[x.dtype] * (self.width if x.varying else 1)

    def home(self, x: Expr) -> tuple[str | int, int]:
        """The parameter or table entry that points to the region of `x`, and its offset there."""
        if x.varying:
            return "%scratch", self.offsets[x]
        if x.op is INPUT:
            return len(Field) + x.data.number, 0
        if export := self._outputs.get(x):
            return self.output_field(export.data.number), export.data.start * BYTES[x.dtype]
        return "%shared", self.offsets[x]

    def address(self, code: Code, x: Expr, elements: int = 0) -> str:
        base, offset = self.home(x)
        pointer = base if isinstance(base, str) else field(code, base, "ptr")
        return code.at(pointer, offset + elements * self.element_bytes(x))

    def output_field(self, number: int) -> int:
        return len(Field) + len(self.form.inputs) + number

    def temporary(self, code: Code, size: int) -> str:
        """Scratch for the unit being written, and for no other."""
        self.temporary_bytes = max(self.temporary_bytes, rounded_up(size))
        return code.at("%scratch", self.scratch_bytes)

    def lasting(self, code: Code, size: int) -> str:
        """Scratch that keeps its contents from one block to the next. It lies below `%scratch`."""
        self.lasting_bytes += rounded_up(size)
        return code.at("%scratch", -self.lasting_bytes)

    def _allocate(self, stages: list[Stage], lasting: Iterable[Expr]) -> None:
        """Give each varying value a slot, which is free again after the last unit that uses it."""
        free: dict[int, list[int]] = {}
        last_uses: dict[Expr, int] = {}
        units: list[Unit] = []
        for stage in stages:
            # What a sweep finds in memory, it needs again on its next turn.
            found = set(last_uses) if stage.turns > 1 else ()
            end = len(units) + len(stage.units) - 1
            for i, unit in enumerate(stage.units, len(units)):
                for x in (*reads(unit), *writes(unit, self.packs)):
                    last_uses[x] = end if x in found else i
            units += stage.units
        for x in lasting:
            self._take(x, free)
            del last_uses[x]
        expiring: dict[int, list[Expr]] = {}
        for x, i in last_uses.items():
            if x.varying:
                expiring.setdefault(i, []).append(x)
        for i, unit in enumerate(units):
            for x in writes(unit, self.packs):
                if x not in self.offsets:
                    self._take(x, free)
            for x in expiring.get(i, ()):
                free.setdefault(self._slot_bytes(x), []).append(self.offsets[x])
        self.scratch_bytes = rounded_up(self.scratch_bytes)

    def _take(self, x: Expr, free: dict[int, list[int]]) -> None:
        size = self._slot_bytes(x)
        if free.get(size):
            self.offsets[x] = free[size].pop()
        else:
            self.offsets[x] = rounded_up(self.scratch_bytes, min(size, LINE))
            self.scratch_bytes = self.offsets[x] + size

    def _slot_bytes(self, x: Expr) -> int:
        size = size_of(x) * self.element_bytes(x)
        # An odd number of lines keeps slots of a power of two out of each other's cache sets.
        return size if size_of(x) == 1 else rounded_up(size) | LINE


class Lines(NamedTuple):
    """`length` cache lines from line `first` of the next block of an output."""

    output: int
    row_bytes: int
    first: int
    length: int

    def address(self, code: Code, frame: Frame) -> str:
        tensor = field(code, frame.output_field(self.output), "ptr")
        block = code.at(tensor, code.add("%first", frame.width), self.row_bytes)
        return code.at(block, self.first, LINE)


def _is_export(unit: Unit) -> bool:
    return isinstance(unit, Expr) and unit.op is OUTPUT
