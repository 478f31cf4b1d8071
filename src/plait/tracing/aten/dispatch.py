"""The default handlers of ATen operators, chosen by each operator's schema.

A functional operator becomes one call of its lowered graph. A view operator also extends its
operand's path. An in-place or `out=` operator is traced as its functional variant, followed by a
write.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import located
from plait.ir.errors import UntraceableError, UntraceableOperationError
from plait.ir.sizes import fixed, unwrap
from plait.ir.substitution import map_numbers
from plait.ops.base import as_sequence
from plait.ops.precision import FULL
from plait.tracing.aten.lowering import lower, unsupported_error
from plait.tracing.aten.signature import in_schema_order, tensors_in
from plait.tracing.aten.sparse import apply_sparse
from plait.tracing.aten.write_checks import check_write
from plait.tracing.core.functionalization import DETACH, NO_GRAD, ThroughStorage, write
from plait.tracing.core.modes import (
    H,
    Handler,
    Recording,
    chooses_default_handler,
    handler_for,
    handles,
    untraced,
    untraced_with_other_modes,
)
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Layout, NotDense, Tracer, View, ViewStep, not_dense_error
from plait.transforms.precision import with_precision
from plait.transforms.simplify import call_of

aten = torch.ops.aten


@chooses_default_handler
def _by_schema(op: Any) -> Handler:
    """Return the handler for an operator that has none of its own."""
    schema = _torch.schema_of(op)
    if _torch.is_composite(op):
        return _trace_composite
    if op.namespace == "prims":
        return _trace_prim
    if op.name().startswith("aten::_foreach_"):
        return _trace_foreach
    if torch.Tag.inplace_view in op.tags:
        return _change_layout
    if torch.Tag.nondeterministic_seeded in op.tags and not schema.is_mutable:
        return _refuse_random
    if schema.is_mutable:
        return _write
    if any(result.alias_info for result in schema.returns):
        return _view
    return compute


def compute(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
    """Record an operator that returns new tensors, as one call of its lowered graph."""
    try:
        lowered, inputs = lower(trace, op, args, kwargs)
    except NotDense:
        return apply_sparse(trace, op, args, kwargs)
    call = lowered.call
    if lowered.reads_flags:
        body = with_precision(call.body, FULL) if _torch.is_tf32_suspended() else call.body
        call = call_of(trace.at_current_precision(body))
    values = trace.emit(call, inputs)
    return lowered.pack([*map(trace.wrap, values, lowered.layouts)])


def redispatch(trace: Trace, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Record another operator from inside a handler, and return its result."""
    return handler_for(op)(trace, op, args, kwargs)


def composes(*names: str) -> Callable[[H], H]:
    """Register `function(*arguments)`: PyTorch code that is traced in place of these overloads.

    Unlike a lowering it runs on every call, so it may concretize values and draw random numbers.
    """

    def register(function: H) -> H:
        @handles(*names)
        def handler(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
            with Recording(trace):
                return function(*in_schema_order(op, args, kwargs))

        return function

    return register


def _trace_composite(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
    """Trace a composite operator's kernel. It gets here only if autograd is off to expand it.

    That is the case in inference mode, for example.
    """
    if any(x.is_nested for x in tensors_in([*args, *kwargs.values()])):
        raise not_dense_error()  # nested tensors have kernels of their own for these
    with Recording(trace):
        return _torch.call_composite(op, *args, **kwargs)


def _trace_prim(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
    """Trace one of the `prims`, which PyTorch's decompositions use, as its ATen implementation."""
    with Recording(trace):
        return op.impl_aten(*args, **kwargs)


def _trace_foreach(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
    """Trace a `_foreach` operator by its kernel that calls a plain operator on each tensor."""
    with Recording(trace):
        return _torch.call_explicit_composite(op, *args, **kwargs)


def _refuse_random(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
    raise unsupported_error(op, "Draw the random numbers outside the function and pass them in.")


# Views


def _tracer_viewing(base: Tensor, view: View) -> Tracer:
    """Return a tracer for `view`, which is an inference tensor only if `base` is one."""
    if torch.is_inference_mode_enabled() and not base.is_inference():
        with torch.inference_mode(False):  # a view shares its base's version counter
            return Tracer.of(view)
    return Tracer.of(view)


def _path_from(trace: Trace, x: Tensor) -> tuple[View, tuple[ViewStep, ...]]:
    """Return the view of `x`, and the path that a new view of it extends in this grad mode."""
    view = trace.view_of(x)
    is_constant = not torch.is_grad_enabled() and x.requires_grad
    return view, (*view.path, NO_GRAD) if is_constant else view.path


def _view(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
    """Record a view operator. Its results share the storage of its first argument."""
    try:
        lowered, inputs = lower(trace, op, args, kwargs)
    except NotDense:
        return apply_sparse(trace, op, args, kwargs)
    if len(inputs) != 1:
        raise unsupported_error(op)
    base, path = _path_from(trace, args[0])
    name, values = op.overloadpacket.__name__, trace.emit(lowered.call, inputs)
    start = base.offset * base.layout.type.dtype.itemsize
    views = [
        View(
            base.storage,
            (*path, ViewStep(lowered.call, i, name)),
            layout,
            start // value.dtype.itemsize + offset,
            value,
        )
        for i, (value, layout, offset) in enumerate(zip(values, lowered.layouts, lowered.offsets))
    ]
    return lowered.pack([_tracer_viewing(args[0], view) for view in views])


@handles("detach.default")
def _detach(trace: Trace, op: Any, args: Any, kwargs: Any) -> Tensor:
    (x,) = args
    if not _torch.is_explicit_detach():
        # Autograd is saving or unpacking a result. Treating that as a real `detach` would make
        # second derivatives zero.
        return Tracer.of(x.traced_view) if isinstance(x, Tracer) else op(x)
    base = trace.view_of(x)
    (value,) = trace.emit(DETACH.op, (base.read(),))
    return _tracer_viewing(
        x, View(base.storage, (*base.path, DETACH), base.layout, base.offset, value)
    )


@handles("as_strided.default")
def _as_strided(trace: Trace, op: Any, args: Any, kwargs: Any) -> Tensor:
    x, shape, strides, offset = (*args, kwargs.get("storage_offset"))[:4]
    base, path = _path_from(trace, x)
    storage, offset = base.storage, base.offset if offset is None else unwrap(offset)
    layout = Layout(base.layout.type.with_shape(map(unwrap, shape)), tuple(map(unwrap, strides)))
    # The graph binds no symbol that stands for a stride.
    map_numbers((storage.base, storage.offset, layout, offset), fixed)
    end = storage.offset + storage.base.span()
    is_inside = not layout.span() or storage.offset <= offset <= end - layout.span()
    if not is_inside or layout.type.dtype != storage.base.type.dtype or base.layout.is_conj:
        problem = "as_strided reaches memory that is not part of the tensor the function was given."
        raise RuntimeError(located(problem, "Pass the whole base tensor, or use unfold."))
    steps = [step for step in path if step in (DETACH, NO_GRAD)]
    steps.append(ViewStep(ThroughStorage(((storage.base, 0),), (layout, offset - storage.offset))))
    value = storage.value
    for step in steps:
        (value,) = trace.emit(step.op, (value,))
    return _tracer_viewing(x, View(storage, tuple(steps), layout, offset, value))


# These two depend on where a tensor lies in its storage, which a lowering cannot know.
composes("as_strided_copy.default")(
    lambda x, *window: x.as_strided(*window).clone(memory_format=torch.contiguous_format)
)


@composes("as_strided_scatter.default")
def _as_strided_scatter(x: Tensor, new: Tensor, *window: Any) -> Tensor:
    offset = int(x.storage_offset())
    copy = x.new_zeros(offset + Layout.of(x).span()).as_strided(x.shape, x.stride(), offset)
    copy.copy_(x).as_strided(*window).copy_(new)
    return copy.clone()


@handles("lift_fresh.default", "lift_fresh_copy.default")
def _lift(trace: Trace, op: Any, args: Any, kwargs: Any) -> Tensor:
    """Trace `torch.tensor` and `from_numpy` as a copy, since an array may change before the run."""
    if isinstance(args[0], Tracer):
        return args[0]
    with untraced():
        copy, is_borrowed = args[0].clone(), not args[0].untyped_storage().resizable()
        if copy.is_cpu and not args[0].untyped_storage().resizable():  # NumPy owns the memory
            trace.guard_state(args[0].numpy())
    view = trace.add_operand(copy)
    tracer = trace.wrap(view.read(), view.layout)  # it was made here, so it is not written back
    tracer.traced_view.storage.is_borrowed = is_borrowed
    return tracer


def _rebind(tracer: Tracer, view: View) -> None:
    """Point a tracer at another view, in place, and give it that view's shape and strides."""
    with _torch.without_torch_function(), _torch.no_dispatch():
        _torch.overwrite_metadata(tracer, Tracer.of(view))
    tracer.traced_view = view


def _change_layout(trace: Trace, op: Any, args: Any, kwargs: Any) -> Tensor:
    """Record an operator that changes a tensor's metadata in place, such as `squeeze_` or `t_`."""
    x = args[0]
    is_plain = trace.parent is None and not (
        trace.options.batch or trace.options.order or trace.options.is_reused
    )
    if is_plain and not (isinstance(x, Tracer) or x.requires_grad) and _torch.is_making_fx():
        return _change_outer_layout(trace, op, args, kwargs)
    if not isinstance(x, Tracer) or x.traced_view.storage.trace is not trace:
        advice = "Do not reshape in place a tensor from outside the function."
        raise unsupported_error(op, advice, UntraceableOperationError)
    if op is aten.detach_.default:
        return x
    if op is aten.resize_as_.default:
        op, args = aten.resize_.default, (x, args[1].shape)
    if op is aten.resize_.default and x.numel() == 0:
        _rebind(x, redispatch(trace, aten.new_zeros.default, x, args[1]).traced_view)
    elif op is aten.resize_.default:
        strides = Layout.contiguous(
            x.traced_view.layout.type.with_shape(map(unwrap, args[1]))
        ).strides
        _rebind(x, redispatch(trace, aten.as_strided.default, x, args[1], strides).traced_view)
    else:
        _rebind(x, redispatch(trace, _functional_variant(op), *args, **kwargs).traced_view)
    return x


def _change_outer_layout(trace: Trace, op: Any, args: Any, kwargs: Any) -> Tensor:
    """Change the metadata of a real tensor now, since under `make_fx` there is no eager fallback.

    The trace's existing input is moved to an alias with the old metadata. The tensor itself is
    captured again when it is next used.
    """
    x = args[0]
    if op is aten.resize_as_.default:
        op, args = aten.resize_.default, (x, args[1].shape)
    with untraced_with_other_modes():
        if trace.captures(x):
            trace.replace_captured(x, aten.alias.default(x))
        return op(*args, **kwargs)


# Writes


@cache
def _functional_variant(op: Any) -> Any:
    """Return the functional variant of `op`, which returns what `op` would write."""
    schema = _torch.schema_of(op)
    name = op.overloadpacket.__name__
    wanted = [(a.name, str(a.type)) for a in schema.arguments if not a.is_out]
    stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    for candidate in (f"{stem}_functional", stem):
        packet = getattr(getattr(torch.ops, op.namespace), candidate, None)
        for variant in (
            [getattr(packet, overload) for overload in packet.overloads()] if packet else []
        ):
            found = [(a.name, str(a.type)) for a in _torch.schema_of(variant).arguments]
            # A factory's `out=` form takes its dtype and device from `out`.
            found = [a for a in found if a in wanted or a[0] not in _TENSOR_OPTIONS]
            is_match = [kind for _, kind in found] == [kind for _, kind in wanted]
            if is_match and not _torch.schema_of(variant).is_mutable and _torch.has_kernel(variant):
                return variant
    raise unsupported_error(op, "Use a form of it that returns a new tensor.")


_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")


def _write(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
    """Record an in-place or `out=` operator as its functional variant, followed by writes."""
    schema, variant = _torch.schema_of(op), _functional_variant(op)
    given = dict(zip([a.name for a in schema.arguments], args), **kwargs)
    targets = [given[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    outs = {a.name for a in schema.arguments if a.is_out}
    options = {name: x for name, x in kwargs.items() if name not in outs}
    takes = {a.name for a in _torch.schema_of(variant).arguments} - {
        a.name for a in schema.arguments
    }
    options |= {name: getattr(targets[0], name) for name in ("dtype", "device") if name in takes}
    results = redispatch(trace, variant, *args, **options)
    check_write(op, variant, args, kwargs)
    results = results if isinstance(results, tuple) else (results,)
    # The variant returns the operator's own results first, then what it would have written.
    own = results[: len(results) - len(targets)]
    for target, new in zip(targets, results[len(own) :]):
        for pair in zip(as_sequence(target), as_sequence(new)) if target is not None else ():
            assign(trace, *pair, may_resize=bool(outs))
    returned = own or targets[: len(schema.returns)]
    return returned[0] if len(returned) == 1 else tuple(returned) or None


def assign(trace: Trace, target: Tensor, new: Tensor, *, may_resize: bool = False) -> None:
    """Write `new` to `target`, with the checks and the cast of an in-place operator.

    With `may_resize`, as for `out=`, the target takes the shape of `new`.
    """
    require_same_device(target, new)
    if not torch.can_cast(new.dtype, target.dtype):
        problem = f"result type {new.dtype} can't be cast to the desired output type {target.dtype}"
        raise RuntimeError(located(problem))
    if new.dtype != target.dtype:
        new = redispatch(trace, _torch.aten_operator("_to_copy.default"), new, dtype=target.dtype)
    if new.shape == target.shape:
        _require_own_dtype(trace.view_of(target))
        is_hidden = not torch.is_grad_enabled() and target.requires_grad
        write(trace.view_of(target), trace.view_of(new).read(), is_hidden=is_hidden)
    elif may_resize and isinstance(target, Tracer) and target.traced_view.storage.trace is trace:
        _rebind(target, trace.view_of(new))
    elif may_resize:
        assign(trace, _change_layout(trace, aten.resize_.default, (target, new.shape), {}), new)
    else:
        shapes = f"{list(target.shape)} doesn't match the broadcast shape {list(new.shape)}"
        raise RuntimeError(located(f"output with shape {shapes}"))


def require_same_device(a: Tensor, b: Tensor) -> None:
    """Raise PyTorch's error if two operands of a kernel are on different devices."""
    if a.device != b.device:
        problem = "Expected all tensors to be on the same device, but found at least two devices"
        raise RuntimeError(located(f"{problem}, {a.device} and {b.device}!"))


def _require_own_dtype(view: View) -> None:
    """Raise now if `view` reinterprets bits. Once the trace has ended, no fallback is left."""
    dtype = view.storage.base.type.dtype
    for step in view.path:
        if step.name in ("view_as_real", "view_as_complex"):
            dtype = dtype.to_real() if dtype.is_complex else dtype.to_complex()
    if dtype != view.layout.type.dtype:
        problem = "plait does not support a write through a view of another dtype."
        raise UntraceableOperationError(located(problem, "Write to a clone of the view."))


def assign_data(trace: Trace, target: Tensor, new: Tensor) -> None:
    """Trace `target.data = new` as a write that autograd does not see."""
    if (new.shape, new.dtype) != (target.shape, target.dtype):
        problem = "Inside a transform, assigning to .data cannot change the shape or the dtype."
        raise UntraceableError(located(problem, "Bind the name to the new tensor instead."))
    with _torch.without_torch_function():
        Tensor.detach(target).copy_(Tensor.detach(new))
