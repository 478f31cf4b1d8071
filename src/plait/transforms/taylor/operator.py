"""The composite op for a jet, which skips the terms that turn out to be zero."""

from dataclasses import dataclass

from plait.ir import Flags, Graph, Type, Value, inline
from plait.transforms.analysis import pick
from plait.transforms.rewrites.matching import is_zero, number_in
from plait.transforms.simplify import Composite
from plait.transforms.taylor.propagation import taylor_graph


@dataclass(frozen=True)
class Jet(Composite):
    """Returns the outputs of `body`, then the first `order` derivatives of each `of` output.

    Its operands are the inputs of `body`, then as many derivatives of each `wrt` input.
    """

    body: Graph
    wrt: Flags
    of: Flags
    order: int

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    def infer(self, *inputs: Type) -> list[Type]:
        outputs = self.body.output_types
        return outputs + [y for y in pick(outputs, self.of) for _ in range(self.order)]

    def expand(self, *inputs: Value) -> list[Value]:
        primals, terms = inputs[: len(self.wrt)], inputs[len(self.wrt) :]
        # A straight line has one term, and the zeros after it only set the order.
        is_given = [not is_zero(term) and number_in(term) != 0 for term in terms]
        flags = iter(is_given)
        given = tuple(tuple(flag and next(flags) for _ in range(self.order)) for flag in self.wrt)
        graph = taylor_graph(self.body, given, self.of, as_derivatives=True)
        return inline(graph, [*primals, *pick(terms, is_given)])
