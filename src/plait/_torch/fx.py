"""PyTorch's own graph tools: `make_fx`, `torch.export`, functionalization and Inductor."""

from collections.abc import Callable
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


def switch_export_modes(on: bool) -> bool:
    """Turn the pre-dispatch modes of `torch.export` on or off, and return the previous setting."""
    was_on = _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch)
    if was_on != on:
        _C._dispatch_tls_set_dispatch_key_included(_C.DispatchKey.PreDispatch, on)
    return was_on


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
