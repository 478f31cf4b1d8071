"""Operators that index with a boolean mask, or that return a Python bool.

Their result's shape or value depends on the data, so most of them concretize something.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait.ir import located
from plait.ops.checks import RequireOfCotangent
from plait.tracing.aten.dispatch import compute, require_same_device
from plait.tracing.aten.masks import is_leading_mask, select, true_count
from plait.tracing.core.modes import Recording, handles
from plait.tracing.core.trace import Trace


@handles("equal.default")
def _equal(trace: Trace, op: Any, args: Any, kwargs: Any) -> bool:
    with Recording(trace):
        return args[0].shape == args[1].shape and bool((args[0] == args[1]).all())


@handles("allclose.default")
def _allclose(trace: Trace, op: Any, args: Any, kwargs: Any) -> bool:
    with Recording(trace):
        is_close = torch.isclose(*args, **kwargs)
        if not trace.options.is_definition:
            return bool(is_close.all())
    # This is an assertion in a backward formula, such as that of `svd`. Check it when the graph
    # runs.
    problem = "The loss depends on the phase of complex singular vectors or eigenvectors."
    trace.emit(RequireOfCotangent(f"{problem} That is ill-defined."), (trace.read(is_close),))
    return True


@handles("nonzero.default")
def _nonzero(trace: Trace, op: Any, args: Any, kwargs: Any) -> Tensor:
    """Concretize only the count, so that examples with different masks can share a trace."""
    count = true_count(trace, args[0]).used()
    with Recording(trace):
        return torch.nonzero_static(args[0], size=count)


def _without_masks(trace: Trace, x: Tensor, indices: Sequence[Any]) -> list[Tensor | None]:
    """Return `indices`, with each mask replaced by the positions at which it is true."""
    found: list[Tensor | None] = []
    for index in indices:
        if not _is_mask(index):
            found.append(index)
            continue
        if index.shape != x.shape[len(found) : len(found) + index.ndim]:
            shapes = f"{list(index.shape)} does not match the indexed tensor {list(x.shape)}"
            raise IndexError(located(f"The shape of the mask {shapes}"))
        with Recording(trace):
            found += index.nonzero().unbind(1)
    return found


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


@handles("index.Tensor")
def _index(trace: Trace, op: Any, args: Any, kwargs: Any) -> Tensor:
    x, (mask, *others) = args
    if not others and trace.shapes is not None and is_leading_mask(x, mask):
        return select(trace, x, mask)
    return compute(trace, op, (args[0], _without_masks(trace, *args)), kwargs)


@handles("index_put.default")
def _index_put(trace: Trace, op: Any, args: Any, kwargs: Any) -> Tensor:
    x, indices, new, *accumulate = args
    mask, start = indices[-1], len(indices) - 1
    is_one_mask = _is_mask(mask) and all(index is None for index in indices[:-1])
    is_one_mask = is_one_mask and (mask.is_cpu or mask.device == x.device)
    if is_one_mask and new.numel() == 1 and mask.shape == x.shape[start : start + mask.ndim]:
        with Recording(trace):  # `x[mask] = 0` needs no values
            mask = mask.bool().reshape(*mask.shape, *[1] * (x.ndim - start - mask.ndim))
            mask, new = mask.to(x.device), new.reshape(()).to(x.device)
            return torch.where(mask, x + new if any(accumulate) else new, x)
    return compute(trace, op, (x, _without_masks(trace, x, indices), new, *accumulate), kwargs)


@handles("masked_select.default")
def _masked_select(trace: Trace, op: Any, args: Any, kwargs: Any) -> Tensor:
    require_same_device(*args)
    with Recording(trace):
        x, mask = torch.broadcast_tensors(*args)
        return x.flatten()[mask.flatten()]
