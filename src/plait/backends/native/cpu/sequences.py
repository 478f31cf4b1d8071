"""Running several kernels in one native call.

The call takes an array of 64-bit *arguments*:

    program | 0 | what depends on sizes and threads ... | memory | the tensors' addresses ...

The *program* is made once. It lists each kernel's function and how to fill in its table: an entry
is the sum of two arguments and a constant. The memory holds the values that pass between kernels,
and after them the scratch of the kernel that is running.
"""

import itertools
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from plait.backends.calls import symbols_of
from plait.backends.native.cpu.compiled import compiled
from plait.backends.native.cpu.driver import ENTRY
from plait.backends.native.cpu.team import Team
from plait.backends.native.cpu.threads import address_of, divide_work, library_functions
from plait.backends.native.launching import packed_number
from plait.backends.native.llvm.abi import TableEntry
from plait.backends.native.llvm.buffer_assignment import rounded_up
from plait.backends.native.partition.plan import Kernel
from plait.backends.native.target import Target
from plait.ir import Value
from plait.ir.sizes import code_of, is_symbolic
from plait.ir.sizes import compiled as function_of
from plait.ir.substitution import env_of, symbolic_numbers

_ZERO = 1  # the argument that is 0
_ARGUMENTS = -1  # stands for the address of the arguments themselves
_PREPARED_CALLS = 1024

# The program is the longest table's length, and then (function, entries, entry...) for each kernel,
# up to a null function. Returns nonzero as soon as a kernel bails out.
_DRIVER = f"""
define i64 @{ENTRY}(ptr %arguments, ptr %team) nounwind {{
entry:
  %program = load ptr, ptr %arguments, align 1
  %longest = load i64, ptr %program
  %table = alloca i64, i64 %longest, align 64
  %own = ptrtoint ptr %arguments to i64
  %first = getelementptr i64, ptr %program, i64 1
  br label %kernel
kernel:
  %at = phi ptr [%first, %entry], [%next, %call]
  %header = load {{ptr, i64}}, ptr %at
  %function = extractvalue {{ptr, i64}} %header, 0
  %count = extractvalue {{ptr, i64}} %header, 1
  %entries = getelementptr i64, ptr %at, i64 2
  %is.over = icmp eq ptr %function, null
  br i1 %is.over, label %finished, label %fill
fill:
  %i = phi i64 [0, %kernel], [%i.next, %fill]
  %here = phi ptr [%entries, %kernel], [%next, %fill]
  %triple = load {{i64, i64, i64}}, ptr %here
  %a = extractvalue {{i64, i64, i64}} %triple, 0
  %b = extractvalue {{i64, i64, i64}} %triple, 1
  %constant = extractvalue {{i64, i64, i64}} %triple, 2
  %is.own = icmp slt i64 %a, 0
  %a.safe = select i1 %is.own, i64 0, i64 %a
  %a.at = getelementptr i64, ptr %arguments, i64 %a.safe
  %a.value = load i64, ptr %a.at, align 1
  %base = select i1 %is.own, i64 %own, i64 %a.value
  %b.at = getelementptr i64, ptr %arguments, i64 %b
  %b.value = load i64, ptr %b.at, align 1
  %offset = add i64 %b.value, %constant
  %sum = add i64 %base, %offset
  %slot = getelementptr i64, ptr %table, i64 %i
  store i64 %sum, ptr %slot
  %next = getelementptr i64, ptr %here, i64 3
  %i.next = add i64 %i, 1
  %is.full = icmp eq i64 %i.next, %count
  br i1 %is.full, label %call, label %fill
call:
  %team.at = getelementptr i64, ptr %table, i64 {int(TableEntry.TEAM)}
  store ptr %team, ptr %team.at
  %fault = call i64 %function(ptr %table)
  %is.sound = icmp eq i64 %fault, 0
  br i1 %is.sound, label %kernel, label %failed
finished:
  ret i64 0
failed:
  ret i64 1
}}
"""


@cache
def _team(target: Target) -> Team:
    return Team(_DRIVER, target)


class PreparedCall(NamedTuple):
    """The arguments before the memory's address, for given sizes and a number of threads."""

    head: bytes
    threads: int  # the most that a kernel uses
    memory_bytes: int


class KernelSequence:
    """The program for some kernels, which read the tensors `inputs` and write `outputs`.

    `prepared(threads, *values)` takes the values of the `symbols`, which must also be bound. It
    gives the `PreparedCall`, or None if a tensor is empty.
    """

    def __init__(
        self,
        kernels: Sequence[Kernel],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        target: Target,
    ) -> None:
        self.team = _team(target)
        self._codes = [
            compiled(kernel.kernel_ir, target) for kernel in kernels
        ]  # keeps them loaded
        # The distinct divisions of work.
        self._works = [*{(c.info, k.batch, k.table_bytes): 0 for k, c in zip(kernels, self._codes)}]
        self._numbers = [*{repr(x): x for kernel in kernels for x in kernel.numbers}.values()]
        slots, sizes = _assign_slots(kernels, set(outputs))
        self._fixed_bytes = sum(size for size in sizes if not is_symbolic(size))
        self._symbolic_slots = [size for size in sizes if is_symbolic(size)]
        types = [x.type for k in kernels for x in (*k.graph.inputs, *k.graph.outputs)]
        numbers = [*symbolic_numbers([types, [k.batch for k in kernels], self._numbers])]
        self.env, self.symbols = env_of(numbers), symbols_of(numbers)
        # One function gives all that depends on the sizes, since each new size asks for it.
        lengths = {n.code for n in symbolic_numbers(types)}
        groups = (
            [code_of(batch) for _, batch, _ in self._works],
            [code_of(size) for _, _, size in self._works],
            [f"min(1, 1, {', '.join(sorted(lengths))})"],
            [code_of(size) for size in self._symbolic_slots],
            [code_of(number) for number, _ in self._numbers],
        )
        self._evaluate = function_of("[[" + "], [".join(map(", ".join, groups)) + "]]")
        self._program = self._assemble(kernels, [*inputs, *outputs], slots, sizes)
        self.prepared = lru_cache(_PREPARED_CALLS)(self._prepare)

    def _assemble(
        self,
        kernels: Sequence[Kernel],
        tensors: list[Value],
        slots: dict[Value, int],
        sizes: list[Any],
    ) -> np.ndarray:
        """Return the program. `_prepare` lays out the arguments that it refers to."""
        works = {work: _ZERO + 1 + 3 * i for i, work in enumerate(self._works)}
        next_slot = _ZERO + 1 + 3 * len(works)
        scratch = next_slot + len(self._symbolic_slots)
        numbers = {repr(x): scratch + 1 + i for i, x in enumerate(self._numbers)}
        memory = scratch + 1 + len(numbers)
        places, offset = [], 0
        for size in sizes:
            if is_symbolic(size):
                places.append((memory, next_slot, 0))
                next_slot += 1
            else:
                places.append((memory, _ZERO, offset))
                offset += size
        addresses = {x: places[slot] for x, slot in slots.items()}
        addresses.update({x: (memory + 1 + i, _ZERO, 0) for i, x in enumerate(tensors)})
        program, longest = [], 0
        for kernel, code in zip(kernels, self._codes):
            table = [
                *[
                    (works[code.info, kernel.batch, kernel.table_bytes] + i, _ZERO, 0)
                    for i in range(3)
                ],
                (memory, scratch, 0),
                *[(_ZERO, _ZERO, constant) for constant in (0, 0, *library_functions())],
                *[addresses[x] for x in kernel.graph.inputs],
                *[(_ARGUMENTS, _ZERO, 8 * numbers[repr(x)]) for x in kernel.numbers],
                *[addresses[y] for y in kernel.graph.outputs],
            ]
            program += [address_of(code.function), len(table), *[n for x in table for n in x]]
            longest = max(longest, len(table))
        return np.array([longest, *program, 0, 0], np.int64)

    def _prepare(self, available: int, *values: int) -> PreparedCall | None:
        bound = self.env.bound.values if self.env else ()
        batches, table_bytes, [shortest], slot_bytes, scalars = self._evaluate(bound)
        if min(shortest, *batches) < 1:
            return None
        words: list[int] = []
        scratch = 0
        for (info, _, _), batch, copied in zip(self._works, batches, table_bytes):
            slices, threads, size = divide_work(info, batch, available, table_bytes=copied)
            words += batch, slices, threads
            scratch = max(scratch, size)
        offsets = [*itertools.accumulate(map(rounded_up, slot_bytes), initial=self._fixed_bytes)]
        numbers = b"".join(map(packed_number, scalars, [dtype for _, dtype in self._numbers]))
        pack = struct.Struct(f"{2 + len(words) + len(offsets)}q").pack
        program = self._program.ctypes.data
        head = pack(program, 0, *words, *offsets) + numbers
        return PreparedCall(head, max(words[2::3]), offsets[-1] + scratch)


def _assign_slots(
    kernels: Sequence[Kernel], kept: set[Value]
) -> tuple[dict[Value, int], list[Any]]:
    """Return the slot of each result that is not `kept`, and the bytes of each slot.

    A slot is reused for a value of the same size once its own value is dead.
    """
    last_use = {x: i for i, k in enumerate(kernels) for x in (*k.graph.outputs, *k.graph.inputs)}
    slots: dict[Value, int] = {}
    sizes: list[Any] = []
    free: dict[Any, list[int]] = {}
    for i, kernel in enumerate(kernels):
        for y in kernel.graph.outputs:
            if y not in kept and y not in slots:
                size = y.type.size * y.dtype.itemsize
                size = size if is_symbolic(size) else rounded_up(size)
                if not free.get(size):
                    free[size] = [len(sizes)]
                    sizes.append(size)
                slots[y] = free[size].pop()
        for x in dict.fromkeys((*kernel.graph.inputs, *kernel.graph.outputs)):
            if x in slots and last_use[x] == i:
                free[sizes[slots[x]]].append(slots[x])
    return slots, sizes
