"""Lowering one ATen call to a graph of primitives, which is cached for each signature.

Four routes are tried in order:

    1. plait's definition in terms of other operators (`defines`),
    2. a rule that emits primitives (`lowers`),
    3. PyTorch's decomposition,
    4. an opaque node, which runs the operator and uses PyTorch's backward formula for it.

An operator that is pointwise or has a batching rule skips the third: its own kernel is faster, and
its own backward formula is the reference.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait.ir import (
    Builder,
    Flags,
    Graph,
    Type,
    Value,
    build_graph,
    current_builder,
    inline,
    located,
)
from plait.ir.sizes import fixed, hint, resolved
from plait.ir.substitution import env_of, map_numbers
from plait.ir.threads import Local
from plait.ops.base import as_sequence
from plait.ops.constants import Constant, full, zeros
from plait.ops.layout import expand, reshape
from plait.ops.opaque import Aten, ElementwiseAten
from plait.ops.pointwise import cast, to_device
from plait.ops.precision import FULL
from plait.tracing.aten.rules.registry import (
    BATCH_RULES,
    DECOMPOSITIONS,
    DEFINITIONS,
    DIFFERENTIABLE_FORMS,
    LIFTS_FLOATS,
    PRECONDITIONS,
    RULES,
    UNUSED,
    Float,
    promoted,
)
from plait.tracing.aten.shape_inference import symbolic_results
from plait.tracing.aten.signature import Signature, packer, probe, split_arguments, tensors_in
from plait.tracing.core.modes import Recording, untraced
from plait.tracing.core.shapes import RAISED_FOR_REAL_SIZES, SymbolicShapes
from plait.tracing.core.symints import for_torch
from plait.tracing.core.trace import PYTHON_FLOAT, Trace, TraceOptions
from plait.tracing.core.tracer import Layout
from plait.transforms.analysis import pick
from plait.transforms.precision import flags_read, with_precision
from plait.transforms.simplify import Call, call_of

_log = logging.getLogger(__name__)


class Lowered(NamedTuple):
    """The graph of an ATen call, and what is needed to wrap its outputs as tracers."""

    call: Call
    layouts: list[Layout]
    offsets: list[int]  # the storage offsets of views, relative to their base's
    pack: Callable[[Sequence[Tensor]], Any]  # arranges tensors as the operator returns them
    reads_flags: bool  # whether global flags, such as that for TF32, choose its kernels


def unsupported_error(
    op: Any, advice: str = "", kind: type[NotImplementedError] = NotImplementedError
) -> NotImplementedError:
    """Return an error of this `kind` for an operator that plait cannot trace."""
    advice = advice or "Compute it outside the transform, or express it with other operators."
    return kind(located(f"plait does not support {op} here.", advice))


def lower(trace: Trace, op: Any, args: Any, kwargs: Any) -> tuple[Lowered, tuple[Value, ...]]:
    """Return the lowering of a call, and the values in `trace` to apply its graph to."""
    taken: list[Any] = []
    lifts = op in LIFTS_FLOATS and not trace.options.is_definition
    template = split_arguments((*args, *kwargs.values()) if kwargs else args, lifts, taken)
    layouts = [None if type(x) is float else trace.view_of(x).layout for x in taken]
    signature = Signature(op, template, tuple(kwargs))
    key = signature, tuple(layouts)
    is_recursive = trace.options.is_definition and key in _active.calls
    lowered = (_lower.__wrapped__ if is_recursive else _lower)(*key, torch.get_default_dtype())
    if None not in layouts:
        return lowered, tuple(map(trace.read, taken))
    if any(type(x) is float and _overflows(x, lowered.layouts[0].type) for x in taken):
        with untraced(), torch.no_grad():  # `fill` and its like raise, and arithmetic does not
            probe(*map_numbers((signature, [y or x for y, x in zip(layouts, taken)]), hint))
    inputs = [trace.add_float(x) if type(x) is float else trace.read(x) for x in taken]
    return lowered, tuple(inputs)


def _overflows(number: float, type: Type) -> bool:
    """Return whether `number` is beyond the range of the dtype of `type`."""
    if 0 <= number <= 127 or type.dtype == torch.bool:
        return False
    if type.is_differentiable:
        return torch.finfo(type.dtype).max < abs(number) < math.inf
    return not torch.iinfo(type.dtype).min <= number <= torch.iinfo(type.dtype).max


@lru_cache(maxsize=8192)
def _lower(
    signature: Signature, layouts: tuple[Layout | None, ...], default_dtype: torch.dtype
) -> Lowered:
    """Lower a call whose operands have these `layouts`, with None for a float.

    `default_dtype` is part of the cache key, since it decides the type of some results.
    """
    op = signature.op
    is_dynamic = torch.Tag.dynamic_output_shape in op.tags and op not in (RULES | BATCH_RULES)
    if is_dynamic or torch.Tag.data_dependent_output in op.tags or op.namespace != "aten":
        raise unsupported_error(op)
    with untraced(), torch.no_grad():
        if env_of((signature, layouts)) is None:
            return _from_results(signature, layouts, _probed(signature, layouts))
        try:
            probed = _probed(*map_numbers((signature, layouts), hint))
        except Exception as error:
            setattr(error, RAISED_FOR_REAL_SIZES, True)
            raise
        try:
            results, offsets = symbolic_results(signature, layouts, probed.layouts)
            signature, layouts = map_numbers((signature, layouts), resolved)
            return _from_results(signature, layouts, _ResultLayouts(results, offsets, probed.pack))
        # Much of PyTorch takes no symbolic sizes, and says so in many ways. A real error will be
        # raised again.
        except Exception:
            _log.debug("%s fixes the sizes of its operands", op, exc_info=True)
    return _lower(*map_numbers((signature, layouts), fixed), default_dtype)


class _ResultLayouts(NamedTuple):
    """The fields of `Lowered` that describe the results."""

    layouts: list[Layout]
    offsets: list[int]
    pack: Callable[[Sequence[Tensor]], Any]


def _probed(signature: Signature, layouts: Sequence[Layout | None]) -> _ResultLayouts:
    result = signature.wanted(probe(signature, [layout or 1.0 for layout in layouts]))
    tensors = tensors_in(result)
    results = [_on_real_device(Layout.of(tensor), signature, layouts) for tensor in tensors]
    return _ResultLayouts(results, [int(x.storage_offset()) for x in tensors], packer(result))


def _from_results(signature: Signature, layouts: Sequence[Any], results: _ResultLayouts) -> Lowered:
    types = [layout.type for layout in results.layouts]
    graph = (
        _by_definition(signature, layouts, types)
        or _by_rule(signature, layouts, types)
        or _by_decomposition(signature, layouts, types)
        or _as_opaque(signature, layouts, types)
    )
    if signature.op in PRECONDITIONS:
        graph = _with_preconditions(graph, signature)
    if _torch.avoids_tf32(signature.op.name()):
        graph = with_precision(graph, FULL)
    return Lowered(call_of(graph), *results, reads_flags=bool(flags_read(graph)))


def _with_preconditions(graph: Graph, signature: Signature) -> Graph:
    def checked(*inputs: Value) -> list[Value]:
        name, out = signature.op.overloadpacket.__name__, graph.output_types[0]
        PRECONDITIONS[signature.op](name, out, *signature.in_schema_order(inputs))
        return inline(graph, inputs)

    return build_graph(checked, graph.input_types)


def _on_real_device(
    result: Layout, signature: Signature, operands: Sequence[Layout | None]
) -> Layout:
    """Return `result` on the operands' device, if it was probed on the meta device."""
    if result.type.device.type != "meta" or result.type.device in signature.template:
        return result
    devices = [x.type.device for x in operands if x is not None] or [result.type.device]
    real = next((device for device in devices if device.type != "cpu"), devices[0])
    return result._replace(type=result.type._replace(device=real))


def _conformed(values: Sequence[Any], types: Sequence[Type]) -> list[Value]:
    """Cast and reshape a rule's results to these types."""
    return [
        full(type, 0) if y is UNUSED else reshape(cast(y, type.dtype), type.shape)
        for y, type in zip(values, types, strict=True)
    ]


def _conforming(graph: Graph, types: Sequence[Type]) -> Graph:
    return build_graph(lambda *xs: _conformed(inline(graph, xs), types), graph.input_types)


def _by_rule(signature: Signature, layouts: Sequence[Any], types: list[Type]) -> Graph | None:
    rule = RULES.get(signature.op)
    if rule is None:
        return None
    with Builder() as builder:
        builder.inputs += [Value(x.type) if x else Float(PYTHON_FLOAT) for x in layouts]
        results = rule(types[0] if types else None, *signature.in_schema_order(builder.inputs))
        if results is NotImplemented:
            assert None not in layouts, "a rule that takes floats as inputs cannot decline"
            return None
        return builder.finish(_conformed(list(filter(None, as_sequence(results))), types))


def trace_definition(
    function: Callable[..., Sequence[Tensor]], layouts: Sequence[Layout], settings: Any = None
) -> Graph:
    """Return the graph of `function` on placeholders, traced apart from any trace in progress.

    `settings` holds any further symbolic sizes that `function` uses.
    """
    env = env_of((layouts, settings))
    trace = Trace(
        None, TraceOptions(is_definition=True, shapes=SymbolicShapes(env) if env else None)
    )
    with untraced(), Recording(trace):
        results = function(*[trace.wrap(trace.input(x.type), x) for x in layouts])
        graph = trace.finish([trace.view_of(y).read() for y in results])
    assert not trace.bindings.draws, "a definition's random numbers would be drawn only once"
    tables = [Constant(operand.tensor) for operand in trace.bindings.operands]
    types = [layout.type for layout in layouts]
    return build_graph(lambda *xs: inline(graph, [*xs, *(table() for table in tables)]), types)


class _ActiveDefinitions(Local):
    """The calls whose definitions this thread is tracing."""

    calls: frozenset[Any] = frozenset()


_active = _ActiveDefinitions()


def _trace_in_place_of(
    signature: Signature, layouts: Sequence[Any], function: Callable[..., Sequence[Tensor]]
) -> Graph | None:
    """Return the graph of `function` as the definition of a call, or None if that would recurse."""
    outer = _active.calls
    if (signature, layouts) in outer:
        return None
    _active.calls = outer | {(signature, layouts)}
    try:
        return trace_definition(function, layouts, signature)
    finally:
        _active.calls = outer


def _by_definition(signature: Signature, layouts: Sequence[Any], types: list[Type]) -> Graph | None:
    definition = DEFINITIONS.get(signature.op)
    if definition is None:
        return None
    call = map_numbers(signature, for_torch)
    graph = _trace_in_place_of(
        signature, layouts, lambda *xs: tensors_in(definition(*call.in_schema_order(xs)))
    )
    return _conforming(graph, types) if graph and graph.outputs else None


def _by_decomposition(
    signature: Signature, layouts: Sequence[Any], types: list[Type]
) -> Graph | None:
    op = signature.op
    decomposition = _torch.decompositions.get(op)
    # Several pointwise backward kernels have no derivative of their own.
    stays_opaque = op in BATCH_RULES or (_is_pointwise(op) and "_backward" not in op.name())
    if decomposition is None or stays_opaque or not types or not layouts:
        return None
    call = map_numbers(signature, for_torch)
    try:
        graph = _trace_in_place_of(
            signature, layouts, lambda *xs: call.tensors_from(decomposition, xs)
        )
    # It declines, reads values or leaves ATen, so fall back on the opaque operator.
    except Exception:
        return None
    if not graph or [type.shape for type in graph.output_types] != [type.shape for type in types]:
        return None
    return _conforming(graph, types)


# Operators that are pointwise but not tagged so. Only the unreduced form of the loss gets here.
_UNTAGGED = ("floor_divide", "binary_cross_entropy", "hardshrink_backward", "softshrink_backward")


def _is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in _UNTAGGED


def _as_opaque(signature: Signature, layouts: Sequence[Any], types: list[Type]) -> Graph:
    """Return a graph with one node that runs the operator itself."""

    def apply(*inputs: Value) -> Sequence[Value]:
        formulas = _kernel, _trace_backward, _trace_batched, _decompose
        if not inputs or not _is_pointwise(signature.op):
            return Aten(signature.op, signature, tuple(types), *formulas).emit(*inputs)
        results = tuple(type.with_shape(()) for type in types)
        op = ElementwiseAten(signature.op, signature, results, *formulas)
        return op.emit(*_broadcast_together(inputs, types[0]))

    return build_graph(apply, [layout.type for layout in layouts])


def _kernel(signature: Signature) -> Callable[..., Sequence[Tensor]]:
    """Return the call as a function that accepts any strides and returns no view of an input."""
    if signature.op is torch.ops.aten.view.dtype:
        return lambda x: signature.call(x.clone(memory_format=torch.contiguous_format))
    if signature.op.__name__.startswith(("searchsorted", "_embedding_bag", "_pdist", "_cdist")):
        return lambda *xs: signature.call(*map(Tensor.contiguous, xs))
    # A pointwise kernel only iterates, and a scatter has a fast path for an expanded index.
    if _is_pointwise(signature.op) or signature.op.__name__.startswith("scatter"):
        return signature.call
    return lambda *xs: signature.call(*map(_without_repeats, xs))


def _without_repeats(x: Tensor) -> Tensor:
    """Copy `x` if it has a stride of 0, on which kernels such as `median` read the wrong memory.

    A graph holds a filled or repeated tensor as a broadcast, where eager code has a dense one.
    """
    return x.contiguous() if 0 in x.stride() else x


def _broadcast_together(inputs: Sequence[Value], out: Type) -> list[Value]:
    """Broadcast the operands of a pointwise operator to the shape and device of its result.

    A tensor with no axes has a lower priority in type promotion, so it is cast before it gains any.
    """
    by_rank = sorted(inputs, key=lambda x: -x.ndim)
    if by_rank[0].ndim and not by_rank[-1].ndim:
        inputs = [x if x.ndim else cast(x, promoted(*by_rank)) for x in inputs]
    return [expand(to_device(x, out.device), out.shape) for x in inputs]


def _decompose(op: Aten, inputs: Sequence[Value]) -> Any:
    """Emit the primitives that `decomposes` registered for `op`, or return `NotImplemented`."""
    rule, signature = DECOMPOSITIONS.get(op.operator), op.settings
    assert isinstance(signature, Signature)
    types = op.result_types(tuple(inputs))
    results = rule(types[0], *signature.in_schema_order(inputs)) if rule else NotImplemented
    return results if results is NotImplemented else _conformed(as_sequence(results), types)


def _trace_formula(formula: Callable[..., Any], types: Sequence[Type], op: Aten) -> Graph:
    """Return the graph of a rule of `op`. If the rule needs fixed sizes, they are fixed."""
    layouts = [Layout.contiguous(type) for type in types]
    if env_of((layouts, op)) is not None:
        with contextlib.suppress(Exception):
            return trace_definition(formula, layouts, op)
    return trace_definition(formula, *map_numbers((layouts, op), fixed))


@lru_cache(maxsize=1024)
def _trace_batched(op: Aten, types: tuple[Type, ...]) -> Graph | None:
    """Return the graph of the batching rule of `op` on these batched types, if it has one."""
    rule, signature = BATCH_RULES.get(op.operator), op.settings
    if rule is None:
        return None
    assert isinstance(signature, Signature)
    signature = map_numbers(signature, for_torch)
    names = [argument.name for argument in _torch.schema_of(op.operator).arguments]

    def batched(*tensors: Tensor) -> list[Tensor]:
        arguments = dict(zip(names, signature.in_schema_order(tensors)))
        return tensors_in(signature.wanted(rule(op.operator, arguments)))

    graph = with_precision(_trace_formula(batched, types, op), op.precision)
    results = [type.with_shape((types[0].shape[0], *type.shape)) for type in op.results]
    return _conforming(graph, results)


@lru_cache(maxsize=1024)
def _trace_backward(op: Aten, types: tuple[Type, ...], wanted: Flags, given: Flags) -> Graph:
    """Return PyTorch's backward formula, as `(*inputs, *given cotangents) -> wanted cotangents`."""

    def backward(*tensors: Tensor) -> Sequence[Tensor]:
        inputs, cotangents = tensors[: len(types)], tensors[len(types) :]
        leaves = [x.requires_grad_() for x in pick(inputs, wanted)]
        call: Any = map_numbers(op.settings, for_torch)
        if op.autograd_agrees:
            results = op.kernel(call)(*inputs)
        else:
            results = call.tensors_from(DIFFERENTIABLE_FORMS[op.operator], inputs)
        pairs = [(y, c) for y, c in zip(pick(results, given), cotangents) if y.requires_grad]
        if not pairs:
            return []
        outputs, seeds = zip(*pairs)
        with _torch.nan_detection_off():  # it would read the values
            return torch.autograd.grad(
                outputs, leaves, seeds, create_graph=True, materialize_grads=True
            )

    operands = [*types, *pick(op.infer(*types), given)]
    try:
        graph = _trace_formula(backward, operands, op)
    except Exception as error:
        problem = f"plait cannot differentiate {op.name}: {error}"
        advice = "Detach its inputs, or express it with other operators."
        raise NotImplementedError(located(problem, advice, current_builder().source)) from error
    if graph.outputs:
        return with_precision(graph, FULL) if _torch.avoids_tf32(op.name) else graph
    return build_graph(lambda *_: [zeros(type) for type in pick(types, wanted)], operands)
