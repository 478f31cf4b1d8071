"""The PyTorch modes that send operations to the current trace, and the registries of handlers.

One pair of modes serves every level of nesting. The dispatch mode sees ATen operators, below
autograd, and calls their *handlers*. The function mode sees Python calls, above autograd, and calls
an *override* for the few that never become an operator or must be caught before they do.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from plait import _torch
from plait._torch import python_state, subclasses
from plait._torch.fx import export_modes_resumed
from plait.ir import user_source
from plait.ir.exported_sizes import active_env
from plait.ir.threads import new_lock
from plait.tracing.core.lengths import restore_len, shadow_len
from plait.tracing.core.shapes import with_fixed_sizes
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.core.tracer import Tracer, refuse_wrapper_class

Handler = Callable[..., Any]
H = TypeVar("H", bound=Handler)

_overrides: dict[Any, Handler] = {}
_handlers: dict[Any, Handler] = {}
_choosers: list[Callable[[Any], Handler | None]] = []
_patches: dict[Callable[[], None], str] = {}  # each with the module that it waits for
_patching = new_lock()
_TRACERS = frozenset({Tracer})
_PLAIN_TENSORS = frozenset({Tracer, *subclasses.PLAIN_CLASSES})
_USUAL_OPERANDS = _PLAIN_TENSORS | {int, float, bool, type(None)}


def overrides(*functions: Any) -> Callable[[H], H]:
    """Register `override(trace, function, *args, **kwargs)` for functions, or for their types."""

    def register(override: H) -> H:
        _overrides.update(dict.fromkeys(functions, override))
        return override

    return register


def handles(*names: str) -> Callable[[H], H]:
    """Register `handler(trace, op, args, kwargs)` for these ATen overloads."""

    def register(handler: H) -> H:
        _handlers.update({_torch.aten_operator(name): handler for name in names})
        return handler

    return register


def chooses_handler(chooser: H) -> H:
    """Register `chooser(op)`, which returns a handler or None. No two may claim one operator."""
    _choosers.insert(0, chooser)
    return chooser


def chooses_default_handler(chooser: H) -> H:
    """Register `chooser(op)`, which returns the handler of any operator that no other claims."""
    _choosers.append(chooser)
    return chooser


def before_first_trace(patch: Callable[[], None], module: str = "torch") -> Callable[[], None]:
    """Register a function that patches PyTorch, to be called before the next trace starts.

    The patch is never removed, so it must change nothing outside a trace. It waits until
    `module` has been imported.
    """
    _patches[patch] = module
    return patch


def apply_patches() -> None:
    """Call the functions that `before_first_trace` has registered, if no trace has yet."""
    with _patching:
        for patch, module in reversed([*_patches.items()]):
            if module in sys.modules:
                patch()
                del _patches[patch]


def handler_for(op: Any) -> Handler:
    """Return the handler of an operator overload."""
    if op not in _handlers:
        _handlers[op] = next(filter(None, (choose(op) for choose in _choosers)))
    return _handlers[op]


class _OperatorMode(_torch.DispatchMode):
    """Sends each ATen operator to its handler."""

    @_torch.hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace = tracing.trace
        if trace is None:
            raise _other_thread_error()
        if not trace.options.is_definition:
            trace.source = user_source()
        if not _TRACERS.issuperset(types) and any(map(subclasses.is_wrapper_class, types)):
            _prepare_for_wrappers(trace, args, kwargs)
            return NotImplemented  # PyTorch asks the wrapper next, and we see what that calls
        handler = _handlers.get(op) or handler_for(op)
        if _USUAL_OPERANDS.issuperset(map(type, args)) or all(map(_is_usual, args)):
            return handler(trace, op, args, kwargs or {})
        with subclasses.without_subclass_functions():
            if not (_torch.schema_of(op).is_mutable or op is torch.ops.aten.detach.default):
                args = _without_classes(trace, args)
            return handler(trace, op, args, kwargs or {})


class _FunctionMode(TorchFunctionMode):
    """Sends each Python call that has an override to it, and lets the others through."""

    @_torch.hidden_from_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _PLAIN_TENSORS.issuperset(types) and _has_overrides(types):
            return NotImplemented  # PyTorch asks the subclass next, and we see what that calls
        override = _overrides.get(func) or _overrides.get(type(func))
        if override is not None:
            return override(tracing.trace, func, *args, **(kwargs or {}))
        try:
            return func(*args, **kwargs) if kwargs else func(*args)
        except (RuntimeError, TypeError) as error:
            trace = tracing.trace
            is_for_sizes = trace and trace.shapes is not None and _torch.needs_fixed_sizes(error)
            if not is_for_sizes and not python_state.is_argument_error(error):
                raise
        leaves, structure = _torch.flatten_tree((args, kwargs or {}))
        # A stand-in for an int passes for one, as a symbolic size does.
        leaves = [int(x) if x.__class__ is int else x for x in leaves]
        args, kwargs = structure.unflatten(map(with_fixed_sizes, leaves))
        return func(*args, **kwargs)


def _is_usual(operand: Any) -> bool:
    """Return whether an operand is a number, a plain tensor or a list of those."""
    return _USUAL_OPERANDS.issuperset(map(type, operand if type(operand) is list else (operand,)))


def _without_classes(trace: Trace, operand: Any) -> Any:
    """Replace each subclass's tensor with a plain tracer, since a handler may compute `x * y`."""
    if type(operand) in (tuple, list):
        return type(operand)([_without_classes(trace, x) for x in operand])
    if not isinstance(operand, Tensor) or subclasses.is_plain_class(type(operand)):
        return operand
    with _torch.without_torch_function():
        if operand.layout != torch.strided:
            return operand
        with torch.inference_mode(operand.is_inference()):
            return Tracer.of(trace.view_of(operand)).requires_grad_(operand.requires_grad)


def _has_overrides(types: Any) -> bool:
    """Return whether one of `types` has a `__torch_function__` that has yet to see the call."""
    is_plain = all(map(subclasses.is_plain_class, types))
    return not is_plain and subclasses.are_subclass_functions_enabled()


def _prepare_for_wrappers(trace: Trace, args: Any, kwargs: Any) -> None:
    """Check that a wrapper subclass's operator can be traced through the wrapper's inner tensors.

    Autograd differentiates the operator that the wrapper was given, and not those that it calls,
    which may round, for example. So the derivative must come from the tape, which can give only
    that of reverse mode, and only for plain tensors.
    """
    is_forward = _torch.has_dual_level() or any(x.options.is_forward for x in trace.lineage())
    for x in _torch.flatten_tree((args, kwargs))[0]:
        if isinstance(x, Tensor) and subclasses.is_wrapper_class(type(x)):
            parts = [x, *_torch.flatten_tree(subclasses.attributes_of(x))[0]]
            is_tracked = any(isinstance(part, Tensor) and part.requires_grad for part in parts)
            if is_forward or (is_tracked and torch.is_grad_enabled()):
                refuse_wrapper_class(type(x))
        elif isinstance(x, Tensor) and x.requires_grad:
            trace.findings.has_hooks = True


def _other_thread_error() -> RuntimeError:
    return RuntimeError("plait traces on one thread, but PyTorch carried the trace to another.")


_OPERATOR_MODE, _FUNCTION_MODE = _OperatorMode(), _FunctionMode()


def is_recording_operators() -> bool:
    """Return whether operators go to a trace. They do not inside a handler."""
    return _OPERATOR_MODE in _torch.dispatch_modes()


class Recording:
    """A context in which PyTorch's operations go to `trace`.

    PyTorch pops a mode while its handler runs, so a handler enters this again to trace the
    operations that it calls. The modes are pushed directly, because their own `with` sets flags
    that all threads share.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def __enter__(self) -> Trace:
        if _patches and tracing.trace is None:
            apply_patches()
        self.outer, tracing.trace = tracing.trace, self.trace
        self.pushes_operators = _OPERATOR_MODE not in _torch.dispatch_modes()
        self.pushes_functions = _FUNCTION_MODE not in _torch.function_modes()
        if self.pushes_operators:
            _torch.push_dispatch_mode(_OPERATOR_MODE)
        if self.pushes_functions:
            _torch.insert_function_mode(_FUNCTION_MODE)
        # A GPU's backward pass would leave this thread. `inference_mode(False)` allows that again.
        self.had_threads = _torch.is_multithreaded_backward()
        if self.had_threads:
            _torch.set_multithreaded_backward(False)
        if self.outer is None:
            self.settings = _apply_settings(hooks_off=True, cast_cache=False)
            shapes = self.trace.shapes
            self.shadowed = shadow_len(shapes.len_callers) if shapes else []
            self.pauses_dynamo = _torch.dynamo_pause.begin()
            # `torch.export` records the graph later, when it runs, and must not see the tracers.
            self.was_exporting = _torch.switch_export_modes(False)
        return self.trace

    def __exit__(self, *exception: object) -> None:
        if self.outer is None:
            restore_len(self.shadowed)
            _apply_settings(*self.settings)
            if self.was_exporting:
                _torch.switch_export_modes(True)
            if self.pauses_dynamo:
                _torch.dynamo_pause.end()
        if self.had_threads:
            _torch.set_multithreaded_backward(True)
        if self.pushes_functions:
            _torch.remove_function_mode()
        if self.pushes_operators:
            _torch.pop_dispatch_mode()
        tracing.trace = self.outer


def _apply_settings(hooks_off: bool, cast_cache: bool) -> tuple[bool, bool]:
    """Set two features that would leak a tracer, and return their previous settings.

    They are saved-tensor hooks and autocast's cache.
    """
    previous = _torch.suspend_saved_tensor_hooks(hooks_off), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(cast_cache)
    return previous


@contextlib.contextmanager
def untraced_with_other_modes() -> Iterator[None]:
    """Like `untraced`, but other dispatch modes, such as that of `make_fx`, stay active."""
    others = [mode for mode in _torch.dispatch_modes() if mode is not _OPERATOR_MODE]
    with untraced():
        for mode in others:
            _torch.push_dispatch_mode(mode)
        env = active_env()
        try:
            with export_modes_resumed(), env.recording() if env else contextlib.nullcontext():
                yield
        finally:
            for _ in others:
                _torch.pop_dispatch_mode()


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Run a block outside every trace and every mode, so that it computes with real tensors."""
    outer, tracing.trace = tracing.trace, None
    try:
        with _torch.pristine_dispatcher():
            yield
    finally:
        tracing.trace = outer
