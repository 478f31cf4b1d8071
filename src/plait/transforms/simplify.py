"""Expansion of composite ops, peephole rewrites and common subexpression elimination."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from plait.ir import Builder, Graph, Node, Op, Type, Value, inline, rebuilt
from plait.ir.memo import memoised
from plait.ir.threads import cached_property
from plait.ops.base import as_sequence
from plait.ops.markers import Marker
from plait.ops.pointwise import add, mul
from plait.transforms.rewrites import rewrite

GraphPass = Callable[[Graph], Graph]


class Composite(Op):
    """An op that is defined by other ops.

    It occurs only in traced graphs. `simplify` expands it, so most passes never meet one.
    """

    def expand(self, *inputs: Any, **_: Any) -> Any:
        """Emit the op's definition, and return its results."""
        raise NotImplementedError

    @property
    def graph_rewrites(self) -> tuple[GraphPass, ...]:
        """The passes to run on the enclosing graph before this op is expanded.

        They see the unexpanded op and all its users, so they can replace it by a cheaper op.
        """
        return ()


@dataclass(frozen=True, eq=False)
class Call(Composite):
    """A call of the graph `body`.

    Calls compare by identity, which is fast. `call_of` interns them, so equal bodies give one op.
    """

    body: Graph

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    @cached_property
    def graph_rewrites(self) -> tuple[GraphPass, ...]:
        return _graph_rewrites(self.body)

    def infer(self, *inputs: Type) -> list[Type]:
        return self.body.output_types

    def expand(self, *inputs: Value) -> list[Value]:
        return inline(self.body, inputs)


@lru_cache(maxsize=8192)
def call_of(body: Graph) -> Call:
    """Return the interned `Call` of `body`."""
    return Call(body)


class Simplifier(Builder):
    """A builder that expands composites, applies rewrites and reuses common subexpressions.

    Nested derivatives repeat most of the primal program, so every pass builds its graph with one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.producers: dict[Value, Node] = {}
        self._seen: dict[tuple[Any, ...], tuple[Value, ...]] = {}

    def emit(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        is_swapped = (op is add or op is mul) and id(inputs[0]) > id(inputs[1])
        key = (op, *reversed(inputs)) if is_swapped else (op, *inputs)
        outputs = self._seen.get(key)
        if outputs is None:
            outputs = self._seen[key] = self._emit_new(op, inputs)
        return outputs

    def _emit_new(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        if isinstance(op, Composite):
            return tuple(as_sequence(op.expand(*inputs)))
        if (simpler := rewrite(op, inputs, self.producers)) is not None:
            return tuple(as_sequence(simpler))
        outputs = Builder.emit(self, op, inputs)
        for value in outputs:
            self.producers[value] = self.nodes[-1]
        return outputs


class _MarkerRemover(Simplifier):
    """A simplifier that replaces each `Marker` by the inputs that it passes through."""

    def emit(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        if isinstance(op, Marker):
            return inputs[: len(op.result_types(inputs))]
        return super().emit(op, inputs)


def build_flat(fn: Callable[..., Iterable[Value]], types: Iterable[Type]) -> Graph:
    """Like `build_graph`, but the result is simplified and holds only primitives."""
    with Simplifier() as builder:
        return builder.finish(fn(*[builder.input(type) for type in types]))


def _graph_rewrites(graph: Graph) -> tuple[GraphPass, ...]:
    """Return the passes that the graph's composites request, each once."""
    composites = [node.op for node in graph.nodes if isinstance(node.op, Composite)]
    return tuple(dict.fromkeys(each for op in composites for each in op.graph_rewrites))


def apply_graph_rewrites(graph: Graph) -> Graph:
    """Return an equivalent graph, after running the `graph_rewrites` of its composites."""
    for graph_rewrite in _graph_rewrites(graph):
        graph = graph_rewrite(graph)
    return graph


@memoised
def simplify(graph: Graph) -> Graph:
    """Return a flat, simplified graph with the same values and the same derivatives."""
    return build_flat(
        lambda *inputs: inline(apply_graph_rewrites(graph), inputs), graph.input_types
    )


@memoised
def drop_markers(graph: Graph) -> Graph:
    """Return a flat graph without markers such as `Detach`. It keeps values, not derivatives."""
    return rebuilt(graph, _MarkerRemover())
