"""The driver: the generated functions that call a kernel's stages and divide it among threads.

The batch is cut into blocks of one example per lane, and the blocks into contiguous slices:

    run(table):
        call the uniform stages
        in parallel, for each slice that a worker claims:
            zero the slice's tables for scatters
            for each block of the slice: call the varying stages
            add the lanes of each batch sum into the partial sums
        add the partial sums, in slice order, into the outputs (in parallel if they are large)
        return the bailout flag

Partial sums belong to a slice and not to a thread, so a result does not depend on which thread was
quicker. The threads are those of the whole native call (`team.py`).
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from plait.backends.native.cpu.partials import partial_sums
from plait.backends.native.cpu.tables import ScatteredTables
from plait.backends.native.kernel_ir import BYTES, I64, ValueRef
from plait.backends.native.llvm.abi import (
    PARAMETERS,
    TableEntry,
    WorkerVariable,
    load_entry,
    worker_variable,
)
from plait.backends.native.llvm.buffer_assignment import BufferAssignment
from plait.backends.native.llvm.text import FunctionBody, LlvmValue, Module, vector_type
from plait.backends.native.scalarize.expr import Expr

ENTRY = "run"

CallGroups = list[tuple[list[str], int]]  # functions to call in order, and the trip count

_LEAST_PARALLEL_SUM_BYTES = 64 * 1024  # smaller partial sums are added by one thread
TEAM_PARAMETERS = "ptr %table, i64 %worker"  # of a function that each thread of a team runs


def write_driver(
    module: Module, buffers: BufferAssignment, once: list[str], per_block: CallGroups
) -> None:
    """Add the entry function. `once` and `per_block` name the functions of the stages."""
    code = FunctionBody(module)
    entries = buffers.output_entry(len(buffers.kernel_ir.outputs))
    code.emit(f"%table = alloca [{entries} x i64], align 64")
    with code.for_range(entries) as i:
        code.store(code.load(code.gep("%arguments", i, 8), I64), code.gep("%table", i, 8), I64)
    _call(code, once, "null", load_entry(code, TableEntry.MEMORY, "ptr"), "%table", "null", 0, 0)
    threads = load_entry(code, TableEntry.THREADS)
    if per_block:
        _run_team(code, buffers, _define_worker(module, buffers, per_block), threads)
    if buffers.partial_offsets or buffers.kernel_ir.scattered:
        size = code.add(buffers.partial_bytes, ScatteredTables(code, buffers).slice_bytes)
        is_large = code.compare("sge", size, _LEAST_PARALLEL_SUM_BYTES)
        adders = code.select(is_large, threads, "1", I64, 1)
        _run_team(code, buffers, _define_adder(module, buffers), adders)
    code.emit(f"ret i64 {load_entry(code, TableEntry.BAILOUT)}")
    module.define(code, "ptr %arguments", ENTRY, I64)


def _call(code: FunctionBody, functions: list[str], *arguments: LlvmValue) -> None:
    kinds = [parameter.split()[0] for parameter in PARAMETERS.split(",")]
    listed = ", ".join(f"{kind} {argument}" for kind, argument in zip(kinds, arguments))
    for function in functions:
        code.emit(f"call void {function}({listed})")


def _scratch_of(code: FunctionBody, buffers: BufferAssignment, worker: LlvmValue) -> str:
    first = code.gep(
        load_entry(code, TableEntry.MEMORY, "ptr"), buffers.shared_bytes + buffers.persistent_bytes
    )
    return code.gep(first, worker, buffers.worker_bytes)


def _partials(code: FunctionBody, buffers: BufferAssignment) -> str:
    """Emit the address of the slices' partial sums, which follow the last worker's scratch."""
    return code.gep(
        _scratch_of(code, buffers, load_entry(code, TableEntry.THREADS)), -buffers.persistent_bytes
    )


def _table_copies(code: FunctionBody, buffers: BufferAssignment) -> str:
    """Emit the address of the slices' copies of scattered outputs."""
    slices = load_entry(code, TableEntry.SLICES)
    return code.gep(_partials(code, buffers), slices, buffers.partial_bytes)


def _run_team(
    code: FunctionBody, buffers: BufferAssignment, function: str, size: LlvmValue
) -> None:
    run_team(code, lambda worker: _scratch_of(code, buffers, worker), function, size)


def run_team(
    code: FunctionBody, scratch_of: Callable[[LlvmValue], str], function: str, size: LlvmValue
) -> None:
    """Reset the claim counters, and call `function` on at most `size` threads.

    `scratch_of(worker)` emits the address that a worker's variables precede. Only this thread is
    sure to run the function, so it must take all of its work from `claiming`.
    """
    with code.for_range(load_entry(code, TableEntry.THREADS)) as worker:
        code.store(0, worker_variable(code, WorkerVariable.CLAIMED, scratch_of(worker)), I64)
    team = load_entry(code, TableEntry.TEAM, "ptr")
    has_team = code.assign(f"icmp ne ptr {team}, null")
    is_shared = code.assign(f"and i1 {has_team}, {code.compare('ne', size, 1)}")
    with code.if_then(is_shared):
        post = code.assign(f"load ptr, ptr {team}")
        code.emit(f"call void {post}(ptr {team}, ptr {function}, ptr %table, i64 {size})")
    with code.if_then(code.assign(f"xor i1 {is_shared}, true")):
        code.emit(f"call void {function}(ptr %table, i64 0)")


def _claiming(
    code: FunctionBody, buffers: BufferAssignment, count: LlvmValue
) -> AbstractContextManager[LlvmValue]:
    return claiming(code, lambda worker: _scratch_of(code, buffers, worker), count)


@contextmanager
def claiming(
    code: FunctionBody, scratch_of: Callable[[LlvmValue], str], count: LlvmValue
) -> Iterator[LlvmValue]:
    """Make the `with` block a loop over those of `count` jobs that this worker claims first.

    Each worker starts on the same share of the jobs in every call, so their memory may still be in
    its cache. It then steals from the other workers' shares.
    """
    threads = load_entry(code, TableEntry.THREADS)
    with code.for_range(threads) as visit:
        owner = code.assign(f"urem i64 {code.add('%worker', visit)}, {threads}")
        start, stop = share_of(code, owner, threads, count, 1)
        claimed = worker_variable(code, WorkerVariable.CLAIMED, scratch_of(owner))
        code.emit("br label %claim")
        code.start_block("claim")
        number = code.add(start, code.assign(f"atomicrmw add ptr {claimed}, i64 1 monotonic"))
        with code.if_then(code.compare("slt", number, stop)):
            yield number
            code.emit("br label %claim")
            code.start_block(code.new_name())


def share_of(
    code: FunctionBody, part: LlvmValue, parts: LlvmValue, count: LlvmValue, size: int
) -> list[LlvmValue]:
    """Return the start and end of share `part` of `parts`, among `count` items of a `size`."""
    edges = (code.mul(edge, count) for edge in (part, code.add(part, 1)))
    return [code.mul(code.assign(f"udiv i64 {edge}, {parts}"), size) for edge in edges]


def _define_worker(module: Module, buffers: BufferAssignment, groups: CallGroups) -> str:
    """Add the function that runs the varying stages on slices, and return its name."""
    code, width = FunctionBody(module), buffers.width
    memory, batch = load_entry(code, TableEntry.MEMORY, "ptr"), load_entry(code, TableEntry.BATCH)
    slices, partials = load_entry(code, TableEntry.SLICES), _partials(code, buffers)
    code.emit(f"%scratch = getelementptr i8, ptr {_scratch_of(code, buffers, '%worker')}, i64 0")
    blocks = code.assign(f"udiv i64 {code.add(batch, width - 1)}, {width}")
    with _claiming(code, buffers, slices) as number:
        start, stop = share_of(code, number, slices, blocks, width)
        code.store(start, worker_variable(code, WorkerVariable.SLICE_START), I64)
        code.store(stop, worker_variable(code, WorkerVariable.SLICE_STOP), I64)
        partial = code.gep(partials, number, buffers.partial_bytes)
        if buffers.kernel_ir.scattered:
            ScatteredTables(code, buffers).start_slice(_table_copies(code, buffers), number)
        for (allocation,) in (output.args for output in buffers.summed_outputs):
            with code.shared([buffers.address(code, allocation)]) as (body, (sums,), _):
                body.clear(sums, allocation.data.size * buffers.element_bytes(allocation))
        with code.for_range(stop, start, width) as first:
            count = code.smin(code.sub(batch, first), width)
            for functions, trip_count in groups:
                with code.for_range(trip_count) as position:
                    code.store(position, worker_variable(code, WorkerVariable.FUSED_INDEX), I64)
                    _call(code, functions, "%scratch", memory, "%table", partial, first, count)
        for output in buffers.summed_outputs:
            _sum_lanes(code, buffers, output, partial)
    code.emit("ret void")
    return module.define(code, TEAM_PARAMETERS)


def _sum_lanes(code: FunctionBody, buffers: BufferAssignment, output: Expr, partial: str) -> None:
    """Add up the lanes of a summed output's accumulators, into the slice's partial sums."""
    (allocation,), dtype, width = output.args, output.dtype, buffers.width
    sums = partial_sums(code, buffers, partial, output.data.number)
    result = code.gep(sums, output.data.start, BYTES[dtype])
    shared = code.shared([buffers.address(code, allocation), result])
    with shared as (code, (source, result), _), code.for_range(allocation.data.size) as i:
        lanes = code.load(code.gep(source, i, buffers.element_bytes(allocation)), dtype, width)
        while width > 2:
            halves = (range(width // 2), range(width // 2, width))
            low, high = (code.shuffle(lanes, "poison", dtype, width, half) for half in halves)
            width //= 2
            lanes = code.add_elements(low, high, dtype, width)
        low, high = (
            code.assign(f"extractelement {vector_type(dtype, 2)} {lanes}, i64 {n}") for n in (0, 1)
        )
        code.store(code.add_elements(low, high, dtype, 1), code.gep(result, i, BYTES[dtype]), dtype)


def _define_adder(module: Module, buffers: BufferAssignment) -> str:
    """Add the function in which threads claim ranges of the outputs, and sum the slices there."""
    code = FunctionBody(module)
    partials = _partials(code, buffers)
    parts, slices = load_entry(code, TableEntry.THREADS), load_entry(code, TableEntry.SLICES)

    with _claiming(code, buffers, parts) as part:
        for number, offset in buffers.partial_offsets.items():
            pointers = [
                code.gep(partials, offset),
                load_entry(code, buffers.output_entry(number), "ptr"),
            ]
            with (
                code.if_then(code.compare("sgt", slices, 1)),
                code.shared(pointers, [part, parts, slices]) as (body, pointers, numbers),
            ):
                _add_slices(body, buffers, buffers.kernel_ir.outputs[number], pointers, numbers)
        ScatteredTables(code, buffers).add_copies(_table_copies(code, buffers), part, parts)
    code.emit("ret void")
    return module.define(code, TEAM_PARAMETERS)


def _add_slices(
    code: FunctionBody,
    buffers: BufferAssignment,
    output: ValueRef,
    pointers: list[str],
    numbers: list[LlvmValue],
) -> None:
    """Add the later slices' partial sums to one part of an output, which has the first's."""
    (partials, tensor), (part, parts, slices), dtype = pointers, numbers, output.dtype

    def add_up(i: LlvmValue, width: int) -> None:
        source = code.gep(partials, i, BYTES[dtype])
        first = code.load(code.gep(tensor, i, BYTES[dtype]), dtype, width)
        with code.loop(slices, 1, carried=[(vector_type(dtype, width), first)]) as loop:
            term = code.load(code.gep(source, loop.index, buffers.partial_bytes), dtype, width)
            loop.values = [code.add_elements(loop.values[0], term, dtype, width)]
        code.store(loop.values[0], code.gep(tensor, i, BYTES[dtype]), dtype, width)

    length = buffers.kernel_ir.around_lanes(output)[1]
    wide = 2 * buffers.target.vector_bytes // BYTES[dtype]
    start, stop = share_of(code, part, parts, length // wide, wide)
    with code.for_range(stop, start, wide) as i:
        add_up(i, wide)
    with (
        code.if_then(code.compare("eq", part, 0)),
        code.for_range(length, length - length % wide) as i,
    ):
        add_up(i, 1)
