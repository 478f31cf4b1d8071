"""Calling a Function whose `vmap` rule reduces the batch to one unbatched result.

Libraries call such a Function inside a batched backward pass, to collect the rows of a Jacobian.
"""

from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.tracing.core.modes import untraced
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Tracer
from plait.tracing.execute.concretization import evaluate
from plait.tracing.interop.call_sites import VmapInfo
from plait.tracing.interop.function_call import FunctionCall, backward_of


def apply_reducing_vmap(trace: Trace, call: FunctionCall) -> Any:
    """Run the call's `vmap` rule on real tensors, and return its result if that is unbatched.

    Otherwise this returns None. It tries only for a Function without derivatives, in a backward
    pass directly under an outermost `vmap` whose batch is neither split nor chunked.
    """
    batch, function = trace.options.batch, call.function
    is_whole = batch is not None and not batch.is_split and batch.chunk is None
    is_constant = backward_of(function) is None and not call.callback.has_jvp
    if not is_whole or not is_constant or trace.parent or _torch.backward_pass_number() < 0:
        return None
    assert batch is not None
    tensors: list[Tensor] = []
    dims: list[int | None] = []
    for x in call.inputs:
        # A tensor from outside is passed as it is, with its history.
        value, levels = evaluate(trace, x) if isinstance(x, Tracer) else (x, ())
        tensors.append(value)
        dims.append(0 if levels else None)
    if 0 not in dims:
        return None
    args, kwargs = call.callback.arguments.fill(tensors)
    in_dims, _ = call.callback.arguments.fill_only(dims)
    with untraced(), torch.no_grad():
        info = VmapInfo(batch.size, batch.randomness)
        result, out_dims = function.vmap(info, in_dims, *args, **kwargs)
    if any(dim is not None for dim in _torch.flatten_tree(out_dims)[0]):
        return None
    trace.mark_single_use()
    return result
