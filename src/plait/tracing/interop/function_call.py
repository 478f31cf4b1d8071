"""Calling the methods of an `autograd.Function`, with the `ctx` and the checks of eager code."""

import copy
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from plait import _torch
from plait._torch.subclasses import set_attributes, without_subclass_functions
from plait.ir import Flags, Type
from plait.tracing.core import subclasses
from plait.tracing.core.real_tensors import NeedsRealTensors
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.core.tracer import Tracer, View, change_class
from plait.tracing.core.trees import take_call_tensors
from plait.tracing.interop.external_state import ExternalState
from plait.tracing.interop.foreign_calls import Invocation, call_foreign, try_tracing

_ONCE = once_differentiable(lambda ctx: None).__code__


class Context(FunctionCtx):
    """The `ctx` that the methods get. PyTorch's own allows one backward pass, not several."""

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
        """Do nothing: the saved tensors are released when the trace ends."""


def implements(function: Any, method: str) -> bool:
    """Return whether a Function class overrides this method."""
    return getattr(function, method) is not getattr(torch.autograd.Function, method)


def backward_of(function: Any) -> Any:
    """Return the Function's `backward` or its synonym `vjp`, or None if it has neither."""
    names = [name for name in ("backward", "vjp") if implements(function, name)]
    return getattr(function, names[0]) if names else None


def is_once_differentiable(method: Any) -> bool:
    """Return whether `method` has the `once_differentiable` decorator, at any depth."""
    while method is not None and getattr(method, "__code__", None) is not _ONCE:
        method = getattr(method, "__wrapped__", None)
    return method is not None


def _tensor_positions(items: Sequence[Any]) -> list[int | None]:
    """Return the position of each item among all tensors in `items`, or None if it is no tensor.

    Tensors nested in containers are counted too.
    """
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
    """Return the position of this very tensor in `among`, or None."""
    return next((i for i, other in enumerate(among) if other is tensor), None)


def requiring_grad(x: Tensor) -> Tensor:
    """Return the tracer `x` if it requires grad, and otherwise a leaf on its memory that does."""
    assert tracing.trace is not None
    with without_subclass_functions():
        if x.requires_grad:
            return x
        leaf = Tracer.of(tracing.trace.view_of(x)).requires_grad_()
        if found := subclasses.class_of(x):
            change_class(leaf, found[0])
            set_attributes(leaf, found[1])
    return leaf


class FunctionCall:
    """One call of a Function in a trace.

    `inputs` and `outputs` are the tensors in its arguments and in its result, including nested
    ones. All flags and lists of derivatives have an item for each of those.
    """

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.outputs: list[Tensor] = []
        self.inputs, arguments = take_call_tensors((args, kwargs))
        has_jvp = implements(function, "jvp")
        self.callback = Invocation(function.apply, function.__name__, arguments, has_jvp)
        self.places = _tensor_positions(args)
        # Autograd does not look into containers.
        self.differentiable_inputs = tuple(
            i in self.places and Type.of(x).is_differentiable for i, x in enumerate(self.inputs)
        )
        self.ctx: Context | None = Context()

    def forward(self, trace: Trace, wanted: Flags) -> None:
        """Trace the Function's forward. `wanted` flags the inputs that need a gradient.

        If it needs real tensors it becomes one foreign node, and `ctx` may then be None.
        """
        ctx = self.ctx
        assert ctx is not None
        ctx.needs_input_grad = self._needs(wanted)
        views = [trace.view_of(x) for x in self.inputs]
        before = [view.read() for view in views]
        external = ExternalState(trace, self.inputs)
        result = self._trace_forward(trace, ctx, external)
        self.has_hidden_inputs = external.has_hidden_inputs(self.callback.arguments.leaves)
        if self.ctx and implements(self.function, "setup_context"):
            with torch.no_grad():
                self.function.setup_context(ctx, self.args, result)
        self.outputs, self.result = take_call_tensors(result)
        self.result_places = _tensor_positions(result if isinstance(result, tuple) else [result])
        self.differentiable_outputs = tuple(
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

    def _trace_forward(self, trace: Trace, ctx: Context, external: ExternalState) -> Any:
        """Return the traced result of `forward`, or else that of a foreign node."""
        takes_context = not implements(self.function, "setup_context")
        args = (ctx, *self.args) if takes_context else self.args
        returned = []
        with try_tracing(trace, self.inputs), torch.no_grad():
            returned.append(self.function.forward(*args, **self.kwargs))
        external.materialize_constants([returned, vars(ctx), self.inputs])
        if returned:
            return returned[0]
        if external.has_hidden_inputs(self.callback.arguments.leaves):
            raise NeedsRealTensors(self.callback.name)
        result = call_foreign(trace, self.callback, self.inputs)
        # A foreign node fills no `ctx`. `setup_context` can, unless the result has an object such
        # as an array, which belongs to one run of the node.
        if takes_context or take_call_tensors(result)[1].has_objects:
            self.ctx = None
        return result

    def _needs(self, wanted: Flags) -> tuple[bool, ...]:
        return tuple(at is not None and wanted[at] for at in self.places)

    def _context(self, saved: Sequence[Any], varying: Flags, is_tracked: bool) -> Context:
        """Return a `ctx` for one rule. If `is_tracked`, what has a derivative requires grad there.

        That is the outputs and the `varying` inputs. In eager code they do, so a rule may detach
        any tensor that does not, as `torch.autograd.functional.vjp` does.
        """
        ctx = copy.copy(self.ctx)
        assert ctx is not None
        live = [
            *compress(self.inputs, varying),
            *compress(self.outputs, self.differentiable_outputs),
        ]

        def seen(x: Any) -> Any:
            is_live = is_tracked and isinstance(x, Tracer) and position(x, live) is not None
            return requiring_grad(x) if is_live else x

        vars(ctx).update({name: seen(x) for name, x in vars(ctx).items()})
        ctx.saved_tensors = tuple(map(seen, saved))
        return ctx

    def _seeds(self, ctx: Context, places: Any, like: list[Tensor], given: Any) -> list[Any]:
        """Return the seeds as a rule takes them, with zeros for missing ones if `ctx` says so."""

        def seed(at: int) -> Tensor | None:
            if given[at] is None and ctx.materialize_grads:
                return torch.zeros_like(like[at])
            return given[at]

        return [None if at is None else seed(at) for at in places]

    def backward(
        self, cotangents: Sequence[Tensor | None], wanted: Flags, is_tracked: bool
    ) -> list[Tensor | None]:
        """Call the Function's `backward`, and return the cotangents of the `wanted` inputs."""
        assert self.ctx is not None
        ctx = self._context(self.ctx.to_save, wanted, is_tracked)
        ctx.needs_input_grad = self._needs(wanted)
        seeds = self._seeds(ctx, self.result_places, self.outputs, cotangents)
        for i, dtype in enumerate(ctx.output_grad_dtypes or ()):
            if dtype is not None and seeds[i] is not None:
                seeds[i] = seeds[i].to(dtype)
        is_boxed = getattr(self.function, "boxed_grads_call", False)
        result = backward_of(self.function)(ctx, *([seeds] if is_boxed else seeds))
        found = self._unpacked(result, self.places, len(self.inputs))
        return [
            _conformed(g, x) if flag else None for g, x, flag in zip(found, self.inputs, wanted)
        ]

    def jvp(
        self, tangents: Sequence[Tensor | None], wanted: Flags, is_tracked: bool
    ) -> list[Tensor | None]:
        """Call the Function's `jvp`, and return the tangents of the `wanted` outputs."""
        assert self.ctx is not None
        varying = tuple(t is not None for t in tangents)
        ctx = self._context(self.ctx.saved_for_forward or self.ctx.to_save, varying, is_tracked)
        result = self.function.jvp(ctx, *self._seeds(ctx, self.places, self.inputs, tangents))
        found = self._unpacked(result, self.result_places, len(self.outputs))
        return [
            _conformed(t, y) if flag else None for t, y, flag in zip(found, self.outputs, wanted)
        ]

    def _unpacked(self, result: Any, places: list[int | None], count: int) -> list[Any]:
        """Check a rule's result, and return a derivative or None for each of `count` tensors."""
        items = result if isinstance(result, tuple) else (result,)
        stray = [item for at, item in zip(places, items) if at is None] + [*items[len(places) :]]
        if len(items) < len(places) or any(item is not None for item in stray):
            raise RuntimeError("a rule returned an incorrect number of derivatives")
        by_place = dict(zip(places, items))
        return [by_place.get(i) for i in range(count)]


def _conformed(derivative: Tensor | None, like: Tensor) -> Tensor | None:
    """Convert a derivative to the type of `like` as autograd does, by summing and casting."""
    if derivative is None or Type.of(derivative) == Type.of(like):
        return derivative
    if derivative.is_complex() and not like.is_complex():
        raise RuntimeError("a rule returned a complex derivative for a real tensor")
    return derivative.sum_to_size(like.shape).to(like.device, like.dtype)
