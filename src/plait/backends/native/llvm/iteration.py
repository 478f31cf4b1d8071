"""Writing the loop of `scalarize/iteration.py`, which works in place on a state in memory.

The body runs in all lanes. Once some have finished, their state is saved before it and restored
after it, so that the body needs no masks.
"""

from collections import Counter
from collections.abc import Sequence

from plait.backends.native.kernel_ir import BOOL, BYTES, ElementType
from plait.backends.native.llvm.arithmetic import write_pointwise
from plait.backends.native.llvm.buffer_assignment import BufferAssignment
from plait.backends.native.llvm.text import FunctionBody, LlvmValue, constant, vector_type
from plait.backends.native.scalarize.expr import Expr, reachable
from plait.backends.native.scalarize.iteration import IterationData
from plait.backends.native.scalarize.opcodes import INPUT, LOAD
from plait.backends.native.target import Target


class _VectorArray:
    """An array of vectors in memory. Indexing it emits a load or a store."""

    def __init__(self, code: FunctionBody, pointer: str, dtype: ElementType, width: int) -> None:
        self.code, self.pointer, self.dtype, self.width = code, pointer, dtype, width
        self.kind, self.size = vector_type(dtype, width), BYTES[dtype] * width

    def _at(self, index: LlvmValue) -> str:
        return f"ptr {self.code.gep(self.pointer, index, self.size)}, align {min(64, self.size)}"

    # "volatile" keeps LLVM from merging loads, and from searching for stores to merge.
    def __getitem__(self, index: LlvmValue) -> str:
        return self.code.assign(f"load volatile {self.kind}, {self._at(index)}")

    def __setitem__(self, index: LlvmValue, value: str) -> None:
        self.code.emit(f"store volatile {self.kind} {value}, {self._at(index)}")


def write_iteration(code: FunctionBody, buffers: BufferAssignment, x: Expr) -> None:
    """Write the stage that computes `x`, a `ROUTINE` whose data is an `IterationData`."""
    data: IterationData = x.data
    count, width = len(data.following), buffers.width if x.varying else 1
    starts = [buffers.address(code, buffer) for buffer in (x.args[0], x)]
    spare = buffers.address(code, x, data.copies * count)
    with code.for_range(data.copies) as copy:
        pointers = [code.gep(start, copy, count * buffers.element_bytes(x)) for start in starts]
        with code.shared([*pointers, spare]) as (body, names, _):
            first, state, saved = (_VectorArray(body, name, x.dtype, width) for name in names)
            _write_loop(data, first, state, saved, buffers.target)


def _write_loop(
    data: IterationData,
    first: _VectorArray,
    state: _VectorArray,
    saved: _VectorArray,
    target: Target,
) -> None:
    code, count, width = state.code, len(data.following), state.width
    with code.for_range(count) as i:
        state[i] = first[i]
    runs, done = code.new_name(), code.new_name()
    with code.loop(data.limit):
        (active,) = _write_expressions(state, [data.is_active], target, is_stored=False)
        code.emit(f"br i1 {code.any(active, width)}, label %{runs}, label %{done}")
        code.start_block(runs)
        idle = code.assign(f"xor {vector_type(BOOL, width)} {active}, {constant(1, BOOL, width)}")
        has_idle = code.any(idle, width)
        with code.if_then(has_idle), code.for_range(count) as i:
            saved[i] = state[i]
        with code.for_range(data.steps):
            _write_expressions(state, data.following, target, is_stored=True)
        with code.if_then(has_idle), code.for_range(count) as i:
            state[i] = code.select(active, state[i], saved[i], state.dtype, width)
    code.emit(f"br label %{done}")
    code.start_block(done)


def _write_expressions(
    state: _VectorArray, results: Sequence[Expr], target: Target, is_stored: bool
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
        loaded[x] = loaded.pop(x, "") or state[x.data.offset]
        if len(loaded) > target.registers // 2:
            del loaded[next(iter(loaded))]
        return loaded[x]

    def store(x: Expr) -> None:
        stored = value(x)
        uses[x] -= 1
        for i in destinations.pop(x):
            if i in loads and uses[loads[i]]:  # the old value is still needed
                values[loads[i]] = value(loads[i])
            state[i] = stored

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
