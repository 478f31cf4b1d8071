"""What the launchers of native kernels need: layout tests, the profiler's state and streams."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.autograd.profiler

_C: Any = torch._C

# The attribute `IS_PROFILING` of `profiler_state` says whether `torch.profiler` is recording.
profiler_state, IS_PROFILING = torch.autograd.profiler, "_is_profiler_enabled"


def layout_test(
    tensors: Sequence[torch.Tensor], varying: Sequence[Sequence[bool]]
) -> Callable[..., bool] | None:
    """Like `likeness_test`, but ignore the `varying` sizes, and the strides in front of them."""
    if any(type(x) not in (torch.Tensor, torch.nn.Parameter) for x in tensors):
        return None
    pairs = list(zip(tensors, varying))
    guards = _C._dynamo.guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[[None if v else n for n, v in zip(x.shape, vs)] for x, vs in pairs],
        dynamic_dims_strides=[
            [None if any(vs[dim + 1 :]) else n for dim, n in enumerate(x.stride())]
            for x, vs in pairs
        ],
    )
    return guards.check if guards.check(*tensors) else None


def current_stream(device: torch.device) -> int:
    """Return the handle of the stream on which PyTorch now launches its kernels for a GPU."""
    return _C._cuda_getCurrentRawStream(device.index)
