"""Telling tensor subclasses apart, and making instances of them."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from plait._torch.dynamo import never_compiled

_C: Any = torch._C

PLAIN_CLASSES = frozenset({Tensor, Parameter})
# `isinstance(x, Parameter)` is true for a tensor of any class on which this attribute is true.
PARAMETER_FLAG = "_is_param"
native_as_subclass = _C.TensorBase.as_subclass
without_subclass_functions = _C.DisableTorchFunctionSubclass
are_subclass_functions_enabled = _C._is_torch_function_enabled
set_class: Callable[[Any, type], None] = vars(object)["__class__"].__set__

# The packages whose subclasses stand in for plain tensors: fake, functional, sharded and so on.
_STAND_INS = ("torch._subclasses.", "torch.distributed.", "torch.nested.")
# The attributes that PyTorch leaves on tensors: Dynamo's, and C++'s copies of symbolic sizes.
_MARKS = (
    *("_dynamo_", "_has_dynamo_", "_specialize_on"),
    *(f"_{sym}{kind}_capsule" for sym in ("", "sym_") for kind in ("sizes", "strides")),
)
_cached: Callable[[Callable[[Any], bool]], Callable[[Any], bool]] = functools.lru_cache(256)


@_cached
def is_plain_class(kind: type) -> bool:
    """Return whether graphs can take instances of a tensor class as if they were `Tensor`s."""
    is_ours = kind.__module__.startswith((*_STAND_INS, "plait."))
    return kind in PLAIN_CLASSES or (is_ours and issubclass(kind, Tensor))


@_cached
def is_stand_in_class(kind: type) -> bool:
    """Return whether a tensor class is one of PyTorch's own stand-ins for a plain tensor."""
    return kind.__module__.startswith(_STAND_INS)


@_cached
def is_wrapper_class(kind: Any) -> bool:
    """Return whether a class is a tensor's that implements operators by `__torch_dispatch__`."""
    is_own = issubclass(kind, Tensor) and not is_plain_class(kind)
    return is_own and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_memory(tensor: Tensor) -> bool:
    """Return whether `tensor` has data of its own, which one of `_make_wrapper_subclass` lacks."""
    with _C.DisableTorchFunction():
        try:
            return tensor.data_ptr() != 0
        except RuntimeError:
            return False


def _slots_of(kind: type) -> list[str]:
    tables = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    members = [pair for table in tables for pair in table.items()]
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """Return a tensor's instance attributes and slots, without PyTorch's marks."""
    found = {name: x for name, x in vars(tensor).items() if not name.startswith(_MARKS)}
    if type(tensor) not in PLAIN_CLASSES:
        slots = _slots_of(type(tensor))
        found |= {name: getattr(tensor, name) for name in slots if hasattr(tensor, name)}
    return found


def remove_marks(tensor: Tensor) -> None:
    """Delete the attributes that PyTorch has left on a tensor. Some cannot be pickled."""
    for name in [name for name in vars(tensor) if name.startswith(_MARKS)]:
        del vars(tensor)[name]


def set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    """Store what `attributes_of` returned, past any property or `__setattr__` of the class."""
    slots = _slots_of(type(tensor))
    for name, value in attributes.items():
        if name in slots:
            object.__setattr__(tensor, name, value)
        else:
            vars(tensor)[name] = value


def intercept_constructors(
    applies: Callable[[Any], bool], is_tracer: Callable[[Any], bool], view_as: Callable[..., Tensor]
) -> None:
    """Patch the four ways to give a tensor another class, which no mode sees.

    They get their result from `view_as(tensor, cls, is_detached=False)`: the two that keep history
    if `applies(tensor)`, and the two that make a leaf if `is_tracer(tensor)`.

    Dynamo traces through them to the originals. It also replaces two of them when it is imported,
    and accepts no signature for those but `(*args, **kwargs)`.
    """
    native_make, native_new, native_parameter = (
        Tensor._make_subclass,
        Tensor.__new__,
        Parameter.__new__,
    )

    def as_subclass(self: Tensor, cls: Any) -> Tensor:
        if is_dynamo_compiling():
            return self.as_subclass(cls)  # Dynamo knows the method by its name
        return view_as(self, cls) if applies(self) else native_as_subclass(self, cls)

    def make(cls: Any, data: Tensor, require_grad: bool = False, **options: Any) -> Any:
        if not is_tracer(data):  # a new leaf on real memory is a tensor like any other
            return native_make(cls, data, require_grad, **options)
        made = view_as(data, cls, is_detached=True)
        with without_subclass_functions():
            return made.requires_grad_(require_grad)

    def _make_subclass(*args: Any, **kwargs: Any) -> Any:
        return native_make(*args, **kwargs) if is_dynamo_compiling() else make(*args, **kwargs)

    def new_tensor(*args: Any, **kwargs: Any) -> Tensor:
        if is_dynamo_compiling() or args[0] is Tensor or not applies(None):
            return native_new(*args, **kwargs)
        return view_as(native_new(Tensor, *args[1:], **kwargs), args[0])

    def new_parameter(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        if not is_dynamo_compiling() and is_plain_class(type(data)) and is_tracer(data):
            return make(cls, data, requires_grad)
        return native_parameter(cls, data, requires_grad)

    as_subclass.__doc__ = _C.TensorBase.as_subclass.__doc__
    for method in as_subclass, _make_subclass:  # `pickle` finds a function by these
        method.__module__, method.__qualname__ = "torch", f"Tensor.{method.__name__}"
    patched: Any = Tensor
    patched.as_subclass = never_compiled(as_subclass)
    patched._make_subclass = staticmethod(never_compiled(_make_subclass))
    patched.__new__ = staticmethod(never_compiled(new_tensor))
    Parameter.__new__ = staticmethod(never_compiled(new_parameter))  # type: ignore[method-assign]
