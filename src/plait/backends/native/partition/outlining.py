"""Turning a group of tasks into a function of its own: a `KernelIR`, or a graph for ATen."""

import math
from typing import Any, NamedTuple

import torch

from plait.backends.native.kernel_ir import (
    ELEMENT_TYPES,
    LANES,
    Axes,
    Instruction,
    KernelIR,
    ValueRef,
)
from plait.backends.native.partition.fusion import Fusion, Use
from plait.backends.native.partition.loops import inlined
from plait.backends.native.partition.tasks import Task
from plait.backends.native.scalarize.lengths import run_time_lengths
from plait.backends.native.scalarize.rules import is_host_scalar
from plait.ir import Graph, Node, Type, Value
from plait.ir.sizes import is_symbolic
from plait.ops.constants import Literal, Size
from plait.ops.contraction import Contract

# A Python number or a symbolic one, and the dtype in which a kernel reads it.
Number = tuple[Any, torch.dtype]

_LENGTH = Type((), torch.int64, torch.device("cpu"))


class Outline(NamedTuple):
    """A `KernelIR`, and what ties it to a graph."""

    kernel_ir: KernelIR
    inputs: list[Use]  # in the order in which it takes them
    numbers: tuple[Number, ...]  # which it takes after those: sizes, and literals made from one
    nodes: tuple[Node, ...]  # for each instruction


def outline(
    fusion: Fusion, inputs: list[Use], outputs: list[Use], tangents: frozenset[int]
) -> Outline:
    """Return the `KernelIR` of a fusion that has these inputs and outputs.

    Values and axes are numbered by structure alone, so that equal kernels share a cache entry.
    """
    lanes, tasks = fusion.lanes, list(inlined(fusion.tasks))
    depths: dict[int, list[int]] = {}
    for side in (side for task in tasks for side in task.operands + task.results):
        for dim, axis in enumerate(side):
            depths.setdefault(axis, []).append(len(side) - dim)
    # Loops nest, and values are laid out, in the order of the axes' numbers. The highest go to the
    # axes of uniform weights, which products run along, and then to those that tend to come last.
    factors = (side for task in tasks if task.is_a(Contract) for side in task.operands)
    weighted = {axis for side in factors if not lanes.dims(side) for axis in side}
    order = sorted(
        depths, key=lambda axis: (axis in weighted, -sum(depths[axis]) / len(depths[axis]))
    )
    numbers = {axis: number for number, axis in enumerate(order)}
    lengths = {axis: length for task in tasks for axis, length in task.lengths.items()}
    refs: dict[Use, ValueRef] = {}
    tables: dict[Value, list[ValueRef]] = {}  # those scattered to, with their symbolic lengths
    passed: dict[str, tuple[Number, ValueRef]] = {}

    def ref(use: Use, axes: Axes) -> ValueRef:
        number = refs[use].value if use in refs else len(refs)
        found = ValueRef(number, tuple(numbers[axis] for axis in axes), ELEMENT_TYPES[use[0].dtype])
        refs.setdefault(use, found)
        return found

    def passed_as(number: Number, value: Value) -> ValueRef:
        """Return the input of the kernel that holds a number, which `value` stands for."""
        if repr(number) not in passed:
            passed[repr(number)] = number, ref((value, ()), ())
        return passed[repr(number)][1]

    def instruction(task: Task) -> Instruction:
        assert task.rule is not None
        given = [
            passed_as((length, torch.int64), Value(_LENGTH))
            for length in run_time_lengths(task.node)
        ]
        if task.scatters_across(lanes.classes):
            tables[task.node.outputs[0]] = given
        return Instruction(
            type(task.node.op),
            task.rule.attributes(task.node.op),
            (*map(ref, lanes.reads(task), task.operands), *given),
            tuple(map(ref, lanes.writes(task), task.results)),
        )

    nodes, instructions = [], []
    for task in tasks:
        if (number := _passed_number(task, lanes.batch)) is None:
            nodes.append(task.node)
            instructions.append(instruction(task))
        else:
            refs[task.node.outputs[0], ()] = passed_as(number, task.node.outputs[0])
    inputs = sorted(inputs, key=lambda use: refs[use].value)
    taken = (*[refs[use] for use in inputs], *[ref for _, ref in passed.values()])
    kernel_ir = KernelIR(
        tuple(LANES if axis in lanes.classes else lengths[axis] for axis in order),
        tuple(numbers[axis] for axis in order if axis in tangents),
        taken,
        tuple(instructions),
        tuple(refs[use] for use in outputs),
        tuple(refs[use].value for use in outputs if use[0] in fusion.summed - tables.keys()),
        tuple(
            (number, tuple(map(taken.index, tables[y])))
            for number, (y, _) in enumerate(outputs)
            if y in tables
        ),
        by_value=(
            *[i for i, (x, _) in enumerate(inputs) if is_host_scalar(x.type)],
            *range(len(inputs), len(taken)),
        ),
    )
    return Outline(kernel_ir, inputs, tuple(number for number, _ in passed.values()), tuple(nodes))


def _passed_number(task: Task, batch: Any) -> Number | None:
    """Return the task's result if it is a number that the kernel takes at run time."""
    op = task.node.op
    if isinstance(op, Size):
        return op.number, op.dtype
    is_fixed = isinstance(op, Literal) and op.dtype != torch.bool and not is_symbolic(batch)
    return (op.value, op.dtype) if is_fixed and _depends_on_batch(op.value, batch) else None


def _depends_on_batch(number: float, batch: int) -> bool:
    """Return whether a literal looks derived from the batch size, as a mean's divisor is.

    Such a literal becomes an input of the kernel, so that other batch sizes can share its code.
    """
    if batch < 3 or number == 0 or not math.isfinite(number):
        return False
    size = abs(number)
    multiples = [size / batch] if size >= 1 else [k / size / batch for k in (1, 2)]
    is_common = batch < 16 and size not in (batch, 1 / batch)
    return not is_common and any(0.5 < m < 1e6 and abs(m - round(m)) < 1e-6 for m in multiples)


def subgraph(tasks: list[Task], inputs: list[Value], outputs: list[Value]) -> Graph:
    """Return the tasks as a graph, with the private copies of each node merged again."""
    kept = {*inputs, *outputs}
    same: dict[Value, Value] = {}
    first: dict[tuple[int, tuple[Value, ...]], Node] = {}
    nodes = []
    for task in tasks:
        node = task.node._replace(inputs=tuple(same.get(x, x) for x in task.node.inputs))
        twin = first.setdefault((id(task.original), node.inputs), node)
        if twin is node or not kept.isdisjoint(node.outputs):
            nodes.append(node)
        else:
            same.update(zip(node.outputs, twin.outputs))
    return Graph(inputs, nodes, outputs)
