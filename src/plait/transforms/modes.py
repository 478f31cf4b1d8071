"""Where forward mode may stand in for reverse mode."""

from collections.abc import Iterator

from plait.ir import Graph, Node
from plait.ops.base import Primitive, PullbackOp
from plait.ops.opaque import Aten
from plait.transforms.analysis import Flags, dependents
from plait.transforms.batching import Loop


def varying_nodes(graph: Graph, wrt: Flags) -> Iterator[Node]:
    """The nodes of a flat graph that read a value computed from `wrt`, nested ones included."""
    varying = dependents(graph, wrt)
    for node in graph.nodes:
        if any(x in varying and x.type.is_differentiable for x in node.inputs):
            yield node
            for attribute in node.op.attributes().values():
                for body in attribute if isinstance(attribute, tuple) else (attribute,):
                    if isinstance(body, Graph):
                        yield from varying_nodes(body, (True,) * len(body.inputs))


def modes_agree(graph: Graph, wrt: Flags) -> bool:
    """Whether both modes give the same derivatives of a flat graph, at every order.

    `no_grad` stops only reverse mode, and a user's own rules need not be the true derivative.
    """
    return all(_has_one_derivative(node.op) for node in varying_nodes(graph, wrt))


def _has_one_derivative(op: Primitive) -> bool:
    if isinstance(op, PullbackOp):
        return isinstance(op, Aten | Loop)
    return type(op).linearize is Primitive.linearize
