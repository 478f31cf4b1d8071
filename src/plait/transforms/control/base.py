"""The base class of conditionals and loops, and the pass that simplifies them for a back end."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from plait.ir import Flags, Graph, Node, Value, inline, interpret, prune_derivative
from plait.ir.memo import memoised
from plait.ops.base import VjpOp
from plait.transforms.analysis import pick
from plait.transforms.simplify import build_flat, drop_markers


class Trimmed(NamedTuple):
    """An op after dead code elimination, with flags for the inputs and outputs that it keeps."""

    op: "Control"
    inputs: Flags
    outputs: Flags


class Control(VjpOp):
    """An op that decides at run time whether, or how often, its subgraphs run.

    Its derivatives are `Control` ops too, so the size of a graph never depends on a trip count.
    """

    @property
    def autograd_agrees(self) -> bool:
        return False  # the subgraphs are built without their markers, so only their values hold

    @property
    def modes_agree(self) -> bool:
        return True

    def trimmed(self, needed: Flags) -> Trimmed:
        """Return the op without the inputs, outputs and nodes that `needed` outputs do not use."""
        raise NotImplementedError

    def decomposition(self) -> Graph | None:
        """Return a graph of simpler ops with the same values, or None if there is none.

        Its derivatives may differ from the op's.
        """
        return None


def either(*flags: Iterable[bool]) -> Flags:
    """Return the elementwise `or` of sequences of flags."""
    return tuple(map(any, zip(*flags)))


def both(*flags: Iterable[bool]) -> Flags:
    """Return the elementwise `and` of sequences of flags."""
    return tuple(map(all, zip(*flags)))


def present(items: Iterable[object]) -> Flags:
    """Return a flag for each item that is not None."""
    return tuple(item is not None for item in items)


def fixed_point(grow: Callable[[Flags], Flags], flags: Flags) -> Flags:
    """Return `flags` with those of `grow(flags)` added, repeated until nothing changes.

    `grow` may return a shorter tuple. The missing flags count as False.
    """
    while (grown := either(flags, (*grow(flags), *[False] * len(flags)))) != flags:
        flags = grown
    return flags


def inputs_read(graph: Graph) -> Flags:
    """Return a flag for each input that a node reads or that the graph returns."""
    read = {x for node in graph.nodes for x in node.inputs}.union(graph.outputs)
    return tuple(x in read for x in graph.inputs)


def graph_may_raise(graph: Graph) -> bool:
    """Return whether a flat graph has effects, or some inputs make it raise or never end."""
    graph = drop_markers(graph)
    return graph.has_effects or any(node.op.may_raise(*node.input_types) for node in graph.nodes)


def with_inputs(graph: Graph, kept: Sequence[bool]) -> Graph:
    """Return `graph` with only the `kept` inputs. It must not read the others."""
    return Graph(pick(graph.inputs, kept), graph.nodes, graph.outputs)


def derivatives_only(derived: Graph, outputs: int) -> Graph:
    """Return a JVP or VJP graph without the first `outputs` outputs, which are the primal ones.

    The runtime checks are dropped too, since the primal computation has run them.
    """
    return prune_derivative(derived, derived.outputs[outputs:])


@memoised
def trim(graph: Graph, needed: Flags) -> Graph:
    """Prune a flat graph to its `needed` outputs, also inside its conditionals and loops."""
    outputs = pick(graph.outputs, needed)
    live, kept = set(outputs), []
    for node in reversed(graph.nodes):
        if live.isdisjoint(node.outputs) and not node.op.has_effects:
            continue
        if isinstance(node.op, Control):
            op, reads, gives = node.op.trimmed(tuple(y in live for y in node.outputs))
            inputs, results = pick(node.inputs, reads), pick(node.outputs, gives)
            node = Node(op, tuple(inputs), tuple(results), node.source)
        live.update(node.inputs)
        kept.append(node)
    return Graph(graph.inputs, reversed(kept), outputs)


def simplify_control_flow(graph: Graph) -> Graph:
    """Return a flat graph with its `Control` ops pruned and, where possible, decomposed.

    The result has the same values, but may have other derivatives.
    """
    has_control = any(isinstance(node.op, Control) for node in graph.nodes)
    return _simplify_control_flow(graph) if has_control else graph


@memoised
def _simplify_control_flow(graph: Graph) -> Graph:
    graph = trim(graph, (True,) * len(graph.outputs))
    simpler = replace_nodes(
        graph, lambda n: n.op.decomposition() if isinstance(n.op, Control) else None
    )
    return graph if simpler is graph else simplify_control_flow(simpler)


def replace_nodes(graph: Graph, substitute: Callable[[Node], Graph | None]) -> Graph:
    """Return `graph` with `substitute(node)` inlined for each node where that is not None.

    The substitutes lose their markers. If there are none, the result is `graph` itself.
    """
    substitutes = {id(node): other for node in graph.nodes if (other := substitute(node))}
    if not substitutes:
        return graph

    def rule(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        other = substitutes.get(id(node))
        return inline(drop_markers(other), operands) if other else node.op.emit(*operands)

    return build_flat(lambda *inputs: interpret(graph, inputs, rule), graph.input_types)


def simplified_body(body: Graph) -> Graph:
    """Return a flat subgraph simplified for a back end. It must not be differentiated after."""
    return simplify_control_flow(drop_markers(body))
