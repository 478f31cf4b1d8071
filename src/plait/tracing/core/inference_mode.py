"""Tracing for reverse mode when the caller is in inference mode."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from plait import _torch
from plait.tracing.core.trace import tracing
from plait.tracing.core.tracer import Tracer


def autograd_enabled() -> contextlib.AbstractContextManager[None]:
    """Return a context in which autograd records, even under `no_grad` or in inference mode."""
    return _outside_inference_mode() if torch.is_inference_mode_enabled() else torch.enable_grad()


@contextlib.contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """Leave inference mode, and let autograd use the inference tensors that the code captures."""
    _torch.push_function_mode(_InferenceTensorMode())
    try:
        with torch.inference_mode(False):
            yield
    finally:
        _torch.pop_function_mode()


class _InferenceTensorMode(TorchFunctionMode):
    """Replaces each inference tensor with an ordinary tracer, since autograd cannot save one."""

    @_torch.hidden_from_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if tracing.trace is None or getattr(func, "__name__", None) in ("__get__", "__set__"):
            return func(*args, **(kwargs or {}))
        return func(
            *_without_inference_tensors(args),
            **{name: _without_inference_tensors(x) for name, x in (kwargs or {}).items()},
        )


def _without_inference_tensors(argument: Any) -> Any:
    if type(argument) in (tuple, list):
        return type(argument)(map(_without_inference_tensors, argument))
    with _torch.without_torch_function():
        if tracing.trace and isinstance(argument, Tensor) and argument.is_inference():
            return Tracer.of(tracing.trace.view_of(argument))
    return argument
