"""Rewrites of runtime checks, so that each tests as few elements as possible."""

from plait.ir import Graph, Node, Value, prune
from plait.ops.checks import CheckBounds, CheckIndex, Require
from plait.ops.constants import Iota, Literal
from plait.ops.indexing import Gather, Scatter, ScatterAdd
from plait.ops.layout import Broadcast, Reshape
from plait.transforms.rewrites.matching import made_by, number_in, rewrites


@rewrites(CheckIndex, CheckBounds, after=[Broadcast, Reshape])
def check_before_layout(op: CheckIndex | CheckBounds, index: Value) -> tuple[Value, ...] | None:
    """Check the operand of a broadcast or a reshape, which has the same elements."""
    node = made_by(index, Broadcast) or made_by(index, Reshape)
    return op.emit(*node.inputs) if node and index.type.size else None


@rewrites(CheckIndex, CheckBounds, Require, after=[Literal, Iota, Broadcast])
def drop_constant_checks(op: CheckIndex | CheckBounds | Require, x: Value) -> tuple[()] | None:
    """Drop a check that a constant passes."""
    number = x.type.size - 1 if made_by(x, Iota) else number_in(x)
    if not isinstance(number, int):
        return None
    if isinstance(op, CheckBounds):
        return () if -op.length <= number < op.length else None
    return () if (number if isinstance(op, Require) else number >= 0) else None


def without_implied_checks(graph: Graph) -> Graph:
    """Return a flat graph without each `CheckBounds` that one of its gathers or scatters repeats.

    This is for back ends, since after it no gather or scatter may be removed.
    """
    if not any(isinstance(node.op, CheckBounds) for node in graph.nodes):
        return graph
    graph = prune(graph)
    sources: dict[Value, Value] = {}  # the value of which each is a rearrangement
    checked: set[tuple[Value, int]] = set()
    for node in graph.nodes:
        if isinstance(node.op, Broadcast | Reshape) and node.outputs[0].type.size:
            sources[node.outputs[0]] = sources.get(node.inputs[0], node.inputs[0])
        checked.update((sources.get(x, x), length) for x, length in _indexed_axes(node))

    def is_implied(node: Node) -> bool:
        if not isinstance(node.op, CheckBounds) or node.op.waits:
            return False
        return (sources.get(node.inputs[0], node.inputs[0]), node.op.length) in checked

    nodes = [node for node in graph.nodes if not is_implied(node)]
    return prune(Graph(graph.inputs, nodes, graph.outputs))


def _indexed_axes(node: Node) -> list[tuple[Value, int]]:
    """Return each index whose bounds the node checks, with the length of its axis."""
    if not isinstance(node.op, Gather | Scatter | ScatterAdd):
        return []
    if not all(x.type.size for x in node.inputs + node.outputs):
        return []
    table = node.inputs[0] if isinstance(node.op, Gather) else node.outputs[0]
    indices = node.inputs[2 if isinstance(node.op, Scatter) else 1 :]
    return list(zip(indices, table.shape[node.op.batch_rank :]))
