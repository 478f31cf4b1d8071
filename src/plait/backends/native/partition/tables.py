"""Constant folding of small index tensors, so that kernels can fold the accesses that use them."""

import torch

from plait.backends import aten
from plait.backends.calls import has_symbols
from plait.backends.native.scalarize.rules import LARGEST_TABLE
from plait.ir import Graph, Node, Value, prune
from plait.ops.constants import Constant
from plait.ops.opaque import Aten


def with_index_tables(graph: Graph) -> Graph:
    """Replace each opaque ATen op that makes small constant indices by its results."""
    fixed: set[Value] = set()
    sources: list[Node] = []
    nodes = []
    for node in graph.nodes:
        if not node.op.has_effects and fixed.issuperset(node.inputs) and _makes_indices(node):
            fixed.update(node.outputs)
            sources.append(node)
            if isinstance(node.op, Aten) and (tables := _evaluated(sources)):
                nodes += tables
                continue
        nodes.append(node)
    return Graph(graph.inputs, nodes, graph.outputs)


def _makes_indices(node: Node) -> bool:
    types = [y.type for y in node.outputs]
    return not has_symbols([types, node.op]) and all(
        t.dtype == torch.int64 and t.size <= LARGEST_TABLE and t.device.type == "cpu" for t in types
    )


def _evaluated(sources: list[Node]) -> list[Node]:
    """Return constants for the last node's results. If it raises, return none, so that it stays."""
    node = sources[-1]
    try:
        tensors = aten.build(prune(Graph((), sources, node.outputs)))()
    except RuntimeError:
        return []
    return [Node(Constant(x), (), (y,), node.source) for x, y in zip(tensors, node.outputs)]
