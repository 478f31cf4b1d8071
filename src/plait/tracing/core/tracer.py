"""The tensor that user code computes with while it is traced, and the memory that it stands for."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Op, Type, Value, located
from plait.ir.errors import UntraceableOperationError


class EscapedTracerError(RuntimeError):
    """A tracer was used outside the trace that it belongs to."""


class NotDense(UntraceableOperationError):
    """A tensor has no strides, so no tracer can stand for it."""


def not_dense_error() -> NotDense:
    problem = "plait does not support sparse, nested or quantized tensors here."
    return NotDense(located(problem, "Pass a dense tensor instead."))


def require_static_shape(tensor: Tensor) -> None:
    if tensor.is_nested:
        problem = "plait cannot map over a nested tensor, or differentiate with respect to one."
        advice = "Pad it with torch.nested.to_padded_tensor, or let the function close over it."
        raise NotImplementedError(located(problem, advice))
    if type(tensor) not in (Tensor, Tracer) and torch.SymInt in map(type, tensor.shape):
        problem = "plait does not support tensors with symbolic sizes."
        raise NotImplementedError(located(problem, "Trace with static shapes."))


class Layout(NamedTuple):
    """All that PyTorch can ask of a tensor, short of its values and its storage offset.

    Graphs have no strides. Tracing needs them because they decide whether `reshape` aliases.
    """

    type: Type
    strides: tuple[int, ...]
    is_conj: bool = False
    is_neg: bool = False

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise not_dense_error()
        if type(tensor) is not Tensor:
            require_static_shape(tensor)
        return Layout(Type.of(tensor), tensor.stride(), tensor.is_conj(), tensor.is_neg())

    @staticmethod
    def contiguous(type: Type) -> Layout:
        strides, step = [], 1
        for length in reversed(type.shape):
            strides.append(step)
            step *= max(length, 1)
        return Layout(type, tuple(reversed(strides)))

    def span(self) -> int:
        """How many elements of storage lie between the first and the last."""
        if self.type.size == 0:
            return 0
        return 1 + sum((n - 1) * stride for n, stride in zip(self.type.shape, self.strides))

    def mark(self, tensor: Tensor) -> None:
        if self.is_conj:
            _torch.set_conjugate_bit(tensor, True)
        if self.is_neg:
            _torch.set_negative_bit(tensor, True)


class ViewStep(NamedTuple):
    """One view op on the way from a base to a view: one `result` of `op`."""

    op: Op
    result: int = 0
    name: str = ""


class Storage:
    """A piece of memory. A write gives it a new value, which all its views then see."""

    __slots__ = ("base", "is_borrowed", "is_recorded", "offset", "origin", "trace", "value")

    def __init__(self, trace: Any, value: Value, base: Layout, offset: int = 0) -> None:
        self.trace = trace
        self.value = value
        self.base = base
        self.offset = offset
        self.origin: Tensor | None = None  # the tensor outside the trace that it stands for
        self.is_borrowed = False  # whether it is a copy of memory that an array owns
        self.is_recorded = False  # whether autograd saw any write to it


class View:
    """A tensor in a trace: the steps that lead to it from a cell."""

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
        return View(Storage(trace, value, layout, offset), (), layout, offset, value)

    def read(self) -> Value:
        """The current value. After a write to the cell, the path is replayed."""
        storage = self.storage
        if self._seen is not storage.value:
            value = self._seen = storage.value
            for step in self.path:
                value = storage.trace.emit(step.op, (value,))[step.result]
            self._value = value
        return self._value


class Tracer(Tensor):
    """A tensor with no data. It has a true shape and strides, and autograd records on it."""

    traced_view: View

    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def of(view: View) -> Tracer:
        layout = view.layout
        shape, dtype, device = layout.type
        tracer = _torch.make_wrapper_subclass(
            Tracer, shape, layout.strides, view.offset, dtype=dtype, device=device
        )
        _torch.forbid_data_pointer(tracer)
        layout.mark(tracer)
        tracer.traced_view = view
        view.storage.trace.watch(tracer)
        return tracer

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise escaped_error()

    def as_subclass(self, cls: Any) -> Any:
        return self  # PyTorch's own would lose the trace, unseen by any mode


def materialize(escaped: Tracer, value: Tensor) -> None:
    """Turn an escaped tracer into its value, in place."""
    _torch.swap_implementations(escaped, value)
    escaped.__class__, value.__class__ = value.__class__, escaped.__class__  # type: ignore[assignment]
    escaped.__dict__, value.__dict__ = value.__dict__, escaped.__dict__
    if type(escaped) is Tracer:
        escaped.traced_view.storage.trace.watch(escaped)


def escaped_error() -> EscapedTracerError:
    return EscapedTracerError(
        located(
            "This tensor may have escaped from a function under vmap, from a transform that "
            "raised, or to another thread. It has no value here.",
            "Return it from the transformed function instead of keeping it aside.",
        )
    )
