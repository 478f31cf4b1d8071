"""Operators from outside ATen: those of `torch.library`, and those that C++ extensions register.

Each call becomes a foreign node. A `custom_op` with Python rules is also wrapped in a Function, so
that the rules are traced.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch

from plait import _torch
from plait.tracing.core.modes import Handler, Recording, chooses_handler, overrides, untraced
from plait.tracing.core.real_tensors import NeedsRealTensors
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.core.trees import take_call_tensors
from plait.tracing.interop.foreign_calls import Invocation, call_foreign
from plait.tracing.interop.functions import apply_function

_BUILT_IN = ("aten::", "prim::", "prims::")
# By an operator's name, the PyTorch code that is traced in its place.
stand_ins: dict[str, Callable[..., Any]] = {}


@overrides(_torch.OpOverload, _torch.OpOverloadPacket)
def _call(trace: Trace, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Intercept an operator that Python calls, before it reaches its own autograd kernel."""
    if _torch.operator_name(op).startswith(_BUILT_IN):
        return op(*args, **kwargs)
    if stand_in := stand_ins.get(_torch.operator_name(op)):
        return stand_in(*args, **kwargs)
    rules = _torch.python_rules_of(op)
    function = _as_function(getattr(op, "default", op), *rules) if any(rules) else None
    with Recording(trace):
        if function is None:
            return _as_node(trace, op, args, kwargs)
        arguments = _torch.schema_of(function.operator).arguments[len(args) :]
        rest = [kwargs.get(argument.name, argument.default_value) for argument in arguments]
        return apply_function(trace, function, (*args, *rest), {})


def _as_node(trace: Trace, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Record a call of `op` as a foreign node. The profiler's operators just run."""
    tensors, arguments = take_call_tensors((args, kwargs))
    callback = Invocation(op, _torch.operator_name(op), arguments)
    if callback.name.startswith("profiler::"):
        with untraced():
            return op(*args, **kwargs)
    return call_foreign(trace, callback, tensors)


@lru_cache(maxsize=1024)
def _as_function(op: Any, setup_context: Any, backward: Any, vmap: Any) -> Any:
    """Return a Function with the rules of a `custom_op`, or None if its schema rules that out."""
    schema = _torch.schema_of(op)
    kinds = [str(x.type) for x in (*schema.arguments, *schema.returns)]
    has_lists = any(kind.startswith("List") and "Tensor" in kind for kind in kinds)
    if has_lists or schema.is_mutable or any(x.kwarg_only for x in schema.arguments):
        return None

    def forward(*args: Any) -> Any:
        return op(*args) if tracing.trace is None else _as_node(tracing.trace, op, args, {})

    def setup(ctx: Any, inputs: Any, output: Any) -> None:
        if setup_context:
            setup_context(ctx=ctx, inputs=inputs, output=output)

    methods = {"forward": forward, "setup_context": setup, "backward": backward, "vmap": vmap}
    members = {name: staticmethod(method) for name, method in methods.items() if method}
    return type(_torch.operator_name(op), (torch.autograd.Function,), {**members, "operator": op})


@chooses_handler
def _called_from_cpp(op: Any) -> Handler | None:
    """Handle a custom operator that reaches the dispatch mode, as it does when C++ calls it.

    The mode is below autograd, so it is too late to capture the operator's derivative.
    """
    name = _torch.operator_name(op)
    if name.startswith((*_BUILT_IN, "c10d::")):  # `collectives` handles the last
        return None

    def handler(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
        if name.startswith("profiler::"):
            return op(*args, **kwargs)
        raise NeedsRealTensors(name)

    return handler
