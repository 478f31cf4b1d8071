"""Definitions of operators that scatter, select or reduce, in terms of ones that can be batched."""

import math
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.tracing.aten.rules.registry import defines


@defines("put.default")
def _put(x: Tensor, index: Tensor, new: Tensor, accumulate: bool) -> Tensor:
    return x.flatten().index_put((index.flatten(),), new.flatten(), accumulate)


@defines("masked_scatter.default")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    padded = torch.cat([source.new_zeros(1), source.flatten()])
    return torch.where(mask, padded[mask.flatten().cumsum(0)].view(x.shape), x)


@defines("masked_scatter_backward")
def _masked_scatter_backward(grad: Tensor, mask: Tensor, shape: list[int]) -> Tensor:
    grad, mask = (x.flatten() for x in torch.broadcast_tensors(grad, mask))
    padded = grad.new_zeros(1 + math.prod(shape))
    return padded.index_put((mask.cumsum(0) * mask,), grad, accumulate=True)[1:]


def _along(index: Tensor, dim: int, like: Tensor) -> Tensor:
    """Return the 1-d `index` laid along `dim`, and expanded over the other axes of `like`."""
    return index.reshape(-1, *[1] * (like.ndim - 1 - dim % like.ndim)).expand(like.shape)


@defines("index_fill.int_Tensor", "index_fill.int_Scalar")
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """Use a mask, so that a repeated index does not count twice in the derivative of `value`."""
    x = torch.atleast_1d(x)
    mask = x.new_zeros(x.shape[dim], dtype=torch.bool)
    mask = mask.index_put((index.flatten(),), mask.new_ones(()))
    value = value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value)
    return torch.where(_along(mask, dim, x), value, x)


@defines("index_reduce.default")
def _index_reduce(x: Tensor, dim: int, index: Tensor, new: Tensor, how: str, own: bool) -> Tensor:
    x, new = torch.atleast_1d(x, new)
    return x.scatter_reduce(dim, _along(index.long(), dim, new), new, how, include_self=own)


@defines("scatter_reduce.two")
def _scatter_reduce(x: Tensor, dim: int, index: Tensor, new: Tensor, how: str, own: bool) -> Any:
    """Avoid PyTorch's backward formulas for a product and for an oversized `new`.

    The first reads values, and the second fails unless all of `new` is used.
    """
    if index.numel() == 0:
        return x
    x, index, new = torch.atleast_1d(x, index, new)
    new = new[tuple(map(slice, index.shape))]
    if how in ("sum", "mean") and x.dtype in (torch.float32, torch.float64):
        return _scattered_sum(x, dim, index, new, how == "mean", own)
    if how != "prod":
        return x.scatter_reduce(dim, index, new, how, include_self=own)
    x = x if own else x.scatter(dim, index, 1)
    return x * _scattered_product(*(y.movedim(dim, 0) for y in (x, index, new))).movedim(0, dim)


def _scattered_sum(
    x: Tensor, dim: int, index: Tensor, new: Tensor, is_mean: bool, own: bool
) -> Tensor:
    """Return a sum or a mean by way of `scatter_add`, which native kernels can fuse."""
    counts = x.new_zeros(x.shape).scatter_add(dim, index, new.new_ones(new.shape))
    total = (x if own else torch.where(counts > 0, 0, x)).scatter_add(dim, index, new)
    return total / (counts + 1 if own else counts.clamp(min=1)) if is_mean else total


def _scattered_product(like: Tensor, index: Tensor, new: Tensor) -> Tensor:
    """Return the product of the factors in `new` for each index along axis 0, without dividing.

    The factors are sorted by index. A scan that doubles its distance in each step then multiplies
    those with equal indices.
    """
    index, order = index.sort(dim=0, stable=True)
    runs, distance = new.gather(0, order), 1
    while distance < len(runs):
        earlier = torch.where(index[distance:] == index[:-distance], runs[:-distance], 1).to(
            runs.dtype
        )
        runs = torch.cat([runs[:distance], runs[distance:] * earlier])
        distance *= 2
    # The last element of each run holds its product. The others go to an extra row in front.
    rows = torch.cat([(index[:-1] + 1) * (index[1:] != index[:-1]), index[-1:] + 1])
    return like.new_ones(1 + len(like), *like.shape[1:]).scatter(0, rows, runs)[1:]


_NEUTRAL = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}


def segment_reduce(x: Tensor, how: str, bounds: Tensor, axis: int, initial: Any) -> Tensor:
    """Reduce the runs of `x` along `axis` that lie between consecutive `bounds`."""
    places = torch.arange(x.shape[axis], device=x.device).repeat(*bounds.shape[:-1], 1)
    rest = (...,) + (None,) * (x.ndim - bounds.ndim)
    # Elements before the first bound or after the last go to an extra segment at either end.
    segments = torch.searchsorted(bounds.long(), places, right=True)[rest]
    shape = (*x.shape[:axis], bounds.shape[-1] + 1, *x.shape[axis + 1 :])
    start = x.new_full(shape, _NEUTRAL[how] if initial is None else initial)
    kind = {"mean": "sum", "max": "amax", "min": "amin"}.get(how, how)
    result = start.scatter_reduce(axis, segments.expand(x.shape), x, kind)
    result = result.narrow(axis, 1, bounds.shape[-1] - 1)
    if how != "mean":
        return result
    counts = bounds.diff()[rest]
    means = result / counts.clamp(min=1)
    return means.masked_fill(counts == 0, math.nan) if initial is None else means


def _median(x: Tensor, median_along: Any) -> Tensor:
    """Share the derivative among equal elements. The form with a `dim` gives it all to one."""
    if x.numel() == 0:
        return NotImplemented
    value = median_along(x.detach().flatten(), 0).values
    if not x.is_floating_point():
        return value
    ties = (x == value) | (x.isnan() & value.isnan())
    result = torch.where(ties, x, 0).sum() / ties.sum()
    result.detach().copy_(value)
    return result


@defines("logcumsumexp.default")
def _running_log_sum(x: Tensor, dim: int) -> Tensor:
    """Take complex values from the kernel: the order of the sums picks the logarithm's branch."""
    if not x.is_complex():
        return NotImplemented
    result = torch.logcumsumexp(x, dim)
    result.detach().copy_(_torch.aten_operator("_logcumsumexp")(x.detach(), dim))
    return result


defines("median.default")(lambda x: _median(x, torch.median))
defines("nanmedian.default")(lambda x: _median(x, torch.nanmedian))
defines("bucketize.Tensor")(
    lambda x, edges, out_int32, right: torch.searchsorted(
        edges, x, out_int32=out_int32, right=right
    )
)
