"""Calling a `DistributedDataParallel` module in a trace. Its bookkeeping needs real tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from plait import _torch
from plait.ir import Source, located, user_source, warn_once
from plait.tracing.core.modes import before_first_trace, untraced
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.core.tracer import Tracer


@before_first_trace
def _intercept_forward() -> None:
    original = DistributedDataParallel.forward

    def forward(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        trace = tracing.trace
        return _forward(trace, self, args, kwargs) if trace else original(self, *args, **kwargs)

    DistributedDataParallel.forward = forward  # type: ignore[method-assign]


def _forward(trace: Trace, wrapper: DistributedDataParallel, args: Any, kwargs: Any) -> Any:
    """Trace the inner module, and prepare the wrapper for a backward pass as its `forward` does."""
    state = [*wrapper.parameters(), *wrapper.buffers()]
    if any(isinstance(x, Tracer) for x in state):
        return wrapper.module(*args, **kwargs)  # substitutes, whose gradients reach no DDP hook
    if wrapper.static_graph or wrapper.mixed_precision is not None:
        problem = "DistributedDataParallel with static_graph or mixed_precision is not supported"
        advice = "Put the transform inside the module that it wraps."
        raise NotImplementedError(located(f"{problem} inside a transform.", advice))
    if any(level.options.is_reused for level in trace.lineage()):
        _warn_of_tracing(user_source())
    trace.mark_single_use()  # if reused, gradients would silently not be averaged
    is_grad_enabled = torch.is_grad_enabled()
    with untraced(), torch.set_grad_enabled(is_grad_enabled):
        _torch.ddp_pre_forward(wrapper)
    result = wrapper.module(*args, **kwargs)
    with untraced(), torch.set_grad_enabled(is_grad_enabled):
        _torch.ddp_post_forward(wrapper, None)
        if wrapper.find_unused_parameters and wrapper.require_forward_param_sync:
            outputs = [y for y in _torch.flatten_tree(result)[0] if isinstance(y, Tensor)]
            wrapper.reducer.prepare_for_backward(outputs)
    return result


def _warn_of_tracing(source: Source | None) -> None:
    problem = "compile: DistributedDataParallel must run its Python on every call, which is slow."
    advice = "Compile the module first: DistributedDataParallel(plait.compile(module))."
    warn_once(problem, advice, source)
