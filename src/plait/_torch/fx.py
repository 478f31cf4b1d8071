"""PyTorch's own graph tools: `make_fx`, `torch.export`, functionalization and Inductor."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from plait._torch.modes import dispatch_mode_count

_C: Any = torch._C


def is_making_fx() -> bool:
    """Return whether `make_fx` or `torch.export` is recording the operators that run."""
    has_proxies = _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None
    return has_proxies or torch.compiler.is_exporting()


def are_values_hidden() -> bool:
    """Return whether operators are recorded or faked, so that Python must not branch on values."""
    if not dispatch_mode_count():
        return False
    return is_making_fx() or _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


class _Paused(threading.local):
    recorder: Any = None  # the proxy mode that `switch_export_modes` has taken away


_paused = _Paused()


def switch_export_modes(on: bool) -> bool:
    """Turn the pre-dispatch modes of `torch.export` on or off, and return the previous setting."""
    was_on = _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch)
    if was_on == on:
        return was_on
    # Arithmetic on a symbolic size would turn the key on again, if the mode stayed on its stack.
    if not on:
        _paused.recorder = torch._ops.unset_mode_pre_dispatch(_C._TorchDispatchModeKey.PROXY)
    elif _paused.recorder is not None:
        torch.utils._python_dispatch._push_mode(_paused.recorder)
        _paused.recorder = None
    _C._dispatch_tls_set_dispatch_key_included(_C.DispatchKey.PreDispatch, on)
    return was_on


@contextlib.contextmanager
def export_modes_resumed() -> Iterator[None]:
    """Run a block that `torch.export` records, if `switch_export_modes` has turned it off."""
    if _paused.recorder is None:
        yield
        return
    with _C._EnablePythonDispatcher():
        switch_export_modes(True)
        try:
            yield
        finally:
            switch_export_modes(False)


def without_mutation(run: Callable[..., Any], inputs: Any, *, keeps_views: bool) -> Any:
    """Return `run(*inputs)`, with each in-place operator replaced by its functional variant.

    Without `keeps_views`, each view operator is replaced too, by its variant that copies.
    """
    wrapped = [torch._to_functional_tensor(x) for x in inputs]
    with _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Functionalize, False):
        torch._enable_functionalization(reapply_views=keeps_views)
        try:
            results = run(*wrapped)
            for result in filter(torch._is_functional_tensor, results):
                torch._sync(result)
        finally:
            torch._disable_functionalization()
    return [
        torch._from_functional_tensor(y) if torch._is_functional_tensor(y) else y for y in results
    ]


def trace_to_fx(function: Callable[..., Any], inputs: Any, decompositions: Any) -> Any:
    """Return the ATen operators that `function` calls as a `GraphModule`, using fake tensors."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    return make_fx(function, decompositions, "fake", _allow_non_fake_inputs=True)(*inputs)


def compile_with_inductor(module: Any, inputs: list[Any]) -> Callable[..., Any]:
    """Compile a `GraphModule` of ATen operators for tensors like `inputs`."""
    from torch._inductor import compile as inductor_compile  # slow to import

    return inductor_compile(module, inputs)
