"""Where forward mode may stand in for reverse mode. The graphs are flat."""

from collections.abc import Iterator

from plait.ir import Graph, Node, Value, prune
from plait.ops import pointwise as p
from plait.ops.base import VjpOp
from plait.ops.opaque import ElementwiseAten
from plait.transforms.analysis import Flags, dependents, influences, pick, with_gradient


def one_sided_node(graph: Graph, wrt: Flags) -> Node | None:
    """A node where the two modes may give different derivatives, at some order.

    `no_grad` stops only reverse mode, and a user's own rules need not be the true derivative.
    """
    useful = influences(graph, [True] * len(graph.outputs))
    for node in _varying_nodes(graph, wrt):
        op = node.op
        if useful.isdisjoint(node.outputs):  # detached, as the forward of a Function is
            continue
        if not op.modes_agree:
            return node
        for body in op.subgraphs:
            if nested := one_sided_node(body, (True,) * len(body.inputs)):
                return nested
    return None


def suits_forward_mode(graph: Graph, wrt: Flags, of: Flags) -> bool:
    """Whether the modes agree, and forward mode needs no formula that reverse mode does not."""
    graph = prune(graph, pick(graph.outputs, of), effects=False)
    ops = [node.op for node in _varying_nodes(graph, wrt) if isinstance(node.op, VjpOp)]
    return all(isinstance(op, ElementwiseAten) for op in ops) and not one_sided_node(graph, wrt)


def masked_roots(graph: Graph, wrt: Flags) -> set[Value]:
    """Results whose slope may be infinite just where a mask has made their operand constant.

    At `sqrt(relu(x))` forward mode multiplies 0 by inf, where reverse mode masks the inf.
    """
    varying = with_gradient(graph, wrt)
    masked: set[Value] = set()
    roots: set[Value] = set()
    for op, inputs, outputs, _ in _varying_nodes(graph, wrt):
        is_root = op.exponent % 1 if isinstance(op, p.Power) else op in (p.sqrt, p.tensor_power)
        is_choice = op in (p.where, p.maximum, p.minimum)
        if not masked.isdisjoint(inputs):
            masked.update(outputs)
            if is_root or isinstance(op, ElementwiseAten):
                roots.update(outputs)
        elif op is p.relu or (is_choice and not varying.issuperset(inputs[-2:])):
            masked.update(outputs)
    return roots


def _varying_nodes(graph: Graph, wrt: Flags) -> Iterator[Node]:
    varying = dependents(graph, wrt)
    for node in graph.nodes:
        if any(x in varying and x.type.is_differentiable for x in node.inputs):
            yield node
