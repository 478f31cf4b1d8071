"""Keeping sizes symbolic in `matmul`, `linear` and `trace`, where older PyTorch would fix them."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait import _torch
from plait._torch.symbols import divide_pooled_sizes_plainly
from plait.tracing.aten.metadata import FixedSizesRefused, refusing_fixed_sizes
from plait.tracing.core.modes import before_first_trace, overrides
from plait.tracing.core.trace import Trace, tracing

before_first_trace(divide_pooled_sizes_plainly)


def _has_symbolic_sizes(trace: Trace | None) -> bool:
    return trace is not None and trace.shapes is not None and bool(trace.shapes.env.symbols)


def _product(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Call `func`. If its C++ asks for plain sizes, take PyTorch's Python form of `matmul`."""
    if not _has_symbolic_sizes(tracing.trace):
        return func(*args, **kwargs)
    try:
        with refusing_fixed_sizes():
            return func(*args, **kwargs)
    except FixedSizesRefused:
        pass
    with _torch.symbolic_meta_functions():
        return func(*args, **kwargs)


overrides(torch.matmul, Tensor.matmul, torch.linalg.matmul, F.linear)(
    lambda trace, func, *args, **kwargs: _product(func, *args, **kwargs)
)
# For the code of other overrides, whose calls the function mode does not see.
matmul, linear = (functools.partial(_product, func) for func in (torch.matmul, F.linear))


@overrides(torch.trace, Tensor.trace)
def _trace(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Sum the diagonal. It is the backward formula that takes only fixed sizes."""
    if args and _has_symbolic_sizes(trace) and args[0].ndim == 2 and args[0].requires_grad:
        return args[0].diagonal().sum()
    return func(*args, **kwargs)
