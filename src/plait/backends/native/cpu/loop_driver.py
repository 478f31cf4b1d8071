"""Calling a sequence of kernels repeatedly from machine code, with one team of threads.

A step's kernels read their arguments from tables. Between steps, the address of each value that
moves becomes that of some value in the last step, plus a stride. So carries take turns in a few
buffers, and a stacked input or output advances by a row.
"""

import struct
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from plait.backends.native.cpu import memory
from plait.backends.native.cpu.compiled import compiled
from plait.backends.native.cpu.driver import ENTRY
from plait.backends.native.cpu.sequences import packed_number
from plait.backends.native.cpu.team import Team
from plait.backends.native.cpu.threads import (
    address_of,
    available_threads,
    divide_work,
    library_functions,
)
from plait.backends.native.llvm.abi import TableEntry
from plait.backends.native.partition.plan import Kernel
from plait.backends.native.target import Target
from plait.ir import Value
from plait.ir.sizes import hint

# The driver returns to Python after about this much work, so that Ctrl-C can end a loop.
_INSTRUCTIONS_PER_CALL = 50_000_000
_PAUSED, _FINISHED, _FAILED = range(3)

# Takes (steps, calls, end of calls, moves, end of moves, where the flags' address is, flags).
# A call is (function, table) and a move is (destination, source, stride). It has paused after all
# steps, finished once there are flags and none is set, and failed if a kernel bails out.
_DRIVER = f"""
define i64 @{ENTRY}(ptr %arguments, ptr %team) nounwind {{
entry:
  %given = load {{i64, ptr, ptr, ptr, ptr, ptr, i64}}, ptr %arguments, align 1
  %steps = extractvalue {{i64, ptr, ptr, ptr, ptr, ptr, i64}} %given, 0
  %calls = extractvalue {{i64, ptr, ptr, ptr, ptr, ptr, i64}} %given, 1
  %calls.end = extractvalue {{i64, ptr, ptr, ptr, ptr, ptr, i64}} %given, 2
  %moves = extractvalue {{i64, ptr, ptr, ptr, ptr, ptr, i64}} %given, 3
  %moves.end = extractvalue {{i64, ptr, ptr, ptr, ptr, ptr, i64}} %given, 4
  %flags.at = extractvalue {{i64, ptr, ptr, ptr, ptr, ptr, i64}} %given, 5
  %count = extractvalue {{i64, ptr, ptr, ptr, ptr, ptr, i64}} %given, 6
  br label %step
step:
  %left = phi i64 [%steps, %entry], [%left.next, %again]
  br label %call
call:
  %c = phi ptr [%calls, %step], [%c.next, %called]
  %pair = load {{ptr, ptr}}, ptr %c
  %function = extractvalue {{ptr, ptr}} %pair, 0
  %table = extractvalue {{ptr, ptr}} %pair, 1
  %team.at = getelementptr i64, ptr %table, i64 {int(TableEntry.TEAM)}
  store ptr %team, ptr %team.at
  %fault = call i64 %function(ptr %table)
  %is.sound = icmp eq i64 %fault, 0
  br i1 %is.sound, label %called, label %failed
called:
  %c.next = getelementptr i8, ptr %c, i64 16
  %more.calls = icmp ne ptr %c.next, %calls.end
  br i1 %more.calls, label %call, label %move
move:
  %m = phi ptr [%moves, %called], [%m.next, %move]
  %triple = load {{ptr, ptr, i64}}, ptr %m
  %destination = extractvalue {{ptr, ptr, i64}} %triple, 0
  %source = extractvalue {{ptr, ptr, i64}} %triple, 1
  %stride = extractvalue {{ptr, ptr, i64}} %triple, 2
  %old = load i64, ptr %source
  %new = add i64 %old, %stride
  store i64 %new, ptr %destination
  %m.next = getelementptr i8, ptr %m, i64 24
  %more.moves = icmp ne ptr %m.next, %moves.end
  br i1 %more.moves, label %move, label %moved
moved:
  %flags = load ptr, ptr %flags.at
  %has.flags = icmp ne i64 %count, 0
  br i1 %has.flags, label %test, label %again
test:
  %i = phi i64 [0, %moved], [%i.next, %unset]
  %flag.at = getelementptr i8, ptr %flags, i64 %i
  %flag = load i8, ptr %flag.at
  %is.set = icmp ne i8 %flag, 0
  br i1 %is.set, label %again, label %unset
unset:
  %i.next = add i64 %i, 1
  %more.flags = icmp ne i64 %i.next, %count
  br i1 %more.flags, label %test, label %finished
again:
  %left.next = sub i64 %left, 1
  %more.steps = icmp ne i64 %left.next, 0
  br i1 %more.steps, label %step, label %paused
paused:
  ret i64 {_PAUSED}
finished:
  ret i64 {_FINISHED}
failed:
  ret i64 {_FAILED}
}}
"""


@cache
def _team(target: Target) -> Team:
    return Team(_DRIVER, target)


class MovingAddress(NamedTuple):
    """A value's address in the first step. In the next, it is that of `source` plus `stride`."""

    address: int
    source: Value
    stride: int = 0


class LoopDriver:
    """Repeats the kernels of one step."""

    def __init__(self, kernels: Sequence[Kernel], target: Target) -> None:
        self.kernels, self.team = kernels, _team(target)
        self.compiled = [compiled(kernel.kernel_ir, target) for kernel in kernels]
        self.entries = [address_of(code.function) for code in self.compiled]

    def run(
        self,
        fixed: Mapping[Value, int],
        moving: Mapping[Value, MovingAddress],
        steps: Any,
        flags: int,
    ) -> dict[Value, int] | None:
        """Take `steps` steps, or stop once the first moving value starts with `flags` zero bytes.

        Return the addresses that the moving values would have in the next step, or None if a
        kernel bails out or has an empty batch.
        """
        # The words are the moving addresses, room for their next values, and the kernels' tables.
        slots, count = {x: i for i, x in enumerate(moving)}, len(moving)
        words = [x.address for x in moving.values()] * 2
        moves = [(count + i, slots[x.source], x.stride) for i, x in enumerate(moving.values())]
        moves += [(i, count + i, 0) for i in range(count)]
        starts, held, instructions, team = [], [], 100, 1
        for kernel, code in zip(self.kernels, self.compiled):
            starts.append(len(words))
            batch, info = hint(kernel.batch), code.info
            if batch < 1:
                return None
            copied = hint(kernel.table_bytes)
            slices, threads, size = divide_work(info, batch, available_threads(), True, copied)
            scratch, holder = memory.scratch(size)
            words += [batch, slices, threads, scratch, 0, 0, *library_functions()]
            packed = [packed_number(hint(x), dtype) for x, dtype in kernel.numbers]
            numbers = [np.frombuffer(x, np.int64) for x in packed]
            held.append((holder, numbers))
            graph, team = kernel.graph, max(team, threads)
            arguments: list[Any] = [*graph.inputs, *[x.ctypes.data for x in numbers]]
            for x in arguments + list(graph.outputs):
                if x in moving:
                    moves.append((len(words), slots[x], 0))
                words.append(moving[x].address if x in moving else fixed.get(x, x))
            instructions += info.uniform_instructions
            instructions += info.block_instructions * -(-batch // info.width)
        most_steps = _INSTRUCTIONS_PER_CALL // instructions + 1
        tables = np.array(words, np.int64)
        base = tables.ctypes.data
        calls = np.array([(f, base + 8 * i) for f, i in zip(self.entries, starts)], np.int64)
        program = np.array([(base + 8 * i, base + 8 * j, n) for i, j, n in moves], np.int64)
        spans = [x.ctypes.data + end for x in (calls, program) for end in (0, x.nbytes)]
        outcome = _PAUSED
        while steps > 0 and outcome == _PAUSED:
            table = struct.pack("7q", min(steps, most_steps), *spans, base, flags)
            outcome = self.team.run(table, team)
            steps -= most_steps
        return None if outcome == _FAILED else dict(zip(moving, tables[:count].tolist()))
