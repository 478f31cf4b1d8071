"""Run programs that were written for `torch.func` and `functorch` on plait, unchanged."""

import functools
import importlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from plait import aot
from plait.api import (
    branches,
    gradients,
    inspection,
    jacobians,
    loops,
    mapping,
    modules,
    rearranging,
    stateless,
)

__all__ = ["install", "uninstall"]

# Each of `_TRANSFORMS` replaces the attribute of the same name in each of these modules.
_TRANSFORM_MODULES = ("torch.func", "functorch", "functorch.einops", "functorch.experimental")
_TRANSFORMS: tuple[Callable[..., Any], ...] = (
    gradients.grad,
    gradients.grad_and_value,
    gradients.jvp,
    gradients.linearize,
    gradients.vjp,
    inspection.debug_unwrap,
    inspection.functionalize,
    inspection.make_fx,
    jacobians.hessian,
    jacobians.jacfwd,
    jacobians.jacrev,
    mapping.chunk_vmap,
    mapping.vmap,
    modules.functional_call,
    modules.replace_all_batch_norm_modules_,
    modules.stack_module_state,
    rearranging.rearrange,
    stateless.FunctionalModule,
    stateless.FunctionalModuleWithBuffers,
    stateless.combine_state_for_ensemble,
    stateless.make_functional,
    stateless.make_functional_with_buffers,
)
_CONTROL_FLOW = "torch._higher_order_ops"
# What functorch's deprecation warnings recommend, if not the same name in `torch.func`.
_SUCCESSORS = {
    "vmap": "torch.vmap",
    "make_functional": "torch.func.functional_call",
    "make_functional_with_buffers": "torch.func.functional_call",
    "combine_state_for_ensemble": "torch.func.stack_module_state",
}

_originals: list[tuple[Any, str, Any]] = []
_lock = threading.Lock()


def install() -> None:
    """Replace PyTorch's function transforms and control-flow operators with plait's.

    Call it before importing code that uses them: `from torch.func import vmap` binds whichever
    function is there at the time. A second call changes nothing.

    Example:
        >>> plait.compat.install()
        >>> torch.func.vmap is plait.vmap
        True
        >>> plait.compat.uninstall()
    """
    with _lock:
        if _originals:
            return
        # Import every module before patching any, so that they import each other's originals.
        for module, name, ours in list(_replacements()):
            _originals.append((module, name, getattr(module, name)))
            setattr(module, name, ours)


def uninstall() -> None:
    """Undo `install`. Names that were imported in between still refer to plait's functions."""
    with _lock:
        while _originals:
            setattr(*_originals.pop())


def _replacements() -> Iterator[tuple[Any, str, Any]]:
    """Yield `(module, name, replacement)` for each attribute that `install` sets."""
    transforms = {ours.__name__: ours for ours in _TRANSFORMS}
    control = {"cond": branches.cond, "while_loop": while_loop, "scan": scan, "map": map}
    tables: dict[str, dict[str, Any]] = {
        **dict.fromkeys(_TRANSFORM_MODULES, transforms),
        "functorch.compile": {name: getattr(aot, name) for name in aot.__all__},
        "functorch.experimental.control_flow": control,
        "torch": {"vmap": mapping.vmap, "cond": branches.cond, "while_loop": while_loop},
        _CONTROL_FLOW: control,
        **{f"{_CONTROL_FLOW}.{name}": {name: ours} for name, ours in control.items()},
    }
    for path, table in tables.items():
        module = importlib.import_module(path)
        for name, ours in table.items():
            if callable(theirs := vars(module).get(name)):
                yield module, name, _in_place_of(theirs, name, ours)


def _in_place_of(theirs: Any, name: str, ours: Any) -> Any:
    """Return `ours`, wrapped where callers rely on a warning or on options of `theirs`."""

    @functools.wraps(ours)
    def deprecated(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            warnings.warn(  # programs filter this warning by its first words
                f"We've integrated functorch into PyTorch: `functorch.{name}` is deprecated. "
                f"Please use `{_SUCCESSORS.get(name, f'torch.func.{name}')}` instead.",
                FutureWarning,
                stacklevel=2,
            )
        return ours(*args, **kwargs)

    @functools.wraps(ours)
    def partition(*args: Any, **options: Any) -> Any:
        # `torch.compile` imports the same name, and passes options that plait does not support.
        return (ours if set(options) <= {"num_fwd_outputs"} else theirs)(*args, **options)

    if theirs.__module__.endswith(".deprecated"):
        return deprecated
    return partition if name.endswith("_partition") else ours


# plait's control flow, with PyTorch's names for the parameters.


def while_loop(
    cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Any
) -> Any:
    return loops.while_loop(cond_fn, body_fn, carried_inputs)


def scan(
    combine_fn: Callable[..., Any], init: Any, xs: Any, *, dim: int = 0, reverse: bool = False
) -> Any:
    return loops.scan(combine_fn, init, xs, dim=dim, reverse=reverse)


def map(f: Callable[..., Any], xs: Any, *args: Any) -> Any:
    return loops.scan(lambda _, x: (None, f(x, *args)), None, xs)[1]
