"""Calling a sequence of kernels repeatedly from machine code.

A step's kernels read their arguments from tables. Between steps, each tensor's address in them
becomes `(address ^ flip) + stride`. So a carry alternates between two buffers, and a stacked input
or output advances by a row.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from plait.backends.native.cpu import jit, memory
from plait.backends.native.cpu.compiled import compiled
from plait.backends.native.cpu.driver import ENTRY
from plait.backends.native.cpu.sequences import packed_number
from plait.backends.native.cpu.threads import (
    address_of,
    available_threads,
    divide_work,
    library_functions,
)
from plait.backends.native.partition.plan import Kernel
from plait.backends.native.target import Target
from plait.ir import Value
from plait.ir.sizes import hint

# The driver returns to Python after about this much work, so that Ctrl-C can end a loop.
_INSTRUCTIONS_PER_CALL = 50_000_000

# Takes (steps, calls, end of calls, moves, end of moves, where the flags' address is, flags).
# A call is (function, table) and a move is (where the address is, flip, stride). Returns 0 after
# all steps, 1 once there are flags and none is set, and -1 if a kernel bails out.
_DRIVER = f"""
define i64 @{ENTRY}(ptr %arguments) nounwind {{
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
  %fault = call i64 %function(ptr %table)
  %is.sound = icmp eq i64 %fault, 0
  br i1 %is.sound, label %called, label %failed
called:
  %c.next = getelementptr i8, ptr %c, i64 16
  %more.calls = icmp ne ptr %c.next, %calls.end
  br i1 %more.calls, label %call, label %move
move:
  %m = phi ptr [%moves, %called], [%m.next, %move]
  %triple = load {{ptr, i64, i64}}, ptr %m
  %field = extractvalue {{ptr, i64, i64}} %triple, 0
  %flip = extractvalue {{ptr, i64, i64}} %triple, 1
  %stride = extractvalue {{ptr, i64, i64}} %triple, 2
  %old = load i64, ptr %field
  %flipped = xor i64 %old, %flip
  %new = add i64 %flipped, %stride
  store i64 %new, ptr %field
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
  ret i64 0
finished:
  ret i64 1
failed:
  ret i64 -1
}}
"""


@cache
def _driver(target: Target) -> Callable[[bytes], int]:
    return jit.link(jit.assemble(_DRIVER, target), target)


class MovingAddress(NamedTuple):
    """The address of a value in the first step, and how it changes from step to step."""

    address: int
    flip: int = 0
    stride: int = 0


class LoopDriver:
    """Repeats the kernels of one step."""

    def __init__(self, kernels: Sequence[Kernel], target: Target) -> None:
        self.kernels, self.driver = kernels, _driver(target)
        self.compiled = [compiled(kernel.kernel_ir, target) for kernel in kernels]
        self.entries = [address_of(code.function) for code in self.compiled]

    def run(
        self,
        addresses: Mapping[Value, MovingAddress],
        watched: Sequence[Value],
        steps: float,
        flags: int,
    ) -> list[int] | None:
        """Take `steps` steps, or stop once the first `flags` bytes of `watched[0]` are all zero.

        Return the addresses that the `watched` values would have in the next step, or None if a
        kernel bails out or has an empty batch.
        """
        words = [addresses[x].address for x in watched]
        moves = [(i, addresses[x]) for i, x in enumerate(watched)]
        starts, held, instructions = [], [], 100
        for kernel, code in zip(self.kernels, self.compiled):
            starts.append(len(words))
            batch, info = hint(kernel.batch), code.info
            if batch < 1:
                return None
            slices, threads, size = divide_work(info, batch, available_threads())
            scratch, holder = memory.scratch(size)
            words += [batch, slices, threads, scratch, 0, *library_functions()]
            packed = [packed_number(hint(x), dtype) for x, dtype in kernel.numbers]
            numbers = [np.frombuffer(x, np.int64) for x in packed]
            held.append((holder, numbers))
            for address in (
                *[addresses[x] for x in kernel.graph.inputs],
                *[MovingAddress(x.ctypes.data) for x in numbers],
                *[addresses[y] for y in kernel.graph.outputs],
            ):
                moves.append((len(words), address))
                words.append(address.address)
            instructions += info.uniform_instructions
            instructions += info.block_instructions * -(-batch // info.width)
        most_steps = _INSTRUCTIONS_PER_CALL // instructions + 1
        tables = np.array(words, np.int64)
        base = tables.ctypes.data
        calls = np.array([(f, base + 8 * i) for f, i in zip(self.entries, starts)], np.int64)
        moving = np.array([(base + 8 * i, x.flip, x.stride) for i, x in moves], np.int64)
        spans = [x.ctypes.data + end for x in (calls, moving) for end in (0, x.nbytes)]
        outcome = 0
        while steps > 0 and not outcome:
            outcome = self.driver(struct.pack("7q", min(steps, most_steps), *spans, base, flags))
            steps -= most_steps
        return None if outcome < 0 else tables[: len(watched)].tolist()
