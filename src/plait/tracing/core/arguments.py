"""The `.grad` of a tensor argument, which belongs to the caller's tensor and not to its tracer."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from plait import _torch
from plait.ir import Source, user_source, warn_once
from plait.tracing.core import subclasses
from plait.tracing.core.modes import overrides, untraced
from plait.tracing.core.shared_memory import check_at_end
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.core.tracer import Tracer, argument_of

_Tensor: Any = Tensor  # for its descriptors
_ASSIGNED = (
    "compile: the function assigns to .grad, so each call needs its own trace.",
    "The answer is right, but slow. Update .grad in place, or return the new value.",
)


class ArgumentState:
    """What a compiled function can see of its tensor arguments, beyond their pytree and types.

    Few functions read an argument's `.grad`, so the gradients become further arguments only once a
    trace has read one.
    """

    def __init__(self) -> None:
        self.reads_grads = False

    def of(self, tensors: Sequence[Tensor]) -> tuple[Hashable, list[Tensor] | None]:
        """Return a part of the call's cache key, and the gradients to pass after `tensors`."""
        key = tuple([(isinstance(x, Parameter), subclasses.is_wrapper(x)) for x in tensors])
        if not self.reads_grads:
            return key, None
        grads = [x.grad if _holds_grad(x) else None for x in tensors]
        return (key, tuple([g is None for g in grads])), [g for g in grads if g is not None]

    @contextlib.contextmanager
    def bound(self, grads: list[Tensor] | None, tracers: Sequence[Tensor]) -> Iterator[None]:
        """Let the current trace know that the last of its `tracers` stand for `grads`."""
        table = None if grads is None else dict(zip(map(id, reversed(grads)), reversed(tracers)))
        _bound[key := id(tracing.trace)] = self, table
        try:
            yield
        finally:
            _bound.pop(key, None)


# By the `id` of a trace: its function's state, and the tracers of the gradients by their `id`.
_bound: dict[int, tuple[ArgumentState, dict[int, Tensor] | None]] = {}


def _holds_grad(x: Tensor) -> bool:
    return x.is_leaf or x.retains_grad or _owner_of_grad(x) is not None


def _owner_of_grad(x: Tensor) -> Tensor | None:
    """Return the caller's tensor if `x` is an argument's tracer that gets no `.grad` of its own."""
    if not isinstance(x, Tracer) or x.retains_grad or (x.is_leaf and x.requires_grad):
        return None
    return argument_of(x)


def _home(x: Any) -> Trace:
    return x.traced_view.storage.trace


@overrides(_Tensor.grad.__get__)
def _get_grad(trace: Trace, func: Any, x: Tensor) -> Any:
    with _torch.without_torch_function():
        owner = _owner_of_grad(x)
        if owner is None:
            if not isinstance(x, Tracer):
                trace.guard_state(x)
            return func(x)
        home = _home(x)
        if not home.options.is_reused:
            return _get_grad(trace, func, owner)
        grad = _get_grad(trace, func, owner) if isinstance(owner, Tracer) else func(owner)
    state, table = _bound.get(id(home), (ArgumentState(), None))
    if table is None:
        state.reads_grads = True
        home.mark_single_use()
        return grad
    return table.get(id(grad), grad)


@overrides(_Tensor.grad.__set__, _Tensor.grad.__delete__)
def _set_grad(trace: Trace, func: Any, x: Tensor, *new: Any) -> None:
    with _torch.without_torch_function():
        while (owner := _owner_of_grad(x)) is not None:
            if _home(x).options.is_reused:
                _trace_each_call(_home(x), user_source())
            x = owner
        if not isinstance(x, Tracer):
            check_at_end(trace, _RealGrad(trace, x))
        func(x, *new)


class _RealGrad:
    """Replaces a tracer that is left in a real tensor's `.grad` with a copy that is written to.

    Unlike other escaped tracers it cannot get its value later, because C++ holds its contents.
    """

    def __init__(self, trace: Trace, tensor: Tensor) -> None:
        self.trace, self.tensor, self.source = trace, tensor, user_source()

    def problem(self) -> None:
        with _torch.without_torch_function():
            if isinstance(grad := self.tensor.grad, Tracer) and _home(grad) is self.trace:
                with untraced():
                    self.tensor.grad = real = torch.zeros_like(self.tensor)
                real.copy_(grad)
                _trace_each_call(self.trace, self.source)


def _trace_each_call(trace: Trace, source: Source | None) -> None:
    if any(level.options.is_reused for level in trace.lineage()):
        warn_once(*_ASSIGNED, source)
        trace.mark_single_use()
