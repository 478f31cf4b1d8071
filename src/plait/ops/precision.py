"""Ops whose kernels depend on PyTorch's global flags, such as the one that allows TF32.

A graph runs after its Python has returned, and passes turn sums into matrix products. So such an op
carries a *precision*: the flags that it sets while it runs.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from plait._torch.precision import PRECISION_FLAGS
from plait.ir import Type
from plait.ir.threads import new_lock
from plait.ops.base import Primitive

T = TypeVar("T")
# Pairs of a flag's name and its value.
FlagValues = tuple[tuple[str, Any], ...]

# That of a product which the user wrote: whatever is in force when it runs.
AMBIENT: FlagValues = ()
# That of a product which plait made, from a sum or for a formula of its own.
FULL: FlagValues = (("matmul", ("ieee", "ieee")), ("float16_accumulation", False))

_PRODUCT_FLAGS = {
    torch.float32: ("matmul",),
    torch.complex64: ("matmul",),
    torch.float16: ("float16_accumulation", "float16_reduction"),
    torch.bfloat16: ("bfloat16_reduction",),
}
# All threads share the flags, and none may take another's passing value for the user's.
_lock = new_lock()


def product_flags(x: Type) -> tuple[str, ...]:
    """Return the names of the flags that a matrix product of this type depends on."""
    return _PRODUCT_FLAGS.get(x.dtype, ())


def layer_flags(x: Type) -> tuple[str, ...]:
    """Return the names of the flags that a convolution or a recurrent layer depends on."""
    own = ("convolution",) if x.dtype in (torch.float32, torch.complex64) else ()
    library = ("cudnn", "cudnn_deterministic") if x.device.type == "cuda" else ()
    return *own, *library, *product_flags(x)


def current_flags(names: Iterable[str] = PRECISION_FLAGS) -> FlagValues:
    """Return the values that the user has given these flags, or all of them."""
    with _lock:
        return tuple([(name, PRECISION_FLAGS[name].read()) for name in names])


def common_precision(precisions: Iterable[FlagValues]) -> FlagValues:
    """Return the precision for a product that takes the place of several."""
    distinct = set(precisions)
    return distinct.pop() if len(distinct) == 1 else FULL


class ReadsFlags(Primitive):
    """An op whose kernel depends on global flags. It is a dataclass with the field `precision`."""

    precision: FlagValues

    def flags(self, *inputs: Type) -> tuple[str, ...]:
        """Given the operands' types, return the names of the flags that the kernel reads."""
        raise NotImplementedError

    def overrides(self, *inputs: Any) -> FlagValues:
        """Given the operands or their types, return the flags that the op would have to change."""
        if not self.precision or not (names := self.flags(*inputs)):
            return ()
        changes: FlagValues = ()
        with _lock:
            for name, value in self.precision:
                if name in names and PRECISION_FLAGS[name].read() != value:
                    changes += ((name, value),)
        return changes

    @property
    def backward_precision(self) -> FlagValues:
        """That of its transpose. Autograd uses the flags that are in force when it runs."""
        return FULL if self.precision == FULL else AMBIENT


def at_full_precision(function: Callable[..., T]) -> Callable[..., T]:
    """Decorate PyTorch code whose float32 matrix products must not use TF32 or bfloat16."""

    @functools.wraps(function)
    def call(*args: Any) -> T:
        is_full = current_flags(["matmul"]) == FULL[:1]
        return with_flags(() if is_full else FULL[:1], function, *args)

    return call


def with_flags(values: FlagValues, function: Callable[..., T], *args: Any) -> T:
    """Call `function` with the flags set to `values`."""
    if not values:
        return function(*args)
    with _lock, contextlib.ExitStack() as stack:
        for name, value in values:
            stack.callback(PRECISION_FLAGS[name].set(value))
        return function(*args)
