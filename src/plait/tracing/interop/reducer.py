"""The communication of `DistributedDataParallel`, as actions on real tensors.

They drive the wrapper's own reducer. So a compiled step sends the messages that eager code sends,
whatever the options and hooks, and each rank may trace, hit the cache or run uncompiled.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait._torch import autograd, distributed, tensors
from plait.tracing.core.modes import untraced

# Caches hold graphs, which must not keep a model and its process group alive.
Wrapper = weakref.ref[Any]


@dataclass(frozen=True)
class BeginForward:
    """What precedes a forward pass, such as the broadcast of buffers.

    Given values for the buffers, it returns their new values. Given none, it works in place.
    """

    wrapper: Wrapper
    is_grad_enabled: bool
    is_synced: bool  # False under `no_sync`

    def __call__(self, *values: Tensor) -> list[Tensor]:
        wrapper = self.wrapper()
        buffers = distributed.ddp_broadcast_buffers(wrapper) if values else []
        with _holding(buffers, values):
            distributed.ddp_begin_forward(wrapper, self.is_grad_enabled, self.is_synced)
            return [x.detach().clone() for x in buffers]


@dataclass(frozen=True)
class ExpectBackward:
    """Makes the reducer average the gradients of a backward pass from a call's results."""

    wrapper: Wrapper

    def __call__(self, results: Sequence[Tensor]) -> None:
        wrapper: Any = self.wrapper()
        wrapper.reducer.prepare_for_backward(
            list(results) if wrapper.find_unused_parameters else []
        )


@dataclass(frozen=True)
class ReduceGradients:
    """Shows the reducer the gradients of a backward pass, by one that only accumulates them.

    It takes those of the `parameters` that have one. If it `is_synced`, it returns the new gradient
    of each parameter, with zeros for None, and then a mask of those that are not None.
    """

    wrapper: Wrapper
    parameters: tuple[weakref.ref[Tensor], ...] = field(compare=False, repr=False)
    identities: tuple[int, ...] = field(repr=False)  # of the parameters
    has_grad: tuple[bool, ...]
    is_used: tuple[bool, ...]  # whether the backward pass reached it
    is_synced: bool

    def __call__(self, *values: Tensor) -> list[Tensor]:
        wrapper: Any = self.wrapper()
        parameters: list[Any] = [ref() for ref in self.parameters]
        rest, used, seeds = iter(values), [], []
        with untraced(), torch.enable_grad(), _without_grads_and_hooks(parameters):
            for x, has_grad, is_used in zip(parameters, self.has_grad, self.is_used):
                if is_used:
                    used.append(x)
                    seeds.append(next(rest).detach())  # autograd copies it, as it has another user
                elif has_grad:
                    x.grad = torch.empty_like(x).copy_(next(rest).detach())
            if self.is_synced:
                outputs = [x.view_as(x) for x in used] if wrapper.find_unused_parameters else []
                wrapper.reducer.prepare_for_backward(outputs)
            torch.autograd.backward(used, seeds)
            if not self.is_synced:
                return []
            grads = [x.grad for x in parameters]
            # With `gradient_as_bucket_view`, the next pass overwrites them.
            copy = Tensor.clone if wrapper.gradient_as_bucket_view else Tensor.detach
            new = [torch.zeros_like(x) if g is None else copy(g) for x, g in zip(parameters, grads)]
            return [*new, torch.tensor([g is not None for g in grads], device="cpu")]


@contextlib.contextmanager
def _holding(buffers: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
    """Give the buffers these values within a block. A graph must leave its operands as they are."""
    if not buffers:
        yield
        return
    saved = [x.detach().clone() for x in buffers]
    try:
        tensors.write_all(buffers, values)
        yield
    finally:
        tensors.write_all(buffers, saved)


@contextlib.contextmanager
def _without_grads_and_hooks(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Run a block with fresh, trainable parameters. Their hooks are part of the graph."""
    saved = [(x, x.grad, x.requires_grad) for x in parameters]
    tables = [*map(_torch.tensor_hooks, parameters), *map(autograd.accumulation_hooks, parameters)]
    hooks = [(table, dict(table)) for table in tables if table]
    try:
        for x in parameters:
            x.grad, x.requires_grad = None, True
        for table, _ in hooks:
            table.clear()
        yield
    finally:
        for x, grad, requires_grad in saved:
            x.grad, x.requires_grad = grad, requires_grad
        for table, entries in hooks:
            table.update(entries)
