"""Questions about which values depend on which, and cutting a graph along the answer."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import TypeVar

import torch

from plait.ir import Graph, Op, Value, prune
from plait.ops.base import Primitive, as_sequence
from plait.ops.markers import Detach

T = TypeVar("T")
Flags = tuple[bool, ...]


def pick(items: Iterable[T], flags: Iterable[bool]) -> list[T]:
    return list(compress(items, flags))


def unpick(picked: Iterable[T], flags: Iterable[bool]) -> list[T | None]:
    """The inverse of `pick`, with None in the gaps."""
    rest = iter(picked)
    return [next(rest) if flag else None for flag in flags]


def _reached(
    graph: Graph, start: Iterable[Value], passes: Callable[[Op, Value], bool]
) -> set[Value]:
    """The `start` values, and each result that they reach by way of `passes(op, result)`."""
    found = set(start)
    for op, inputs, outputs, _ in graph.nodes:
        if not found.isdisjoint(inputs):
            found.update([y for y in outputs if passes(op, y)])
    return found


def _output_flags(graph: Graph, values: set[Value]) -> Flags:
    return tuple(y in values for y in graph.outputs)


def dependents(graph: Graph, inputs: Sequence[bool]) -> set[Value]:
    """The flagged inputs, and every value that is computed from them."""
    return _reached(graph, pick(graph.inputs, inputs), lambda op, y: True)


def with_gradient(graph: Graph, inputs: Sequence[bool]) -> set[Value]:
    """The values that would require grad if the flagged inputs did."""
    start = pick(graph.inputs, inputs)
    return _reached(
        graph, start, lambda op, y: y.type.is_differentiable and not isinstance(op, Detach)
    )


def with_tangent(graph: Graph, inputs: Sequence[bool]) -> set[Value]:
    """The values that have a tangent if the flagged inputs do. Tangents pass through `NoGrad`."""
    start = [x for x in pick(graph.inputs, inputs) if x.type.is_differentiable]
    return _reached(graph, start, lambda op, y: y.type.is_differentiable and type(op) is not Detach)


def outputs_depending_on(graph: Graph, inputs: Sequence[bool]) -> Flags:
    return _output_flags(graph, dependents(graph, inputs))


def outputs_with_gradient(graph: Graph, inputs: Sequence[bool]) -> Flags:
    return _output_flags(graph, with_gradient(graph, inputs))


def outputs_with_tangent(graph: Graph, inputs: Sequence[bool]) -> Flags:
    return _output_flags(graph, with_tangent(graph, inputs))


def influences(graph: Graph, outputs: Sequence[bool]) -> set[Value]:
    """The values whose tangents can reach the flagged outputs."""
    found = {value for value in pick(graph.outputs, outputs) if value.type.is_differentiable}
    for node in reversed(graph.nodes):
        if type(node.op) is not Detach and not found.isdisjoint(node.outputs):
            found.update(value for value in node.inputs if value.type.is_differentiable)
    return found


def partial_eval(
    graph: Graph, late: Sequence[bool], deferred: Sequence[bool]
) -> tuple[Graph, Graph]:
    """Cut a graph into what can run before its `late` inputs are known, and the rest.

    The first graph maps the other inputs to the outputs that are not `deferred`, then residuals.
    The second maps the late inputs, then the residuals, to the deferred outputs.
    """
    waiting = dependents(graph, late)
    first, second = [], []
    for node in graph.nodes:
        is_early = waiting.isdisjoint(node.inputs)
        if is_early:
            first.append(node)
        # Constants and views are free to repeat, and as residuals they would be filled in.
        is_free = not node.inputs or (node.op.is_view and node.op.autograd_agrees)
        if not is_early or (is_free and not node.op.has_effects):
            second.append(node)
    late_inputs = pick(graph.inputs, late)
    rest = prune(Graph(late_inputs, second, pick(graph.outputs, deferred)))
    defined = {value for node in rest.nodes for value in node.outputs}.union(late_inputs)
    used = [value for node in rest.nodes for value in node.inputs] + list(rest.outputs)
    residuals = [value for value in dict.fromkeys(used) if value not in defined]
    early_inputs = [value for value in graph.inputs if value not in waiting]
    early_outputs = pick(graph.outputs, [not flag for flag in deferred])
    return (
        prune(Graph(early_inputs, first, early_outputs + residuals)),
        Graph(late_inputs + residuals, rest.nodes, rest.outputs),
    )


def evaluated(graph: Graph, value: Value, known: dict[Value, torch.Tensor]) -> torch.Tensor | None:
    """A value that depends only on the `known` inputs, on the CPU. None if it cannot be had."""
    tensors = dict(known)
    for op, inputs, outputs, _ in prune(graph, [value], effects=False).nodes:
        if not isinstance(op, Primitive) or type(op).run is Primitive.run:
            return None
        tensors.update(zip(outputs, as_sequence(op.run(*[tensors[x] for x in inputs]))))
    return None if tensors[value].is_meta else tensors[value].cpu()
