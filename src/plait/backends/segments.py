"""Cutting a flat graph into segments for a compiler, and the nodes that run between them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from plait.ir import Graph, Node, Value, prune
from plait.ops.base import Primitive
from plait.ops.checks import is_device_assertion
from plait.transforms.analysis import is_free


@dataclass
class _Stage:
    """One segment, with the other nodes that run before and after it."""

    before: list[Node] = field(default_factory=list)
    segment: list[Node] = field(default_factory=list)
    after: list[Node] = field(default_factory=list)
    device: torch.device | None = None  # of the segment
    made_inside: set[Value] = field(default_factory=set)
    made_after: set[Value] = field(default_factory=set)
    has_effects_after: bool = False
    has_barrier_after: bool = False  # whether a node in `after` may end the call with an error

    def admits(self, node: Node) -> bool:
        """Return whether the segment can take `node`, which then overtakes those in `after`."""
        is_protected = self.has_barrier_after and _is_ordered(node)
        is_elsewhere = self.device not in (None, node.outputs[0].type.device)
        return not (is_protected or is_elsewhere) and self.made_after.isdisjoint(node.inputs)

    def add_inside(self, node: Node) -> None:
        self.segment.append(node)
        self.made_inside.update(node.outputs)
        self.device = node.outputs[0].type.device

    def add_outside(self, node: Node) -> None:
        is_ready = not any(x in self.made_inside or x in self.made_after for x in node.inputs)
        if is_ready and not (self.has_effects_after and _is_ordered(node)):
            self.before.append(node)
            return
        self.after.append(node)
        self.made_after.update(node.outputs)
        self.has_effects_after |= node.op.has_effects
        self.has_barrier_after |= node.op.has_effects and not is_device_assertion(node)


def _is_ordered(node: Node) -> bool:
    """Return whether `node` must stay behind the checks and guards in front of it."""
    return node.op.has_effects or node.op.may_raise(*node.input_types)


def with_segments(
    graph: Graph, is_supported: Callable[[Node], bool], op_for: Callable[[Graph], Primitive]
) -> Graph:
    """Return `graph` with its supported nodes gathered into few nodes of `op_for(subgraph)`.

    A supported node has results, and no effects. Each segment lies on one device. Nodes move to
    make segments long, but effects keep their order, and no node that may raise overtakes a check
    or a guard. The exception is an assertion on the device, which protects nothing: there, kernels
    check their own indices, and the error comes before any result can be read.
    """
    stages = [_Stage()]
    views: dict[Value, Node] = {}
    for node in graph.nodes:
        if not is_supported(node):
            stages[-1].add_outside(node)
            continue
        if not stages[-1].admits(node):
            stages.append(_Stage())
        stages[-1].add_inside(node)
        if is_free(node):
            views.update(dict.fromkeys(node.outputs, node))
    order = {id(node): i for i, node in enumerate(graph.nodes)}
    needed, nodes = set(graph.outputs), list[Node]()
    for stage in reversed(stages):
        needed.update(x for node in stage.after for x in node.inputs)
        # A constant or a broadcast is made again by each segment, since a result would be dense.
        own = {id(x): x for x in (*stage.segment, *_views_behind(stage.segment, views))}
        inside = [own[i] for i in sorted(own, key=order.__getitem__)]
        outputs = [y for node in stage.segment for y in node.outputs if y in needed]
        inside = _as_one_node(inside, outputs, op_for)
        needed.update(x for node in (*stage.before, *inside) for x in node.inputs)
        nodes[:0] = *stage.before, *inside, *stage.after
    return Graph(graph.inputs, nodes, graph.outputs)


def _views_behind(nodes: Sequence[Node], views: dict[Value, Node]) -> Iterator[Node]:
    """Yield those of `views` that `nodes` read, directly or through one another."""
    todo, seen = [x for node in nodes for x in node.inputs], set[Value]()
    while todo:
        if (x := todo.pop()) in views and x not in seen:
            seen.add(x)
            yield views[x]
            todo += views[x].inputs


def _as_one_node(
    nodes: Sequence[Node], outputs: Sequence[Value], op_for: Callable[[Graph], Primitive]
) -> list[Node]:
    nodes = prune(Graph((), nodes, outputs)).nodes
    defined = {y for node in nodes for y in node.outputs}
    inputs = tuple(dict.fromkeys(x for node in nodes for x in node.inputs if x not in defined))
    if not nodes:
        return []
    return [Node(op_for(Graph(inputs, nodes, outputs)), inputs, tuple(outputs), nodes[-1].source)]
