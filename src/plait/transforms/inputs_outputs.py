"""Passes that change a graph's inputs or outputs, to prepare it for a back end."""

from collections.abc import Sequence

from plait.ir import Builder, Flags, Graph, Node, Value, inline, interpret, prune, prune_derivative
from plait.ir.memo import memoised
from plait.ops.constants import full
from plait.ops.duals import MakeDual
from plait.ops.layout import Broadcast, Copy, Reshape
from plait.ops.pointwise import Cast, ToDevice
from plait.transforms.analysis import dependents, pick
from plait.transforms.batching import Loop
from plait.transforms.simplify import apply_graph_rewrites, build_flat


def with_numbers(graph: Graph, numbers: dict[int, float]) -> Graph:
    """Return `graph`, flat, with each input `i` in `numbers` replaced by that literal.

    The graph is about to run, so its `MakeDual`s go: no forward mode will give them a tangent.
    """
    types = graph.input_types

    def apply(*inputs: Value) -> Sequence[Value]:
        rest = iter(inputs)
        given = [full(t, numbers[i]) if i in numbers else next(rest) for i, t in enumerate(types)]
        return inline(apply_graph_rewrites(graph), given)

    flat = build_flat(apply, [t for i, t in enumerate(types) if i not in numbers])
    if not any(type(node.op) is MakeDual for node in flat.nodes):
        return flat
    return build_flat(lambda *inputs: interpret(flat, inputs, _primal_only), flat.input_types)


def _primal_only(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
    return operands[:1] if type(node.op) is MakeDual else node.op.emit(*operands)


@memoised
def with_outputs(graph: Graph, kept: Flags, effects: bool = True) -> Graph:
    """Return `graph` pruned to the `kept` outputs.

    Without `effects`, it also drops the effects that `prune_derivative` drops.
    """
    return (prune if effects else prune_derivative)(graph, pick(graph.outputs, kept))


def with_own_outputs(graph: Graph) -> Graph:
    """Return `graph` with a copy of each output that does not own its memory.

    Such an output aliases an input, a constant or another output, or has overlapping elements.
    Simplification makes `x * 1` the same value as `x`, but the caller may write to either.
    """
    producers = {y: node for node in graph.nodes for y in node.outputs}
    # A back end may keep a constant between calls, but a loop always fills new tensors.
    fresh = dependents(graph, [True] * len(graph.inputs))
    fresh.update(y for node in graph.nodes if isinstance(node.op, Loop) for y in node.outputs)
    taken = set(graph.inputs)

    def owns_memory(value: Value) -> bool:
        while (node := producers.get(value)) and node.op.is_view:
            if isinstance(node.op, Cast | ToDevice):
                break
            if not isinstance(node.op, Reshape | Broadcast) or getattr(node.op, "repeats", False):
                return False
            value = node.inputs[0]
        if value in taken or value not in fresh:
            return False
        taken.add(value)
        return True

    with Builder() as builder:
        outputs = [y if owns_memory(y) else Copy()(y) for y in graph.outputs]
    return Graph(graph.inputs, [*graph.nodes, *builder.nodes], outputs)
