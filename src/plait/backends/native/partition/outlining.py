"""Turning a group of tasks into a function of its own: a `KernelIR`, or a graph for ATen."""

from plait.backends.native.kernel_ir import (
    ELEMENT_TYPES,
    LANES,
    Axes,
    Instruction,
    KernelIR,
    ValueRef,
)
from plait.backends.native.partition.fusion import Fusion, Use
from plait.backends.native.partition.tasks import Task
from plait.ir import Graph, Node, Value
from plait.ops.contraction import Contract


def outline(
    fusion: Fusion, inputs: list[Use], outputs: list[Use], tangents: frozenset[int]
) -> tuple[KernelIR, list[Use]]:
    """Return the `KernelIR` of a fusion, and the inputs in the order in which it takes them.

    Values and axes are numbered by structure alone, so that equal kernels share a cache entry.
    """
    lanes, tasks = fusion.lanes, fusion.tasks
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

    def ref(use: Use, axes: Axes) -> ValueRef:
        number = refs[use].value if use in refs else len(refs)
        found = ValueRef(number, tuple(numbers[axis] for axis in axes), ELEMENT_TYPES[use[0].dtype])
        refs.setdefault(use, found)
        return found

    def instruction(task: Task) -> Instruction:
        assert task.rule is not None
        return Instruction(
            type(task.node.op),
            task.rule.attributes(task.node.op),
            tuple(map(ref, lanes.reads(task), task.operands)),
            tuple(map(ref, lanes.writes(task), task.results)),
        )

    instructions = tuple(map(instruction, tasks))
    inputs = sorted(inputs, key=lambda use: refs[use].value)
    kernel_ir = KernelIR(
        tuple(LANES if axis in lanes.classes else lengths[axis] for axis in order),
        tuple(numbers[axis] for axis in order if axis in tangents),
        tuple(refs[use] for use in inputs),
        instructions,
        tuple(refs[use] for use in outputs),
        tuple(refs[use].value for use in outputs if use[0] in fusion.summed),
    )
    return kernel_ir, inputs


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
