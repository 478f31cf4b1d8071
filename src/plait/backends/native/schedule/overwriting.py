"""Finding the results of a loop nest that can overwrite its operands.

A store to a line that was just loaded needs no further fetch, so a nest that is bound by the cache
runs faster in place. It also needs less scratch.
"""

from collections.abc import Container

from plait.backends.native.scalarize.accesses import buffer_and_access, dense_access
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import BUFFERS, LOAD
from plait.backends.native.schedule.stages import LoopNest, operands


def overwritten(nest: LoopNest, dying: Container[Expr]) -> dict[Expr, Expr]:
    """Return, for some results of `nest`, a value among `dying` whose memory it can take.

    That value must be read only at the element that the result writes, and not after it. The nest
    must then run no iteration twice.
    """
    domain, first = nest.outer | nest.inner, nest.nodes[0]
    if not domain or (nest.outer and nest.inner):
        return {}
    if first.builder.lengths[domain.bit_length() - 1] % nest.interleave:
        return {}  # its last tile should overlap the one before
    results = {x for x in nest.live_out if x.axes == domain}
    if not results:
        return {}
    own, whole = set(nest.nodes), dense_access(next(iter(results)))
    last_reads: dict[Expr, Expr | None] = {}  # the last node to read each, or None if it is unfit
    for x in nest.nodes:
        if x.op is LOAD:
            last_reads[x.args[0]] = None
        for buffer, access in (buffer_and_access(arg) for arg in operands(x) if arg not in own):
            is_whole = buffer.op not in BUFFERS and access == whole
            is_fit = is_whole and first.builder.volume(buffer.axes) == first.builder.volume(domain)
            last_reads[buffer] = x if is_fit and last_reads.get(buffer, x) is not None else None
    freed: dict[Expr | None, list[Expr]] = {}
    for buffer, reader in last_reads.items():
        if buffer in dying and buffer not in own:
            freed.setdefault(reader, []).append(buffer)
    free: dict[str, list[Expr]] = {}
    taken = {}
    for x in nest.nodes:
        for buffer in freed.get(x, ()):
            free.setdefault(buffer.dtype, []).append(buffer)
        if x in results and free.get(x.dtype):
            taken[x] = free[x.dtype].pop()
    return taken
