"""Tensors with a class or attributes of their own: taking them apart, and making them again.

Graphs know only plain tensors. In a trace, an instance of a subclass is a tracer that has that
class and those attributes, so the subclass's own Python code runs and is traced. A *wrapper*, whose
`__torch_dispatch__` works on inner tensors, is a real instance that holds tracers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from plait import _torch
from plait._torch import subclasses as classes
from plait.ir import Type
from plait.tracing.core.modes import Recording, before_first_trace, is_recording_operators, untraced
from plait.tracing.core.trace import tracing
from plait.tracing.core.tracer import (
    Layout,
    Tracer,
    argument_of,
    change_class,
    escaped_error,
    refuse_wrapper_class,
)

_PLAIN = frozenset({Tensor, Parameter, Tracer})


class TensorClass(NamedTuple):
    """What a tensor has besides its data and its attributes' values. It is a pytree's context."""

    kind: type
    names: tuple[str, ...]  # of its attributes
    wrapper: Layout | None  # the layout of a wrapper, which has no data to take it from

    def build(self, children: Sequence[Any]) -> Any:
        """Make the tensor from its data, unless it is a wrapper, and its attributes' values."""
        if self.wrapper is None:
            return with_class(children[0], self.kind, dict(zip(self.names, children[1:])))
        (shape, dtype, device), strides = self.wrapper[:2]
        made = _torch.make_wrapper_subclass(self.kind, shape, strides, dtype=dtype, device=device)
        classes.set_attributes(made, dict(zip(self.names, children)))
        return made


def is_plain(item: Any) -> bool:
    """Return whether `item` is a tensor whose class adds nothing to `Tensor`'s behaviour."""
    return classes.is_plain_class(type(item))


def is_wrapper(item: Any) -> bool:
    """Return whether `item` is a tensor whose class has a `__torch_dispatch__`."""
    return classes.is_wrapper_class(type(item))


def take_apart(tensor: Tensor) -> tuple[TensorClass, list[Any]] | None:
    """Return a tensor's class and its attributes' values, or None if it is just a leaf.

    That is so for a plain tensor, and for a wrapper that its attributes cannot stand for: one with
    a place in autograd's graph, or with data of its own.
    """
    kind, layout = type(tensor), None
    if kind in _PLAIN:
        if not tensor.__dict__:
            return None
        kind = Tensor
    elif classes.is_stand_in_class(kind):
        return None
    elif classes.is_wrapper_class(kind):
        with _torch.without_torch_function():
            if tensor.requires_grad or tensor.layout != torch.strided or classes.has_memory(tensor):
                return None
            layout = Layout.of(tensor)
    attributes = classes.attributes_of(tensor)
    if kind is Tensor and not attributes:
        return None
    return TensorClass(kind, tuple(attributes), layout), list(attributes.values())


def with_class(data: Any, kind: type, attributes: dict[str, Any]) -> Any:
    """Return a tensor of this class and with these attributes, that is `data` or a view of it.

    A tree may have something else in the place of a tensor, such as a shape. That is returned.
    """
    if not isinstance(data, Tensor):
        return data
    if _is_new_argument(data, kind):
        change_class(data, kind)  # a view would not be a leaf of autograd's graph
    elif _has_class(data, kind, attributes):
        return data
    else:
        data = Tensor.as_subclass(data, kind)
    classes.set_attributes(data, attributes)
    return data


def _has_class(tensor: Tensor, kind: type, attributes: dict[str, Any]) -> bool:
    if is_wrapper(tensor) or classes.is_stand_in_class(type(tensor)):
        return True  # it cannot be given another
    own = classes.attributes_of(tensor)
    is_kind = type(tensor) in _PLAIN if kind is Tensor else type(tensor) is kind
    return is_kind and own.keys() == attributes.keys() and all(own[k] is attributes[k] for k in own)


def _is_new_argument(tensor: Tensor, kind: type) -> bool:
    """Return whether `tensor` is the tracer for an argument of class `kind`, and is still plain."""
    if type(tensor) is not Tracer or vars(tensor) or (argument := argument_of(tensor)) is None:
        return False
    found = take_apart(argument)
    return found is not None and found[0].kind is kind


def class_of(tensor: Tensor) -> tuple[type, dict[str, Any]] | None:
    """Return the last two arguments of `with_class`, or None for a plain tensor or a wrapper."""
    found = take_apart(tensor)
    if found is None or found[0].wrapper:
        return None
    return found[0].kind, dict(zip(found[0].names, found[1]))


def like(model: Tensor, data: Tensor) -> Tensor:
    """Return `data` with the class and the attributes of the tensor `model`."""
    return with_class(data, *found) if (found := class_of(model)) else data


def plain(tensor: Tensor) -> Tensor:
    """Return `tensor` or a view of it, on which no `__torch_function__` of the user's is called."""
    return tensor if is_plain(tensor) or is_wrapper(tensor) else Tensor.as_subclass(tensor, Tensor)


def like_gradient(model: Tensor, gradient: Tensor) -> Tensor:
    """Return `gradient` with the class that `torch.autograd.grad` gives to that of `model`."""
    if is_plain(model) or is_wrapper(model):
        return gradient
    shape, dtype, device = Type.of(plain(model))
    try:
        with untraced(), torch.enable_grad():
            zeros = torch.zeros((), dtype=dtype, device=device).expand(shape)
            blank = like(model, zeros.detach().requires_grad_())
            (answer,) = torch.autograd.grad(blank, blank, zeros)
    except Exception:  # the class need not support this call
        return gradient
    return like(answer, gradient)


def real_operands(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return plain tensors to run a graph on, which holds what their overrides do already."""
    if any(isinstance(x, Tracer) for x in tensors):
        raise escaped_error()
    return list(map(plain, tensors))


def _is_traced(tensor: Tensor | None) -> bool:
    """Return whether the trace must record a change of this tensor's class, or of any if None."""
    if isinstance(tensor, Tracer):
        return True
    is_stand_in = classes.is_stand_in_class(type(tensor))
    return tracing.trace is not None and not is_stand_in and is_recording_operators()


def _view_as(tensor: Tensor, kind: type, is_detached: bool = False) -> Tensor:
    """Trace `tensor.as_subclass(kind)`, or if `is_detached` that of `tensor.data`."""
    if not (isinstance(kind, type) and issubclass(kind, Tensor)):
        raise TypeError(f"cls must be a subclass of Tensor, got {kind!r}")
    if tracing.trace is None:
        raise escaped_error()
    refuse_wrapper_class(type(tensor))
    with Recording(tracing.trace), classes.without_subclass_functions():
        view = tensor.data if is_detached else torch.ops.aten.alias.default(tensor)
    change_class(view, kind)
    return view


@before_first_trace
def _intercept_constructors() -> None:
    Tensor.traced_view = vars(Tracer)["traced_view"]  # type: ignore[attr-defined]
    classes.intercept_constructors(_is_traced, lambda x: isinstance(x, Tracer), _view_as)
