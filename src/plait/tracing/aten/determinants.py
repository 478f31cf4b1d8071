"""Giving `det` plait's own derivative on autograd's tape, for code that calls `autograd.grad`.

Under a dispatch mode, PyTorch's formula goes through the determinants of an SVD's orthogonal
factors. Their singular values repeat, so higher derivatives would be NaN or wrong.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from plait.ir import Type, build_graph
from plait.ops.linalg import Det
from plait.tracing.core.modes import overrides
from plait.tracing.core.trace import Trace
from plait.tracing.execute.program import Program

_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


@lru_cache(maxsize=64)
def _program(matrix: Type) -> Program:
    return Program(build_graph(Det().emit, [matrix]), (), None)


@overrides(torch.det, torch.linalg.det, Tensor.det)
def _determinant(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) == 1 and not kwargs:
        (a,) = args
        if a.requires_grad and a.ndim > 1 and a.shape[-1] == a.shape[-2] and a.dtype in _DTYPES:
            return _program(Type.of(a))(a)[0]
    return func(*args, **kwargs)
