"""Handing over the results of a call whose graph has run."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from plait import _torch
from plait._torch import tensors
from plait.ir.sizes import hint
from plait.tracing.core.aliases import picker
from plait.tracing.core.gradients import Gradients
from plait.tracing.core.tracer import Layout
from plait.tracing.history import History


class Delivery:
    """Hands a call's new gradients to their owners, and its other results to the caller.

    The call has so many `operands`, and results with these `layouts`. It ends with the actions
    `after`, which get the results.
    """

    def __init__(
        self,
        gradients: Gradients,
        history: History,
        operands: int,
        layouts: Sequence[Layout | None],
        after: Sequence[Callable[[Sequence[Tensor]], None]],
    ) -> None:
        self.history, self.after = history, after
        self.counted = picker(history.counted) if history.counted else None
        self.assignments, self.num_gradients = gradients.assignments, gradients.num_results
        self.continuations = gradients.continuations
        positions = [i - operands for _, i in self.assignments if i is not None and i >= operands]
        new = {i: layout for i in positions if (layout := layouts[i]) is not None}
        self.thin = [i for i, layout in new.items() if 1 in map(hint, layout.type.shape)]
        orders = {i: dense_order(layout) for i, layout in new.items()}
        self.unusual = {i: order for i, order in orders.items() if order or i in history.roles}

    def continue_backward(self, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Run the backward passes through the arguments' histories, before anything is written."""
        for arguments, cotangents, retains_graph in self.continuations:
            starts, seeds = [operands[i] for i in arguments], [outputs[i] for i in cotangents]
            torch.autograd.backward(starts, seeds, retains_graph)

    def deliver(self, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Assign the gradients among the results `outputs`, and return the function's own."""
        if self.counted:
            tensors.increment_versions(self.counted(operands))
        results = list(outputs)
        for i in self.thin:
            if 0 in results[i].stride():  # autograd would warn of that when it accumulates
                results[i] = results[i].clone(memory_format=torch.contiguous_format)
        for i, order in self.unusual.items():
            y = in_order(results[i], order) if order else results[i]
            # `zero_grad` cannot detach a view in place.
            results[i] = y.clone() if y.requires_grad and _torch.is_view(y) else y
        for action in self.after:
            action(results)
        if self.history.spent:
            self.history.mark_spent(results)
        if self.assignments:
            known = [*operands, *results]
            for owner, new in self.assignments:
                known[owner].grad = None if new is None else known[new]
        del results[len(results) - self.num_gradients :]
        return results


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
