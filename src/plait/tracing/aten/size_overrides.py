"""Overrides of the methods that read a tensor's sizes, or that would fix symbolic ones."""

from typing import Any

import torch
from torch import Tensor

from plait.ir import Type
from plait.ir.sizes import is_symbolic
from plait.tracing.core.lengths import note_caller
from plait.tracing.core.modes import overrides
from plait.tracing.core.symints import for_python
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Tracer

_Tensor: Any = Tensor  # for its descriptors


@overrides(_Tensor.shape.__get__, Tensor.size, Tensor.stride, Tensor.__len__)
@overrides(Tensor.numel, torch.numel, _Tensor.nbytes.__get__)
def _read_sizes(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Any:
    result = func(*args, **kwargs)
    if trace is None or trace.shapes is None:
        return result
    if isinstance(x := args[0] if args else kwargs["input"], Tracer):
        x.traced_view.read()  # so that the size of a `masks.Selection` is guarded
    if func is Tensor.__len__:
        note_caller(trace.shapes.len_callers)
    if not trace.shapes.env.symbols:
        return result
    if isinstance(result, tuple):
        return type(result)(map(for_python, result))
    return for_python(result)


@overrides(Tensor.fill_diagonal_)
def _fill_diagonal(trace: Trace, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Fill by a mask. PyTorch's own form uses `as_strided`."""
    if kwargs or len(args) != 1 or x.ndim != 2 or not is_symbolic(Type.of(x).size):
        return func(x, *args, **kwargs)
    return x.masked_fill_(torch.eye(*x.shape, dtype=torch.bool, device=x.device), *args)
