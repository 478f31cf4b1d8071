"""Running an `autograd.Function`'s own methods, with the `ctx` and the checks of eager code."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from plait import _torch
from plait.ir import Type
from plait.tracing.core.real_tensors import NeedsRealTensors
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import View
from plait.tracing.core.trees import take_call_tensors
from plait.tracing.interop.external_state import ExternalState
from plait.tracing.interop.foreign_calls import Invocation, attempt, call_foreign
from plait.transforms.analysis import Flags

_ONCE = once_differentiable(lambda ctx: None).__code__


class Context(FunctionCtx):
    """`ctx`. PyTorch's own serves one backward pass, and plait may trace several."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Any, ...] = ()
    to_save: Any = ()
    saved_for_forward: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    materialize_grads = True
    output_grad_dtypes: Any = None

    @property
    def saved_variables(self) -> tuple[Any, ...]:
        return self.saved_tensors

    def maybe_clear_saved_tensors(self) -> None:
        """Nothing is held for longer than the trace."""


def implements(function: Any, method: str) -> bool:
    return getattr(function, method) is not getattr(torch.autograd.Function, method)


def backward_of(function: Any) -> Any:
    """The Function's reverse-mode rule, or None."""
    names = [name for name in ("backward", "vjp") if implements(function, name)]
    return getattr(function, names[0]) if names else None


def is_once_differentiable(method: Any) -> bool:
    while method is not None and getattr(method, "__code__", None) is not _ONCE:
        method = getattr(method, "__wrapped__", None)
    return method is not None


def _places(items: Sequence[Any]) -> list[int | None]:
    """For each item that is a tensor, its position among all tensors, nested ones included."""
    places: list[int | None] = []
    tensors: list[Tensor] = []
    for item in items:
        places.append(len(tensors) if isinstance(item, Tensor) else None)
        if isinstance(item, Tensor):
            tensors.append(item)
        elif isinstance(item, list | tuple | dict) or type(item) in _torch.pytree_nodes:
            tensors += take_call_tensors(item)[0]
    return places


def position(tensor: Tensor, among: Sequence[Tensor]) -> int | None:
    return next((i for i, other in enumerate(among) if other is tensor), None)


class FunctionCall:
    """One call of a Function. Flags run over the tensors in its arguments, or in its result."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.outputs: list[Tensor] = []
        self.inputs, arguments = take_call_tensors((args, kwargs))
        has_jvp = implements(function, "jvp")
        self.callback = Invocation(function.apply, function.__name__, arguments, has_jvp)
        self.places = _places(args)
        # Autograd does not look into containers.
        self.smooth_inputs = tuple(
            i in self.places and Type.of(x).is_differentiable for i, x in enumerate(self.inputs)
        )
        self.ctx: Context | None = Context()

    def forward(self, trace: Trace, wanted: Flags) -> None:
        """Trace the values, as one foreign node if need be. That may leave no `ctx`."""
        ctx = self.ctx
        assert ctx is not None
        ctx.needs_input_grad = self._needs(wanted)
        views = [trace.view_of(x) for x in self.inputs]
        before = [view.read() for view in views]
        external = ExternalState(trace, self.inputs)
        result = self._values(trace, ctx, external)
        self.has_hidden_inputs = external.has_hidden_inputs(self.callback.arguments.leaves)
        if self.ctx and implements(self.function, "setup_context"):
            with torch.no_grad():
                self.function.setup_context(ctx, self.args, result)
        self.outputs, self.result = take_call_tensors(result)
        self.result_places = _places(result if isinstance(result, tuple) else [result])
        self.smooth_outputs = tuple(
            i in self.result_places
            and Type.of(y).is_differentiable
            and position(y, ctx.non_differentiable) is None
            for i, y in enumerate(self.outputs)
        )
        # The inputs as they were before any write.
        self.originals = list(self.inputs)
        written = [i for i, view in enumerate(views) if view.read() is not before[i]]
        for i in written:
            self.originals[i] = old = self.inputs[i].clone()
            old.traced_view = View.fresh(trace, before[i], old.traced_view.layout)  # type: ignore[attr-defined]
        self.dirty = list(ctx.dirty_tensors)
        if self.ctx is None:
            self.dirty = [self.inputs[i] for i in written]

    def _values(self, trace: Trace, ctx: Context, external: ExternalState) -> Any:
        takes_context = not implements(self.function, "setup_context")
        args = (ctx, *self.args) if takes_context else self.args
        returned = []
        with attempt(trace, self.inputs), torch.no_grad():
            returned.append(self.function.forward(*args, **self.kwargs))
        external.materialize_constants([returned, vars(ctx), self.inputs])
        if returned:
            return returned[0]
        if external.has_hidden_inputs(self.callback.arguments.leaves):
            raise NeedsRealTensors(self.callback.name)
        result = call_foreign(trace, self.callback, self.inputs)
        # An object in the result, such as an array, belongs to one run of the kernel.
        if takes_context or take_call_tensors(result)[1].has_objects:
            self.ctx = None
        return result

    def _needs(self, wanted: Flags) -> tuple[bool, ...]:
        return tuple(at is not None and wanted[at] for at in self.places)

    def _context(self, saved: Sequence[Any]) -> Context:
        ctx = copy.copy(self.ctx)
        assert ctx is not None
        ctx.saved_tensors = tuple(saved)
        return ctx

    def _seeds(self, ctx: Context, places: Any, like: list[Tensor], given: Any) -> list[Any]:
        def seed(at: int) -> Tensor | None:
            if given[at] is None and ctx.materialize_grads:
                return torch.zeros_like(like[at])
            return given[at]

        return [None if at is None else seed(at) for at in places]

    def backward(self, cotangents: Sequence[Tensor | None], wanted: Flags) -> list[Tensor | None]:
        assert self.ctx is not None
        ctx = self._context(self.ctx.to_save)
        ctx.needs_input_grad = self._needs(wanted)
        seeds = self._seeds(ctx, self.result_places, self.outputs, cotangents)
        for i, dtype in enumerate(ctx.output_grad_dtypes or ()):
            if dtype is not None and seeds[i] is not None:
                seeds[i] = seeds[i].to(dtype)
        is_boxed = getattr(self.function, "boxed_grads_call", False)
        result = backward_of(self.function)(ctx, *([seeds] if is_boxed else seeds))
        found = self._unpacked(result, self.places, len(self.inputs))
        return [_fitted(g, x) if flag else None for g, x, flag in zip(found, self.inputs, wanted)]

    def jvp(self, tangents: Sequence[Tensor | None], wanted: Flags) -> list[Tensor | None]:
        assert self.ctx is not None
        ctx = self._context(self.ctx.saved_for_forward or self.ctx.to_save)
        result = self.function.jvp(ctx, *self._seeds(ctx, self.places, self.inputs, tangents))
        found = self._unpacked(result, self.result_places, len(self.outputs))
        return [_fitted(t, y) if flag else None for t, y, flag in zip(found, self.outputs, wanted)]

    def _unpacked(self, result: Any, places: list[int | None], count: int) -> list[Any]:
        items = result if isinstance(result, tuple) else (result,)
        stray = [item for at, item in zip(places, items) if at is None] + [*items[len(places) :]]
        if len(items) < len(places) or any(item is not None for item in stray):
            raise RuntimeError("a rule returned an incorrect number of derivatives")
        by_place = dict(zip(places, items))
        return [by_place.get(i) for i in range(count)]


def _fitted(derivative: Tensor | None, like: Tensor) -> Tensor | None:
    """As autograd does, undo a broadcast and a change of dtype."""
    if derivative is None or Type.of(derivative) == Type.of(like):
        return derivative
    if derivative.is_complex() and not like.is_complex():
        raise RuntimeError("a rule returned a complex derivative for a real tensor")
    return derivative.sum_to_size(like.shape).to(like.device, like.dtype)
