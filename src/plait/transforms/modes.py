"""Where forward mode may stand in for reverse mode."""

from collections.abc import Iterator

from plait.ir import Graph, Node, Value, prune
from plait.ops import pointwise as p
from plait.ops.base import Primitive, PullbackOp
from plait.ops.opaque import Aten
from plait.transforms.analysis import Flags, dependents, pick
from plait.transforms.batching import Loop


def _varying_nodes(graph: Graph, wrt: Flags) -> Iterator[Node]:
    """The nodes of a flat graph that read a value computed from `wrt`, nested ones included."""
    varying = dependents(graph, wrt)
    for node in graph.nodes:
        if any(x in varying and x.type.is_differentiable for x in node.inputs):
            yield node
            for attribute in node.op.attributes().values():
                for body in attribute if isinstance(attribute, tuple) else (attribute,):
                    if isinstance(body, Graph):
                        yield from _varying_nodes(body, (True,) * len(body.inputs))


def modes_agree(graph: Graph, wrt: Flags) -> bool:
    """Whether both modes give the same derivatives of a flat graph, at every order.

    `no_grad` stops only reverse mode, and a user's own rules need not be the true derivative.
    """
    return all(_has_one_derivative(node.op) for node in _varying_nodes(graph, wrt))


def _has_one_derivative(op: Primitive) -> bool:
    if isinstance(op, PullbackOp):
        return isinstance(op, Aten | Loop)
    return type(op).linearize is Primitive.linearize


def suits_forward_mode(graph: Graph, wrt: Flags, of: Flags) -> bool:
    """Whether forward mode is sure to work, and to be finite, wherever reverse mode is."""
    graph = prune(graph, pick(graph.outputs, of), effects=False)
    varying = dependents(graph, wrt)
    # At `sqrt(relu(x))` forward mode multiplies 0 by inf, where reverse mode masks the inf.
    masked: set[Value] = set()
    for op, inputs, outputs, _ in _varying_nodes(graph, wrt):
        is_root = op in (p.sqrt, p.tensor_power) or (
            isinstance(op, p.Power) and 0 < op.exponent < 2
        )
        if isinstance(op, Aten) or (is_root and not masked.isdisjoint(inputs)):
            return False
        is_choice = op in (p.where, p.maximum, p.minimum)
        is_mask = op is p.relu or (is_choice and not varying.issuperset(inputs[-2:]))
        if is_mask or not masked.isdisjoint(inputs):
            masked.update(outputs)
    return modes_agree(graph, wrt)
