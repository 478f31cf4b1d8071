"""Taking over `autograd.Function.apply`, which no mode sees, also where it was bound earlier."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import Function

from plait._torch.dynamo import hidden_from_dynamo

_C: Any = torch._C
_module: Any = torch.autograd.function
_native_apply = _C._FunctionBase.__dict__["apply"]
_IS_NATIVE = vars(Function)["apply"] is _native_apply  # since PyTorch 2.14
_NO_SETUP = _module._SingleLevelFunction.setup_context
MISSED_APPLY = "autograd.Function is missing clear_saved_tensors_on_access"

Replacement = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def direct_apply(function: type[Function]) -> Callable[..., Any]:
    """`function.apply`, past plait's own hooks. The Function must have no `setup_context`."""
    return _native_apply.__get__(None, _unhooked(function) if _IS_NATIVE else function)


@functools.cache
def _unhooked(function: Any) -> Any:
    plain = {"setup_context": staticmethod(_NO_SETUP), "clear_saved_tensors_on_access": False}
    return type(function)(function.__name__, (function,), plain)


def intercept_apply(applies: Callable[[], bool], replacement: Replacement) -> None:
    """While `applies()`, send `Function.apply` to `replacement(function, args, kwargs)`.

    A call that gets past the hooks all the same raises an error that says `MISSED_APPLY`.
    """

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if applies():
            return replacement(function, args, kwargs)
        return _native_apply.__get__(None, function)(*args, **kwargs)

    # Where `Function.apply` is Python, it ends in `super().apply`.
    _module._SingleLevelFunction.apply = classmethod(apply)
    if _IS_NATIVE:
        _divert_native_apply(applies, replacement)


class _Attribute:
    """A class attribute whose value is `read(cls)`."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self.read = read

    @hidden_from_dynamo
    def __get__(self, instance: Any, owner: Any) -> Any:
        return self.read(owner)


def _divert_native_apply(applies: Callable[[], bool], replacement: Replacement) -> None:
    """An alias of a C++ `apply` cannot be patched, but it has one way back into Python.

    For a Function with a `setup_context` it calls `_bind_default_args`, and then, if a dispatch
    key says that one of PyTorch's transforms is active, returns `_call_custom_function_call`.
    So every Function seems to have that method, and the key is set from one call to the next.
    """
    bind, call = _module._bind_default_args, _module._call_custom_function_call
    front = _C.DispatchKey.FuncTorchDynamicLayerFrontMode
    back = _C.DispatchKey.FuncTorchDynamicLayerBackMode

    def is_ours() -> bool:  # a real transform of PyTorch's sets both keys
        return applies() and not _C._dispatch_tls_is_dispatch_key_included(back)

    def seeming_setup(*args: Any) -> Any:
        return _NO_SETUP(*args)

    @hidden_from_dynamo
    def divert(forward: Any, args: Any, kwargs: Any) -> Any:
        if not is_ours():
            return bind(forward, args, kwargs)
        _C._dispatch_tls_set_dispatch_key_included(front, True)
        return args, kwargs or {}

    def arrive(function: Any, args: Any, kwargs: Any) -> Any:
        if not is_ours():
            return call(function, args, kwargs)
        _C._dispatch_tls_set_dispatch_key_included(front, False)
        if function.setup_context is not seeming_setup:
            args, kwargs = bind(function.forward, args, kwargs)
        return replacement(function, args, kwargs or {})

    def refuse(function: Any) -> bool:
        """The C++ reads this attribute once it has decided to run the Function itself."""
        if is_ours():
            raise AttributeError(MISSED_APPLY)  # the C++ puts its own error in place of this
        return False

    _module._call_custom_function_call, _module._bind_default_args = arrive, divert
    hooked: Any = Function
    hooked.setup_context = _Attribute(lambda _: seeming_setup if is_ours() else _NO_SETUP)
    hooked.clear_saved_tensors_on_access = _Attribute(refuse)
