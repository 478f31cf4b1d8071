"""Finding which axes of a graph are one axis. The batch is one such class, and has no mark."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from plait.backends.native.kernel_ir import Axes
from plait.backends.native.partition.signatures import Signature, signature
from plait.backends.native.partition.tables import with_index_tables
from plait.ir import Graph, Node, Value
from plait.ir.threads import cached_property

# Nodes that cost nothing. Each use gets its own, or a shared one would tie unrelated axes together.
FREE = frozenset({"broadcast", "literal", "zero", "basis", "iota", "table"})


@dataclass(eq=False)
class Task:
    """A node, with the class of each axis of its operands and results."""

    node: Node
    original: Node  # what `node` is a copy of, or else itself
    kind: str = ""  # empty if only ATen can run the node, for the given `reason`
    reason: str = ""
    attributes: tuple[Any, ...] = ()
    operands: list[Axes] = field(default_factory=list)
    results: list[Axes] = field(default_factory=list)
    lengths: dict[int, int] = field(default_factory=dict)  # of every class that it has
    mixed: frozenset[int] = frozenset()

    @property
    def is_copy(self) -> bool:
        return self.node is not self.original

    @cached_property
    def volume(self) -> int:
        """The number of positions that the node visits."""
        if self.kind == "contract":
            return math.prod(self.lengths.values())
        values = self.node.inputs + self.node.outputs
        visited = self.node.outputs if self.kind in ("slice", "gather", "diagonal") else values
        return max((value.type.size for value in visited), default=0)


class _Classes:
    """Union-find that refuses to merge two axes of one node, as `x[:, None] - x` would."""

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
    classes = _Classes()
    pairs = _with_private_copies(with_index_tables(graph))
    axes = {x: tuple(classes.new(x) for _ in x.shape) for x in graph.inputs}
    for task, found in pairs:
        if isinstance(found, str):
            task.reason = found
            axes.update({y: tuple(classes.new(y) for _ in y.shape) for y in task.node.outputs})
        else:
            _label(task, found, classes)
            axes.update(zip(task.node.outputs, task.results))

    # A conflict costs a pass over a value, so it should fall on one with few axes. A copy takes its
    # user's axes first, which leaves any conflict to its smaller operand.
    tasks = [task for task, _ in pairs]
    copied = {task.node.outputs[0] for task in tasks if task.is_copy}
    uses = [use for task in tasks for use in zip(task.node.inputs, task.operands)]
    for value, used in sorted(uses, key=lambda use: (use[0] not in copied, -use[0].ndim)):
        for defined, wanted in zip(axes[value], used):
            classes.merge(defined, wanted)

    for task in tasks:
        task.operands = [tuple(map(classes.find, side)) for side in task.operands]
        task.results = [tuple(map(classes.find, side)) for side in task.results]
        task.lengths = {classes.find(axis): length for axis, length in task.lengths.items()}
        task.mixed = frozenset(map(classes.find, task.mixed))
    return tasks


def tangent_axes(tasks: list[Task]) -> frozenset[int]:
    """The axes of each Jacobian's seeds, once they have the shape of what they seed."""
    seeds: set[Value] = set()
    axes: set[int] = set()
    for task in tasks:
        is_seeded = bool(task.node.inputs) and task.node.inputs[0] in seeds
        if task.kind == "broadcast" and is_seeded:
            axes.update(task.operands[0])
        elif task.kind == "basis" or (task.kind in ("reshape", "slice") and is_seeded):
            seeds.update(task.node.outputs)
            axes.update(task.results[0])
    return frozenset(axes)


def _label(task: Task, found: Signature, classes: _Classes) -> None:
    numbers: dict[Hashable, int] = {}
    sides = (*found.operands, *found.results)
    for value, labels in zip(task.node.inputs + task.node.outputs, sides, strict=True):
        for label, length in zip(labels, value.shape, strict=True):
            if label not in numbers:
                numbers[label] = classes.new(task)
                task.lengths[numbers[label]] = length
    task.kind, task.attributes = found.kind, found.attributes
    task.operands = [tuple(numbers[label] for label in labels) for labels in found.operands]
    task.results = [tuple(numbers[label] for label in labels) for labels in found.results]
    task.mixed = frozenset(numbers[label] for label in found.mixed if label in numbers)


def _with_private_copies(graph: Graph) -> list[tuple[Task, Signature | str]]:
    pairs: list[tuple[Task, Signature | str]] = []
    free: dict[Value, tuple[Node, Signature]] = {}
    outputs = set(graph.outputs)

    def private(value: Value) -> Value:
        if value not in free:
            return value
        node, found = free[value]
        copy = node._replace(inputs=tuple(map(private, node.inputs)), outputs=(Value(value.type),))
        pairs.append((Task(copy, node), found))
        return copy.outputs[0]

    for node in graph.nodes:
        found = signature(node)
        if not isinstance(found, str) and found.kind in FREE:
            free[node.outputs[0]] = node, found
            if node.outputs[0] not in outputs:
                continue
        node = node._replace(inputs=tuple(map(private, node.inputs)))
        pairs.append((Task(node, node), found))
    return pairs
