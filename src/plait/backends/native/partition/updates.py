"""Horizontal fusion of the elementwise updates at the end of a graph, such as an optimizer's.

No choice of lanes covers a model's parameters, since they share no axis. So each parameter's update
is a kernel of its own, with all its elements along the lanes. The updates have the same `KernelIR`
whatever their shapes, so that is compiled once, and they run in one native call.

The *tail* of a graph has the elementwise nodes, sums of whole tensors and scalar nodes that only
other nodes of the tail read. It is cut at its sums, as at a gradient's norm, into *rounds*. A round
first computes the scalars that several updates share, and then the updates.
"""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from plait.backends.native.partition.axes import tasks_of
from plait.backends.native.partition.cost import calls_libm
from plait.backends.native.partition.tasks import Task, is_on
from plait.ir import Graph, Node, Type, Value, prune
from plait.ops.constants import Nullary
from plait.ops.contraction import Contract
from plait.ops.layout import Broadcast, Copy, Reshape, Sum
from plait.ops.pointwise import Elementwise, add, sub
from plait.ops.slicing import Concat

_FEWEST_UPDATES = 3
_MOST_IN_ONE_KERNEL = (
    32  # more updates than this are too long for a kernel, even if they share axes
)
_ANY_LENGTH = 2  # of a flattened update's tensors


class _Kind(Enum):
    FREE = auto()  # a constant scalar, or a broadcast of a scalar. Each reader gets a copy.
    SCALAR = auto()
    ELEMENTS = auto()  # elementwise, or a reshape
    TOTAL = auto()  # the sum of a whole tensor, or of a product of two
    STACK = auto()  # of scalars


class TailPiece(NamedTuple):
    """A part of the tail: an update of `size` elements, or scalar code if that is None."""

    graph: Graph
    size: Any


def split_updates(graph: Graph, device: torch.device) -> tuple[Graph, list[TailPiece]]:
    """Return the graph without its updates, and those in order. It may be left whole."""
    if len(graph.outputs) < _FEWEST_UPDATES:
        return graph, []
    tail = _Tail(graph, device)
    updates = tail.updates()
    if len(updates) < _FEWEST_UPDATES:
        return graph, []
    if len(updates) <= _MOST_IN_ONE_KERNEL and _share_an_axis(tasks_of(graph, device), updates):
        return graph, []
    pieces = tail.pieces(tail.around(updates))
    made = {y for piece in pieces for y in piece.graph.outputs}
    read = [*graph.outputs, *(x for piece in pieces for x in piece.graph.inputs)]
    given = made.union(graph.inputs)
    return prune(graph, [x for x in dict.fromkeys(read) if x not in given]), pieces


def _only_adds_axes(op: Broadcast) -> bool:
    return not op.repeats and list(op.dims) == sorted(op.dims)


def _share_an_axis(tasks: list[Task], values: Sequence[Value]) -> bool:
    """Return whether one class of axes, and so one kernel's lanes, runs through all the values."""
    axes = {y: x for task in tasks for y, x in zip(task.node.outputs, task.results)}
    return bool(set.intersection(*[set(axes[y]) for y in values]))


class _Tail:
    """The nodes of a graph's tail, each named by its one result."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.graph, self.outputs, self.device = graph, set(graph.outputs), device
        self.nodes = {node.outputs[0]: node for node in graph.nodes if len(node.outputs) == 1}
        self.kinds: dict[Value, _Kind] = {}  # in reverse order
        self.readers: dict[Value, list[Value]] = {}  # through `FREE` nodes
        self.later: dict[Value, int] = {}  # how many rounds follow the node's
        outside: set[Value] = set()  # what a node outside the tail reads
        for node in reversed(graph.nodes):
            y = node.outputs[0] if len(node.outputs) == 1 else None
            kind = None if y is None else self._kind(node, y in outside)
            if y is None or kind is None or y in outside:
                outside.update(node.inputs)
            if y is None or kind is None:
                continue
            self.kinds[y], readers = kind, self.readers.setdefault(y, [])
            self.later[y] = max((self.later[z] + (kind is _Kind.TOTAL) for z in readers), default=0)
            for x in node.inputs:
                self.readers.setdefault(x, []).extend(readers if kind is _Kind.FREE else [y])
        self._drop_accumulations()
        self.groups = self._connected()

    def _kind(self, node: Node, is_read_outside: bool) -> _Kind | None:
        op, y = node.op, node.outputs[0]
        has_tensors = any(x.ndim for x in node.inputs)
        is_spread = isinstance(op, Broadcast | Reshape) and not has_tensors
        if isinstance(op, Nullary) or (is_spread and y not in self.outputs):
            kind = _Kind.FREE if node.inputs or not y.ndim else None
        elif is_read_outside or op.has_effects:
            kind = None
        elif isinstance(op, Elementwise | Copy):
            kind = _Kind.SCALAR if not y.ndim else None if calls_libm(op) else _Kind.ELEMENTS
        elif (
            isinstance(op, Reshape)
            or is_spread
            or (isinstance(op, Broadcast) and _only_adds_axes(op))
        ):
            kind = _Kind.ELEMENTS if y.ndim else _Kind.TOTAL
        elif isinstance(op, Sum) or (isinstance(op, Contract) and op.left == op.right):
            kind = None if y.ndim else _Kind.TOTAL
        else:
            is_stack = isinstance(op, Concat) and all(map(self._is_lone_scalar, node.inputs))
            kind = _Kind.STACK if is_stack else None
        if kind is _Kind.TOTAL and not y.dtype.is_floating_point:
            return None
        return kind if kind and Task.of(node).rule and is_on(node, self.device) else None

    def _is_lone_scalar(self, x: Value) -> bool:
        node = self.nodes.get(x)
        is_view = (
            node is not None and x not in self.outputs and isinstance(node.op, Broadcast | Reshape)
        )
        return is_view and x.type.size == 1 and not self.nodes[x].inputs[0].ndim

    def _drop_accumulations(self) -> None:
        """Leave out the sums of a gradient's terms, which the kernel that makes them can add up."""
        stateful = {x for x in self.graph.inputs if x.ndim}
        dropped = set()
        for y, kind in reversed(self.kinds.items()):
            op, inputs = self.nodes[y][:2]
            if kind is _Kind.TOTAL or not stateful.isdisjoint(inputs):
                stateful.add(y)
            elif kind is _Kind.ELEMENTS and (op is add or op is sub or op.is_view):
                dropped.update([y] * all(self.kinds.get(x) is not _Kind.FREE for x in inputs))
        for y, kind in list(self.kinds.items()):
            if y in dropped:
                dropped.update(self.nodes[y].inputs)
                if kind is not _Kind.FREE:
                    del self.kinds[y]

    def _connected(self) -> dict[Value, Value]:
        """Return the group of each node on tensors: one of those it is joined to in its round."""
        parents = {y: y for y, kind in self.kinds.items() if kind in (_Kind.ELEMENTS, _Kind.TOTAL)}

        def root(y: Value) -> Value:
            while parents[y] is not y:
                parents[y] = parents[parents[y]]
                y = parents[y]
            return y

        for y in parents:
            for x in self.nodes[y].inputs:
                if self.kinds.get(x) is _Kind.ELEMENTS and self.later[x] == self.later[y]:
                    parents[root(x)] = root(y)
        return {y: root(y) for y in parents}

    def updates(self) -> list[Value]:
        """Return a result of each group that makes one of the graph's outputs from an input."""
        inputs = {x for x in self.graph.inputs if x.ndim}
        reading = {
            at for y, at in self.groups.items() if not inputs.isdisjoint(self.nodes[y].inputs)
        }
        results = [y for y in self.graph.outputs if self.kinds.get(y) is _Kind.ELEMENTS]
        return [*{self.groups[y]: y for y in results if self.groups[y] in reading}.values()]

    def around(self, updates: Iterable[Value]) -> list[Value]:
        """Return the nodes that the updates need, and all that read those, in order.

        The rest of the tail, such as the mean of a loss, is better fused with its producers.
        """
        groups = {self.groups[y] for y in updates}
        kept = {y for y, group in self.groups.items() if group in groups}
        for y in self.kinds:
            if y in kept:
                kept.update(x for x in self.nodes[y].inputs if x in self.kinds)
        for y in reversed(self.kinds):
            if y in kept and self.kinds[y] is not _Kind.FREE:
                kept.update(self.readers[y])
        return [y for y in reversed(self.kinds) if y in kept and self.kinds[y] is not _Kind.FREE]

    def pieces(self, values: Sequence[Value]) -> list[TailPiece]:
        """Return the pieces that compute these nodes, in the order in which they run."""
        # A scalar that serves one update, such as its bias correction, is computed in its kernel.
        owners: dict[Value, Value | None] = {}
        for y in reversed(values):
            readers = {owners.get(z) for z in self.readers[y] if self.later[z] == self.later[y]}
            is_private = self.kinds[y] is _Kind.SCALAR and len(readers) == 1
            owners[y] = readers.pop() if is_private else self.groups.get(y)
        members: dict[tuple[int, Value | None], list[Value]] = {}
        for y in values:
            members.setdefault((self.later[y], owners[y]), []).append(y)
        keys = sorted(members, key=lambda key: (-key[0], key[1] is not None))
        return [self._piece(members[key], key[1]) for key in keys]

    def _piece(self, members: list[Value], group: Value | None) -> TailPiece:
        own = set(members)
        nodes: dict[Value, Node] = {}
        inputs: dict[Value, None] = {}

        def include(y: Value) -> None:
            for x in self.nodes[y].inputs:
                if x not in nodes and self.kinds.get(x) is _Kind.FREE:
                    include(x)
                elif x not in nodes:
                    inputs[x] = None
            nodes[y] = self.nodes[y]

        for y in members:
            include(y)
        results = [y for y in members if y in self.outputs or not own.issuperset(self.readers[y])]
        tensors = [x for y in members for x in (y, *self.nodes[y].inputs) if x.ndim]
        size = None if group is None else tensors[0].type.size
        return TailPiece(Graph(inputs, nodes.values(), results), size)


def flattened(update: Graph) -> Graph:
    """Return an update on vectors of one fixed length, so that those of all shapes are equal."""

    def flat(x: Value) -> Value:
        return Value(Type((_ANY_LENGTH,) * bool(x.ndim), x.dtype, x.type.device))

    new = {x: flat(x) for x in (*update.inputs, *(node.outputs[0] for node in update.nodes))}
    nodes = []
    for op, inputs, (y,), source in update.nodes:
        if isinstance(op, Contract):
            op = Contract((0,), (0,), ())
        elif isinstance(op, Sum | Reshape | Broadcast):
            if not inputs[0].ndim:
                op = Broadcast(new[y].shape, ())
            else:
                op = Copy() if y.ndim else Sum((0,))
        nodes.append(Node(op, tuple(new[x] for x in inputs), (new[y],), source))
    return Graph([new[x] for x in update.inputs], nodes, [new[y] for y in update.outputs])
