"""Grouping the dimensions of a graph's values into axis classes.

Two dimensions are in one class if an op's `axes` trait gives them one label, or if they are the
same dimension of a value at its definition and at a use. `vmap` leaves no mark in a graph, so its
batch is found as one such class.
"""

from collections.abc import Hashable, Sequence

import torch

from plait.backends.native.kernel_ir import Axes
from plait.backends.native.partition.elements import shifts_a_large_grid
from plait.backends.native.partition.loop_forms import with_loops_for_kernels
from plait.backends.native.partition.loops import LoopTask, inlined
from plait.backends.native.partition.tables import with_index_tables
from plait.backends.native.partition.tasks import Task, is_on
from plait.backends.native.scalarize.loops import LoopEnd, LoopStart
from plait.ir import Builder, Graph, Node, Value, build_graph, rebuilt
from plait.ir.sizes import hint, is_symbolic
from plait.ops.axes import AxisLabels
from plait.ops.constants import Basis
from plait.ops.contraction import Contract
from plait.ops.layout import Broadcast, Reshape
from plait.ops.slicing import Slice
from plait.transforms.control.fission import operand_types
from plait.transforms.control.scan import Recurrence, Scan


class _Classes:
    """A union-find of axes that never merges two of one node, such as those of `x[:, None] - x`."""

    def __init__(self) -> None:
        self._parents: list[int] = []
        self._owners: list[set[object]] = []

    def new(self, owner: object) -> int:
        self._parents.append(len(self._parents))
        self._owners.append({owner})
        return self._parents[-1]

    def find(self, axis: int) -> int:
        while self._parents[axis] != axis:
            axis = self._parents[axis]
        return axis

    def merge(self, a: int, b: int) -> None:
        a, b = sorted((self.find(a), self.find(b)), key=lambda root: len(self._owners[root]))
        if a != b and self._owners[a].isdisjoint(self._owners[b]):
            self._parents[a] = b
            self._owners[b] |= self._owners[a]


def tasks_of(graph: Graph, device: torch.device) -> list[Task]:
    """Return a task for each node, in order, with its axis classes filled in.

    Loops are first rewritten for kernels, so some nodes may be new. Only the nodes that a kernel on
    `device` can compute get a rule.
    """
    tasks = _tasks(with_loops_for_kernels(graph, _loop_alone))
    for i, task in enumerate(tasks):
        # Within a loop, a scalar of the host's never leaves the kernel.
        inner = {y.type.device for each in inlined([task]) for y in each.node.outputs if y.ndim}
        if task.rule and not (is_on(task.node, device) and inner <= {device}):
            tasks[i] = Task(task.node, task.original, reason=f"it does not stay on {device}")
    return _classified(graph.inputs, tasks)


def _loop_alone(loop: Recurrence) -> LoopTask | None:
    graph = build_graph(loop.emit, operand_types(loop))
    (task,) = _classified(graph.inputs, _tasks(graph, own_bodies=False))
    return task if isinstance(task, LoopTask) else None


def _classified(inputs: Sequence[Value], tasks: list[Task]) -> list[Task]:
    """Fill in the axis classes of the tasks, and of those in their loops, and return the tasks."""
    classes, flat = _Classes(), list(inlined(tasks))
    axes = {x: tuple(classes.new(x) for _ in x.shape) for x in inputs}
    _label_all(tasks, classes)
    for task in flat:
        if task.rule:
            axes.update(zip(task.node.outputs, task.results))
        else:
            axes.update({y: tuple(classes.new(y) for _ in y.shape) for y in task.node.outputs})

    # A refused merge costs a pass over the value, so values with many axes are merged first.
    # Private copies go before those, which moves a refusal from a broadcast to its small operand.
    # The operands of a contraction go last, since it reads them from memory anyway.
    copied = {task.node.outputs[0] for task in flat if task.is_copy}
    uses = [(task, *use) for task in flat for use in zip(task.node.inputs, task.operands)]
    uses.sort(key=lambda use: (use[1] not in copied, use[0].is_a(Contract), -use[1].ndim))
    for _, value, used in uses:
        for defined, wanted in zip(axes[value], used):
            classes.merge(defined, wanted)

    for task in flat:
        task.operands = [tuple(map(classes.find, side)) for side in task.operands]
        task.results = [tuple(map(classes.find, side)) for side in task.results]
        task.lengths = {classes.find(axis): length for axis, length in task.lengths.items()}
        task.symbolic = {classes.find(axis): length for axis, length in task.symbolic.items()}
        task.mixed = frozenset(map(classes.find, task.mixed))
    for task in tasks:
        if isinstance(task, LoopTask):
            task.gather_classes()
    return tasks


def tangent_axes(tasks: list[Task]) -> frozenset[int]:
    """Return the classes that index a Jacobian's basis vectors, also after reshapes and slices."""
    seeds: set[Value] = set()
    axes: set[int] = set()
    for task in inlined(tasks):
        is_seeded = bool(task.node.inputs) and task.node.inputs[0] in seeds
        if task.is_a(Broadcast) and is_seeded:
            axes.update(task.operands[0])
        elif task.is_a(Basis) or (task.is_a(Reshape, Slice) and is_seeded):
            seeds.update(task.node.outputs)
            axes.update(task.results[0])
    return frozenset(axes)


def _label_all(tasks: list[Task], classes: _Classes) -> None:
    for task in tasks:
        if isinstance(task, LoopTask):
            _label_loop(task, classes)
            _label_all(task.body[1:-1], classes)
        elif task.rule:
            _label(task, classes)


def _label_loop(task: LoopTask, classes: _Classes) -> None:
    """Label the start and the end of a loop. A carry has the same classes throughout."""
    start, end, loop = task.body[0], task.body[-1], task.node.op

    def labels(each: Task, x: Value, is_stack: bool) -> Axes:
        owner = object()  # the axes of different operands may be one class
        found = tuple(classes.new(owner) for _ in x.shape)
        each.lengths.update(zip(found, [max(1, hint(n)) for n in x.shape]))
        each.symbolic.update({a: n for a, n in zip(found, x.shape) if is_symbolic(n)})
        each.mixed |= frozenset(found[:is_stack])
        return found

    for i, x in enumerate(start.node.inputs):
        is_stack = 0 <= i - loop.carries < loop.slices
        start.operands.append(labels(start, x, is_stack))
        start.results.append(start.operands[-1][is_stack:])
    carries = start.results[: loop.carries]
    stacks = [labels(end, y, True) for y in end.node.outputs[loop.carries :]]
    end.operands, end.results = carries + [side[1:] for side in stacks], carries + stacks


def _label(task: Task, classes: _Classes) -> None:
    """Give the task a new class for each label of its op's `axes` trait."""
    found = task.labels() or _all_mixed(task)
    numbers: dict[Hashable, int] = {}
    sides = (*found.operands, *found.results)
    for value, labels in zip(task.node.inputs + task.node.outputs, sides, strict=True):
        for label, length in zip(labels, value.shape, strict=True):
            if label not in numbers:
                numbers[label] = classes.new(task)
                task.lengths[numbers[label]] = max(1, hint(length))
                if is_symbolic(length):
                    task.symbolic[numbers[label]] = length
    task.operands = [tuple(numbers[label] for label in labels) for labels in found.operands]
    task.results = [tuple(numbers[label] for label in labels) for labels in found.results]
    task.mixed = frozenset(numbers[label] for label in found.mixed if label in numbers)
    task.hide_table_lengths()


def _all_mixed(task: Task) -> AxisLabels:
    """Return a distinct, mixed label for each dimension, which is right for any op."""
    values, count = task.node.inputs + task.node.outputs, len(task.node.inputs)
    sides = [[(i, dim) for dim in range(value.ndim)] for i, value in enumerate(values)]
    return AxisLabels(sides[:count], sides[count:], [label for side in sides for label in side])


def _tasks(graph: Graph, own_bodies: bool = True) -> list[Task]:
    """Return the graph's tasks, with no classes yet.

    Equal loops may share a body. With `own_bodies`, the tasks of each loop are for a copy of it.
    """
    tasks = _with_private_copies(with_index_tables(graph))
    return [
        _loop_task(task, own_bodies) if isinstance(task.node.op, Recurrence) else task
        for task in tasks
    ]


def _loop_task(task: Task, own_body: bool) -> Task:
    """Return the `LoopTask` for a loop, or else `task` with the reason why there is none."""
    node, loop = task.node, task.node.op
    if shifts_a_large_grid(loop):
        task.reason += ", since each step is a stencil over a large grid"
        return task
    length, reverse = (loop.length, loop.reverse) if isinstance(loop, Scan) else (None, False)
    body = rebuilt(loop.body, Builder()) if own_body else loop.body
    start = Task.of(
        Node(LoopStart(loop.carries, loop.slices), node.inputs, body.inputs, node.source)
    )
    end = Task.of(Node(LoopEnd(length, reverse), body.outputs, node.outputs, node.source))
    tasks = [start, *_tasks(body), end]
    if is_symbolic(length):
        task.reason += ", since its length changes"
    elif unfit := next((each for each in tasks if not each.rule), None):
        inner = f"a step has a {unfit.node.op.name} that does so too"
        task.reason += f", since {inner if unfit.node.op.subgraphs else unfit.reason}"
    elif node.outputs and length != 0:
        return LoopTask(node, node, end.rule, task.reason, body=tasks)
    return task


def _with_private_copies(graph: Graph) -> list[Task]:
    """Return the graph's tasks, with a copy of each constant and broadcast for each of its uses.

    These cost nothing, and one that several nodes shared would merge their unrelated axes.
    """
    tasks: list[Task] = []
    free: dict[Value, Task] = {}
    outputs = set(graph.outputs)

    def private(value: Value) -> Value:
        if value not in free:
            return value
        node = free[value].node
        copy = node._replace(inputs=tuple(map(private, node.inputs)), outputs=(Value(value.type),))
        tasks.append(Task(copy, node, free[value].rule))
        return copy.outputs[0]

    for node in graph.nodes:
        task = Task.of(node)
        if task.is_constant or task.is_a(Broadcast):
            free[node.outputs[0]] = task
            if node.outputs[0] not in outputs:
                continue
        node = node._replace(inputs=tuple(map(private, node.inputs)))
        tasks.append(Task(node, node, task.rule, task.reason))
    return tasks
