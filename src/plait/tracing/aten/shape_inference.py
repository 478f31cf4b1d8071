"""The symbolic layouts of an operator's results.

The real kernel, run on zeros of the bound sizes, gives the dtypes and the order of the strides, and
raises PyTorch's own errors. The operator's meta function gives the symbolic shapes, and its checks
become guards.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir.sizes import hint, resolved, unwrap
from plait.ir.substitution import map_numbers
from plait.tracing.aten.rules.registry import broadcast_shape
from plait.tracing.aten.signature import Signature, tensors_in
from plait.tracing.core.shapes import symbolic_strides
from plait.tracing.core.symints import for_torch
from plait.tracing.core.tracer import Layout


class NoSymbolicShape(Exception):
    """The shape of an operator's result is known only for fixed sizes."""


def symbolic_results(
    signature: Signature, operands: Sequence[Layout | None], probed: Sequence[Layout]
) -> tuple[list[Layout], list[Any]]:
    """Return the layouts of a call's results and their storage offsets, given them as `probed`.

    An operand that is None is a float. This raises if the operator needs fixed sizes.
    """
    op = signature.op
    is_view = any(result.alias_info for result in _torch.schema_of(op).returns)
    if (torch.Tag.pointwise in op.tags and not is_view) or op is torch.ops.aten.copy.default:
        shapes = [broadcast_shape(*[x.type.shape for x in operands if x])] * len(probed)
        metas: list[Tensor] = []
    elif op.name().startswith(("aten::upsample_", "aten::_upsample_")):
        shapes, metas = [_resampled_shape(signature, operands)], []
    else:
        metas = _meta_results(signature, operands, is_view)
        shapes = [_numbers(y.shape) for y in metas]
    # Some kernels leave an unused result empty, where their meta functions do not.
    shapes = [
        (0,) if y.type.shape == (0,) != tuple(map(hint, s)) else s
        for s, y in zip(shapes, probed, strict=True)
    ]
    if [tuple(map(hint, shape)) for shape in shapes] != [y.type.shape for y in probed]:
        raise NoSymbolicShape
    layouts = []
    for i, (shape, real) in enumerate(zip(shapes, probed)):
        strides = _numbers(metas[i].stride()) if is_view else symbolic_strides(shape, real.strides)
        if None in strides:
            strides = _preserved_strides(operands[0], real)
        layouts.append(real._replace(type=real.type.with_shape(shape), strides=tuple(strides)))
    offsets = _numbers([y.storage_offset() for y in metas]) if is_view else [0] * len(layouts)
    return layouts, list(offsets)


def _preserved_strides(first: Layout | None, real: Layout) -> tuple[Any, ...]:
    """Return the strides of a result with gaps, as `copy` gives for a slice: the operand's own."""
    if first is None or tuple(map(hint, first.strides)) != real.strides:
        raise NoSymbolicShape
    return first.strides


def _resampled_shape(signature: Signature, operands: Sequence[Any]) -> tuple[Any, ...]:
    """Return the shape of an interpolation or its gradient. Their meta functions fix the sizes."""
    x, size, *rest = signature.in_schema_order([x.type for x in operands])
    if "_backward" in signature.op.name():
        return tuple(rest[0])
    if not all(n > 0 for n in (*size, *x.shape[1:])):
        raise NoSymbolicShape
    return *x.shape[:2], *size


def _numbers(sizes: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([resolved(unwrap(n)) for n in sizes])


def _meta_results(
    signature: Signature, operands: Sequence[Layout | None], is_view: bool
) -> list[Tensor]:
    def dummy(x: Layout | None) -> Any:
        if x is None:
            return 1.0
        # Only a view's shape can depend on strides, and comparing them would add needless guards.
        strides = x.strides if is_view else Layout.contiguous(x.type).strides
        sizes = [[*map(for_torch, part)] for part in (x.type.shape, strides)]
        return torch.empty_strided(*sizes, dtype=x.type.dtype, device="meta")

    args, kwargs = map_numbers(signature, for_torch).arguments([*map(dummy, operands)])
    if any(a.name == "device" for a in _torch.schema_of(signature.op).arguments):
        kwargs["device"] = "meta"
    with _torch.symbolic_meta_functions():
        return tensors_in(signature.wanted(signature.op(*args, **kwargs)))
