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
from plait.backends.native.cpu.team import Team
from plait.backends.native.cpu.threads import (
    address_of,
    divide_work,
    library_functions,
)
from plait.backends.native.launching import packed_number
from plait.backends.native.llvm.abi import TableEntry
from plait.backends.native.partition.plan import Kernel
from plait.backends.native.target import Target
from plait.ir import Value
from plait.ir.sizes import hint

# The driver returns to Python after about this much work, so that Ctrl-C can end a loop.
_INSTRUCTIONS_PER_CALL = 50_000_000
_PAUSED, _FINISHED, _FAILED = range(3)
_SCRATCH, _WORDS, _NO_BASE = -3, -2, -1  # the bases of addresses that are in no tensor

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
    """Where a value is in the first step: `offset` bytes into the tensor with this number.

    In each later step it is where `source` was in the step before, plus `stride`. With no `source`,
    it stays.
    """

    tensor: int
    offset: int = 0
    source: Value | None = None
    stride: int = 0


class LoopDriver:
    """Repeats the kernels of one step, for the bound sizes and a number of `available` threads."""

    def __init__(
        self,
        kernels: Sequence[Kernel],
        addresses: Mapping[Value, MovingAddress],
        available: int,
        target: Target,
    ) -> None:
        self._team, self._threads, self._scratch_bytes = _team(target), 1, 0
        self._codes = [compiled(kernel.kernel_ir, target) for kernel in kernels]
        moving = {x: at for x, at in addresses.items() if at.source is not None}
        slots: dict[Any, int] = {x: i for i, x in enumerate(moving)}
        # Each word is a number added to a base. They are the moving addresses, room for their next
        # values, the kernels' numbers and tables, the calls, and the moves.
        words = [at[:2] for at in moving.values()] * 2
        moves = [(len(slots) + i, slots[x.source], x.stride) for i, x in enumerate(moving.values())]
        moves += [(i, len(slots) + i, 0) for i in slots.values()]
        calls, instructions = [], 100
        for kernel, code in zip(kernels, self._codes):
            batch, info = hint(kernel.batch), code.info
            slices, threads, size = divide_work(
                info, batch, available, True, hint(kernel.table_bytes)
            )
            self._threads, self._scratch_bytes = (
                max(self._threads, threads),
                max(self._scratch_bytes, size),
            )
            numbers = [(_WORDS, 8 * (len(words) + i)) for i in range(len(kernel.numbers))]
            for number, dtype in kernel.numbers:
                words.append((_NO_BASE, struct.unpack("q", packed_number(hint(number), dtype))[0]))
            calls += [(_NO_BASE, address_of(code.function)), (_WORDS, 8 * len(words))]
            words += [(_NO_BASE, batch), (_NO_BASE, slices), (_NO_BASE, threads), (_SCRATCH, 0)]
            words += [(_NO_BASE, n) for n in (0, 0, *library_functions())]
            for values, after in (kernel.graph.inputs, numbers), (kernel.graph.outputs, []):
                moves += [(i, slots[x], 0) for i, x in enumerate(values, len(words)) if x in slots]
                words += [addresses[x][:2] for x in values] + after
            instructions += info.uniform_instructions
            instructions += info.block_instructions * -(-batch // info.width)
        self._most_steps = _INSTRUCTIONS_PER_CALL // instructions + 1
        self._calls, self._moves = 8 * len(words), 8 * (len(words) + len(calls))
        words += calls
        for destination, source, stride in moves:
            words += (_WORDS, 8 * destination), (_WORDS, 8 * source), (_NO_BASE, stride)
        self._bases, self._offsets = np.array(words, np.int64).T.copy()

    def run(self, tensors: Sequence[int], steps: Any, flags: int) -> np.ndarray | None:
        """Take `steps` steps, or stop once the first moving value starts with `flags` zero bytes.

        `tensors` are the tensors' addresses. Return an array that starts with the addresses of the
        moving values in the next step, or None if a kernel bails out.
        """
        scratch, _holder = memory.scratch(self._scratch_bytes)
        words = self._offsets.copy()
        base = words.ctypes.data
        words += np.array([*tensors, scratch, base, 0], np.int64)[self._bases]
        spans = base + self._calls, base + self._moves, base + self._moves, base + words.nbytes
        outcome = _PAUSED
        while steps > 0 and outcome == _PAUSED:
            arguments = struct.pack("7q", min(steps, self._most_steps), *spans, base, flags)
            outcome = self._team.run(arguments, self._threads)
            steps -= self._most_steps
        return None if outcome == _FAILED else words
