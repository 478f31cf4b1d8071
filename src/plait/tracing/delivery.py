"""Handing over the results of a call whose graph has run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait._torch import tensors
from plait.ir.sizes import hint
from plait.tracing.core.gradients import Gradients
from plait.tracing.core.tracer import Layout
from plait.tracing.history import History


class Delivery(NamedTuple):
    """Hands a call's new gradients to their owners, and its other results to the caller."""

    gradients: Gradients
    history: History
    # The `dense_order` of each new gradient that is not contiguous or requires grad, by position.
    orders: dict[int, list[int] | None]
    thin: list[int]  # the new gradients that have an axis of size 1
    after: Sequence[Callable[[Sequence[Tensor]], None]]  # see `Surroundings`

    def deliver(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> Sequence[Tensor]:
        """Assign the gradients among `results`, and return the function's own results."""
        gradients, history, orders, thin, after = self
        if history.counted:
            tensors.increment_versions([*map(operands.__getitem__, history.counted)])
        for i in thin:
            if 0 in results[i].stride():  # autograd warns of that when it accumulates
                results = list(results)
                results[i] = results[i].clone(memory_format=torch.contiguous_format)
        if orders:
            results = list(results)
            for i, order in orders.items():
                y = in_order(results[i], order) if order else results[i]
                # `zero_grad` cannot detach a view in place.
                results[i] = y.clone() if y.requires_grad and _torch.is_view(y) else y
        for action in after:
            action(results)
        return gradients.assign(operands, history.with_spent(results))


def dense_order(layout: Layout | None) -> list[int] | None:
    """Return the axes from the largest stride to the smallest, or None if they are so already."""
    if layout is None:
        return None
    strides, shape = [*map(hint, layout.strides)], [*map(hint, layout.type.shape)]
    order = sorted(range(len(strides)), key=lambda d: -strides[d])
    long = [d for d in order if shape[d] > 1]
    return None if long == sorted(long) or not all(strides) else order


def in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    """Return the values of `x`, with the axes laid out in this order."""
    if (permuted := x.permute(*order)).is_contiguous():
        return x
    y = permuted.contiguous().permute([*map(order.index, range(len(order)))])
    return y if y.requires_grad else y.detach()
