"""The functions that call a kernel's units.

`run` does the uniform work, starts the workers, and adds up their sums. Each worker claims slices
of the batch, and calls every unit on each block of a slice. A slice has sums of its own, which are
added in order, so a result does not depend on which thread was quicker.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from plait.backends.native.kernel_ir import BYTES, I64
from plait.backends.native.llvm.buffer_assignment import PARAMETERS, Field, Frame, Note, field, note
from plait.backends.native.llvm.text import Code, Module, Operand, vector
from plait.backends.native.scalarize.expr import Expr

ENTRY = "run"

Stages = list[tuple[list[str], int]]  # functions to call in order, and how many times over

_SHARED_ADDING_BYTES = 64 * 1024
_MEMBER = "ptr %table, i64 %worker"  # the parameters of a function that a whole team runs


def define(module: Module, frame: Frame, once: list[str], per_block: Stages) -> None:
    code = Code(module)
    entries = frame.output_field(len(frame.form.outputs))
    code.do(f"%table = alloca [{entries} x i64], align 64")
    with code.each(entries) as i:
        code.store(code.load(code.at("%arguments", i, 8), I64), code.at("%table", i, 8), I64)
    _call(code, once, "null", field(code, Field.MEMORY, "ptr"), "%table", "null", 0, 0)
    threads = field(code, Field.THREADS)
    if per_block:
        _run_team(code, frame, _define_worker(module, frame, per_block), threads)
    if frame.partials:
        adders = threads if frame.partial_bytes >= _SHARED_ADDING_BYTES else 1
        _run_team(code, frame, _define_adder(module, frame), adders)
    code.do(f"ret i64 {field(code, Field.FAULT)}")
    module.define(code, "ptr %arguments", ENTRY, I64)


def _call(code: Code, units: list[str], *arguments: Operand) -> None:
    kinds = [parameter.split()[0] for parameter in PARAMETERS.split(",")]
    listed = ", ".join(f"{kind} {argument}" for kind, argument in zip(kinds, arguments))
    for unit in units:
        code.do(f"call void {unit}({listed})")


def _scratch_of(code: Code, frame: Frame, worker: Operand) -> str:
    first = code.at(field(code, Field.MEMORY, "ptr"), frame.shared_bytes + frame.lasting_bytes)
    return code.at(first, worker, frame.worker_bytes)


def _partials(code: Code, frame: Frame) -> str:
    return code.at(_scratch_of(code, frame, field(code, Field.THREADS)), -frame.lasting_bytes)


def _run_team(code: Code, frame: Frame, function: str, size: Operand) -> None:
    with code.each(field(code, Field.THREADS)) as worker:
        code.store(0, note(code, Note.CLAIMED, _scratch_of(code, frame, worker)), I64)
    with code.when(code.compare("eq", size, 1)):
        code.do(f"call void {function}(ptr %table, i64 0)")
    member = Code(code.module)
    number = member.let(f"call i32 {field(member, Field.THREAD_NUMBER, 'ptr')}()")
    member.do(f"call void {function}(ptr %table, i64 {member.let(f'zext i32 {number} to i64')})")
    member.do("ret void")
    name = code.module.define(member, "ptr %table")
    with code.when(code.compare("ne", size, 1)):
        parallel, team = field(code, Field.PARALLEL, "ptr"), code.let(f"trunc i64 {size} to i32")
        code.do(f"call void {parallel}(ptr {name}, ptr %table, i32 {team}, i32 0)")


@contextmanager
def _claiming(code: Code, frame: Frame, count: Operand) -> Iterator[Operand]:
    """A loop over those of `count` jobs that this worker is the first to claim.

    It starts with a share of its own, whose memory its cache may still hold from the last call.
    """
    threads = field(code, Field.THREADS)
    with code.each(threads) as turn:
        owner = code.let(f"urem i64 {code.add('%worker', turn)}, {threads}")
        start, stop = _part_of(code, owner, threads, count, 1)
        claimed = note(code, Note.CLAIMED, _scratch_of(code, frame, owner))
        code.do("br label %claim")
        code.start("claim")
        number = code.add(start, code.let(f"atomicrmw add ptr {claimed}, i64 1 monotonic"))
        with code.when(code.compare("slt", number, stop)):
            yield number
            code.do("br label %claim")
            code.start(code.name())


def _part_of(code: Code, part: Operand, parts: Operand, count: Operand, size: int) -> list[Operand]:
    """The start and the end of one of `parts` equal shares in `count` things of a `size`."""
    edges = (code.mul(edge, count) for edge in (part, code.add(part, 1)))
    return [code.mul(code.let(f"udiv i64 {edge}, {parts}"), size) for edge in edges]


def _define_worker(module: Module, frame: Frame, stages: Stages) -> str:
    code, width = Code(module), frame.width
    memory, batch = field(code, Field.MEMORY, "ptr"), field(code, Field.BATCH)
    slices, partials = field(code, Field.SLICES), _partials(code, frame)
    code.do(f"%scratch = getelementptr i8, ptr {_scratch_of(code, frame, '%worker')}, i64 0")
    blocks = code.let(f"udiv i64 {code.add(batch, width - 1)}, {width}")
    with _claiming(code, frame, slices) as number:
        start, stop = _part_of(code, number, slices, blocks, width)
        code.store(start, note(code, Note.SLICE_START), I64)
        code.store(stop, note(code, Note.SLICE_STOP), I64)
        partial = code.at(partials, number, frame.partial_bytes)
        if frame.partials:
            code.clear(partial, frame.partial_bytes)
        for (pack,) in (total.args for total in frame.totals):
            code.clear(frame.address(code, pack), pack.data.size * frame.element_bytes(pack))
        with code.each(stop, start, width) as first:
            count = code.least(code.sub(batch, first), width)
            for units, turns in stages:
                with code.each(turns) as position:
                    code.store(position, note(code, Note.POSITION), I64)
                    _call(code, units, "%scratch", memory, "%table", partial, first, count)
        for total in frame.totals:
            _fold_lanes(code, frame, total, partial)
    code.do("ret void")
    return module.define(code, _MEMBER)


def _fold_lanes(code: Code, frame: Frame, total: Expr, partial: str) -> None:
    (pack,), dtype, width = total.args, total.dtype, frame.width
    result = code.at(partial, frame.partials[total.data.number] + total.data.start * BYTES[dtype])
    source = frame.address(code, pack)
    with code.each(pack.data.size) as i:
        lanes = code.load(code.at(source, i, frame.element_bytes(pack)), dtype, width)
        while width > 2:
            halves = (range(width // 2), range(width // 2, width))
            low, high = (code.shuffle(lanes, "poison", dtype, width, half) for half in halves)
            width //= 2
            lanes = code.plus(low, high, dtype, width)
        low, high = (
            code.let(f"extractelement {vector(dtype, 2)} {lanes}, i64 {n}") for n in (0, 1)
        )
        code.store(code.plus(low, high, dtype, 1), code.at(result, i, BYTES[dtype]), dtype)


def _define_adder(module: Module, frame: Frame) -> str:
    """Threads claim parts of each summed output, and add up the slices' sums there."""
    code = Code(module)
    partials = _partials(code, frame)
    parts, slices = field(code, Field.THREADS), field(code, Field.SLICES)

    def add_up(number: int, i: Operand, width: int) -> None:
        dtype = frame.form.outputs[number].dtype
        source = code.at(code.at(partials, frame.partials[number]), i, BYTES[dtype])
        with code.loop(slices, carried=[(vector(dtype, width), "zeroinitializer")]) as loop:
            term = code.load(code.at(source, loop.index, frame.partial_bytes), dtype, width)
            loop.values = [code.plus(loop.values[0], term, dtype, width)]
        tensor = field(code, frame.output_field(number), "ptr")
        code.store(loop.values[0], code.at(tensor, i, BYTES[dtype]), dtype, width)

    with _claiming(code, frame, parts) as part:
        for number in frame.partials:
            slot = frame.form.outputs[number]
            length = frame.form.around_lanes(slot)[1]
            wide = 2 * frame.target.vector_bytes // BYTES[slot.dtype]
            start, stop = _part_of(code, part, parts, length // wide, wide)
            with code.each(stop, start, wide) as i:
                add_up(number, i, wide)
            with (
                code.when(code.compare("eq", part, 0)),
                code.each(length, length - length % wide) as i,
            ):
                add_up(number, i, 1)
    code.do("ret void")
    return module.define(code, _MEMBER)
