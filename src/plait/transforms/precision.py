"""Finding the global flags that a graph depends on, and fixing their values in it."""

import dataclasses

from plait.ir import Graph, Node, build_graph
from plait.ir.memo import memoised
from plait.ir.substitution import map_subgraphs
from plait.ops.precision import AMBIENT, FlagValues, ReadsFlags
from plait.transforms.simplify import Call, Composite, call_of, simplify


@memoised
def flags_read(graph: Graph) -> tuple[str, ...]:
    """Return the names of the flags that the kernels of `graph` and its subgraphs depend on."""
    names: set[str] = set()
    for node in graph.nodes:
        if isinstance(node.op, ReadsFlags):
            names.update(node.op.flags(*node.input_types))
        for subgraph in node.op.subgraphs:
            names.update(flags_read(subgraph))
    return tuple(sorted(names))


@memoised
def with_precision(graph: Graph, values: FlagValues) -> Graph:
    """Return `graph` with `values` for the flags that its ops would take as they find them."""
    if not values or not flags_read(graph):
        return graph

    def fixed(node: Node) -> Node:
        op = node.op
        if isinstance(op, ReadsFlags) and op.precision == AMBIENT:
            own = tuple(pair for pair in values if pair[0] in op.flags(*node.input_types))
            return node._replace(op=dataclasses.replace(op, precision=own))  # type: ignore[type-var]
        if not any(map(flags_read, op.subgraphs)):
            return node
        if isinstance(op, Composite) and not isinstance(op, Call):  # such as a backward pass
            op = call_of(simplify(build_graph(op.emit, node.input_types)))
        op = map_subgraphs(op, lambda inner: with_precision(inner, values))
        return node._replace(op=call_of(op.body) if type(op) is Call else op)

    return Graph(graph.inputs, map(fixed, graph.nodes), graph.outputs)
