"""A whole kernel as an LLVM module.

`run` does the uniform work, starts the workers, and adds up their sums. Each worker claims slices
of the batch, and calls every unit on each block of a slice. A slice has sums of its own, which are
added in order, so a result does not depend on which thread was quicker.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from plait.backends.native.codegen import products, transposes
from plait.backends.native.codegen.factorisations import write_routine
from plait.backends.native.codegen.frame import LINE, PARAMETERS, Field, Frame, field, rounded_up
from plait.backends.native.codegen.nests import write_nest
from plait.backends.native.codegen.schedule import Nest, Product, Schedule, Unit, schedule
from plait.backends.native.codegen.text import Code, Module, Operand, vector
from plait.backends.native.form import BYTES, FLOATS, Form
from plait.backends.native.lowering.expr import Expr
from plait.backends.native.lowering.program import lower
from plait.backends.native.target import Target

ENTRY = "run"

# A kernel with fewer instructions than this would spend its time calling units.
_TINY = 100
_SHARED_ADDING_BYTES = 64 * 1024
# The processor finds smaller blocks of results by itself, and larger ones would not stay cached.
_PREFETCHED_BYTES = range(1024, 128 * 1024)


class Needs(NamedTuple):
    """What a caller must know of a kernel."""

    width: int  # examples in a block
    shared_bytes: int
    worker_bytes: int
    slice_bytes: int
    per_block: int  # instructions
    once: int


def generate(form: Form, target: Target) -> tuple[str, Needs]:
    roots = lower(form)
    plan = schedule(roots, target, target.accumulators)
    native = _native_width(plan, target)
    vectors = _vectors_per_block(plan)
    if vectors > 1:
        plan = schedule(roots, target, target.accumulators // vectors)
    frame, module = Frame(form, plan, target, native * vectors), Module()
    once, per_block = (
        [(name, _instructions(unit)) for unit in units if (name := _define(module, frame, unit))]
        for units in (plan.once, plan.per_block)
    )
    needs = Needs(
        frame.width,
        frame.shared_bytes,
        # Workers' slots must not meet, even through a prefetch of the next line.
        rounded_up(frame.lasting_bytes + frame.scratch_bytes + frame.temporary_bytes + 128),
        frame.partial_bytes,
        sum(map(_instructions, plan.per_block)) * vectors,
        sum(
            _instructions(u) // (3 if isinstance(u, Nest) and u.vector_axis(target) else 1)
            for u in plan.once
        ),
    )
    worker = _define_worker(module, frame, needs, per_block) if plan.per_block else None
    _define_entry(module, frame, needs, [name for name, _ in once], worker)
    return module.text(), needs


def _instructions(unit: Unit) -> int:
    if isinstance(unit, Nest):
        count = sum(
            100 if x.op == "pow" else x.op not in ("scale", "sum", "bitcast") for x in unit.nodes
        )
        return max(count, 1) * unit.nodes[0].algebra.volume(unit.outer | unit.inner)
    if isinstance(unit, Product):
        return sum(x.algebra.volume(x.axes | x.data) for x in unit.rows)
    if unit.op == "outer":
        pairs = zip(unit.args[::2], unit.args[1::2])
        return sum(unit.algebra.volume(a.axes | b.axes) for a, b in pairs)
    if unit.op == "routine":
        return unit.data.size * unit.data.rows
    return 2 * unit.data.size if unit.op in ("input", "pack") and unit.varying else 0


def _native_width(plan: Schedule, target: Target) -> int:
    """How many of the prevailing floats fill a register."""
    counts: Counter[str] = Counter()
    for unit in plan.per_block:
        nodes = (
            unit.nodes
            if isinstance(unit, Nest)
            else [*unit.rows]
            if isinstance(unit, Product)
            else [unit]
        )
        for x in nodes:
            counts[x.dtype] += _instructions(unit) if len(nodes) < 2 else x.algebra.volume(x.axes)
    return target.vector_bytes // BYTES[max(FLOATS, key=counts.__getitem__)]


def _vectors_per_block(plan: Schedule) -> int:
    """Two vectors at once use each weight twice, where a block has only one row to multiply."""
    total = sum(map(_instructions, plan.per_block))
    if total < _TINY:
        return 4 if total < _TINY // 2 else 2
    chains = [u for u in plan.per_block if isinstance(u, Nest) and not u.outer | u.inner]
    if 2 * sum(_instructions(u) for u in chains if u.copies > 1) > total:
        return 2
    lone = [
        unit
        for unit in plan.per_block
        if isinstance(unit, Product) and [x.axes.bit_count() for x in unit.rows] == [1]
    ]
    return 2 if 16 * sum(map(_instructions, lone)) > total else 1


def _define(module: Module, frame: Frame, unit: Unit) -> str | None:
    code = Code(module)
    if isinstance(unit, Nest):
        write_nest(code, frame, unit)
    elif isinstance(unit, Product):
        products.write_product(code, frame, unit)
    elif unit.op == "outer":
        products.write_outer(code, frame, unit)
    elif unit.op == "routine":
        write_routine(code, frame, unit)
    elif unit.op == "pack" and unit.data.has_gaps:
        code.clear(frame.address(code, unit), unit.data.size * frame.element_bytes(unit))
    elif unit.op == "input" and unit.varying:
        transposes.write_input(code, frame, unit)
    elif unit.op == "export" and unit.varying and not unit.data.is_summed:
        transposes.write_export(code, frame, unit)
    else:
        return None
    code.do("ret void")
    return module.define(code, PARAMETERS)


def _call(code: Code, units: list[str], *arguments: Operand) -> None:
    kinds = [parameter.split()[0] for parameter in PARAMETERS.split(",")]
    listed = ", ".join(f"{kind} {argument}" for kind, argument in zip(kinds, arguments))
    for unit in units:
        code.do(f"call void {unit}({listed})")


def _claim(code: Code, counter: Field) -> str:
    return code.let(f"atomicrmw add ptr {code.at('%table', int(counter), 8)}, i64 1 monotonic")


@contextmanager
def _claiming(code: Code, count: Operand) -> Iterator[str]:
    """A loop over those of `count` jobs that this thread is the first to claim."""
    code.do("br label %claim")
    code.start("claim")
    number = _claim(code, Field.NEXT_SLICE)
    with code.when(code.compare("slt", number, count)):
        yield number
        code.do("br label %claim")
        code.start(code.name())


def _part_of(code: Code, part: Operand, parts: Operand, count: Operand, size: int) -> list[Operand]:
    """The start and the end of one of `parts` equal shares in `count` things of a `size`."""
    edges = (code.mul(edge, count) for edge in (part, code.add(part, 1)))
    return [code.mul(code.let(f"udiv i64 {edge}, {parts}"), size) for edge in edges]


def _partials(code: Code, needs: Needs, memory: str) -> str:
    return code.at(
        code.at(memory, needs.shared_bytes), field(code, Field.THREADS), needs.worker_bytes
    )


def _define_worker(module: Module, frame: Frame, needs: Needs, units: list[tuple[str, int]]) -> str:
    code, width = Code(module), frame.width
    memory, batch = field(code, Field.MEMORY, "ptr"), field(code, Field.BATCH)
    slices, partials = field(code, Field.SLICES), _partials(code, needs, memory)
    offset = code.add(
        code.mul(_claim(code, Field.NEXT_WORKER), needs.worker_bytes),
        needs.shared_bytes + frame.lasting_bytes,
    )
    code.do(f"%scratch = getelementptr i8, ptr {memory}, i64 {offset}")
    blocks = code.let(f"udiv i64 {code.add(batch, width - 1)}, {width}")
    with _claiming(code, slices) as number:
        start, stop = _part_of(code, number, slices, blocks, width)
        for bound, pointer in zip((start, stop), frame.slice_bounds(code)):
            code.store(bound, pointer, "i64")
        partial = code.at(partials, number, needs.slice_bytes)
        if frame.partials:
            code.clear(partial, needs.slice_bytes)
        for (pack,) in (total.args for total in frame.totals):
            code.clear(frame.address(code, pack), pack.data.size * frame.element_bytes(pack))
        with code.each(stop, start, width) as first:
            count = code.least(code.sub(batch, first), width)
            for (name, _), share in zip(units, _shares([work for _, work in units])):
                _prefetch_results(code, frame, code.add(first, width), *share)
                _call(code, [name], "%scratch", memory, "%table", partial, first, count)
        for total in frame.totals:
            _fold_lanes(code, frame, total, partial)
    code.do("ret void")
    return module.define(code, "ptr %table")


def _shares(work: list[int]) -> list[tuple[float, float]]:
    """The part of a block's time, from 0 to 1, that each unit takes up."""
    ends = [end / max(sum(work), 1) for end in itertools.accumulate(work)]
    return list(zip([0.0, *ends], ends))


def _prefetch_results(code: Code, frame: Frame, first: Operand, start: float, stop: float) -> None:
    """Fetch some of the lines that the next block will write, while there is arithmetic to do."""
    form = frame.form
    rows = {
        number: form.around_lanes(slot)[1] * BYTES[slot.dtype]
        for number, slot in enumerate(form.outputs)
        if form.has_lanes(slot) and form.around_lanes(slot)[0] == 1
    }
    if sum(rows.values()) * frame.width not in _PREFETCHED_BYTES:
        return
    for number, row in rows.items():
        low, high = (int(edge * row * frame.width / LINE) for edge in (start, stop))
        if low < high:
            block = code.at(field(code, frame.output_field(number), "ptr"), first, row)
            with code.each(high, low) as line:
                code.prefetch(code.at(block, line, LINE))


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


def _define_entry(
    module: Module, frame: Frame, needs: Needs, once: list[str], worker: str | None
) -> None:
    code = Code(module)
    entries = frame.output_field(len(frame.form.outputs))
    code.do(f"%table = alloca [{entries} x i64], align 64")
    with code.each(entries) as i:
        code.store(code.load(code.at("%arguments", i, 8), "i64"), code.at("%table", i, 8), "i64")
    _call(code, once, "null", field(code, Field.MEMORY, "ptr"), "%table", "null", 0, 0)
    if worker:
        _start_team(code, worker)
    if frame.partials:
        adder = _define_adder(module, frame, needs)
        code.store(0, code.at("%table", int(Field.NEXT_SLICE), 8), "i64")
        if needs.slice_bytes >= _SHARED_ADDING_BYTES:
            _start_team(code, adder)
        else:
            code.do(f"call void {adder}(ptr %table)")
    code.do(f"ret i64 {field(code, Field.FAULT)}")
    module.define(code, "ptr %arguments", ENTRY, "i64")


def _start_team(code: Code, function: str) -> None:
    threads = field(code, Field.THREADS)
    with code.when(code.compare("eq", threads, 1)):
        code.do(f"call void {function}(ptr %table)")
    with code.when(code.compare("ne", threads, 1)):
        parallel, team = field(code, Field.PARALLEL, "ptr"), code.let(f"trunc i64 {threads} to i32")
        code.do(f"call void {parallel}(ptr {function}, ptr %table, i32 {team}, i32 0)")


def _define_adder(module: Module, frame: Frame, needs: Needs) -> str:
    """Threads claim parts of each summed output, and add up the slices' sums there."""
    code = Code(module)
    partials = _partials(code, needs, field(code, Field.MEMORY, "ptr"))
    parts, slices = field(code, Field.THREADS), field(code, Field.SLICES)

    def add_up(number: int, i: Operand, width: int) -> None:
        dtype = frame.form.outputs[number].dtype
        source = code.at(code.at(partials, frame.partials[number]), i, BYTES[dtype])
        with code.loop(slices, carried=[(vector(dtype, width), "zeroinitializer")]) as loop:
            term = code.load(code.at(source, loop.index, needs.slice_bytes), dtype, width)
            loop.values = [code.plus(loop.values[0], term, dtype, width)]
        tensor = field(code, frame.output_field(number), "ptr")
        code.store(loop.values[0], code.at(tensor, i, BYTES[dtype]), dtype, width)

    with _claiming(code, parts) as part:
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
    return module.define(code, "ptr %table")
