"""What branches and loops share, and the last pass over them before a back end."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from plait.ir import Graph, Node, Value, inline, interpret, prune_derivative
from plait.ir.memo import memoised
from plait.ops.base import VjpOp
from plait.transforms.analysis import Flags, pick
from plait.transforms.simplify import build_flat, drop_markers


class Trimmed(NamedTuple):
    """A smaller op, and which inputs and outputs of the original it has."""

    op: "Control"
    inputs: Flags
    outputs: Flags


class Control(VjpOp):
    """An op that decides at run time how often its nested graphs run.

    Its derivatives are such ops again, so a graph's size never depends on a trip count.
    """

    @property
    def autograd_agrees(self) -> bool:
        return False  # the nested graphs are built for their values only

    @property
    def modes_agree(self) -> bool:
        return True

    def trimmed(self, needed: Flags) -> Trimmed:
        """The op without the work that only the outputs that are not `needed` call for."""
        raise NotImplementedError

    def unfolded(self) -> Graph | None:
        """Simpler ops that give the same values, though maybe not the same derivatives."""
        return None


def either(*flags: Iterable[bool]) -> Flags:
    return tuple(map(any, zip(*flags)))


def both(*flags: Iterable[bool]) -> Flags:
    return tuple(map(all, zip(*flags)))


def present(items: Iterable[object]) -> Flags:
    return tuple(item is not None for item in items)


def fixed_point(grow: Callable[[Flags], Flags], flags: Flags) -> Flags:
    """Set what `grow` flags, until it flags nothing new. It may leave out the last flags."""
    while (grown := either(flags, (*grow(flags), *[False] * len(flags)))) != flags:
        flags = grown
    return flags


def inputs_read(graph: Graph) -> Flags:
    read = {x for node in graph.nodes for x in node.inputs}.union(graph.outputs)
    return tuple(x in read for x in graph.inputs)


def with_inputs(graph: Graph, kept: Sequence[bool]) -> Graph:
    """`graph` without some of the inputs that it does not read."""
    return Graph(pick(graph.inputs, kept), graph.nodes, graph.outputs)


def derivatives_only(derived: Graph, outputs: int) -> Graph:
    """The graph of a JVP or a VJP, without the function's own `outputs` and its checks."""
    return prune_derivative(derived, derived.outputs[outputs:])


@memoised
def trim(graph: Graph, needed: Flags) -> Graph:
    """Prune a flat graph to its `needed` outputs, inside its branches and loops too."""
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
    """A flat graph with its branches and loops in their fastest form. Only its values hold."""
    has_control = any(isinstance(node.op, Control) for node in graph.nodes)
    return _simplify_control_flow(graph) if has_control else graph


@memoised
def _simplify_control_flow(graph: Graph) -> Graph:
    graph = trim(graph, (True,) * len(graph.outputs))
    simpler = replace_nodes(graph, lambda n: n.op.unfolded() if isinstance(n.op, Control) else None)
    return graph if simpler is graph else simplify_control_flow(simpler)


def replace_nodes(graph: Graph, substitute: Callable[[Node], Graph | None]) -> Graph:
    """`graph`, with the values of `substitute(node)` in place of each node that has one."""
    substitutes = {id(node): other for node in graph.nodes if (other := substitute(node))}
    if not substitutes:
        return graph

    def rule(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        other = substitutes.get(id(node))
        return inline(drop_markers(other), operands) if other else node.op.emit(*operands)

    return build_flat(lambda *inputs: interpret(graph, inputs, rule), graph.input_types)


def simplified_body(body: Graph) -> Graph:
    """A flat graph as a back end should get it, when autograd will not watch."""
    return simplify_control_flow(drop_markers(body))
