"""Tracing Python code that is a derivative or batching rule, with placeholders for its inputs."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Flags, Graph, Type, Value, build_graph, inline, prune
from plait.ir.errors import ConcretizationError
from plait.ops.base import Primitive
from plait.ops.checks import Guard
from plait.ops.constants import full
from plait.ops.foreign import Callback, Foreign, history
from plait.tracing.core.modes import Recording, untraced
from plait.tracing.core.real_tensors import NeedsRealTensors, local_fallback
from plait.tracing.core.scalar_index import require_traceable
from plait.tracing.core.trace import PYTHON_FLOAT, Trace, TraceOptions
from plait.tracing.core.tracer import Tracer, escaped_error, materialize
from plait.tracing.execute.program import Program
from plait.tracing.interop.external_state import ExternalState
from plait.transforms.analysis import dependents, pick
from plait.transforms.simplify import simplify


@dataclass
class Closure:
    """A traced rule, whose graph is `(*floats, *operands, *placeholders) -> results`."""

    graph: Graph
    floats: tuple[float, ...]
    operands: list[Tensor]
    has_escaped: bool  # whether tracers escaped, which get their values when the graph runs

    @property
    def with_zero_flags(self) -> tuple[Graph, Flags]:
        """The graph, and which floats and operands are zero, as the 0 in `x[mask] = 0` is."""
        return self.graph, (*(x == 0 for x in self.floats), *map(_is_zero_scalar, self.operands))


def _is_zero_scalar(x: Tensor) -> bool:
    if type(x) is not Tensor or x.ndim or not x.is_cpu:
        return False
    with untraced():
        return bool(x == 0)


@dataclass(frozen=True, eq=False)
class _Materialize(Primitive):
    """Returns its first input. When it runs, it materializes escaped tracers from the others."""

    escaped: list[weakref.ref[Tracer]] = field(repr=False)

    is_view = True

    def infer(self, x: Type, *values: Type) -> Type:
        return x

    def run(self, x: Tensor, *values: Tensor) -> Tensor:
        for ref, value in zip(self.escaped, values):
            if isinstance(tracer := ref(), Tracer):
                materialize(tracer, value.detach().clone())
        return x

    def batch(self, x: Value, *values: Value) -> Value:
        return x  # as for any tracer that escapes from `vmap`, there is no one value

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        return tangents[0]


def trace_closure(
    parent: Trace | None, body: Callable[..., Sequence[Tensor]], types: Sequence[Type], order: int
) -> Closure:
    """Trace `body` on placeholders of these types. What it captures becomes operands.

    `order` is what it adds to the number of derivatives that are expected. Raises
    `ConcretizationError` if `body` can run only once the values are known.
    """
    trace = Trace(parent, TraceOptions(order=order, forbids_draws=parent is None))
    placeholders = [Value(type) for type in types]
    external = ExternalState(trace, ())
    try:
        trace.frame = sys._getframe()
        with Recording(trace), local_fallback(), torch.enable_grad(), _torch.autocast_off():
            results = _call_body(trace, body, placeholders)
        if any(operand.is_written for operand in trace.bindings.operands):
            raise ConcretizationError
        external.materialize_constants(())
        escaped = materialize_known(trace, placeholders)
        if escaped:
            trace.mark_single_use()
            materializer = _Materialize(list(map(weakref.ref, escaped)))
            values = [tracer.traced_view.read() for tracer in escaped]
            results = [trace.emit(materializer, (y, *values))[0] for y in results]
        graph = prune(
            Graph([*trace.bindings.floats, *trace.inputs, *placeholders], trace.nodes, results)
        )
        operands = [x.tensor for x in trace.bindings.operands]
        return Closure(graph, tuple(trace.bindings.floats.values()), operands, bool(escaped))
    except Exception:
        with contextlib.suppress(Exception):
            external.materialize_constants(())
            materialize_known(trace, placeholders)
        raise
    finally:
        trace.close()


def _call_body(
    trace: Trace, body: Callable[..., Sequence[Tensor]], inputs: list[Value]
) -> list[Value]:
    since = _torch.next_node_number()
    results = body(*map(trace.wrap, inputs))
    require_traceable(trace)
    if has_cpp_functions(trace, results, since):
        raise NeedsRealTensors("A C++ Function in a rule")
    return [trace.view_of(y).read() for y in results]


def has_cpp_functions(trace: Trace, results: Sequence[Tensor], since: int) -> bool:
    """Return whether `results` came through a C++ Function, whose derivative only autograd has."""
    return trace.findings.has_cpp_no_grad_ops and any(
        map(_torch.is_cpp_function_node, history(results, since))
    )


def materialize_known(trace: Trace, unknown: Sequence[Value]) -> list[Tracer]:
    """Run now what depends on no `unknown` value: check guards, and materialize escaped tracers.

    A rule may cache a tensor such as a mask, and needs it to be real in its next call. Returns the
    escaped tracers that do depend on an unknown value.
    """
    alive = trace.live_tracers()
    if not alive and not trace.findings.has_guards:
        return []
    operands = [x for x in trace.bindings.operands if x.value not in unknown]
    known = [*trace.bindings.floats, *(x.value for x in operands)]
    values = [tracer.traced_view.read() for tracer in alive]
    graph = simplify(Graph([*known, *unknown], trace.nodes, values))
    waiting = dependents(graph, [False] * len(known) + [True] * len(unknown))
    is_ready = [y not in waiting for y in graph.outputs]
    ready = pick(graph.outputs, is_ready)
    guards = [x for x in graph.nodes if isinstance(x.op, Guard) and waiting.isdisjoint(x.inputs)]
    needed = prune(graph, ready + [x for node in guards for x in node.inputs], effects=False)
    nodes = [x for x in needed.nodes if waiting.isdisjoint(x.inputs)]  # without a rule's prints
    early = Graph(graph.inputs[: len(known)], [*nodes, *guards], ready)
    results = Program(early, tuple(trace.bindings.floats.values()), None)(
        *[x.tensor for x in operands]
    )
    for tracer, value in zip(pick(alive, is_ready), results):
        materialize(tracer, value)
    return [tracer for tracer, flag in zip(alive, is_ready) if not flag]


class _ReadTensor(Callback):
    """Returns a captured tensor as it is when the graph runs. An optimizer may have changed it."""

    name = "a tensor that a rule reads"

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        return [self.tensor]


def trace_standalone(body: Callable[..., Sequence[Tensor]], types: Sequence[Type]) -> Graph:
    """Return the graph of `body` on these types, traced apart from any trace in progress.

    The tensors and floats that it captures are built into the graph.
    """
    with untraced():
        closure = trace_closure(None, body, types, order=1)
        if any(isinstance(x, Tracer) for x in closure.operands):
            raise escaped_error()
        tables = [Foreign(_ReadTensor(x), (Type.of(x),)) for x in closure.operands]

    def apply(*values: Value) -> list[Value]:
        known = [full(PYTHON_FLOAT, x) for x in closure.floats] + [table() for table in tables]
        return inline(closure.graph, [*known, *values])

    return build_graph(apply, types)


def expected_order(trace: Trace, is_tracked: bool) -> int:
    """Return how many derivatives will probably be taken of what is computed here.

    `is_tracked` says that autograd records it, and so may take one more, from inside or outside the
    transforms.
    """
    lineage = list(trace.lineage())
    asked = sum(level.options.order for level in lineage if level.options.order > 0)
    if is_tracked:
        outside = (
            x
            for level in lineage
            for x in level.bindings.operands
            if not isinstance(x.tensor, Tracer)
        )
        asked += not asked or any(operand.had_history for operand in outside)
    return asked + sum(level.options.order for level in lineage if level.options.order < 0)
