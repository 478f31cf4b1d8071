"""Grouping the dimensions of a graph's values into axis classes.

Two dimensions are in one class if an op's `axes` trait gives them one label, or if they are the
same dimension of a value at its definition and at a use. `vmap` leaves no mark in a graph, so its
batch is found as one such class.
"""

from collections.abc import Hashable

from plait.backends.native.partition.tables import with_index_tables
from plait.backends.native.partition.tasks import Task
from plait.ir import Graph, Value
from plait.ir.sizes import hint, is_symbolic
from plait.ops.axes import AxisLabels
from plait.ops.constants import Basis
from plait.ops.layout import Broadcast, Reshape
from plait.ops.slicing import Slice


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


def tasks_of(graph: Graph) -> list[Task]:
    """Return a task for each node, in order, with its axis classes filled in."""
    classes = _Classes()
    tasks = _with_private_copies(with_index_tables(graph))
    axes = {x: tuple(classes.new(x) for _ in x.shape) for x in graph.inputs}
    for task in tasks:
        if task.rule:
            _label(task, classes)
            axes.update(zip(task.node.outputs, task.results))
        else:
            axes.update({y: tuple(classes.new(y) for _ in y.shape) for y in task.node.outputs})

    # A refused merge costs a pass over the value, so values with many axes are merged first.
    # Private copies go before those, which moves a refusal from a broadcast to its small operand.
    copied = {task.node.outputs[0] for task in tasks if task.is_copy}
    uses = [use for task in tasks for use in zip(task.node.inputs, task.operands)]
    for value, used in sorted(uses, key=lambda use: (use[0] not in copied, -use[0].ndim)):
        for defined, wanted in zip(axes[value], used):
            classes.merge(defined, wanted)

    for task in tasks:
        task.operands = [tuple(map(classes.find, side)) for side in task.operands]
        task.results = [tuple(map(classes.find, side)) for side in task.results]
        task.lengths = {classes.find(axis): length for axis, length in task.lengths.items()}
        task.symbolic = {classes.find(axis): length for axis, length in task.symbolic.items()}
        task.mixed = frozenset(map(classes.find, task.mixed))
    return tasks


def tangent_axes(tasks: list[Task]) -> frozenset[int]:
    """Return the classes that index a Jacobian's basis vectors, also after reshapes and slices."""
    seeds: set[Value] = set()
    axes: set[int] = set()
    for task in tasks:
        is_seeded = bool(task.node.inputs) and task.node.inputs[0] in seeds
        if task.is_a(Broadcast) and is_seeded:
            axes.update(task.operands[0])
        elif task.is_a(Basis) or (task.is_a(Reshape, Slice) and is_seeded):
            seeds.update(task.node.outputs)
            axes.update(task.results[0])
    return frozenset(axes)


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
