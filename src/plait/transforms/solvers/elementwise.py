"""Splitting a system whose function is elementwise into scalar equations.

Each then has its own steps, line search and tolerance, and they can be the lanes of a kernel.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from plait.ir import Graph, Value, current_builder, inline, prune
from plait.ops.layout import Copy, Reshape, reshape
from plait.ops.pointwise import Elementwise
from plait.transforms.analysis import dependents
from plait.transforms.batching import batch_graph
from plait.transforms.simplify import build_flat

# Emits something for a function, given some vectors, a tolerance or none, and its closure.
EmitProblem = Callable[[Graph, Sequence[Value], Sequence[Value], Sequence[Value]], Sequence[Value]]


class ScalarEquations(NamedTuple):
    """A function as `scalar(x[i], *coefficients[i])` for each `i`, all of shape `(1,)`."""

    scalar: Graph
    invariants: Graph  # from the function's closure to the coefficients, in any shapes

    def mapped(
        self,
        emit: EmitProblem,
        vectors: Sequence[Value],
        tols: Sequence[Value],
        closure: Sequence[Value],
    ) -> list[Value]:
        """Emit `emit(scalar, elements, tols, coefficients)` for all the elements of `vectors`."""
        rows = [*map(_as_rows, vectors), *map(_as_rows, inline(self.invariants, closure))]
        source, count, end = current_builder().source, len(vectors), len(rows)

        def one_element(*values: Value) -> Sequence[Value]:
            current_builder().source = source
            return emit(self.scalar, values[:count], values[end:], values[count:end])

        types = [x.type.with_shape((1,)) for x in rows] + [x.type for x in tols]
        batched = (True,) * end + (False,) * len(tols)
        graph = batch_graph(build_flat(one_element, types), batched, vectors[0].shape[0])
        return inline(graph, [*rows, *tols])


def _as_rows(x: Value) -> Value:
    return reshape(x, (x.type.size, 1))


def scalar_equations(function: Graph) -> ScalarEquations | None:
    """Return a flat graph as scalar equations in its first input, if it is elementwise in that."""
    varying = dependents(function, [True])
    nodes = [node for node in function.nodes if not varying.isdisjoint(node.inputs)]
    if function.outputs[0] not in varying or not all(
        isinstance(node.op, Elementwise | Reshape | Copy) for node in nodes
    ):
        return None
    coefficients = [*{x: None for node in nodes for x in node.inputs if x not in varying}]
    inputs = [function.inputs[0], *coefficients]

    def scalar(*values: Value) -> list[Value]:
        known = dict(zip(inputs, values))
        for op, operands, results, source in nodes:
            current_builder().source = source
            found = [known[x] for x in operands]
            known.update(zip(results, found if isinstance(op, Reshape) else op.emit(*found)))
        return [known[function.outputs[0]]]

    others = [node for node in function.nodes if varying.isdisjoint(node.inputs)]
    return ScalarEquations(
        build_flat(scalar, [x.type.with_shape((1,)) for x in inputs]),
        prune(Graph(function.inputs[1:], others, coefficients)),
    )
