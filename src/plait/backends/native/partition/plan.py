"""Cutting a graph into kernels and stretches of ATen, by estimated time."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from plait.backends.native.kernel_ir import LANES, Axes, Instruction, KernelIR, ValueRef
from plait.backends.native.partition import cost
from plait.backends.native.partition.axes import Task, tangent_axes, tasks_of
from plait.backends.native.partition.fusion import Fusion, Lanes, Staging, Use
from plait.backends.native.partition.signatures import ELEMENT_TYPES
from plait.backends.native.target import Target
from plait.ir import Graph, Node, Source, Value

_CANDIDATES = 3
_TRUST = 0.92  # in a close race, ATen wins
_LEAST_SHARE = 0.002  # of the time that must be spent on ATen, for a kernel to be worth compiling
_SHORTEST_TANGENT_LANES = 65
_SLOWER = "ATen is faster"

# A form's instructions for each example and for each call, or why it cannot be compiled.
CostAnalysis = Callable[[KernelIR], tuple[float, float] | str]


class Kernel(NamedTuple):
    """A part of the graph that is one native call."""

    graph: Graph
    kernel_ir: KernelIR
    batch: int
    time: float = 0  # an estimate


class FallbackSegment(NamedTuple):
    """A part of the graph that runs on ATen, with the reason for each node that does work."""

    graph: Graph
    reasons: list[tuple[str, str, Source | None]]  # the op's name, why, and the user's line
    time: float


class _Pending(NamedTuple):
    tasks: list[Task]
    tried: frozenset[frozenset[int]]


def plan(graph: Graph, target: Target, analyse: CostAnalysis) -> list[Kernel | FallbackSegment]:
    """The parts in order. Their graphs' inputs and outputs are values of `graph`, or new ones."""
    tasks = tasks_of(graph)
    tangents = tangent_axes(tasks)
    needed = set(graph.outputs)
    least = _LEAST_SHARE * sum(cost.unfusable(task, target) for task in tasks)
    # Parts are settled from the last to the first, so each knows what is needed of it.
    stack: list[_Pending | Fusion] = [_Pending(tasks, frozenset())]
    settled: list[Kernel | list[Task]] = []
    while stack:
        segment = stack.pop()
        if isinstance(segment, Fusion):
            kernel = _kernel(segment, needed, tangents, target, analyse, least)
            if isinstance(kernel, Kernel):
                settled.append(kernel)
                needed.update(kernel.graph.inputs)
                continue
            for task in segment.own:
                task.reason = kernel
            before = stack.pop()
            assert isinstance(before, _Pending)
            stack.append(_Pending(_joined(before.tasks, _own_and_views(segment)), before.tried))
            continue
        live = _live(segment.tasks, needed)
        if best := _best_split(live, segment.tried, needed, tangents, target):
            lanes, segments = best
            tried = segment.tried | {lanes.classes}
            stack += [s if isinstance(s, Fusion) else _Pending(s, tried) for s in segments]
        elif live:
            needed.update(x for task in live for x in task.node.inputs)
            # An earlier stretch may hold a view that this one has taken over, without its source.
            needed.difference_update(y for task in live for y in task.node.outputs)
            later = settled.pop() if settled and not isinstance(settled[-1], Kernel) else []
            settled.append(list(dict.fromkeys([*live, *later])))

    parts: list[Kernel | FallbackSegment] = []
    needed = set(graph.outputs)
    for part in settled:
        parts.append(part if isinstance(part, Kernel) else _stretch(part, needed, target))
        needed.update(parts[-1].graph.inputs)
    return parts[::-1]


def _own_and_views(fusion: Fusion) -> list[Task]:
    """What ATen must take over. Views of a kernel's values are borrowed from a later stretch."""
    made: set[Value] = set()
    tasks = []
    for task in fusion.tasks:
        if task not in fusion.borrowed or not made.isdisjoint(task.node.inputs):
            made.update(task.node.outputs)
            tasks.append(task)
    return tasks


def _joined(earlier: list[Task], later: list[Task]) -> list[Task]:
    """A view that is in both was placed before its source was delayed, so it goes with `later`."""
    repeated = set(later)
    return [task for task in earlier if task not in repeated] + later


def _live(tasks: list[Task], needed: set[Value]) -> list[Task]:
    wanted: set[Value] = set()
    kept = []
    for task in reversed(tasks):
        if task.node.op.has_effects or any(y in needed or y in wanted for y in task.node.outputs):
            wanted.update(task.node.inputs)
            kept.append(task)
    return kept[::-1]


def _best_split(
    tasks: list[Task],
    tried: frozenset[frozenset[int]],
    needed: set[Value],
    tangents: frozenset[int],
    target: Target,
) -> tuple[Lanes, list[list[Task] | Fusion]] | None:
    best, most = None, 0.0
    for lanes, at_most in _candidates(tasks, tried, tangents, target):
        if at_most <= 1.15 * most:
            continue
        segments = Staging(tasks, lanes, tangents, target).segments(needed)
        wanted, gain = set(needed), 0.0
        for segment in reversed(segments):
            if not isinstance(segment, Fusion):
                wanted.update(x for task in _live(segment, wanted) for x in task.node.inputs)
                continue
            inputs, outputs = segment.boundary(wanted)
            wanted.update(value for value, _ in inputs)
            work = sum(cost.in_kernel(task, lanes.classes, target) for task in segment.tasks)
            gain += max(0, _saving(segment, inputs + outputs, work, target))
        # The first is likely the batch. Any other choice ties the code to one batch size.
        if gain > 1.15 * most:
            best, most = (lanes, segments), gain
    return best


def _saving(fusion: Fusion, boundary: list[Use], work: float, target: Target) -> float:
    """How much sooner than ATen a kernel is done, if its arithmetic takes the time `work`."""
    distinct = {id(task.original): task for task in fusion.tasks}.values()
    on_aten = sum(cost.on_aten(task, target) for task in distinct)
    return _TRUST * on_aten - _kernel_time(boundary, work, target)


def _kernel_time(boundary: list[Use], work: float, target: Target) -> float:
    return cost.KERNEL_CALL + sum(cost.crossing(x, dims, target) for x, dims in boundary) + work


def _candidates(
    tasks: list[Task], tried: frozenset[frozenset[int]], tangents: frozenset[int], target: Target
) -> Iterator[tuple[Lanes, float]]:
    """The classes that run through the most work, and then no lanes, each with ATen's time."""
    covered: dict[int, float] = {}
    ranks: dict[int, float] = {}
    lengths: dict[int, int] = {}
    small = 0.0
    excluded = {axis for classes in tried for axis in classes}
    for task in tasks:
        time = cost.on_aten(task, target)
        is_small = bool(task.kind) and cost.in_kernel(task, frozenset(), target) < time
        small += time * is_small
        lengths.update(task.lengths)
        for axis, length in task.lengths.items():
            shortest = _SHORTEST_TANGENT_LANES if axis in tangents else 2
            if length >= shortest and axis not in task.mixed and axis not in excluded:
                covered[axis] = covered.get(axis, 0) + time * (not is_small)
                # A kernel can take a small task along, whether or not the lanes run through it.
                weight = (0.2 if is_small else 1) * (1 + math.log2(length) / 50)
                ranks[axis] = ranks.get(axis, 0) + time * weight
    for axis in heapq.nlargest(_CANDIDATES, ranks, key=ranks.__getitem__):
        if axis not in excluded:
            classes = _with_companions(axis, tasks, tangents)
            excluded |= classes
            yield (
                Lanes(classes, math.prod(lengths[member] for member in classes)),
                covered[axis] + small,
            )
    if frozenset() not in tried:
        yield Lanes(), small


def _with_companions(axis: int, tasks: list[Task], tangents: frozenset[int]) -> frozenset[int]:
    """`axis` and the classes that are always next to it, so that they can be flattened with it."""
    sides = {side for task in tasks for side in task.operands + task.results}
    mixed = {task.mixed for task in tasks}
    model = min(side for side in sides if axis in side)
    classes = {axis}
    for step in (-1, 1):
        dim = model.index(axis)
        while 0 <= dim + step < len(model) and model[dim + step] not in tangents:
            first, second = model[min(dim, dim + step)], model[max(dim, dim + step)]
            touching = [side for side in sides if first in side or second in side]
            if not all((first, second) in itertools.pairwise(side) for side in touching):
                break
            if any(model[dim + step] in axes for axes in mixed):
                break
            dim += step
            classes.add(model[dim])
    return frozenset(classes)


def _kernel(
    fusion: Fusion,
    needed: set[Value],
    tangents: frozenset[int],
    target: Target,
    analyse: CostAnalysis,
    least: float,
) -> Kernel | str:
    """The kernel if it saves more time than `least`, or else the reason for ATen."""
    inputs, outputs = fusion.boundary(needed)
    if _saving(fusion, inputs + outputs, 0, target) <= least:
        return "there is too little to fuse it with"
    form, inputs = _form(fusion, inputs, outputs, tangents)
    appraisal = analyse(form)
    if isinstance(appraisal, str):
        return appraisal
    batch, (each, once) = fusion.lanes.batch, appraisal
    width = target.vector_bytes // 4
    work = (each * cost.blocks(batch, width) * width + once) * cost.PRODUCT_INSTRUCTION
    if (saving := _saving(fusion, inputs + outputs, work, target)) <= least:
        return _SLOWER if saving <= 0 else "a kernel would save too little to be worth compiling"
    graph = _graph(fusion.tasks, [x for x, _ in inputs], [y for y, _ in outputs])
    return Kernel(graph, form, batch, _kernel_time(inputs + outputs, work, target))


def scalar_kernel(graph: Graph, target: Target, analyse: CostAnalysis) -> Kernel | None:
    """A stretch as a kernel with no lanes, unless that costs more than a return to Python."""
    fusion = Fusion(Lanes(), tasks_of(graph))
    if not all(task.kind for task in fusion.tasks):
        return None
    loss = sum(
        cost.in_kernel(x, frozenset(), target) - cost.on_aten(x, target) for x in fusion.tasks
    )
    if loss > 4 * cost.KERNEL_CALL:
        return None
    inputs, outputs = fusion.boundary(set(graph.outputs))
    form, inputs = _form(fusion, inputs, outputs, frozenset())
    if isinstance(analyse(form), str):
        return None
    return Kernel(_graph(fusion.tasks, [x for x, _ in inputs], [y for y, _ in outputs]), form, 1)


def _form(
    fusion: Fusion, inputs: list[Use], outputs: list[Use], tangents: frozenset[int]
) -> tuple[KernelIR, list[Use]]:
    """The form, and the inputs in its order. Numbering follows the structure and nothing else."""
    lanes, tasks = fusion.lanes, fusion.tasks
    depths: dict[int, list[int]] = {}
    for side in (side for task in tasks for side in task.operands + task.results):
        for dim, axis in enumerate(side):
            depths.setdefault(axis, []).append(len(side) - dim)
    # Loops nest, and values are laid out, in the order of the axes' numbers. The highest go to the
    # axes of shared weights, which products run along, and then to those that tend to come last.
    factors = (side for task in tasks if task.kind == "contract" for side in task.operands)
    weighted = {axis for side in factors if not lanes.dims(side) for axis in side}
    order = sorted(
        depths, key=lambda axis: (axis in weighted, -sum(depths[axis]) / len(depths[axis]))
    )
    numbers = {axis: number for number, axis in enumerate(order)}
    lengths = {axis: length for task in tasks for axis, length in task.lengths.items()}
    slots: dict[Use, ValueRef] = {}

    def slot(use: Use, axes: Axes) -> ValueRef:
        number = slots[use].value if use in slots else len(slots)
        found = ValueRef(number, tuple(numbers[axis] for axis in axes), ELEMENT_TYPES[use[0].dtype])
        slots.setdefault(use, found)
        return found

    steps = tuple(
        Instruction(
            task.kind,
            task.attributes,
            tuple(map(slot, lanes.reads(task), task.operands)),
            tuple(map(slot, lanes.writes(task), task.results)),
        )
        for task in tasks
    )
    inputs = sorted(inputs, key=lambda use: slots[use].value)
    form = KernelIR(
        tuple(LANES if axis in lanes.classes else lengths[axis] for axis in order),
        tuple(numbers[axis] for axis in order if axis in tangents),
        tuple(slots[use] for use in inputs),
        steps,
        tuple(slots[use] for use in outputs),
        tuple(slots[use].value for use in outputs if use[0] in fusion.summed),
    )
    return form, inputs


def _graph(tasks: list[Task], inputs: list[Value], outputs: list[Value]) -> Graph:
    """The tasks as a graph, in which the copies of a node are one again."""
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


def _stretch(tasks: list[Task], needed: set[Value], target: Target) -> FallbackSegment:
    defined = [y for task in tasks for y in task.node.outputs]
    used = dict.fromkeys(x for task in tasks for x in task.node.inputs)
    inputs = used.keys() - set(defined)
    graph = _graph(tasks, [x for x in used if x in inputs], [y for y in defined if y in needed])
    reasons = [
        (task.node.op.name, task.reason or _SLOWER, task.node.source)
        for task in tasks
        if task.kind not in cost.VIEWS and (task.node.inputs or task.node.op.has_effects)
    ]
    time = sum(cost.on_aten(task, target) + cost.unfusable(task, target) for task in tasks)
    return FallbackSegment(graph, reasons, time)
