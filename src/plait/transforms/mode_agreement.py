"""Checks on flat graphs for whether forward mode gives the same derivatives as reverse mode."""

from collections.abc import Iterator

from plait.ir import Flags, Graph, Node, Value, prune
from plait.ops import pointwise as p
from plait.ops.base import VjpOp
from plait.ops.opaque import ElementwiseAten
from plait.transforms.analysis import dependents, influences, pick, with_gradient


def find_mode_mismatch(graph: Graph, wrt: Flags) -> Node | None:
    """Return a node at which the two modes may give different derivatives of some order, or None.

    `no_grad` stops only reverse mode, and a user's custom rule need not be the true derivative.
    """
    useful = influences(graph, [True] * len(graph.outputs))
    for node in _active_nodes(graph, wrt):
        op = node.op
        if useful.isdisjoint(node.outputs):  # detached, like a Function's forward
            continue
        if not op.modes_agree:
            return node
        for body in op.subgraphs:
            if nested := find_mode_mismatch(body, (True,) * len(body.inputs)):
                return nested
    return None


def suits_forward_mode(graph: Graph, wrt: Flags, of: Flags) -> bool:
    """Return whether forward mode can replace reverse mode for the flagged inputs and outputs.

    The modes must agree, and forward mode must need no formula that reverse mode does not.
    """
    graph = prune(graph, pick(graph.outputs, of), effects=False)
    ops = [node.op for node in _active_nodes(graph, wrt) if isinstance(node.op, VjpOp)]
    return all(isinstance(op, ElementwiseAten) for op in ops) and not find_mode_mismatch(graph, wrt)


def masked_roots(graph: Graph, wrt: Flags) -> set[Value]:
    """Return the values whose derivative may be infinite where their operand is masked.

    In `sqrt(relu(x))` at `x < 0`, forward mode multiplies a zero tangent by inf and gets NaN, while
    reverse mode masks the inf out. Roots, fractional powers and opaque elementwise ops count.
    """
    active = with_gradient(graph, wrt)
    masked: set[Value] = set()
    roots: set[Value] = set()
    for op, inputs, outputs, _ in _active_nodes(graph, wrt):
        is_root = op.exponent % 1 if isinstance(op, p.Power) else op in (p.sqrt, p.tensor_power)
        is_select = op in (p.where, p.maximum, p.minimum)
        if not masked.isdisjoint(inputs):
            masked.update(outputs)
            if is_root or isinstance(op, ElementwiseAten):
                roots.update(outputs)
        elif op is p.relu or (is_select and not active.issuperset(inputs[-2:])):
            masked.update(outputs)
    return roots


def _active_nodes(graph: Graph, wrt: Flags) -> Iterator[Node]:
    """Yield the nodes that have a differentiable operand that depends on the `wrt` inputs."""
    active = dependents(graph, wrt)
    for node in graph.nodes:
        if any(x in active and x.type.is_differentiable for x in node.inputs):
            yield node
