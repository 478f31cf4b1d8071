"""Assertions on values. They become checks that raise when the graph runs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.ir.sizes import is_symbolic, unwrap
from plait.ops.checks import Require
from plait.tracing.aten.integers import read_number
from plait.tracing.aten.signature import in_schema_order, tensors_in
from plait.tracing.core.modes import Recording, handles, overrides
from plait.tracing.core.trace import Trace


def _require(trace: Trace, holds: Tensor, problem: str) -> None:
    """Emit a check that raises `problem` unless all of the Boolean tensor `holds` is true.

    On a GPU it is a device-side assert, as PyTorch's are for these operators.
    """
    trace.emit(Require(problem, waits=False), (trace.read(holds),))


@handles("_assert_async.default", "_assert_async.msg")
def _assert(trace: Trace, op: Any, args: Any, kwargs: Any) -> None:
    x, *message = in_schema_order(op, args, kwargs)
    if x.numel() != 1:
        count = "more than one value" if x.numel() else "no values"
        raise RuntimeError(f"Boolean value of Tensor with {count} is ambiguous")
    with Recording(trace):
        holds = x.bool()
    _require(trace, holds, "".join(message) or "Expected Tensor with single nonzero value")


@overrides(F.one_hot, torch.ops.aten.one_hot, torch.ops.aten.one_hot.default)
def _one_hot(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Check the classes, which PyTorch does only for a real tensor, by reading its values."""
    count = kwargs.pop("num_classes", args[1] if len(args) > 1 else -1)
    classes = tensors_in([*args, *kwargs.values()])[0].clone()  # the copy is a tracer
    if type(count) is int and count == -1 and classes.dtype == torch.int64 and classes.numel():
        count = read_number(trace, classes.max().clamp(min=0) + 1)
    if is_symbolic(unwrap(count)) and classes.dtype == torch.int64 and count > 0:
        result = (classes[..., None] == torch.arange(count, device=classes.device)).long()
    else:
        result = func(classes, count)
    _require(trace, classes >= 0, "Class values must be non-negative.")
    _require(trace, classes < result.shape[-1], "Class values must be smaller than num_classes.")
    return result
