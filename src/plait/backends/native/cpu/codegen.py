"""A whole kernel as an LLVM module: a function for each unit, and the driver that calls them."""

from collections import Counter
from typing import NamedTuple

from plait.backends.native.cpu import driver, prefetching, products, transposes
from plait.backends.native.kernel_ir import BYTES, FLOATS, KernelIR
from plait.backends.native.llvm.buffer_assignment import PARAMETERS, Frame, Lines
from plait.backends.native.llvm.factorisations import write_routine
from plait.backends.native.llvm.nests import write_nest
from plait.backends.native.llvm.text import Code, Module
from plait.backends.native.scalarize.opcodes import (
    ALLOCATION,
    BITCAST,
    INPUT,
    OUTER_OUTPUT,
    OUTPUT,
    POW,
    REDUCE_SUM,
    ROUTINE,
    SCALE,
)
from plait.backends.native.scalarize.program import lower
from plait.backends.native.schedule.loop_fusion import in_phases
from plait.backends.native.schedule.scheduler import Schedule, schedule
from plait.backends.native.schedule.stages import Nest, Product, Unit
from plait.backends.native.target import Target

# A kernel with fewer instructions than this would spend its time calling units.
_TINY = 100


class Needs(NamedTuple):
    """What a caller must know of a kernel."""

    width: int  # examples in a block
    shared_bytes: int
    worker_bytes: int
    slice_bytes: int
    per_block: int  # instructions
    once: int


def generate(form: KernelIR, target: Target) -> tuple[str, Needs]:
    phases = in_phases(lower(form), target.vector_bytes)
    plan = schedule(phases, target, target.accumulators)
    native, vectors = _native_width(_work(plan), target), _vectors_per_block(_work(plan))
    if vectors > 1:
        plan = schedule(phases, target, target.accumulators // vectors)
    frame, module = Frame(form, plan, target, native * vectors), Module()
    unswept = [unit for stage in plan.per_block if stage.turns == 1 for unit in stage.units]
    shares = prefetching.shares(
        frame, {u: _instructions(u) for u in unswept if isinstance(u, Nest)}
    )

    def defined(units: list[Unit]) -> list[str]:
        return [name for unit in units if (name := _define(module, frame, unit, shares))]

    once, per_block = defined(plan.once), [(defined(units), n) for units, n in plan.per_block]
    driver.define(module, frame, once, per_block)
    needs = Needs(
        frame.width,
        frame.shared_bytes,
        frame.worker_bytes,
        frame.partial_bytes,
        sum(_work(plan).values()) * vectors,
        sum(
            _instructions(u) // (3 if isinstance(u, Nest) and u.vector_axis(target) else 1)
            for u in plan.once
        ),
    )
    return module.text(), needs


def _instructions(unit: Unit) -> int:
    if isinstance(unit, Nest):
        count = sum(
            100 if x.op is POW else x.op not in (SCALE, REDUCE_SUM, BITCAST) for x in unit.nodes
        )
        return max(count, 1) * unit.nodes[0].algebra.volume(unit.outer | unit.inner)
    if isinstance(unit, Product):
        return sum(x.algebra.volume(x.axes | x.data) for x in unit.rows)
    if unit.op is OUTER_OUTPUT:
        pairs = zip(unit.args[::2], unit.args[1::2])
        return sum(unit.algebra.volume(a.axes | b.axes) for a, b in pairs)
    if unit.op is ROUTINE:
        return unit.data.size * unit.data.rows
    return 2 * unit.data.size if unit.op in (INPUT, ALLOCATION) and unit.varying else 0


def _work(plan: Schedule) -> dict[Unit, int]:
    """Each unit's instructions for one block."""
    return {unit: turns * _instructions(unit) for units, turns in plan.per_block for unit in units}


def _native_width(work: dict[Unit, int], target: Target) -> int:
    """How many of the prevailing floats fill a register."""
    counts: Counter[str] = Counter()
    for unit in work:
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


def _vectors_per_block(work: dict[Unit, int]) -> int:
    """Two vectors at once use each weight twice, where a block has only one row to multiply."""
    total = sum(work.values())
    if total < _TINY:
        return 4 if total < _TINY // 2 else 2
    chains = [u for u in work if isinstance(u, Nest) and not u.outer | u.inner]
    if 2 * sum(work[u] for u in chains if u.copies > 1) > total:
        return 2
    lone = [
        unit
        for unit in work
        if isinstance(unit, Product) and [x.axes.bit_count() for x in unit.rows] == [1]
    ]
    return 2 if 16 * sum(work[unit] for unit in lone) > total else 1


def _define(
    module: Module, frame: Frame, unit: Unit, shares: dict[Unit, list[Lines]]
) -> str | None:
    code = Code(module)
    if isinstance(unit, Nest):
        write_nest(code, frame, unit, shares.get(unit, []))
    elif isinstance(unit, Product):
        products.write_product(code, frame, unit)
    elif unit.op is OUTER_OUTPUT:
        products.write_outer(code, frame, unit)
    elif unit.op is ROUTINE:
        write_routine(code, frame, unit)
    elif unit.op is ALLOCATION and unit.data.is_zeroed:
        code.clear(frame.address(code, unit), unit.data.size * frame.element_bytes(unit))
    elif unit.op is INPUT and unit.varying:
        transposes.write_input(code, frame, unit)
    elif unit.op is OUTPUT and unit.varying and not unit.data.is_summed:
        transposes.write_export(code, frame, unit)
    else:
        return None
    code.do("ret void")
    return module.define(code, PARAMETERS)
