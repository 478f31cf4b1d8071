"""Running programs that were written for `torch.func` and `functorch`, unchanged."""

import functools
import importlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

import plait
from plait import aot

__all__ = ["install", "uninstall"]

# In these modules, each name that plait also has is replaced.
_NAMESAKES = ("torch.func", "functorch", "functorch.einops", "functorch.experimental")
_CONTROL_FLOW = "torch._higher_order_ops"
# What functorch's deprecation warnings recommend, where it is not the namesake in `torch.func`.
_SUCCESSORS = {
    "vmap": "torch.vmap",
    "make_functional": "torch.func.functional_call",
    "make_functional_with_buffers": "torch.func.functional_call",
    "combine_state_for_ensemble": "torch.func.stack_module_state",
}

_originals: list[tuple[Any, str, Any]] = []
_lock = threading.Lock()


def install() -> None:
    """Make PyTorch's function transforms and control-flow operators mean plait's.

    Call it before importing their users: `from torch.func import vmap` keeps what it found.
    A second call changes nothing.
    """
    with _lock:
        if _originals:
            return
        # Everything is imported first, so that PyTorch's modules keep each other's originals.
        for module, name, ours in list(_replacements()):
            _originals.append((module, name, getattr(module, name)))
            setattr(module, name, ours)


def uninstall() -> None:
    """Undo `install`. Names that were imported in between go on meaning plait."""
    with _lock:
        while _originals:
            setattr(*_originals.pop())


def _replacements() -> Iterator[tuple[Any, str, Any]]:
    transforms = {name: getattr(plait, name) for name in plait.__all__ if name != "compile"}
    control = {"cond": plait.cond, "while_loop": while_loop, "scan": scan, "map": map}
    tables: dict[str, dict[str, Any]] = {
        **dict.fromkeys(_NAMESAKES, transforms),
        "functorch.compile": {name: getattr(aot, name) for name in aot.__all__},
        "functorch.experimental.control_flow": control,
        "torch": {"vmap": plait.vmap, "cond": plait.cond, "while_loop": while_loop},
        _CONTROL_FLOW: control,
        **{f"{_CONTROL_FLOW}.{name}": {name: ours} for name, ours in control.items()},
    }
    for path, table in tables.items():
        module = importlib.import_module(path)
        for name, ours in table.items():
            if callable(theirs := vars(module).get(name)):
                yield module, name, _in_place_of(theirs, name, ours)


def _in_place_of(theirs: Any, name: str, ours: Any) -> Any:
    @functools.wraps(ours)
    def deprecated(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            warnings.warn(  # programs filter it by its first words
                f"We've integrated functorch into PyTorch: `functorch.{name}` is deprecated. "
                f"Please use `{_SUCCESSORS.get(name, f'torch.func.{name}')}` instead.",
                FutureWarning,
                stacklevel=2,
            )
        return ours(*args, **kwargs)

    @functools.wraps(ours)
    def partition(*args: Any, **options: Any) -> Any:
        # `torch.compile` imports it from there too, and calls it with options that plait has not.
        return (ours if set(options) <= {"num_fwd_outputs"} else theirs)(*args, **options)

    if theirs.__module__.endswith(".deprecated"):
        return deprecated
    return partition if name.endswith("_partition") else ours


# PyTorch's names for the parameters


def while_loop(
    cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Any
) -> Any:
    return plait.while_loop(cond_fn, body_fn, carried_inputs)


def scan(
    combine_fn: Callable[..., Any], init: Any, xs: Any, *, dim: int = 0, reverse: bool = False
) -> Any:
    return plait.scan(combine_fn, init, xs, dim=dim, reverse=reverse)


def map(f: Callable[..., Any], xs: Any, *args: Any) -> Any:
    return plait.scan(lambda _, x: (None, f(x, *args)), None, xs)[1]
