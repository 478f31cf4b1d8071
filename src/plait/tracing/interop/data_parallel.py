"""Calling a `DistributedDataParallel` module in a trace. Its bookkeeping needs real tensors.

Under `compile` the bookkeeping becomes exchanges, which each call repeats. A backward pass in the
trace does not wake the reducer. It is followed by an exchange that averages the gradients.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from plait import _torch
from plait._torch import distributed
from plait.ir import Type, located
from plait.tracing.core.functionalization import write
from plait.tracing.core.modes import Recording, before_first_trace, untraced
from plait.tracing.core.real_tensors import NeedsRealTensors
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.core.tracer import Tracer
from plait.tracing.execute import exchanges
from plait.tracing.execute.concretization import concretize
from plait.tracing.execute.exchanges import exchanges_of
from plait.tracing.interop.reducer import BeginForward, ExpectBackward, ReduceGradients

# For each outermost trace, the wrappers that it has called.
_called: weakref.WeakKeyDictionary[Trace, dict[Any, None]] = weakref.WeakKeyDictionary()


@before_first_trace
def _intercept_forward() -> None:
    original = DistributedDataParallel.forward

    def forward(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        if trace := tracing.trace:
            return _forward(trace, self, args, kwargs)
        if exchanges.has_exchanged() and exchanges.take_back(0, _beginning(self)):
            self.require_forward_param_sync = False  # a trace that gave up has sent the buffers
        return original(self, *args, **kwargs)

    DistributedDataParallel.forward = forward  # type: ignore[method-assign]


def _beginning(wrapper: DistributedDataParallel) -> BeginForward:
    is_synced = wrapper.require_backward_grad_sync
    return BeginForward(weakref.ref(wrapper), torch.is_grad_enabled(), is_synced)


def _forward(trace: Trace, wrapper: DistributedDataParallel, args: Any, kwargs: Any) -> Any:
    """Trace the inner module, and prepare the wrapper for a backward pass as its `forward` does."""
    args, kwargs = distributed.ddp_arguments(wrapper, args, kwargs)
    state = [*wrapper.parameters(), *wrapper.buffers()]
    if any(isinstance(x, Tracer) for x in state):
        return wrapper.module(*args, **kwargs)  # substitutes, whose gradients reach no DDP hook
    *inner, outermost = trace.lineage()
    if outermost.options.is_reused and not torch.compiler.is_compiling():
        if option := distributed.ddp_unusual_option(wrapper):
            raise NeedsRealTensors(f"DistributedDataParallel with {option}")
        _add_beginning(outermost, inner, wrapper)
        return wrapper.module(*args, **kwargs)
    if wrapper.static_graph or wrapper.mixed_precision is not None:
        problem = "DistributedDataParallel with static_graph or mixed_precision is not supported"
        advice = "Put the transform inside the module that it wraps."
        raise NotImplementedError(located(f"{problem} inside a transform.", advice))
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


def _add_beginning(trace: Trace, inner: Sequence[Trace], wrapper: DistributedDataParallel) -> None:
    """Add the exchange that precedes a forward pass to `trace`, which is around the `inner` ones.

    If it can, it comes before the graph, which a backward pass from outside may run again.
    """
    found, action = exchanges_of(trace), _beginning(wrapper)
    called, buffers = _called.setdefault(trace, {}), distributed.ddp_broadcast_buffers(wrapper)
    ids = set(map(id, buffers))
    used = [
        (level, x)
        for level in (*inner, trace)
        for x in level.bindings.operands
        if id(x.tensor) in ids
    ]
    writers = {level for level, x in used if x.is_written}
    if not found.tokens and not writers and (not used or wrapper in called):
        found.add_before(action)
    elif writers - {trace} or any(level.options.control_flow for level in inner):
        raise NeedsRealTensors("A second call of DistributedDataParallel inside a transform")
    else:
        with _torch.without_torch_function():
            views = [trace.view_of(x) for x in buffers]
        inputs = [view.read() for view in views]
        for view, new in zip(views, found.emit(trace, action, inputs, [x.type for x in inputs])):
            write(view, new, is_hidden=True)
    called[wrapper] = None
    if action.is_grad_enabled and action.is_synced:
        found.after[action.wrapper] = ExpectBackward(action.wrapper)


def wrappers_of(trace: Trace, leaves: Sequence[Tensor]) -> list[DistributedDataParallel]:
    """Return the wrappers that the compiled function has called, and that own one of `leaves`."""
    *inner, outermost = trace.lineage()
    if not _called or outermost not in _called:
        return []
    ids = set(map(id, leaves))
    found = [x for x in _called[outermost] if not ids.isdisjoint(map(id, x.module.parameters()))]
    if found and inner:
        raise NeedsRealTensors("backward() through DistributedDataParallel, in a nested transform,")
    return found


def average_gradients(trace: Trace, wrapper: Any, reached: Sequence[Tensor]) -> None:
    """Trace what the reducer does at the end of a backward pass that has `reached` these leaves."""
    found, ids = exchanges_of(trace), set(map(id, reached))
    parameters = [x for x in wrapper.module.parameters() if x.requires_grad]
    is_used = tuple(id(x) in ids for x in parameters)
    if not any(is_used):
        return
    is_synced = found.after.pop(weakref.ref(wrapper), None) is not None
    if not is_synced and not wrapper.find_unused_parameters:  # that must know what was used
        return
    with Recording(trace), torch.no_grad():
        grads = [x.grad for x in parameters]
        action = ReduceGradients(
            weakref.ref(wrapper),
            tuple(map(weakref.ref, parameters)),
            tuple(map(id, parameters)),
            tuple(grad is not None for grad in grads),
            is_used,
            is_synced,
        )
        inputs = [trace.view_of(grad).read() for grad in grads if grad is not None]
        types = [Type.of(x if grad is None else grad) for x, grad in zip(parameters, grads)]
        types.append(Type((len(parameters),), torch.bool, torch.device("cpu")))
        results = [*map(trace.wrap, found.emit(trace, action, inputs, types if is_synced else []))]
        is_present = action.has_grad
        if is_synced and wrapper.find_unused_parameters and not all(is_present):
            mask = concretize(trace, results[-1])  # another rank may have used a parameter
            with untraced():
                is_present = tuple(mask.tolist())
        for x, grad, new, flag in zip(parameters, grads, results, is_present):
            if grad is not None:
                grad.copy_(new)
            elif flag:
                x.grad = torch.empty_like(x).copy_(new)
