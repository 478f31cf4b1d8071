"""Updating a loop's carries in place.

A step stores each carry's next value in an allocation of its own, which is copied at the step's
end. That allocation can be the carry's own memory if nothing reads the old value after the store.
"""

from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import LOAD, LOOP_BUFFER
from plait.backends.native.schedule.stages import LoopNest, Stage, operands, reads


def storage(x: Expr) -> Expr:
    """Return the allocation whose memory `x` is, if it is a `LOOP_BUFFER`, and otherwise `x`."""
    return x.data.storage if x.op is LOOP_BUFFER else x


def in_place_updates(loop: Expr, stages: list[Stage]) -> dict[Expr, Expr]:
    """Return the carry that each update can overwrite, for those that can.

    `stages` are the loop's body. A store may move to later in its nest, behind the last read.
    """
    last_reads = {storage(x): i for i, stage in enumerate(stages) for x in reads(stage)}
    nests = [(i, stage) for i, stage in enumerate(stages) if isinstance(stage, LoopNest)]
    places = {x: pair for pair in nests for x in pair[1].nodes}
    found = {}
    for carry, update in loop.data.updates.items():
        (store,) = update.args
        i, nest = places[store]
        last = last_reads.get(carry, -1)
        if last < i or (last == i and _delayed(store, carry, nest)):
            found[update] = carry
    return found


def _delayed(store: Expr, carry: Expr, nest: LoopNest) -> bool:
    """Move `store` behind the nest's reads of `carry`, if each iteration reads what it writes."""
    loads = [
        (i, arg)
        for i, x in enumerate(nest.nodes)
        for arg in (x, *operands(x))
        if arg.op is LOAD and storage(arg.args[0]) is carry
    ]
    # The iterations of a vectorized uniform nest may overlap.
    if nest.inner or (nest.outer and not store.varying):
        return False
    if any(x.data != store.data or len(x.args) > 1 for _, x in loads):
        return False
    if (position := nest.nodes.index(store)) < loads[-1][0]:
        nest.nodes.insert(loads[-1][0], nest.nodes.pop(position))
    return True
