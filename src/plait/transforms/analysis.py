"""Dataflow analyses of graphs, and partial evaluation."""

from collections.abc import Callable, Container, Iterable, Sequence
from itertools import compress
from typing import TypeVar

import torch

from plait.ir import Flags, Graph, Node, Op, Value, prune
from plait.ops.base import Primitive, as_sequence
from plait.ops.markers import Detach

T = TypeVar("T")


def pick(items: Iterable[T], flags: Iterable[bool]) -> list[T]:
    """Return the items whose flag is set."""
    return list(compress(items, flags))


def unpick(picked: Iterable[T], flags: Iterable[bool]) -> list[T | None]:
    """The inverse of `pick`, with None in the gaps."""
    rest = iter(picked)
    return [next(rest) if flag else None for flag in flags]


def _reached(
    graph: Graph, start: Iterable[Value], passes: Callable[[Op, Value], bool]
) -> set[Value]:
    """Return the `start` values and all values that are reachable from them.

    A path continues through a node's result only if `passes(op, result)` is true.
    """
    found = set(start)
    for op, inputs, outputs, _ in graph.nodes:
        if not found.isdisjoint(inputs):
            found.update([y for y in outputs if passes(op, y)])
    return found


def _output_flags(graph: Graph, values: set[Value]) -> Flags:
    return tuple(y in values for y in graph.outputs)


def dependents(graph: Graph, inputs: Sequence[bool]) -> set[Value]:
    """Return the flagged inputs and every value that is computed from them."""
    return _reached(graph, pick(graph.inputs, inputs), lambda op, y: True)


def with_gradient(graph: Graph, inputs: Sequence[bool]) -> set[Value]:
    """Return the values that would require grad if the flagged inputs did."""
    start = pick(graph.inputs, inputs)
    return _reached(
        graph, start, lambda op, y: y.type.is_differentiable and not isinstance(op, Detach)
    )


def with_tangent(graph: Graph, inputs: Sequence[bool]) -> set[Value]:
    """Return the values that have a tangent if the flagged inputs do. `NoGrad` passes tangents."""
    start = [x for x in pick(graph.inputs, inputs) if x.type.is_differentiable]
    return _reached(graph, start, lambda op, y: y.type.is_differentiable and type(op) is not Detach)


def outputs_depending_on(graph: Graph, inputs: Sequence[bool]) -> Flags:
    return _output_flags(graph, dependents(graph, inputs))


def outputs_with_gradient(graph: Graph, inputs: Sequence[bool]) -> Flags:
    return _output_flags(graph, with_gradient(graph, inputs))


def outputs_with_tangent(graph: Graph, inputs: Sequence[bool]) -> Flags:
    return _output_flags(graph, with_tangent(graph, inputs))


def influences(graph: Graph, outputs: Sequence[bool]) -> set[Value]:
    """Return the values whose tangents can reach the flagged outputs."""
    found = {value for value in pick(graph.outputs, outputs) if value.type.is_differentiable}
    for node in reversed(graph.nodes):
        if type(node.op) is not Detach and not found.isdisjoint(node.outputs):
            found.update(value for value in node.inputs if value.type.is_differentiable)
    return found


def is_free(node: Node) -> bool:
    """Return whether the node is a constant or a view, which costs nothing to recompute."""
    is_view = node.op.is_view and node.op.autograd_agrees
    return (is_view or not node.inputs) and not node.op.has_effects


def without_results(node: Node, given: Container[Value]) -> Node:
    """Rename those of a node's results that its graph is `given` as inputs."""
    return node._replace(outputs=tuple(Value(y.type) if y in given else y for y in node.outputs))


def partial_eval(
    graph: Graph, unknown: Sequence[bool], deferred: Sequence[bool]
) -> tuple[Graph, Graph]:
    """Split `graph` into the part that can run without its `unknown` inputs, and the rest.

    The first graph maps the known inputs to the outputs that are not `deferred`, followed by the
    residuals. The second maps `(*unknown inputs, *residuals)` to the `deferred` outputs, which must
    include every output that depends on an unknown input.
    """
    unknown_values = dependents(graph, unknown)
    first, second = [], []
    for node in graph.nodes:
        is_known = unknown_values.isdisjoint(node.inputs)
        if is_known:
            first.append(node)
        # Constants and views go in both graphs, since a residual would be materialized.
        if not is_known or is_free(node):
            second.append(node)
    unknown_inputs = pick(graph.inputs, unknown)
    rest = prune(Graph(unknown_inputs, second, pick(graph.outputs, deferred)))
    defined = {value for node in rest.nodes for value in node.outputs}.union(unknown_inputs)
    used = [value for node in rest.nodes for value in node.inputs] + list(rest.outputs)
    residuals = [value for value in dict.fromkeys(used) if value not in defined]
    known_inputs = [value for value in graph.inputs if value not in unknown_values]
    known_outputs = pick(graph.outputs, [not flag for flag in deferred])
    return (
        prune(Graph(known_inputs, first, known_outputs + residuals)),
        Graph(unknown_inputs + residuals, rest.nodes, rest.outputs),
    )


def evaluate_constant(
    graph: Graph, value: Value, known: dict[Value, torch.Tensor]
) -> torch.Tensor | None:
    """Compute `value`, which must depend only on the `known` inputs, and return it on the CPU.

    Returns None if one of its ops has no `run`, or if the result is a meta tensor.
    """
    tensors = dict(known)
    for op, inputs, outputs, _ in prune(graph, [value], effects=False).nodes:
        if not isinstance(op, Primitive) or type(op).run is Primitive.run:
            return None
        tensors.update(zip(outputs, as_sequence(op.run(*[tensors[x] for x in inputs]))))
    return None if tensors[value].is_meta else tensors[value].cpu()


def devices_of(graph: Graph) -> list[torch.device]:
    """Return the devices of a graph's values, in the order of their first use."""
    values = (*graph.inputs, *(y for node in graph.nodes for y in node.outputs))
    return list(dict.fromkeys(x.type.device for x in values))
