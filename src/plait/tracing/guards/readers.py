"""Functions that read one fact about an object, in a form that `conditions.is_same` can compare."""

import threading
import types
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait import _torch
from plait.tracing.guards.conditions import instance_dict

read_cell = vars(types.CellType)["cell_contents"].__get__


def definition_of(function: Any) -> tuple[Any, ...]:
    """Return what can be replaced in a function, as a reloading tool does."""
    return function.__code__, function.__defaults__, function.__kwdefaults__


def keys_of(table: dict[Any, Any]) -> tuple[Any, ...]:
    """Return the keys of a dict, in order."""
    return tuple(dict.keys(table))


def subclasses_of(kind: type) -> tuple[type, ...]:
    """Return the direct subclasses of a class."""
    return tuple(type.__subclasses__(kind))


def objects_of(array: Any) -> tuple[Any, ...]:
    """Return the items of an array of objects."""
    return tuple(np.ndarray.view(array, np.ndarray).ravel().tolist())


def weak_identity(reference: Any) -> tuple[Any, ...]:
    """Return what tells the target of a weak reference apart, without referring to it."""
    target = weakref.ref.__call__(reference)
    if issubclass(type(target), Tensor):  # a tracer changes its class when it gets its value
        return (id(target),)
    is_plain = not issubclass(type(target), type)
    return id(target), type(target), id(instance_dict(target) if is_plain else None)


def thread_dict(local: Any) -> dict[str, Any]:
    """Return the attributes that the calling thread has given `local`."""
    return threading.local.__getattribute__(local, "__dict__")


def thread_attribute(name: str, local: Any) -> Any:
    """Return an attribute that the calling thread has given `local`."""
    return thread_dict(local)[name]


def thread_names(uses: dict[str, Any], known: frozenset[str], local: Any) -> bool:
    """Return whether the calling thread has given `local` a new attribute that code reads."""
    return any(name in uses and name not in known for name in thread_dict(local))


def layout_of(x: Tensor) -> tuple[Any, ...]:
    """Return the class, shape, dtype, device, `requires_grad` and strides of a tensor."""
    with _torch.without_torch_function():
        strides = x.stride() if x.layout is torch.strided and not x.is_nested else None
        return (
            type(x),
            None if x.is_nested else x.shape,
            x.dtype,
            x.device,
            x.requires_grad,
            strides,
        )
