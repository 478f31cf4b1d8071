"""Letting a loop write over memory that it has finished reading.

A step stores each carry's next value in an allocation of its own, which is copied at the step's
end. That allocation can be the carry's own memory if nothing reads the old value after the store.
Likewise, a stacked result can replace a stack that only this loop reads, row by row. A backward
scan then writes to cache lines that it has just loaded.
"""

from collections import Counter

from plait.backends.native.scalarize.accesses import AffineAccess
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import LOAD, LOOP_BUFFER
from plait.backends.native.schedule.stages import LoopNest, Stage, operands, reads


def storage(x: Expr) -> Expr:
    """Return the allocation whose memory `x` is, if it is a `LOOP_BUFFER`, and otherwise `x`."""
    return x.data.storage if x.op is LOOP_BUFFER else x


def in_place_updates(
    loop: Expr, stages: list[Stage], scope: set[Expr], uses: Counter[Expr]
) -> dict[Expr, Expr]:
    """Return, for some allocations of a loop's body, the allocation that each can overwrite.

    `stages` are the body, in which a store may move to later in its nest. `scope` holds the
    expressions that run as often as the loop does, and `uses` counts the users of every one.
    """
    last_reads = {storage(x): i for i, stage in enumerate(stages) for x in reads(stage)}
    nests = [(i, stage) for i, stage in enumerate(stages) if isinstance(stage, LoopNest)]
    places = {x: pair for pair in nests for x in pair[1].nodes}

    def may_overwrite(new: Expr, old: Expr) -> bool:
        (i, nest), last = places[new.args[0]], last_reads.get(old, -1)
        return last < i or (last == i and _delayed(new.args[0], old, nest))

    found = {new: old for old, new in loop.data.updates.items() if may_overwrite(new, old)}
    spent = _spent_stacks(loop, scope, uses)
    for new in loop.data.stacks:
        for old in spent:
            if (old.dtype, old.data) == (new.dtype, new.data) and may_overwrite(new, old):
                found[new] = old
                spent.remove(old)
                break
    return found


def _spent_stacks(loop: Expr, scope: set[Expr], uses: Counter[Expr]) -> list[Expr]:
    """Return the stacks of earlier loops that only `loop` reads, and each step only its own row."""
    loads: dict[Expr, list[Expr]] = {}
    for x in loop.data.body:
        if x.op is LOAD and x.args[0].op is LOOP_BUFFER and x.args[0].args and x.args[0] in scope:
            loads.setdefault(x.args[0], []).append(x)

    def is_own_row(x: Expr) -> bool:
        row = x.args[0].data.size // loop.data.length
        moves = [stride for axis, stride in x.data.strides if not x.axes >> axis & 1]
        within = _within_step(x).addresses(x.builder)
        return len(x.args) == 1 and moves == [row] and within.min() >= 0 and within.max() < row

    return [
        storage(buffer)
        for buffer, found in loads.items()
        if loop.data.stacks and buffer.varying == loop.varying
        if storage(buffer) in buffer.args[0].data.stacks and uses[buffer] == len(found) + 1
        if all(map(is_own_row, found))
    ]


def _within_step(x: Expr) -> AffineAccess:
    """Return the access of a load or a store, without the step axis."""
    return x.data._replace(strides=tuple(pair for pair in x.data.strides if x.axes >> pair[0] & 1))


def _delayed(store: Expr, old: Expr, nest: LoopNest) -> bool:
    """Move `store` behind the nest's reads of `old`, if each iteration reads what it writes."""
    loads = [
        (i, arg)
        for i, x in enumerate(nest.nodes)
        for arg in (x, *operands(x))
        if arg.op is LOAD and storage(arg.args[0]) is old
    ]
    # The iterations of a vectorized uniform nest may overlap.
    if nest.inner or (nest.outer and not store.varying):
        return False
    if any(_within_step(x) != _within_step(store) or len(x.args) > 1 for _, x in loads):
        return False
    if (position := nest.nodes.index(store)) < loads[-1][0]:
        if store.args[0].op is LOAD:  # another store may overwrite what it loads
            return False
        nest.nodes.insert(loads[-1][0], nest.nodes.pop(position))
    return True
