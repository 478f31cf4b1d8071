"""Writing the loop of `scalarize/iteration.py`, which works in place on a state in memory.

The body runs in all lanes. Once some have finished, their state is saved before it and restored
after it, so that the body needs no masks.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from plait.backends.native.kernel_ir import BOOL
from plait.backends.native.llvm.arithmetic import write_pointwise
from plait.backends.native.llvm.buffer_assignment import BufferAssignment
from plait.backends.native.llvm.text import FunctionBody, constant, vector_type
from plait.backends.native.llvm.vectors import LaneArray, Vector
from plait.backends.native.scalarize.expr import Expr, reachable
from plait.backends.native.scalarize.iteration import IterationData
from plait.backends.native.scalarize.opcodes import INPUT, LOAD
from plait.backends.native.target import Target


def write_iteration(code: FunctionBody, buffers: BufferAssignment, x: Expr) -> None:
    """Write the stage that computes `x`, a `ROUTINE` whose data is an `IterationData`."""
    data: IterationData = x.data
    count, width = len(data.following), buffers.width if x.varying else 1
    starts = [buffers.address(code, buffer) for buffer in (x.args[0], x)]
    pitches = [buffers.element_bytes(buffer) for buffer in (x.args[0], x, x)]
    spare = buffers.address(code, x, data.copies * count)
    with code.for_range(data.copies) as copy:
        pointers = [code.gep(start, copy, count * pitch) for start, pitch in zip(starts, pitches)]
        with code.shared([*pointers, spare]) as (body, names, _):
            first, state, saved = (
                LaneArray(body, name, x.dtype, width, pitch) for name, pitch in zip(names, pitches)
            )
            _write_loop(data, first, state, saved, buffers.target)


def _write_loop(
    data: IterationData,
    first: LaneArray,
    state: LaneArray,
    saved: LaneArray,
    target: Target,
) -> None:
    code, count, width = state.code, len(data.following), state.width
    for i in code.each_element(count):
        state[i] = first[i]
    runs, done = code.new_name(), code.new_name()
    with code.loop(data.limit):
        (active,) = _write_expressions(state, [data.is_active], target, is_stored=False)
        code.emit(f"br i1 {code.any(active, width)}, label %{runs}, label %{done}")
        code.start_block(runs)
        with _keeping_idle_lanes(active, state, saved, count), code.for_range(data.steps):
            _write_expressions(state, data.following, target, is_stored=True)
    code.emit(f"br label %{done}")
    code.start_block(done)


@contextmanager
def _keeping_idle_lanes(
    active: str, state: LaneArray, saved: LaneArray, count: int
) -> Iterator[None]:
    """Undo what the `with` block does to the `count` values of the lanes that are not `active`."""
    code, width = state.code, state.width
    if width == 1:
        yield
        return
    idle = code.assign(f"xor {vector_type(BOOL, width)} {active}, {constant(1, BOOL, width)}")
    has_idle = code.any(idle, width)
    with code.if_then(has_idle), code.for_range(count) as i:
        saved[i] = state[i]
    yield
    with code.if_then(has_idle), code.for_range(count) as i:
        state[i] = Vector(code, active, BOOL, width).where(state[i], saved[i])


def _write_expressions(
    state: LaneArray, results: Sequence[Expr], target: Target, is_stored: bool
) -> list[str]:
    """Emit `results`, and return their values or, with `is_stored`, make them the next state."""
    nodes = [x for x in reachable(results) if x.op is not INPUT]
    loads = {x.data.offset: x for x in nodes if x.op is LOAD}
    destinations: dict[Expr, list[int]] = {}
    for i, x in enumerate(results if is_stored else ()):
        if x is not loads.get(i):
            destinations.setdefault(x, []).append(i)
    uses = Counter(arg for x in nodes for arg in x.args) + Counter(destinations.keys())
    values: dict[Expr, str] = {}
    loaded: dict[Expr, str] = {}  # the most recently used last

    def value(x: Expr) -> str:
        if x.is_constant:
            return constant(x.data, x.dtype, state.width)
        if x in values:
            return values[x]
        # Loading again is cheaper than the spill that keeping every loaded value would cause.
        loaded[x] = loaded.pop(x, "") or state[x.data.offset].text
        if len(loaded) > target.registers // 2:
            del loaded[next(iter(loaded))]
        return loaded[x]

    def store(x: Expr) -> None:
        stored = value(x)
        uses[x] -= 1
        for i in destinations.pop(x):
            if i in loads and uses[loads[i]]:  # the old value is still needed
                values[loads[i]] = value(loads[i])
            state[i] = Vector(state.code, stored, state.dtype, state.width)

    for x in nodes:
        if x.op is not LOAD and not x.is_constant:
            args = [value(arg) for arg in x.args]
            uses.subtract(x.args)
            values[x] = write_pointwise(state.code, x, args, state.width, target)
            if x in destinations:
                store(x)
    # What only moves goes last. Following each chain of moves keeps few values in registers.
    while destinations:
        moved: Expr | None = next(iter(destinations))
        while moved in destinations:
            displaced = loads.get(destinations[moved][0])
            store(moved)
            moved = displaced
    return [] if is_stored else [value(x) for x in results]
