"""Rewriting a graph in ops that have kernels.

Ops are replaced by their `decompose` rules, which turn windows into slices, for example. Complex
values are split into real and imaginary parts.
"""

from plait.backends.native.partition.complexes import ComplexExpander, with_own_complex_outputs
from plait.ir import Builder, Graph, Op, Value, rebuilt
from plait.ops.base import Primitive, as_sequence


class _Legalizer(ComplexExpander):
    def emit(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        return _decomposed(op, inputs) or super().emit(op, inputs)


def legalize(graph: Graph) -> Graph | None:
    """Return the legalized graph, or None if there is nothing to rewrite."""
    has_complex = any(x.dtype.is_complex for n in graph.nodes for x in n.inputs + n.outputs)
    with Builder():
        if not has_complex and not any(_decomposed(node.op, node.inputs) for node in graph.nodes):
            return None
    return with_own_complex_outputs(rebuilt(graph, _Legalizer()))


def _decomposed(op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
    results = op.decompose(*inputs) if isinstance(op, Primitive) else NotImplemented
    return () if results is NotImplemented else tuple(as_sequence(results))
