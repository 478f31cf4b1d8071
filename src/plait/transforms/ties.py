"""Keeping the choice of `sort`, `topk` and `kthvalue` among ties the same throughout a program.

A kernel's choice is stable, and ATen's is arbitrary. A backward pass that chose other indices than
the forward pass returned would send each cotangent to the wrong element.
"""

from dataclasses import replace

from plait.ir import Graph, Node, Op
from plait.ir.memo import memoised
from plait.ops.order import KthValue, Sort, Ties, TopK
from plait.transforms.spectra import contains, map_subgraphs


def _is_undecided(op: Op) -> bool:
    if isinstance(op, Sort):
        return not op.stable and op.ties is Ties.ANY
    return isinstance(op, TopK | KthValue) and op.ties is Ties.ANY


def with_stable_ties(graph: Graph) -> Graph:
    """Return a graph that breaks ties as kernels do, also where it runs on ATen."""
    is_affected = any(contains(node.op, _is_undecided) for node in graph.nodes)
    return _decided_in(graph, Ties.STABLE) if is_affected else graph


def with_aten_ties(node: Node) -> Node:
    """Return a node of a trace that breaks ties as ATen does, on every back end."""
    return _decided(node, Ties.ATEN)


def _decided(node: Node, ties: Ties) -> Node:
    if isinstance(node.op, Sort | TopK | KthValue) and _is_undecided(node.op):
        return node._replace(op=replace(node.op, ties=ties))
    if not contains(node.op, _is_undecided):
        return node
    return node._replace(op=map_subgraphs(node.op, lambda graph: _decided_in(graph, ties)))


@memoised
def _decided_in(graph: Graph, ties: Ties) -> Graph:
    return Graph(graph.inputs, [_decided(node, ties) for node in graph.nodes], graph.outputs)
