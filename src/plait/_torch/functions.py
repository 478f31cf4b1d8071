"""Intercepting `autograd.Function.apply` and a checkpoint's recomputation, which no mode sees.

The interception also covers aliases that were made earlier, such as `f = MyFunction.apply`.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd import Function

from plait._torch.dynamo import hidden_from_dynamo

_C: Any = torch._C
_module: Any = torch.autograd.function
_native_apply = _C._FunctionBase.__dict__["apply"]
_IS_NATIVE = vars(Function)["apply"] is _native_apply  # since PyTorch 2.14
_NO_SETUP = _module._SingleLevelFunction.setup_context
SyncBatchNormFunction = torch.nn.modules._functions.SyncBatchNorm
MISSED_APPLY = "autograd.Function is missing clear_saved_tensors_on_access"

Condition = Callable[[], bool]
Replacement = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


def direct_apply(function: type[Function]) -> Callable[..., Any]:
    """Return `function.apply` without the interception. It must have no `setup_context`."""
    return _native_apply.__get__(None, _unhooked(function) if _IS_NATIVE else function)


def native_apply(function: Any, args: Any, kwargs: Any) -> Any:
    """Finish an intercepted call as PyTorch would. The interception must not apply meanwhile."""
    return _native_apply.__get__(None, function)(*args, **kwargs)


def wrap_backward(node: Any, wrap: Wrapper) -> None:
    """Make autograd call `wrap(backward)` in place of the `backward` of a Function's node."""
    reference = weakref.ref(node)  # a cycle would keep the saved tensors alive

    def method(name: str) -> Callable[..., Any]:
        return lambda *grads: getattr(type(reference()), name)(reference(), *grads)

    for name in "apply", "apply_boxed":
        setattr(node, name, wrap(method(name)))


def wrap_recomputation(wrap: Wrapper) -> None:
    """Patch `checkpoint(use_reentrant=False)` to recompute with `wrap(recompute)`.

    `wrap` is called during the forward pass.
    """
    frame: Any = torch.utils.checkpoint._CheckpointFrame
    initialise = frame.__init__

    def patched(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        self.recompute_fn = wrap(self.recompute_fn)

    frame.__init__ = patched


@functools.cache
def _unhooked(function: Any) -> Any:
    """Return a subclass of `function` that hides the attributes set by `_divert_native_apply`."""
    plain = {"setup_context": staticmethod(_NO_SETUP), "clear_saved_tensors_on_access": False}
    return type(function)(function.__name__, (function,), plain)


def intercept_apply(applies: Condition, must: Condition, replacement: Replacement) -> None:
    """Patch `Function.apply` to call `replacement(function, args, kwargs)` while `applies()`.

    While `must()`, a call that slips past the patches raises an error with `MISSED_APPLY` in it.
    """

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if applies():
            return replacement(function, args, kwargs)
        return native_apply(function, args, kwargs)

    # In PyTorch 2.13, `Function.apply` is written in Python and ends in `super().apply`.
    _module._SingleLevelFunction.apply = classmethod(apply)
    if _IS_NATIVE:
        _divert_native_apply(applies, must, replacement)


class _ComputedAttribute:
    """A class attribute whose value is `read(cls)`."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self.read = read

    @hidden_from_dynamo
    def __get__(self, instance: Any, owner: Any) -> Any:
        return self.read(owner)


def _divert_native_apply(applies: Condition, must: Condition, replacement: Replacement) -> None:
    """Intercept the C++ `apply` of PyTorch 2.14, whose aliases cannot be patched.

    It calls back into Python on one path. For a Function with a `setup_context` it calls
    `_bind_default_args`. Then, if a dispatch key says that one of PyTorch's transforms is active,
    it returns the result of `_call_custom_function_call`. So every Function is made to appear to
    have a `setup_context`. The first callback sets the key, and the second clears it.
    """
    bind, call = _module._bind_default_args, _module._call_custom_function_call
    front = _C.DispatchKey.FuncTorchDynamicLayerFrontMode
    back = _C.DispatchKey.FuncTorchDynamicLayerBackMode

    def is_ours() -> bool:  # a real transform of PyTorch's sets both keys
        return applies() and not _C._dispatch_tls_is_dispatch_key_included(back)

    def fake_setup_context(*args: Any) -> Any:
        return _NO_SETUP(*args)

    @hidden_from_dynamo
    def bind_hook(forward: Any, args: Any, kwargs: Any) -> Any:
        if not is_ours():
            return bind(forward, args, kwargs)
        _C._dispatch_tls_set_dispatch_key_included(front, True)
        return args, kwargs or {}

    def call_hook(function: Any, args: Any, kwargs: Any) -> Any:
        if not is_ours():
            return call(function, args, kwargs)
        _C._dispatch_tls_set_dispatch_key_included(front, False)
        if function.setup_context is not fake_setup_context:
            args, kwargs = bind(function.forward, args, kwargs)
        return replacement(function, args, kwargs or {})

    def refuse(function: Any) -> bool:
        """Fail a call that was not diverted: the C++ reads this just before it runs `forward`."""
        if is_ours() and must():
            raise AttributeError(MISSED_APPLY)  # the C++ replaces this with a RuntimeError
        return False

    _module._call_custom_function_call, _module._bind_default_args = call_hook, bind_hook
    hooked: Any = Function
    hooked.setup_context = _ComputedAttribute(
        lambda _: fake_setup_context if is_ours() else _NO_SETUP
    )
    hooked.clear_saved_tensors_on_access = _ComputedAttribute(refuse)
