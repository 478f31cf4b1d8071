"""Letting PyTorch's tools, such as `FlopCounterMode`, watch a trace and leave it unchanged."""

from typing import Any

from torch import Tensor

from plait import _torch
from plait.tracing.core.modes import before_first_trace, handler_for
from plait.tracing.core.trace import tracing


def _save(op: Any, x: Tensor) -> Tensor:
    return handler_for(op)(tracing.trace, op, (x,), {})


@before_first_trace
def _intercept() -> None:
    _torch.intercept_dispatch_modes(_save)
    _torch.intercept_gradient_hooks(lambda: tracing.trace is not None)
