"""The global flags by which matrix products and convolutions choose their kernels.

PyTorch has two interfaces for the precision of float32. A getter of the older one raises once the
two disagree, so flags are read through the newer one, and are set so that they keep agreeing.
"""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_C: Any = torch._C
_read, _write = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
_RESOLVED = {"none": "ieee", "ieee": "ieee", "tf32": "tf32", "bf16": "bf16"}
_LINEAR_ALGEBRA = re.compile("linalg|cholesky|solve|lu_?unpack|ormqr", re.IGNORECASE)
_CONVOLUTIONS = ("cuda", "conv"), ("cuda", "rnn"), ("mkldnn", "conv"), ("mkldnn", "rnn")
_has_older_getter = True


class GlobalFlag(NamedTuple):
    """How to read a flag, and to set it. `set` returns a function that undoes its change."""

    read: Callable[[], Any]
    set: Callable[[Any], Callable[[], Any]]


def _set_float32(
    places: tuple[tuple[str, str], ...], older: str, older_value: Any, values: tuple[str, ...]
) -> Callable[[], None]:
    """Give each `(back end, operator)` its value, and the `older` flag the one that agrees."""
    before, set_older = [_read(*place) for place in places], getattr(_C, f"_set_{older}")
    older_before = None
    with contextlib.suppress(RuntimeError):  # the program uses the newer interface
        older_before = getattr(_C, f"_get_{older}")()
        set_older(older_value)
    for place, value in zip(places, values):
        _write(*place, value)

    def undo() -> None:
        if older_before is not None:
            set_older(older_before)
        for place, value in zip(places, before):
            _write(*place, "none")  # the getter does not tell whether it had inherited its value
            if _read(*place) != value:
                _write(*place, value)

    return undo


def _read_matmul() -> tuple[str, ...]:
    """Every compiled call with a product reads this, and the older getter is the faster by far."""
    global _has_older_getter
    try:
        if _has_older_getter and _C._get_float32_matmul_precision() == "highest":
            return "ieee", "ieee"
    except RuntimeError:  # the program uses the newer interface, and raising is slow
        _has_older_getter = False
    return _RESOLVED[_read("cuda", "matmul")], _RESOLVED[_read("mkldnn", "matmul")]


def _set_matmul(values: tuple[str, ...]) -> Callable[[], None]:
    older = "highest" if values[0] == "ieee" else "medium" if values[1] == "bf16" else "high"
    places = ("cuda", "matmul"), ("mkldnn", "matmul")
    return _set_float32(places, "float32_matmul_precision", older, values)


def _set_convolution(values: tuple[str, ...]) -> Callable[[], None]:
    return _set_float32(_CONVOLUTIONS, "cudnn_allow_tf32", values[0] == "tf32", values)


def _plain(name: str) -> GlobalFlag:
    read, write = getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")

    def set_to(value: Any) -> Callable[[], Any]:
        before = read()
        write(*value) if type(value) is tuple else write(value)
        return functools.partial(set_to, before)

    return GlobalFlag(read, set_to)


PRECISION_FLAGS = {
    # The values of the first two have an item for CUDA, and then one for the CPU.
    "matmul": GlobalFlag(_read_matmul, _set_matmul),
    "convolution": GlobalFlag(
        lambda: tuple([_RESOLVED[_read(*place)] for place in _CONVOLUTIONS]), _set_convolution
    ),
    "cudnn": _plain("cudnn_enabled"),
    "cudnn_deterministic": _plain("cudnn_deterministic"),
    "float16_accumulation": _plain("cublas_allow_fp16_accumulation"),
    "float16_reduction": _plain("cublas_allow_fp16_reduced_precision_reduction"),
    "bfloat16_reduction": _plain("cublas_allow_bf16_reduced_precision_reduction"),
}


def avoids_tf32(name: str) -> bool:
    """Return whether PyTorch turns TF32 off in the operator or the autograd node of this name."""
    return _LINEAR_ALGEBRA.search(name) is not None


def is_tf32_suspended() -> bool:
    """Return whether autograd is in a formula that turns TF32 off. No flag shows that."""
    node = _C._current_autograd_node()
    is_builtin = node is not None and not isinstance(node, torch.autograd.function.FunctionCtx)
    return is_builtin and avoids_tf32(node.name())
