"""Tracers, the tensors that code computes with while it is traced, and their model of memory.

Graphs are pure, but PyTorch code has views and in-place writes. So a `Tracer` holds a `View`: a
`Storage`, whose value is replaced by each write, and the path of view ops that leads from it.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from plait import _torch
from plait._torch import subclasses
from plait.ir import Op, Type, Value, located, user_source, warn_once
from plait.ir.errors import UntraceableError, UntraceableOperationError
from plait.ir.sizes import unwrap
from plait.tracing.core.symints import for_torch

_KEPT_PARAMETER = (
    "The function creates a parameter and keeps it. No gradient of this call will reach it.",
    "Create it before the transform, or call the function once without one.",
)


class EscapedTracerError(RuntimeError):
    """A tracer was used outside the trace that it belongs to."""


class NotDense(UntraceableOperationError):
    """A tensor is sparse, nested or quantized, so no tracer can stand for it."""


def not_dense_error() -> NotDense:
    """Return the error for a tensor that is not dense, located at the user's line."""
    problem = "plait does not support sparse, nested or quantized tensors here."
    return NotDense(located(problem, "Pass a dense tensor instead."))


def require_static_shape(tensor: Tensor) -> None:
    """Raise if `tensor` is nested, and so has no one length on some axis."""
    if tensor.is_nested:
        problem = "plait cannot map over a nested tensor, or differentiate with respect to one."
        advice = "Pad it with torch.nested.to_padded_tensor, or let the function close over it."
        raise NotImplementedError(located(problem, advice))


class Layout(NamedTuple):
    """A tensor's metadata, apart from its storage offset.

    Graphs have no strides. Tracing needs them because they decide whether `reshape` returns a view.
    """

    type: Type
    strides: tuple[int, ...]
    is_conj: bool = False
    is_neg: bool = False

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        if type(tensor) is Tracer:
            return tensor.traced_view.layout
        if type(tensor) is not Tensor and not subclasses.is_plain_class(type(tensor)):
            return _layout_of_subclass(tensor)
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise not_dense_error()
        strides = tensor.stride() if type(tensor) is Tensor else (*map(unwrap, tensor.stride()),)
        return Layout(Type.of(tensor), strides, tensor.is_conj(), tensor.is_neg())

    @staticmethod
    def contiguous(type: Type) -> Layout:
        strides, step = [], 1
        for length in reversed(type.shape):
            strides.append(step)
            step *= max(length, 1)
        return Layout(type, tuple(reversed(strides)))

    def span(self) -> int:
        """Return how many elements of storage the tensor covers, from its first to its last."""
        if self.type.size == 0:
            return 0
        return 1 + sum((n - 1) * stride for n, stride in zip(self.type.shape, self.strides))

    def mark(self, tensor: Tensor) -> None:
        """Set the conjugate and negative bits of `tensor` to this layout's."""
        if self.is_conj:
            _torch.set_conjugate_bit(tensor, True)
        if self.is_neg:
            _torch.set_negative_bit(tensor, True)


def _layout_of_subclass(tensor: Tensor) -> Layout:
    """Return the layout that the dispatcher sees, whatever the class says its `shape` is."""
    if isinstance(tensor, Tracer):
        return tensor.traced_view.layout
    if torch.nn.parameter.is_lazy(tensor):
        raise UntraceableError(located("plait cannot trace the first call of a lazy module."))
    with _torch.without_torch_function():
        if subclasses.is_wrapper_class(type(tensor)):
            return Layout(Type.of(tensor), tensor.stride())
        return Layout.of(subclasses.native_as_subclass(tensor, Tensor))


class ViewStep(NamedTuple):
    """One step of the path from a storage to a view: output number `result` of `op`."""

    op: Op
    result: int = 0
    name: str = ""  # of the ATen operator


class Storage:
    """A piece of traced memory. A write gives it a new value, which all its views then see.

    `value` holds the elements of the tensor that it was made for, whose layout is `base` and whose
    storage offset is `offset`.
    """

    __slots__ = (
        "__weakref__",
        "base",
        "is_borrowed",
        "is_recorded",
        "offset",
        "origin",
        "trace",
        "value",
    )

    def __init__(self, trace: Any, value: Value, base: Layout, offset: int = 0) -> None:
        self.trace = trace
        self.value = value
        self.base = base
        self.offset = offset
        self.origin: Tensor | None = None  # the tensor outside the trace that it stands for
        self.is_borrowed = False  # whether it is a copy of memory that a NumPy array owns
        self.is_recorded = False  # whether autograd saw any write to it


class View:
    """A tensor in a trace: a storage, and the path of view ops that leads from it to the tensor."""

    __slots__ = ("_seen", "_value", "layout", "offset", "path", "storage")

    def __init__(
        self,
        storage: Storage,
        path: tuple[ViewStep, ...],
        layout: Layout,
        offset: int,
        value: Value,
    ) -> None:
        self.storage = storage
        self.path = path
        self.layout = layout
        self.offset = offset
        self._value = value
        self._seen = storage.value

    @staticmethod
    def fresh(trace: Any, value: Value, layout: Layout, offset: int = 0) -> View:
        """Return a view of all of a new storage, which holds `value`."""
        return View(Storage(trace, value, layout, offset), (), layout, offset, value)

    @staticmethod
    def unread(storage: Storage) -> View:
        """Return a view of all of `storage`, without asking for its value yet."""
        view = View.__new__(View)
        view.storage, view.path, view.layout, view.offset = storage, (), storage.base, 0
        view._seen = None  # type: ignore[assignment]
        return view

    def read(self) -> Value:
        """Return the current value. After a write to the storage, this emits the path again."""
        storage = self.storage
        if self._seen is not storage.value:
            value = self._seen = storage.value
            for step in self.path:
                value = storage.trace.emit(step.op, (value,))[step.result]
            self._value = value
        return self._value


class _TracerState(weakref.ref[Tensor]):
    """What makes a tensor a tracer. Its `__dict__` belongs to the user, who may copy it."""

    __slots__ = ("is_parameter", "key", "kind", "view")
    is_parameter: bool
    kind: type  # the class that it had when its trace ended
    key: int
    view: View


_states: dict[int, _TracerState] = {}  # by the `id` of the tracer


def view_if_tracer(x: object) -> View | None:
    """Return the view of a tracer, or None for any other object."""
    state = _states.get(id(x))
    # Ctrl-C or the recursion limit can stop `_forget`, and another object may then get that `id`.
    return state.view if state is not None and state() is x else None


def _forget(state: _TracerState, known: dict[int, _TracerState] = _states) -> None:
    known.pop(state.key, None)


def _register(tensor: Tensor, view: View, is_watched: bool = True) -> None:
    state, key = _TracerState(tensor, _forget), id(tensor)
    state.key, state.view, state.is_parameter, state.kind = key, view, False, Tracer
    _states[key] = state
    if is_watched:
        view.storage.trace.watch(tensor)


def _get_view(tensor: Tensor) -> View:
    if (view := view_if_tracer(tensor)) is None:
        raise AttributeError("traced_view")
    return view


def _set_view(tensor: Tensor, view: View) -> None:
    _states[id(tensor)].view = view


class _TracerMeta(type(Tensor)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return view_if_tracer(instance) is not None


class Tracer(Tensor, metaclass=_TracerMeta):
    """A tensor with no data. It has real sizes and strides, and autograd records on it.

    The tracer for an instance of a subclass has that class and not this one, so that its methods
    and overrides work. Test for a tracer with `isinstance`, which knows both, and never by `type`.

    A mode handles all operations in a trace, so its own `__torch_dispatch__` is reached only if it
    has escaped, or if PyTorch has hidden the mode.
    """

    traced_view: View = property(_get_view, _set_view)  # type: ignore[assignment]

    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def of(view: View) -> Tracer:
        layout = view.layout
        shape, dtype, device = layout.type
        sizes: Any = shape, layout.strides, view.offset
        if view.storage.trace.shapes is not None:
            sizes = [*map(for_torch, shape)], [*map(for_torch, sizes[1])], for_torch(sizes[2])
        tracer = _torch.make_wrapper_subclass(Tracer, *sizes, dtype=dtype, device=device)
        _torch.forbid_data_pointer(tracer)
        if layout.is_conj or layout.is_neg:
            layout.mark(tracer)
        _register(tracer, view)
        return tracer

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(map(subclasses.is_wrapper_class, types)):
            return NotImplemented
        raise escaped_error()


def argument_of(tracer: Tensor) -> Tensor | None:
    """Return the outer tensor that a tracer stands for, or None for a row, a view or a result."""
    view = tracer.traced_view  # type: ignore[attr-defined]
    origin = view.storage.origin
    if origin is None or view.path:
        return None
    with _torch.without_torch_function():
        return origin if origin.ndim == view.layout.type.ndim else None


def _is_parameter(tracer: Tensor) -> bool:
    return _states[id(tracer)].is_parameter or isinstance(argument_of(tracer), Parameter)


def _mark_parameter(tracer: Tensor, flag: bool) -> None:
    _states[id(tracer)].is_parameter = flag


setattr(Tracer, subclasses.PARAMETER_FLAG, property(_is_parameter, _mark_parameter))


def change_class(tracer: Tensor, kind: type) -> None:
    """Make a tracer an instance of a subclass of `Tensor`, in place."""
    if kind is Parameter:
        return _mark_parameter(tracer, True)
    if subclasses.is_plain_class(kind):
        return
    refuse_wrapper_class(kind)
    try:
        subclasses.set_class(tracer, kind)
    except TypeError:
        problem = f"plait cannot trace {kind.__name__}, a tensor subclass with __slots__."
        raise UntraceableError(located(problem)) from None


def refuse_wrapper_class(kind: type) -> None:
    """Raise if no tracer can stand for an instance of `kind`, since it has its own operators."""
    if subclasses.is_wrapper_class(kind):
        problem = f"plait cannot trace {kind.__name__} here, since it has a __torch_dispatch__."
        raise UntraceableError(located(problem, "Use the plain tensors inside it."))


def retire(tracer: Tensor) -> None:
    """Give a tracer that outlives its trace the class `Tracer`, which says what went wrong."""
    if type(tracer) is not Tracer:
        _states[id(tracer)].kind = type(tracer)
        subclasses.set_class(tracer, Tracer)


def _is_new_parameter(tracer: Tensor) -> bool:
    """Return whether the traced code made `tracer` as a trainable parameter."""
    state = _states[id(tracer)]
    if not (
        state.is_parameter
        or issubclass(state.kind, Parameter)
        or issubclass(type(tracer), Parameter)
    ):
        return False
    with _torch.without_torch_function():
        return tracer.is_leaf and tracer.requires_grad


def materialize(escaped: Tensor, value: Tensor) -> None:
    """Turn an escaped tracer into the tensor `value`, by swapping the two objects' contents.

    It keeps its attributes, and any class that the traced code gave it.
    """
    if _is_new_parameter(escaped):
        warn_once(*_KEPT_PARAMETER, user_source())
        value = value.detach().requires_grad_()
    ours = _states.pop(id(escaped))
    theirs = _states.pop(id(value)) if isinstance(value, Tracer) else None
    kind = next((k for k in (type(escaped), ours.kind) if k is not Tracer), type(value))
    _torch.swap_implementations(escaped, value)
    subclasses.set_class(escaped, Parameter if ours.is_parameter and kind is Tensor else kind)
    subclasses.set_class(value, Tracer)
    subclasses.remove_marks(escaped)
    vars(escaped).update(vars(value))
    _register(value, ours.view, is_watched=False)
    if theirs is not None:
        _register(escaped, theirs.view)
        _mark_parameter(escaped, ours.is_parameter)


def escaped_error() -> EscapedTracerError:
    """Return the error for using an escaped tracer, located at the user's line."""
    return EscapedTracerError(
        located(
            "This tensor may have escaped from a function under vmap, from a transform that "
            "raised, or to another thread. It has no value here.",
            "Return it from the transformed function instead of keeping it aside.",
        )
    )
