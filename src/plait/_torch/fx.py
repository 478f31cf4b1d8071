"""PyTorch's own graph tools: `make_fx`, `torch.export`, functionalization and Inductor."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from plait._torch.modes import dispatch_mode_count, paused
from plait._torch.symbols import active_shape_env

_C: Any = torch._C
_modes: Any = torch.utils._python_dispatch


def is_making_fx() -> bool:
    """Return whether `make_fx` or `torch.export` is recording the operators that run."""
    has_proxies = _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None
    return has_proxies or paused.recorder is not None or torch.compiler.is_exporting()


def are_values_hidden() -> bool:
    """Return whether operators are recorded or faked, so that Python must not branch on values."""
    if not dispatch_mode_count():
        return False
    return is_making_fx() or _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def switch_export_modes(on: bool) -> bool:
    """Turn the recorder of `torch.export` on or off, and return the previous setting.

    That of `make_fx` is switched too if it has symbolic sizes, whose arithmetic it would record.
    """
    if on:
        if paused.recorder is not None:
            _modes._push_mode(paused.recorder)
            paused.recorder = None
        return False
    is_exporting = _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch)
    if not is_exporting and not (dispatch_mode_count() and active_shape_env()):
        return False
    recorder = _modes._unset_infra_mode(_C._TorchDispatchModeKey.PROXY)
    paused.recorder = recorder or paused.recorder
    return recorder is not None


@contextlib.contextmanager
def export_modes_resumed() -> Iterator[None]:
    """Run a block that `torch.export` records, if `switch_export_modes` has turned it off."""
    if paused.recorder is None:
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

    # Inductor gives advice on tuning, and calls deprecated functions. Neither is a fault, but where
    # warnings are errors they would end the compilation.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        warnings.filterwarnings("ignore", r"TensorFloat32 tensor cores|\s*Online softmax")
        return inductor_compile(module, inputs)
