"""The same values by ops that kernels have: windows as slices, and complex numbers in two parts."""

from plait.backends.native.partition.complexes import Splitter
from plait.ir import Builder, Graph, Op, Value, rebuilt
from plait.ops.base import Primitive, as_sequence
from plait.transforms.inputs_outputs import with_own_outputs


class _Legalizer(Splitter):
    def emit(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        return _decomposed(op, inputs) or super().emit(op, inputs)


def legalize(graph: Graph) -> Graph | None:
    """None if no op has another form."""
    has_complex = any(x.dtype.is_complex for n in graph.nodes for x in n.inputs + n.outputs)
    with Builder():
        if not has_complex and not any(_decomposed(node.op, node.inputs) for node in graph.nodes):
            return None
    return with_own_outputs(rebuilt(graph, _Legalizer()))


def _decomposed(op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
    results = op.decompose(*inputs) if isinstance(op, Primitive) else NotImplemented
    return () if results is NotImplemented else tuple(as_sequence(results))
