"""Rewrites of elementwise ops, and the propagation of structural zeros."""

from typing import Any

from plait import _torch
from plait.ir import Value
from plait.ir.sizes import estimate
from plait.ops import pointwise as p
from plait.ops.base import Primitive, as_sequence
from plait.ops.constants import Literal, Zero, full, zeros
from plait.ops.layout import Broadcast, Reshape, broadcast_in_dim, reshape
from plait.ops.markers import Detach
from plait.transforms.rewrites.matching import (
    is_zero,
    made_by,
    merged_axes,
    number_in,
    rewrites,
    unbroadcast,
)


@rewrites(Primitive, after=[Zero, Broadcast])
def absorb_zeros(op: Primitive, *inputs: Value) -> Value | None:
    """Replace an op by structural zeros if it is linear in operands that all are such zeros."""
    zero = list(map(is_zero, inputs))
    if not any(zero) or isinstance(op, Broadcast):  # `zeros` itself emits a broadcast of `Zero`
        return None
    # These two are not linear, but they too map zero to zero.
    groups = ((0,),) if isinstance(op, Detach | p.Cast) else op.linear_in(*[x.type for x in inputs])
    if not any(all(zero[i] for i in group) for group in groups):
        return None
    result, *others = op.result_types(inputs)
    return None if others else zeros(result)


@rewrites(p.Pointwise, after=[Zero, Literal, Broadcast, p.neg, p.conjugate])
def apply_identities(op: p.Pointwise, *inputs: Value) -> Value | None:
    """Apply algebraic identities such as `x + 0 = x`, `x * 1 = x` and `-(-x) = x`."""
    a, b = inputs[0], inputs[-1]
    if op is p.add or op is p.sub:
        if is_zero(b) or (number_in(b) == 0 and not is_zero(a)):
            return a
        if is_zero(a) or (number_in(a) == 0 and op is p.add):
            return b if op is p.add else -b
        if negated := made_by(b, p.neg):
            return (p.sub if op is p.add else p.add)(a, *negated.inputs)
    elif op is p.mul or op is p.div:
        for x, factor in [(a, b), (b, a)] if op is p.mul else [(a, b)]:
            if number_in(factor) in (1, -1):
                return x if number_in(factor) == 1 else -x
    elif op is p.neg or op is p.conjugate:
        if twice := made_by(a, op):
            return twice.inputs[0]
    elif op is p.bitwise_or and number_in(b) == 0:
        return a
    elif op is p.where and (choice := number_in(a)) is not None:
        return inputs[1] if choice else b
    return None


@rewrites(Detach)
def detach_once(op: Detach, x: Value) -> Value | None:
    """Drop a `Detach` of a value that is already detached, or is not differentiable."""
    inner = made_by(x, type(op))
    return x if not x.type.is_differentiable or (inner and inner.op == op) else None


@rewrites(p.Elementwise, after=[Zero, Literal])
def fold_literals(op: p.Elementwise, *inputs: Value) -> Value | None:
    """Constant-fold an elementwise op on CPU scalars."""
    nodes = [made_by(x, Literal) or made_by(x, Zero) for x in inputs]
    if not all(nodes):
        return None
    result, *others = op.result_types(inputs)
    if others or any(x.device.type != "cpu" for x in (result, *(x.type for x in inputs))):
        return None
    try:
        with _torch.pristine_dispatcher():  # or an outer trace would record this, and guard it
            (folded,) = as_sequence(op.run(*[node.op.run() for node in nodes if node]))
            return full(result, folded.item())
    except RuntimeError:  # such as an integer division by zero, which must raise at run time
        return None


@rewrites(p.Elementwise, after=[Broadcast])
def compute_before_broadcast(op: p.Elementwise, *inputs: Value) -> Any:
    """Rewrite `op(broadcast(x), ...)` as `broadcast(op(x, ...))`."""
    if not all(made_by(x, Broadcast) for x in inputs):
        return None
    if isinstance(op, p.Cast) and _loses_gradient_range(op, *inputs):
        return None
    shape = inputs[0].shape
    bases = [unbroadcast(x) for x in inputs]
    used = sorted({d for _, dims in bases for d in dims})
    # If one operand has all the `used` axes, take their order from it, so that it is not permuted.
    order = next((dims for _, dims in bases if len(dims) == len(used)), None)
    if order is None and len(used) == len(shape):
        return None
    order = tuple(used) if order is None else order
    small = [shape[d] for d in order]
    results = op.emit(*[broadcast_in_dim(x, small, map(order.index, dims)) for x, dims in bases])
    return [broadcast_in_dim(result, shape, order) for result in results]


def _loses_gradient_range(op: p.Cast, x: Value) -> bool:
    """Return whether casting first would make a gradient be summed in half precision."""
    is_variable = x.type.is_differentiable and number_in(x) is None
    is_half = op.infer(x.type).is_differentiable and op.dtype.to_real().itemsize < 4
    return is_variable and is_half and estimate(x.type.size - unbroadcast(x)[0].type.size) > 0


@rewrites(p.Elementwise, after=[Reshape])
def compute_before_merge(op: p.Elementwise, *inputs: Value) -> Any:
    """Rewrite `op(reshape(x), ...)` as `reshape(op(x, ...))` if the reshape merges axes.

    PyTorch flattens axes in this way, for example around the bias of `linear`.
    """
    merge = next((node for x in inputs if (node := made_by(x, Reshape))), None)
    if merge is None or not (merged := merged_axes(merge)):
        return None
    unmerged_shape = merge.inputs[0].shape
    for x in inputs:
        other = made_by(x, Reshape)
        is_constant_along = other is None and merged.keys().isdisjoint(unbroadcast(x)[1])
        if not is_constant_along and not (other and other.inputs[0].shape == unmerged_shape):
            return None
    return [
        reshape(y, inputs[0].shape) for y in op.emit(*[reshape(x, unmerged_shape) for x in inputs])
    ]
