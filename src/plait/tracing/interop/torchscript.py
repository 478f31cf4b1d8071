"""Tracing a call of TorchScript, through a copy that is never optimised.

An optimised function detaches its inputs and computes its own derivative, which no mode would see.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from plait import _torch
from plait.tracing.core.modes import Recording
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.core.trees import take_call_tensors
from plait.tracing.interop.foreign_calls import Invocation, call_foreign, try_tracing


@functools.cache
def intercept_scripts() -> None:
    """Patch calls of TorchScript functions and methods. The patch does nothing outside a trace."""
    for kind in torch.ScriptFunction, torch.ScriptMethod:
        kind.__call__ = _intercepted(kind.__call__)  # type: ignore[method-assign]


def _intercepted(call: Callable[..., Any]) -> Callable[..., Any]:
    def intercepted(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if tracing.trace is None:
            return call(script, *args, **kwargs)
        with Recording(tracing.trace) as trace:
            return _trace_script(trace, call, script, args, kwargs)

    return intercepted


_unoptimised = functools.lru_cache(maxsize=256)(_torch.copy_of_script)
_call_function = torch.ScriptFunction.__call__


def _trace_script(trace: Trace, call: Any, script: Any, args: Any, kwargs: Any) -> Any:
    is_method = isinstance(script, torch.ScriptMethod)
    given = (script.owner, *args) if is_method else args
    rest = script.schema.arguments[len(given) :]
    if not all(x.name in kwargs or x.has_default_value() for x in rest):
        return call(script, *args, **kwargs)  # raises the error for a missing argument
    others = [kwargs.get(x.name, x.default_value) for x in rest]

    def run() -> Any:
        with torch.jit.optimized_execution(False):
            return _call_function(_unoptimised(script), *given, *others)

    if is_method:  # its parameters are not among its arguments, so it cannot be a foreign node
        return run()
    tensors, arguments = take_call_tensors((args, kwargs))
    with try_tracing(trace, tensors):
        return run()
    return call_foreign(trace, Invocation(script, script.name, arguments), tensors)
