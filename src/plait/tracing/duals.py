"""`forward_ad.unpack_dual` and `make_dual` inside a transform.

Under `jvp`, `jacfwd` or `linearize` they refer to that transform's tangents. In general these do
not exist during tracing, so the calls become the ops of `ops/duals.py`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, cast

from torch import Tensor
from torch.autograd import forward_ad

from plait import _torch
from plait.ir import Graph, Op, Type, Value, build_graph, inline, located, prune, user_source
from plait.ir.threads import Local
from plait.ops.duals import MakeDual, TangentOf
from plait.ops.markers import Detach, NoTangent
from plait.tracing.core.modes import before_first_trace, handles
from plait.tracing.core.real_tensors import NeedsRealTensors
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.core.tracer import Storage, Tracer, View
from plait.tracing.execute.program import Program
from plait.transforms.derivatives import jvp_graph
from plait.transforms.simplify import simplify


class _Duals(Local):
    level_owner: int | None = None  # the `id` of the trace in which `dual_level` was last entered
    is_eager = False  # whether a function under a forward-mode transform is running eagerly
    tangents: Sequence[Tensor] | None = None  # of the arguments of the `jvp` that is being traced


_duals = _Duals()


@contextlib.contextmanager
def with_tangents(tangents: Sequence[Tensor]) -> Iterator[None]:
    """Give the tangents of the function that a block traces, so that its Python can read them."""
    previous, _duals.tangents = _duals.tangents, tangents
    try:
        yield
    finally:
        _duals.tangents = previous


@contextlib.contextmanager
def without_tangents(is_forward: bool) -> Iterator[None]:
    """If `is_forward`, mark a block as the eager run of a function, which sees no tangents."""
    previous, _duals.is_eager = _duals.is_eager, _duals.is_eager or is_forward
    try:
        yield
    finally:
        _duals.is_eager = previous


def _forward_trace() -> Trace | None:
    """Return the trace whose tangents a call refers to, or None if PyTorch should handle it."""
    trace = tracing.trace
    if not _torch.is_forward_mode_enabled() or (
        _torch.has_dual_level() and _duals.level_owner == id(trace)
    ):
        return None
    if _duals.is_eager:
        problem = "unpack_dual and make_dual have no tangents in a function that runs eagerly."
        advice = "Give the tangent as the jvp of an autograd.Function."
        raise NotImplementedError(located(problem, advice))
    assert trace is not None
    lineage = list(trace.lineage())
    forward = [level for level in lineage if level.options.is_forward]
    if len(forward) + _torch.has_dual_level() > 1:
        problem = "unpack_dual and make_dual are ambiguous where forward mode is nested in itself."
        advice = "Give the tangent as the jvp of an autograd.Function, or use reverse mode."
        raise NotImplementedError(located(problem, advice))
    if _torch.has_dual_level() and any(level.options.order for level in lineage):
        problem = "Inside a derivative, unpack_dual and make_dual cannot use an outer dual_level."
        raise NotImplementedError(located(problem, "Use plait.jvp in place of the dual_level."))
    if _torch.has_dual_level():
        raise NeedsRealTensors("A dual tensor from outside the transform")
    if not forward:
        return None
    if any(
        x.options.control_flow or x.options.order < 0 for x in lineage[: lineage.index(forward[0])]
    ):
        raise NeedsRealTensors("A dual tensor in a branch, a loop's body or a derivative rule")
    return forward[0]


def _graph_of(x: Tracer) -> Graph:
    """Return the part of its trace that computes `x`."""
    home, value = x.traced_view.storage.trace, x.traced_view.read()
    return prune(Graph([*home.bindings.floats, *home.inputs], home.nodes, [value]), effects=False)


def _computed_tangent(x: Tracer, trace: Trace, tangents: Sequence[Tensor]) -> Value:
    """Emit the tangent of `x` from those of the arguments, into the trace that `x` belongs to."""
    seeds, graph = [trace.view_of(t.to_dense()).read() for t in tangents], _graph_of(x)
    arguments = {operand.value for operand in trace.bindings.operands[: len(seeds)]}
    jvp = jvp_graph(graph, tuple(value in arguments for value in graph.inputs), (True,))
    with trace:
        return NoTangent()(inline(jvp, [*graph.inputs, *seeds])[1])


def _has_tangent(x: Tensor, forward: Trace) -> bool:
    """Return whether `x` gets a tangent from an argument of `forward`, or from `make_dual`."""
    if not isinstance(x, Tracer) or forward not in (home := x.traced_view.storage.trace).lineage():
        return False
    graph, bindings = _graph_of(x), home.bindings
    flat = simplify(graph)
    inputs, used = dict(zip(graph.inputs, flat.inputs)), {*flat.outputs}
    used.update(value for node in flat.nodes for value in node.inputs)
    found = {
        inputs[operand.value]
        for i, operand in enumerate(bindings.operands)
        if inputs[operand.value] in used
        and (
            i < bindings.num_arguments if home is forward else _has_tangent(operand.tensor, forward)
        )
    }
    for op, operands, results, _ in flat.nodes:
        passes = type(op) not in (Detach, NoTangent, TangentOf) and not found.isdisjoint(operands)
        if passes or type(op) is MakeDual:
            found.update(y for y in results if y.type.is_differentiable)
    return flat.outputs[0] in found


class _ReadOnly(Storage):
    """The storage of a result of `unpack_dual`. A write to it would not reach the dual tensor."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "value" and hasattr(self, name):
            problem = "Inside a transform, the results of unpack_dual cannot be changed in place."
            raise NotImplementedError(
                located(problem, "Compute new tensors, and give them to make_dual.")
            )
        super().__setattr__(name, value)


def _read_only(x: Any, value: Value | None = None) -> Tensor:
    """Make the new tracer `x` refuse writes, and give it `value` if there is one."""
    view = x.traced_view
    storage = _ReadOnly(view.storage.trace, value or view.read(), view.layout)
    x.traced_view = View(storage, (), view.layout, 0, storage.value)
    return x


def _marked(x: Tensor, marker: Op, *others: Value) -> Tensor:
    """Return a copy of `x` whose value has passed through `marker`, and that autograd follows."""
    assert tracing.trace is not None
    trace, copy = tracing.trace, x.clone()
    view = trace.view_of(copy)
    (view.storage.value,) = trace.emit(marker, (view.read(), *others))
    return copy


def _unpack_dual(original: Any, tensor: Tensor, *, level: int | None = None) -> Any:
    if (_duals.is_eager and _torch.is_printing_tensor()) or (forward := _forward_trace()) is None:
        return original(tensor, level=level)
    if not _has_tangent(tensor, forward):
        return forward_ad.UnpackedDualTensor(tensor, None)
    graph = build_graph(TangentOf(user_source()).emit, [Type.of(tensor)])
    (tangent,), value = Program(graph, (), None)(tensor), None
    if _duals.tangents is not None and tracing.trace is forward:
        value = _computed_tangent(cast(Tracer, tensor), forward, _duals.tangents)
    primal = _marked(tensor, NoTangent())
    return forward_ad.UnpackedDualTensor(_read_only(primal), _read_only(tangent, value))


def _make_dual(original: Any, tensor: Tensor, tangent: Tensor, *, level: int | None = None) -> Any:
    if (forward := _forward_trace()) is None:
        return original(tensor, tangent, level=level)
    if not (Type.of(tensor).is_differentiable and Type.of(tangent).is_differentiable):
        problem = "Expected primal and tangent to be floating point or complex, but got"
        raise ValueError(located(f"{problem} {tensor.dtype} and {tangent.dtype}."))
    if tangent.shape != tensor.shape:
        problem = "Trying to set a forward gradient that has a different size than the Tensor:"
        raise RuntimeError(located(f"{problem} {list(tangent.shape)}, not {list(tensor.shape)}."))
    if _has_tangent(tensor, forward):
        problem = "make_dual was given a Tensor that already has a forward gradient."
        raise RuntimeError(located(problem, "Pass it the primal from unpack_dual."))
    assert tracing.trace is not None
    return _marked(tensor, MakeDual(), tracing.trace.read(tangent.to(tensor)))


def _enter_dual_level(original: Any) -> int:
    level = original()
    _duals.level_owner = id(tracing.trace)
    return level


@handles("is_same_size.default", "_has_same_storage_numel.default")
def _compare_sizes(trace: Trace, op: Any, args: Any, kwargs: Any) -> bool:
    """Answer the questions that PyTorch's forward mode asks about a tensor and its tangent."""
    with _torch.without_torch_function(), _torch.no_dispatch():
        return op(*args)


@before_first_trace
def _intercept() -> None:
    def applies() -> bool:
        return tracing.trace is not None or _duals.is_eager

    _torch.redirect(forward_ad.unpack_dual, applies, _unpack_dual)
    _torch.redirect(forward_ad.make_dual, applies, _make_dual)
    _torch.redirect(forward_ad.enter_dual_level, lambda: True, _enter_dual_level)
