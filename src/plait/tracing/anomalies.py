"""Anomaly mode for a backward pass that autograd runs inside a trace."""

from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait._torch.anomaly import forward_stack
from plait.ir import Source
from plait.ir.source import is_library_file
from plait.ops.anomaly import CheckCotangent
from plait.tracing.core.modes import handler_for, handles, untraced
from plait.tracing.core.trace import Trace


@handles("_is_any_true.default")
def _is_any_true(trace: Trace, op: Any, args: Any, kwargs: Any) -> Tensor:
    """Turn autograd's `cotangent.isnan()._is_any_true().item()` into a check in the graph.

    Reading the value would split a batch, and PyTorch's error would not quote the user's line.
    """
    stack = forward_stack() if _torch.detects_nan() else None
    flags = trace.view_of(args[0]).read()
    if stack is None or not trace.nodes or (test := trace.nodes[-1]).outputs != (flags,):
        return handler_for(any_op := torch.ops.aten.any.default)(trace, any_op, args, kwargs)
    source = next((Source(*x) for x in stack if not is_library_file(x[0])), trace.source)
    # The formula's nodes have the line that called `backward`. The forward line says more.
    for i in reversed(range(len(trace.nodes))):
        if (node := trace.nodes[i]).source != trace.source or type(node.op) is CheckCotangent:
            break
        trace.nodes[i] = node._replace(source=source)
    trace.emit(CheckCotangent(source, always=True), test.inputs[:1])
    with untraced():
        return torch.tensor(False, device="cpu")
