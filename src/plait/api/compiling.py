"""`compile` and `memory_efficient_fusion`."""

import functools
from collections.abc import Callable
from typing import Any, Literal, overload

import numpy as np
from torch import nn

from plait import _torch, backends
from plait.api import patterns
from plait.api.compiled_calls import CompiledCall, WithGradients
from plait.api.fresh_objects import ObjectHistory
from plait.api.wrapper import F, Wrapper
from plait.ir import located, user_source, warn_once
from plait.jit.cache import TraceCache
from plait.jit.entry import CacheEntry, Miss, metadata_of
from plait.jit.reasons import UserCall
from plait.tracing.core.real_tensors import needs_real_tensors
from plait.tracing.interop.eager_fallback import should_run_eagerly
from plait.tracing.numbers.calls import Refusal, is_recording
from plait.tracing.numbers.history import NumberHistory

BackendName = Literal["auto", "native", "inductor", "aten"]

_MOST_SHORTCUTS = 4
_INSIDE_TORCH = (
    "compile: inside one of PyTorch's own transforms, the function runs uncompiled.",
    "Use plait's transform of the same name.",
)


# A compiled module is typed as its original, not as `nn.Module`, so that type checkers accept
# `model = compile(model)` and calls of the original's methods. Both work.
@overload
def compile(
    fn: F, backend: BackendName = "auto", *, check: bool = False, dynamic: bool | None = None
) -> F: ...
@overload
def compile(
    fn: None = None,
    backend: BackendName = "auto",
    *,
    check: bool = False,
    dynamic: bool | None = None,
) -> Callable[[F], F]: ...
def compile(
    fn: Any = None,
    backend: BackendName = "auto",
    *,
    check: bool = False,
    dynamic: bool | None = None,
) -> Any:
    """Compile a function or a module. It may be applied inside or outside any other transform.

    The first call traces `fn` to a graph, and later calls run the compiled graph. `fn` is traced
    again only when something that it depends on has changed: the arguments' structure or dtypes,
    or an object or a flag that it can reach. A size or a number that changes becomes an input.

    For a module, the result is a wrapper module that shares its parameters and forwards attribute
    access to it. Type checkers see it as the original's class, but `isinstance` does not.

    Args:
        fn: The function or module. Without it, the result is a decorator with these options.
        backend: `"native"` makes kernels with one example in each SIMD lane or CUDA thread,
            `"inductor"` hands the graph to Inductor, and `"aten"` calls PyTorch's kernels.
            `"auto"` is `"native"` on the CPU and `"inductor"` on CUDA.
        check: Whether to run the Python on every call, and raise if a change went unnoticed.
        dynamic: When a size or a number becomes an input of the graph, so that another value
            needs no new trace. `None` means once it has changed, `True` from the first call, and
            `False` never.

    Example:
        >>> @plait.compile
        ... def energy(x):
        ...     return x.square().sum()
        >>> plait.grad(energy)(torch.tensor([1.0, 2.0]))
        tensor([2., 4.])
    """
    if backend not in backends.NAMES:
        problem = f"compile: unknown backend {backend!r}."
        raise ValueError(located(problem, f"Choose one of {', '.join(map(repr, backends.NAMES))}."))
    if dynamic is not None and type(dynamic) is not bool:
        raise TypeError(located(f"compile: dynamic must be True, False or None, got {dynamic!r}."))
    if fn is None:
        return functools.partial(compile, backend=backend, check=check, dynamic=dynamic)
    if not callable(fn):
        raise TypeError(located(f"Expected a function to compile, got {type(fn).__name__}."))
    compiled = Compiled(fn, backend, check, dynamic)
    return CompiledModule(fn, compiled) if isinstance(fn, nn.Module) else compiled


def memory_efficient_fusion(fn: F, **options: Any) -> F:
    """functorch's name for `compile`. A backward pass recomputes cheap values to save memory.

    `backend`, `check` and `dynamic` mean what they do for `compile`. functorch's other options are
    accepted and ignored.
    """
    return compile(fn, **{x: options[x] for x in ("backend", "check", "dynamic") if x in options})


class Compiled(Wrapper):
    """A compiled function. It keeps a trace for each combination of argument types and guards."""

    def __init__(
        self,
        fn: Callable[..., Any],
        backend: backends.Choice,
        check: bool,
        dynamic: bool | None = None,
    ) -> None:
        super().__init__(fn)
        self.recipe = Compiled, (fn, backend, check, dynamic), {}
        self.fn, self.backend, self.check, self.dynamic = fn, backend, check, dynamic
        self.traces = TraceCache(backend, check, dynamic, vars(self)["__name__"])
        self.derived = {}
        self._numbers, self._objects = NumberHistory(dynamic, check), ObjectHistory()
        # The fast path: the latest cache hits, each with whether its call had keyword arguments,
        # and generated code that flattens the arguments and unflattens the results.
        self._shortcuts: tuple[tuple[CacheEntry, bool, Any, Any], ...] = ()

    @_torch.hidden_from_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _torch.is_inside_torch_transform():  # its wrapped tensors cannot be traced
            warn_once(*_INSIDE_TORCH, user_source())
            return self.fn(*args, **kwargs)
        return self.traces.monitor.run(self._call, self.fn, args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            tree, tried = (args, kwargs) if kwargs else args, None
            for entry, has_kwargs, match, fill in self._shortcuts:
                tensors = match(tree) if has_kwargs is bool(kwargs) else None
                if tensors is not None and entry.matches_quickly(tensors):
                    if not entry.has_guards:
                        return fill(entry.run(tensors))
                    if not self.traces.monitor.budget.is_spent:
                        outcome = entry.run_guarded(tensors)
                        if not isinstance(outcome, Miss):
                            return fill(outcome)
                        tried = outcome
                    break  # the cache puts the entry that is valid first
            if is_recording() and isinstance(self.backend, str):
                return self.fn(*args, **kwargs)  # a trace of its own would keep the stand-ins
            return self._call_cache(args, kwargs, tried)
        except RuntimeError as error:
            if not should_run_eagerly(error):
                raise
            return self.fn(*args, **kwargs)
        except Refusal as refusal:
            (kind,) = refusal.args
        return self._call_without(kind, args, kwargs)

    def _call_without(self, kind: type | None, args: Any, kwargs: Any) -> Any:
        """Make a call again, without the stand-ins for this class, or with None without any."""
        numbers = self._numbers
        before = numbers.is_enabled, numbers.follows_ints
        if kind is not int:
            self._objects.refused.add(id(np.ndarray))
        if kind is not np.ndarray:
            numbers.refuse(kind)
        try:
            return self._call(args, kwargs)
        except BaseException:
            numbers.is_enabled, numbers.follows_ints = before  # the stand-ins were not to blame
            raise

    def _call_cache(self, args: tuple[Any, ...], kwargs: dict[str, Any], tried: Miss | None) -> Any:
        call = CompiledCall(self.fn, args, kwargs, self._numbers, self._objects)
        invocation = UserCall(self.fn, args, kwargs, call.opened.parts_of)
        try:
            results, skeleton, reused = self.traces.call(*call.for_cache(), invocation, tried)
        except BaseException as error:
            call.numbers.rewind(isinstance(error, RuntimeError) and needs_real_tensors(error))
            raise
        if (traced := call.numbers.first_result) and call.opened.candidates:
            # If such objects turn out to be fresh, their sizes and numbers have a history already.
            forced = CompiledCall(
                self.fn, args, kwargs, self._numbers, self._objects, is_forced=True
            )
            self.traces.sizes.generalised(metadata_of(forced.for_cache()[2]))
        if type(result := (traced or skeleton).fill(results)) is WithGradients:
            return result.deliver(call.tensors)
        if reused is not None:
            self._add_shortcut(reused, call)
        return result

    def _add_shortcut(self, entry: CacheEntry, call: CompiledCall) -> None:
        if entry.patterns is None:
            entry.patterns = call.matcher(), patterns.filler(entry.static)
        match, fill = entry.patterns
        if match is not None:
            others = [x for x in self._shortcuts if x[0] is not entry]
            others = [x for x in others if not x[0].snapshot.is_outdated][: _MOST_SHORTCUTS - 1]
            self._shortcuts = ((entry, call.has_kwargs, match, fill), *others)

    def prepare(self, args: Any, kwargs: Any) -> CompiledCall:
        """Return a call as the cache sees it, for `explain`."""
        return CompiledCall(self.fn, args, kwargs, self._numbers, self._objects)


class _Forward:
    """`CompiledModule.forward`, with the original's signature, by which export names the inputs."""

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return lambda module, /, *args, **kwargs: module.compiled(*args, **kwargs)
        compiled = module.compiled

        def forward(*args: Any, **kwargs: Any) -> Any:
            return compiled(*args, **kwargs)

        forward.__wrapped__ = compiled.fn.forward  # type: ignore[attr-defined]
        return forward


class CompiledModule(nn.Module):
    """A module whose calls are compiled. It shares the original's parameters and their names."""

    def __init__(self, module: nn.Module, compiled: Compiled) -> None:
        super().__init__()
        _torch.share_state(self, module)
        self.training = module.training
        self.compiled = compiled

    forward = _Forward()

    def train(self, mode: bool = True) -> "CompiledModule":
        self.compiled.fn.train(mode)  # type: ignore[attr-defined]
        self.training = mode
        return self

    def __getattr__(self, name: str) -> Any:
        if "compiled" not in vars(self):
            return super().__getattr__(name)
        return getattr(self.compiled.fn, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # The wrapper's own attributes are those of every module, such as the kind of its hooks.
        is_own = name in vars(self) or "compiled" not in vars(self)
        if not is_own or (name == "training" and "compiled" in vars(self)):
            setattr(self.compiled.fn, name, value)
        if is_own:
            super().__setattr__(name, value)
