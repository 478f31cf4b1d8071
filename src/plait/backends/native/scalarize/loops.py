"""Scans and while loops inside a kernel.

In a `KernelIR`, the instructions of a loop's body lie between a `LoopStart` and a `LoopEnd`. They
are scalarized as any others are, on values that stand for those of the current step:

- Each entry of a carry is loaded from a buffer of its own, which holds the first value before the
  loop and the last one after it.
- Each entry of a slice is loaded with an access that moves along the *step axis*. No loop nest runs
  over that axis: code generation uses the index of the step, as it does in a fused loop.

`LoopEnd` then makes one `LOOP` expression. Its body is whatever depends on those values. All else
that the step reads is an argument of the `LOOP`, so loop-invariant code is hoisted by construction.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from plait.backends.native.kernel_ir import BOOL, LANES, Instruction
from plait.backends.native.scalarize.accesses import (
    AffineAccess,
    buffer_and_access,
    dense_access,
    load,
    merged_strides,
)
from plait.backends.native.scalarize.buffers import store
from plait.backends.native.scalarize.expr import Expr, ExprBuilder, axes_in, split_scale
from plait.backends.native.scalarize.opcodes import (
    ALLOCATION,
    COPY,
    LOAD,
    LOOP,
    LOOP_BUFFER,
    AllocationData,
    LoopBufferData,
    LoopData,
)
from plait.backends.native.scalarize.pieces import Piece
from plait.backends.native.scalarize.registry import scalarizes
from plait.backends.native.scalarize.tensors import IndexSpace, ScalarizedTensor, map_elements
from plait.ir import Type
from plait.ops.axes import AxisLabels
from plait.ops.base import Primitive


@dataclass(frozen=True)
class LoopStart(Primitive):
    """Maps the operands of a loop to the inputs of its body. Only kernels have this op."""

    carries: int
    slices: int

    def axes(self, *inputs: Type) -> AxisLabels:
        sides = [[(i, dim) for dim in range(x.ndim)] for i, x in enumerate(inputs)]
        stacks = range(self.carries, self.carries + self.slices)
        results = [side[i in stacks :] for i, side in enumerate(sides)]
        return AxisLabels(sides, results, [(i, 0) for i in stacks])


@dataclass(frozen=True)
class LoopEnd(Primitive):
    """Maps the outputs of a loop's body to its results. Only kernels have this op.

    A while loop has no `length`, and runs while its first carry is true for any example of a block.
    """

    length: int | None
    reverse: bool


class _OpenLoop(NamedTuple):
    """What the `LoopEnd` needs to know about its `LoopStart`."""

    varying: bool
    carries: list[ScalarizedTensor]  # their entries are loads of `LOOP_BUFFER`s
    sources: set[Expr]  # the expressions that differ from step to step by themselves
    earlier_effects: list[Expr]


def effects_of(builder: ExprBuilder) -> list[Expr]:
    """Return the list of loops that may bail out, and so must run even if nothing reads them."""
    return builder.memoized(effects_of, list)


def _open_loops(builder: ExprBuilder) -> list[_OpenLoop]:
    return builder.memoized(_open_loops, list)


def _step_axis(space: IndexSpace, like: int) -> int:
    """Return a new looped axis with the length of the axis `like`."""
    axis = space.builder.new_axis(like)
    space.looped |= 1 << axis
    return axis


def _allocation(value: Expr, access: AffineAccess, varying: bool) -> Expr:
    """Return a new allocation that `value` fills at `access`. It is shared with nothing."""
    data = AllocationData(value.builder.volume(access.axes), False)
    stores = (store(Piece(value, access), varying),)
    return value.builder.create(ALLOCATION, stores, data, value.dtype, 0, varying)


def _loaded(storage: Expr, *loop: Expr) -> Expr:
    """Return the contents of an `_allocation` at the start of a step, or after the `loop`."""
    data = LoopBufferData(storage.data.size, storage)
    buffer = storage.builder.create(LOOP_BUFFER, loop, data, storage.dtype, 0, storage.varying)
    return load(buffer, storage.args[0].data)


def _storage(carry: Expr) -> Expr:
    return carry.args[0].data.storage


@scalarizes(LoopStart, attributes=lambda op: (op.carries, op.slices))
def scalarize_loop_start(
    space: IndexSpace, instruction: Instruction, *operands: ScalarizedTensor
) -> tuple[ScalarizedTensor, ...]:
    builder, (carries, slices) = space.builder, instruction.attributes
    varying = any(builder.lengths[axis] == LANES for x in operands for axis in x.axes) or any(
        entry.varying for x in operands for entry in x.array.flat
    )
    loop = _OpenLoop(varying, [], set(), [*effects_of(builder)])
    _open_loops(builder).append(loop)
    effects_of(builder).clear()

    def carried(x: ScalarizedTensor) -> ScalarizedTensor:
        looped = tuple(axes_in(space.loops_among(x.axes)))
        access = AffineAccess(0, tuple(zip(looped, space.dense_strides(looped))))
        array = map_elements(lambda y: _loaded(_allocation(y, access, varying)), space.full(x))
        loop.carries.append(x._replace(array=array))
        loop.sources.update(y.args[0] for y in array.flat)
        return loop.carries[-1]

    def sliced(x: ScalarizedTensor) -> ScalarizedTensor:
        step = _step_axis(space, x.axes[0])
        known: dict[Expr, Expr] = {}

        def current(entry: Expr) -> Expr:
            if not entry.axes >> step & 1:
                return entry
            factor, base = split_scale(entry)
            if base not in known:
                (buffer, access), axes = buffer_and_access(base), base.axes ^ 1 << step
                loaded = builder.create(LOAD, (buffer,), access, base.dtype, axes, varying)
                # Only a loop nest can use the step's index, and the COPY puts the load in one.
                known[base] = builder.create(COPY, (loaded,), None, base.dtype, axes, varying)
                loop.sources.add(loaded)
            return builder.scale(factor, known[base])

        array = map_elements(current, space.reshaped(x, (step, *x.axes[1:])).array)
        return ScalarizedTensor(array[0, ...], x.axes[1:], x.dtype)

    stacks = operands[carries : carries + slices]
    return (*map(carried, operands[:carries]), *map(sliced, stacks), *operands[carries + slices :])


@scalarizes(LoopEnd, attributes=lambda op: (op.length, op.reverse))
def scalarize_loop_end(
    space: IndexSpace, instruction: Instruction, *operands: ScalarizedTensor
) -> tuple[ScalarizedTensor, ...]:
    builder = space.builder
    varying, carries, sources, earlier_effects = _open_loops(builder).pop()
    results = operands[len(carries) :]
    updates = {
        _storage(old): _allocation(new, old.data, varying)
        for carry, following in zip(carries, operands)
        for old, new in zip(carry.array.flat, space.full(following).flat)
        if new is not old
    }
    entries = [split_scale(entry)[1] for x in results for entry in x.array.flat]
    candidates = [*updates.values(), *entries, *builder.bailouts, *effects_of(builder)]
    changing = _dependents(candidates, sources)

    step = _step_axis(space, instruction.results[-1].axes[0]) if results else -1

    def stack_of(x: Expr) -> Expr:
        strides = merged_strides([(step, builder.volume(x.axes)), *dense_access(x).strides])
        stack = _allocation(x, AffineAccess(0, strides), varying)
        stack.args[0].axes = x.axes
        return stack

    stacks = {x: stack_of(x) for x in dict.fromkeys(entries) if x in changing}
    checks = [x for x in dict.fromkeys(builder.bailouts) if x in changing]
    effects = list(map(builder.bail_out, checks))
    effects += [x for x in effects_of(builder) if x in changing]
    builder.bailouts[:] = [x for x in builder.bailouts if x not in changing]
    effects_of(builder)[:] = earlier_effects + [x for x in effects_of(builder) if x not in changing]

    roots = [*updates.values(), *stacks.values(), *effects]
    body = _body(roots, changing | {*roots})
    inside = set(body)
    states = [_storage(x) for carry in carries for x in carry.array.flat]
    read = [arg for x in body for arg in x.args if arg not in inside and not arg.is_constant]
    length, reverse = instruction.attributes
    data = LoopData(length, reverse, tuple(body), tuple(states), updates, tuple(stacks.values()))
    loop = builder.create(LOOP, tuple(dict.fromkeys(states + read)), data, BOOL, 0, varying)
    if effects:
        effects_of(builder).append(loop)
    loads = {x: _loaded(stack, loop) for x, stack in stacks.items()}

    def last(x: ScalarizedTensor) -> ScalarizedTensor:
        return x._replace(array=map_elements(lambda y: _loaded(_storage(y), loop), x.array))

    def stacked(x: ScalarizedTensor) -> ScalarizedTensor:
        def entry(y: Expr) -> Expr:
            factor, base = split_scale(y)
            return builder.scale(factor, loads.get(base, base))

        return ScalarizedTensor(map_elements(entry, x.array[np.newaxis]), (step, *x.axes), x.dtype)

    return (*map(last, carries), *map(stacked, results))


def _dependents(roots: list[Expr], sources: set[Expr]) -> set[Expr]:
    """Return the `sources`, and what depends on them among all that `roots` depend on."""
    oldest = min((x.id for x in sources), default=0)
    seen = {x for x in roots if sources and x.id > oldest}
    stack = list(seen)
    while stack:
        fresh = {arg for arg in stack.pop().args if arg.id > oldest} - seen
        seen |= fresh
        stack += fresh
    found = set(sources)
    for x in sorted(seen, key=lambda x: x.id):
        if not found.isdisjoint(x.args):
            found.add(x)
    return found


def _body(roots: list[Expr], changing: set[Expr]) -> list[Expr]:
    """Return what each step computes for `roots`, with arguments before their users.

    Besides the `changing` expressions, that is what must be done again: the stores to the step's
    allocations, and so the first values of an inner loop's carries.
    """
    seen, stack = set(roots), list(roots)
    while stack:
        x = stack.pop()
        args = {arg for arg in x.args if arg in changing or x.op is ALLOCATION}
        if x.op is LOOP:
            args.update(x.data.carries)
        stack += args - seen
        seen |= args
    return sorted(seen, key=lambda x: x.id)
