"""Building graphs. Calling an op adds a node to the thread's current builder."""

from collections.abc import Callable, Iterable, Sequence
from typing import Self

from plait.ir.graph import Graph, Node, Op, Type, Value, emitting, prune
from plait.ir.source import Source

# The callback of `interpret`: `(old node, new operands) -> new results`.
NodeRule = Callable[[Node, tuple[Value, ...]], Sequence[Value]]


class Builder:
    """Collects the nodes of a new graph. Inside `with builder:`, calling an op adds a node to it.

    A subclass can override `emit` to rewrite each op as it arrives.
    """

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.source: Source | None = None  # the source line for the nodes emitted next
        self._outer: list[Builder | None] = []

    def __enter__(self) -> Self:
        self._outer.append(emitting.builder)
        emitting.builder = self
        return self

    def __exit__(self, *exception: object) -> None:
        emitting.builder = self._outer.pop()

    def input(self, type: Type) -> Value:
        """Add an input to the graph, and return its value."""
        self.inputs.append(Value(type))
        return self.inputs[-1]

    def emit(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        """Append a node that applies `op` to `inputs`, and return its results."""
        outputs = tuple(map(Value, op.result_types(inputs)))
        self.nodes.append(Node(op, inputs, outputs, self.source))
        return outputs

    def finish(self, outputs: Iterable[Value]) -> Graph:
        """Return the graph with these outputs, without dead nodes."""
        return prune(Graph(self.inputs, self.nodes, outputs))


def current_builder() -> Builder:
    """Return the builder of this thread's innermost `with builder:` block."""
    return emitting.builder


def build_graph(fn: Callable[..., Iterable[Value]], types: Iterable[Type]) -> Graph:
    """Call `fn` on new values of the given types, and return the graph of what it emits."""
    with Builder() as builder:
        return builder.finish(fn(*[builder.input(type) for type in types]))


def rebuilt(graph: Graph, builder: Builder) -> Graph:
    """Return `graph` with each node emitted again through `builder`, which may rewrite it."""
    with builder:
        return builder.finish(inline(graph, [builder.input(type) for type in graph.input_types]))


def interpret(graph: Graph, inputs: Sequence[Value], rule: NodeRule | None = None) -> list[Value]:
    """Emit `graph` applied to `inputs` into the current builder, and return its outputs.

    `rule(node, operands)` is called for each node in order, with the new values of the node's
    inputs, and returns the new values of its outputs. By default the node is emitted as it is.
    Whatever the rule emits gets the node's source line, or else the caller's.
    """
    builder = current_builder()
    caller = builder.source
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        builder.source = node.source or caller
        operands = tuple([values[value] for value in node.inputs])
        results = rule(node, operands) if rule else builder.emit(node.op, operands)
        values.update(zip(node.outputs, results))
    builder.source = caller
    return [values[value] for value in graph.outputs]


def inline(graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    """Emit the nodes of `graph` unchanged, applied to `inputs`, and return its outputs."""
    return interpret(graph, inputs)
