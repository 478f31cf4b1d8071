"""Tracing a derivative rule, whose seeds are placeholders."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Graph, Type, Value, build_graph, inline, prune
from plait.ops.base import Primitive
from plait.ops.checks import Guard
from plait.ops.constants import Constant, full
from plait.tracing.demand import NoValue
from plait.tracing.foreign.storage import enclosed
from plait.tracing.modes import Recording, untraced
from plait.tracing.program import Program
from plait.tracing.trace import NUMBER, Trace
from plait.tracing.tracer import Tracer, become, escaped_error
from plait.transforms.analysis import outputs_depending_on, pick
from plait.transforms.simplify import flatten


@dataclass
class Closure:
    """A traced function: `(*numbers, *operands, *placeholders) -> results`."""

    graph: Graph
    numbers: tuple[float, ...]
    operands: list[Tensor]
    publishes: bool  # whether it kept tracers, which get their values when the graph runs


@dataclass(frozen=True, eq=False)
class _Publish(Primitive):
    """Its first input. On the way, the tracers that a rule kept turn into the other inputs."""

    kept: list[weakref.ref[Tracer]] = field(repr=False)

    is_view = True

    def infer(self, x: Type, *values: Type) -> Type:
        return x

    def run(self, x: Tensor, *values: Tensor) -> Tensor:
        for ref, value in zip(self.kept, values):
            if type(tracer := ref()) is Tracer:
                become(tracer, value.detach().clone())
        return x

    def batch(self, x: Value, *values: Value) -> Value:
        return x  # as with any tensor that escapes from `vmap`, no one value is right

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        return tangents[0]


def trace_closure(
    parent: Trace | None, body: Callable[..., Sequence[Tensor]], types: Sequence[Type], order: int
) -> Closure:
    """Trace `body` on placeholders. `order` is what it adds to the derivatives that are expected.

    Raises `NoValue` if the function can be run only once the values are known.
    """
    trace = Trace(parent, order=order, refuses_draws=parent is None)
    placeholders = [Value(type) for type in types]
    try:
        with Recording(trace), enclosed(), torch.enable_grad(), _torch.autocast_off():
            results = [trace.view_of(y).read() for y in body(*map(trace.wrap, placeholders))]
        if any(operand.is_written for operand in trace.operands):
            raise NoValue
        inputs = [*trace.numbers, *trace.inputs, *placeholders]
        numbers, operands = tuple(trace.numbers.values()), [x.tensor for x in trace.operands]
        kept = _settle(trace, inputs, numbers, operands)
        if kept:
            trace.mark_single_use()
            publish = _Publish(list(map(weakref.ref, kept)))
            values = [tracer.traced.read() for tracer in kept]
            results = [trace.emit(publish, (y, *values))[0] for y in results]
        return Closure(prune(Graph(inputs, trace.nodes, results)), numbers, operands, bool(kept))
    except Exception:
        inputs = [*trace.numbers, *trace.inputs, *placeholders]
        _settle(trace, inputs, tuple(trace.numbers.values()), [x.tensor for x in trace.operands])
        raise
    finally:
        trace.close()


def _settle(
    trace: Trace, inputs: list[Value], numbers: tuple[float, ...], operands: list[Tensor]
) -> list[Tracer]:
    """Do now what needs no placeholder: check guards, and fill caches such as a mask's.

    Returns the tracers that are still alive and do need one.
    """
    alive = trace.live_tracers()
    if not alive and not trace.has_guards:
        return []
    values = [tracer.traced.read() for tracer in alive]
    graph, known = flatten(Graph(inputs, trace.nodes, values)), len(numbers) + len(operands)
    waits = outputs_depending_on(graph, [i >= known for i in range(len(inputs))])
    is_ready = [not flag for flag in waits]
    ready = pick(graph.outputs, is_ready)
    guarded = [x for node in graph.nodes if isinstance(node.op, Guard) for x in node.inputs]
    needed = prune(graph, ready + guarded, effects=False)
    nodes = [*needed.nodes, *(node for node in graph.nodes if isinstance(node.op, Guard))]
    early = Graph(graph.inputs[:known], nodes, ready)
    with torch.no_grad():
        for tracer, value in zip(pick(alive, is_ready), Program(early, numbers, None)(*operands)):
            become(tracer, value)
    return pick(alive, waits)


def trace_alone(body: Callable[..., Sequence[Tensor]], types: Sequence[Type]) -> Graph:
    """The graph of `body`, apart from any trace in progress. What it reads becomes constants."""
    with untraced():
        closure = trace_closure(None, body, types, order=1)
        if Tracer in map(type, closure.operands):
            raise escaped_error()
        tables = [Constant(x.detach().clone()) for x in closure.operands]

    def apply(*values: Value) -> list[Value]:
        known = [full(NUMBER, x) for x in closure.numbers] + [table() for table in tables]
        return inline(closure.graph, [*known, *values])

    return build_graph(apply, types)


def expected_order(trace: Trace, is_tracked: bool) -> int:
    """How many derivatives will probably be taken of what is computed here.

    `is_tracked` says whether autograd sees it, and may ask for one from inside or outside.
    """
    lineage = list(trace.lineage())
    asked = sum(level.order for level in lineage if level.order > 0)
    if is_tracked:
        outside = lineage[-1].operands
        asked += not asked or any(operand.had_history for operand in outside)
    return asked + sum(level.order for level in lineage if level.order < 0)
