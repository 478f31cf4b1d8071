"""Patches for the tools that watch a program: dispatch modes, and hooks on several gradients."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._python_dispatch
import torch.utils.module_tracker
from torch import Tensor
from torch.utils._pytree import tree_leaves

from plait._torch.autograd import is_explicit_detach
from plait._torch.dynamo import hidden_from_dynamo
from plait._torch.modes import (
    DispatchMode,
    dispatch_mode_count,
    dispatch_modes,
    pop_dispatch_mode,
    push_dispatch_mode,
)

_C: Any = torch._C
_DETACH = torch.ops.aten.detach.default


class _CallLog(DispatchMode):
    """Notes the calls that pass through it, with their results."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any]] = []

    @hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, (args, kwargs or {}), result))
        return result

    def only_passed_on(self, op: Any, arguments: Any, result: Any) -> bool:
        """Return whether `result` came from this very call, and no other call made a write."""
        others = [
            x for x in self.calls if x[0] is not op or not _are_same(x[1:], (arguments, result))
        ]
        return len(others) < len(self.calls) and not any(x[0]._schema.is_mutable for x in others)


def _are_same(a: Any, b: Any) -> bool:
    ours, theirs = tree_leaves(a), tree_leaves(b)
    return len(ours) == len(theirs) and all(
        x is y if isinstance(x, Tensor) or isinstance(y, Tensor) else repr(x) == repr(y)
        for x, y in zip(ours, theirs)
    )


class _ModeProxy:
    """Acts as a dispatch mode, but gives autograd's own calls of `detach` to `save` instead.

    The mode would pass them on as ordinary calls, which `is_explicit_detach` takes for the user's.
    """

    def __init__(self, mode: Any, save: Callable[..., Any], on_change: Callable[..., None]) -> None:
        self.mode, self.save, self.on_change = mode, save, on_change

    def __getattr__(self, name: str) -> Any:
        return getattr(self.mode, name)

    @hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not _DETACH or is_explicit_detach():
            return self._ask_mode(op, types, args, kwargs or {})
        others = [pop_dispatch_mode() for _ in range(dispatch_mode_count())]
        try:
            return self.save(op, *args)
        finally:
            for mode in reversed(others):
                push_dispatch_mode(mode)

    def _ask_mode(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if type(self.mode).__module__.startswith("torch."):  # these only watch, or decompose
            return self.mode.__torch_dispatch__(op, types, args, kwargs)
        push_dispatch_mode(log := _CallLog())
        try:
            result = self.mode.__torch_dispatch__(op, types, args, kwargs)
        finally:
            pop_dispatch_mode()
        if result is not NotImplemented and not log.only_passed_on(op, (args, kwargs), result):
            self.on_change([x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)])
        return result


def intercept_dispatch_modes(save: Callable[..., Any], on_change: Callable[..., None]) -> None:
    """Keep a mode that is entered inside a trace from seeing autograd save or unpack a result.

    `save(op, tensor)` is called for that `detach` instead. `on_change(operands)` is called
    whenever the mode has computed something else than the operator that it was given.
    """
    module: Any = torch.utils._python_dispatch
    original = module._push_mode

    def push(mode: Any) -> None:
        is_builtin = hasattr(mode, "_mode_key") or hasattr(mode, "_dispatch_key")
        is_inside = any(isinstance(below, DispatchMode) for below in dispatch_modes())
        is_users = is_inside and not is_builtin and not isinstance(mode, _ModeProxy)
        original(_ModeProxy(mode, save, on_change) if is_users else mode)

    module._push_mode = push


def intercept_gradient_hooks(applies: Callable[[], bool]) -> None:
    """While `applies()`, let `register_multi_grad_hook` watch leaves, and `ModuleTracker` nothing.

    The tracker's hooks only note which module's backward pass is running, and a traced pass
    computes nothing. With any hook, plait would have to take its derivatives from autograd's tape.
    """
    tracker: Any = torch.utils.module_tracker
    register, will_execute = tracker.register_multi_grad_hook, _C._will_engine_execute_node

    def register_unless_traced(tensors: Any, hook: Any) -> Any:
        return register(() if applies() else tensors, hook)

    def will_execute_or_capture(node: Any) -> bool:
        try:
            return will_execute(node)
        except RuntimeError:
            # PyTorch refuses to answer for a leaf whose gradient `autograd.grad` will return.
            if applies() and hasattr(node, "variable"):
                return True
            raise

    tracker.register_multi_grad_hook = register_unless_traced
    _C._will_engine_execute_node = will_execute_or_capture


def is_printing_tensor() -> bool:
    """Return whether this is called from `Tensor.__repr__`, which looks for a tangent to show."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return torch._tensor_str.__file__ in files
