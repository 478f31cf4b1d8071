"""Keeping the vectors of `eigh` and `svd` the same wherever a program computes them again.

Their signs, and their basis at repeated values, are arbitrary. A backward pass that found others
than the forward pass returned would pair each cotangent with the wrong vector.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from plait._torch import aten_operator
from plait.ir import Flags, Graph, Node, Op, Type, Value, interpret
from plait.ir.memo import memoised
from plait.ops.base import Primitive
from plait.ops.opaque import Aten
from plait.transforms.custom import Custom, Rules, Tangents, Values
from plait.transforms.simplify import build_flat, simplify

EIGH, SVD = aten_operator("_linalg_eigh.default"), aten_operator("_linalg_svd.default")


def is_factorisation(op: Op) -> bool:
    """Return whether `op` is `eigh` or `svd`."""
    return type(op) is Aten and op.operator in (EIGH, SVD)


def vectors_of(node: Node) -> list[Value]:
    """Return the matrices of vectors among the results of a factorisation."""
    return [y for y in node.outputs if y.ndim == node.inputs[0].ndim]


def contains(op: Op, test: Callable[[Op], bool]) -> bool:
    """Return whether `op`, or any op in its subgraphs, passes `test`."""
    return test(op) or any(_graph_contains(graph, test) for graph in op.subgraphs)


@memoised
def _graph_contains(graph: Graph, test: Callable[[Op], bool]) -> bool:
    return any(contains(node.op, test) for node in graph.nodes)


def map_subgraphs(part: Any, graph_pass: Callable[[Graph], Graph]) -> Any:
    """Return an op, or one of its attributes, with `graph_pass` applied to each of its graphs."""
    if isinstance(part, Graph):
        return graph_pass(part)
    if isinstance(part, tuple):
        return getattr(part, "_make", tuple)([map_subgraphs(x, graph_pass) for x in part])
    if isinstance(part, Op) and dataclasses.is_dataclass(part) and part.subgraphs:
        names = [x.name for x in dataclasses.fields(part) if x.init]
        new = {name: map_subgraphs(getattr(part, name), graph_pass) for name in names}
        return dataclasses.replace(part, **new)
    return part


@dataclass(frozen=True)
class ForLapack(Primitive):
    """An identity that marks a matrix whose vectors every back end must take from LAPACK.

    It is on the operand, so that it also reaches the factorisation in a backward formula.
    """

    is_view = True

    def infer(self, x: Type) -> Type:
        return x

    def run(self, x: Tensor) -> Tensor:
        return x

    def batch(self, x: Value) -> Value:
        return self(x)

    def jvp(self, inputs: Values, outputs: Values, tangents: Any) -> Any:
        return tangents[0]


def with_lapack_vectors(node: Node) -> Node:
    """Return a node of a trace, with `ForLapack` before each factorisation in its graphs."""
    if not contains(node.op, is_factorisation):
        return node
    return node._replace(op=map_subgraphs(node.op, _marked))


@memoised
def _marked(graph: Graph) -> Graph:
    nodes = []
    for node in graph.nodes:
        if is_factorisation(node.op):
            nodes.append(Node(ForLapack(), node.inputs, (Value(node.inputs[0].type),), node.source))
            node = node._replace(inputs=nodes[-1].outputs)
        nodes.append(with_lapack_vectors(node))
    return Graph(graph.inputs, nodes, graph.outputs)


@dataclass(frozen=True)
class _GivenFactors(Rules):
    """The derivatives of the factorisation `op`, whose operands are its results and its matrix."""

    op: Aten
    name = "factors"

    def is_linear(self) -> bool:
        return True

    def jvp(self, inputs: Values, outputs: Values, tangents: Tangents) -> Any:
        return NotImplemented

    def vjp(self, inputs: Values, outputs: Values, cotangents: Tangents, wanted: Flags) -> Tangents:
        def rule(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
            return outputs if is_factorisation(node.op) else node.op.emit(*operands)

        a, given = inputs[-1], tuple(c is not None for c in cotangents)
        formula = simplify(self.op.trace_backward(self.op, (a.type,), (True,), given))
        return [None] * len(outputs) + interpret(formula, [a, *filter(None, cotangents)], rule)


@memoised
def with_saved_factors(graph: Graph) -> tuple[Graph, ...]:
    """Return no graph, or two if `graph` reads the vectors of a factorisation.

    The first also returns the factors. The second takes them after its other inputs, and computes
    neither its values nor its derivatives of any order from others.
    """
    if not _graph_contains(graph, is_factorisation):
        return ()
    graph = simplify(graph)
    read = {x for node in graph.nodes for x in node.inputs}.union(graph.outputs)
    found = [x for x in graph.nodes if is_factorisation(x.op) and read.intersection(vectors_of(x))]
    factors = [y for node in found for y in node.outputs]
    if not factors:
        return ()

    def given(*values: Value) -> list[Value]:
        known = dict(zip(factors, values[len(graph.inputs) :]))

        def rule(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
            if known.keys().isdisjoint(node.outputs):
                return node.op.emit(*operands)
            op = Custom(_GivenFactors(node.op), len(node.outputs))
            return op.emit(*map(known.__getitem__, node.outputs), *operands)

        return interpret(graph, values[: len(graph.inputs)], rule)

    returning = Graph(graph.inputs, graph.nodes, [*graph.outputs, *factors])
    return returning, build_flat(given, graph.input_types + [y.type for y in factors])
