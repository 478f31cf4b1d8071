"""Letting PyTorch's tools, such as `FlopCounterMode`, watch a trace and leave it unchanged."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from plait import _torch
from plait.tracing import anomalies  # noqa: F401  (anomaly mode is such a tool)
from plait.tracing.core.modes import before_first_trace, handler_for
from plait.tracing.core.trace import tracing
from plait.tracing.core.tracer import Layout, Tracer


def _save(op: Any, x: Tensor) -> Tensor:
    return handler_for(op)(tracing.trace, op, (x,), {})


def _note_changed_operator(operands: Sequence[Tensor]) -> None:
    """Take derivatives from autograd, which differentiates an operator and not its replacement.

    So a mode that rounds each result does not make the gradient zero.
    """
    trace = tracing.trace
    if trace is None:
        return
    if any(level.options.is_forward for level in trace.lineage()):
        if any(isinstance(x, Tracer) and Layout.of(x).type.is_differentiable for x in operands):
            trace.findings.untraceable_reason = "Forward mode through a mode that changes results"
    elif any(x.requires_grad for x in operands):
        trace.findings.has_hooks = True


@before_first_trace
def _intercept() -> None:
    _torch.intercept_dispatch_modes(_save, _note_changed_operator)
    _torch.intercept_gradient_hooks(lambda: tracing.trace is not None)
