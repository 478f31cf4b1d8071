"""Redirecting a Python function of PyTorch's that no mode sees."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from plait._torch.dynamo import never_compiled

_redispatch = getattr(torch.overrides, "redispatch_function", None)  # PyTorch 2.11 has none
_OVERRIDE_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


class TorchWith(types.SimpleNamespace):
    """The module `torch`, with some attributes replaced."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def with_globals(function: Any, **replaced: Any) -> Callable[..., Any]:
    """Return a copy of `function`. Any `replaced` names have other values in its globals."""
    assert replaced.keys() <= function.__globals__.keys()
    names = {**function.__globals__, **replaced} if replaced else function.__globals__
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    del vars(copy)["__wrapped__"]
    return copy


def call_past_overrides(function: Any, args: Any, kwargs: Any) -> Any:
    """Call a Python function of PyTorch's without its own `__torch_function__` dispatch.

    Function modes and subclasses still see the calls that it makes.
    """
    if _redispatch is not None:
        return _redispatch(function, (), args, kwargs)
    # The copy is made for each call, since a library may have replaced another of the globals.
    tests = {name: _never for name in _OVERRIDE_TESTS if name in function.__globals__}
    return with_globals(function, **tests)(*args, **kwargs)


def _never(*operands: Any) -> bool:
    return False


def redirect(function: Any, applies: Callable[[], bool], stand_in: Callable[..., Any]) -> None:
    """Make `function` call `stand_in(original, *args, **kwargs)` whenever `applies()`.

    The function's code is replaced, and not its name in a module, because callers have imported it.
    `inspect` and TorchScript still find the original, and Dynamo traces through to it.
    """
    original, inlined = with_globals(function), with_globals(function)
    # Dynamo refuses most files of PyTorch's, and knows the exceptions by their function objects.
    inlined.__code__ = function.__code__.replace(co_filename=f"<plait {function.__name__}>")

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return inlined(*args, **kwargs)
        return stand_in(original, *args, **kwargs) if applies() else original(*args, **kwargs)

    function.__signature__ = inspect.signature(original)  # `getfullargspec` ignores `__wrapped__`
    # Dynamo caches by code object, so each function gets its own.
    function.__kwdefaults__, function.__wrapped__ = {"_call": call}, original
    function.__code__ = _forward.__code__.replace()
    if function.__module__.startswith("torch.autograd."):  # Dynamo never starts in these
        never_compiled(function)


def _forward(*args: Any, _call: Any, **kwargs: Any) -> Any:
    return _call(*args, **kwargs)
