"""`nn.SyncBatchNorm` in training, and the CUDA operators from which PyTorch builds it.

PyTorch's Function has no second derivative, and waits for the device to drop empty ranks. Here it
is one differentiable gather of the ranks' statistics.
"""

import math
from typing import Any

import torch
from torch import Tensor

from plait._torch.functions import SyncBatchNormFunction
from plait.tracing.aten.dispatch import composes
from plait.tracing.interop.collectives import gathered
from plait.tracing.interop.functions import REPLACEMENTS


def _sync_batch_norm(x: Tensor, weight: Any, bias: Any, *settings: Any) -> Tensor:
    """Replace `SyncBatchNorm.apply`, which takes the same arguments."""
    running_mean, running_variance, eps, momentum, group, world_size = settings
    count = math.prod([x.shape[dim] for dim in _pooled(x)])
    if count == 1 and world_size < 2:
        raise ValueError("Expected more than 1 value per channel when training, got input size 1")
    mean, variance = _moments(x)
    ranks = gathered(torch.stack([mean, variance, torch.full_like(mean, count)]), group)
    mean, scale = _combined(*ranks.unbind(1), running_mean, running_variance, momentum, eps)
    return _normalised(x, weight, bias, mean, scale)


REPLACEMENTS[SyncBatchNormFunction] = _sync_batch_norm


def _pooled(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.ndim - 2))


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and variance, which are zeros for an empty batch."""
    x, dims = _widened(x), _pooled(x)
    count = max(math.prod([x.shape[dim] for dim in dims]), 1)
    mean = x.sum(dims) / count
    return mean, (x - _per_channel(mean, x)).square().sum(dims) / count


def _combined(means: Tensor, variances: Tensor, counts: Tensor, *settings: Any) -> Any:
    """Return the mean and the inverse deviation over all ranks, and update the running ones."""
    running_mean, running_variance, momentum, eps = settings
    total = counts.sum(0)
    mean = (means * counts).sum(0) / total
    squares = ((variances + (means - mean).square()) * counts).sum(0)
    for running, new in (running_mean, mean), (running_variance, squares / (total - 1)):
        if running is not None:
            running.detach().mul_(1 - momentum).add_((new.detach() * momentum).to(running.dtype))
    return mean, (squares / total + eps).rsqrt()


@composes("batch_norm_elemt.default")
def _normalised(x: Tensor, weight: Any, bias: Any, mean: Tensor, scale: Tensor, *_: Any) -> Tensor:
    scale = scale if weight is None else scale * weight
    result = (x - _per_channel(mean, x)) * _per_channel(scale, x)
    return (result if bias is None else result + _per_channel(bias, x)).to(x.dtype)


@composes("batch_norm_stats.default")
def _statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    mean, variance = _moments(x)
    return mean, (variance + eps).rsqrt()


@composes("batch_norm_gather_stats.default", "batch_norm_gather_stats_with_counts.default")
def _gather_statistics(x: Tensor, means: Tensor, scales: Tensor, *arguments: Any) -> Any:
    *settings, counts = arguments
    counts = counts[:, None] if isinstance(counts, Tensor) else torch.full_like(means, counts)
    variances = torch.where(counts > 0, scales, 1).pow(-2) - settings[-1]
    return _combined(means, variances, counts.to(means.dtype), *settings)


@composes("batch_norm_backward_reduce.default")
def _sums_for_backward(grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, *rest: Any) -> Any:
    weight, for_input, for_weight, for_bias = rest
    total = _widened(grad).sum(_pooled(x))
    moment = (grad * (x - _per_channel(mean, x))).sum(_pooled(x))
    dtype = total.dtype if weight is None else weight.dtype
    found = total, moment, (moment * scale).to(dtype), total.to(dtype, copy=True)
    wanted = for_input, for_input, for_weight, for_bias
    return tuple(y if flag else None for y, flag in zip(found, wanted))


@composes("batch_norm_backward_elemt.default")
def _input_gradient(grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, *rest: Any) -> Tensor:
    weight, total, moment, counts = rest
    drift = (x - _per_channel(mean, x)) * _per_channel(moment * scale * scale, x)
    centred = grad - (_per_channel(total, x) + drift) / counts.sum()
    return (centred * _per_channel(scale if weight is None else scale * weight, x)).to(x.dtype)
