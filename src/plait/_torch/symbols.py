"""PyTorch's own symbolic sizes, which fake tensors have under `torch.export` and `make_fx`."""

import importlib
import math
import operator
import sys
from collections.abc import Callable, Hashable
from typing import Any

import torch

_C: Any = torch._C

# What each class of PyTorch's SymPy expressions computes from its arguments.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], operator.pow),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
    # A constant comes first among the arguments. Reversed, a tie with it needs no guard.
    "Max": lambda *numbers: max(reversed(numbers)),
    "Min": lambda *numbers: min(reversed(numbers)),
    "Abs": abs,
    "ToFloat": lambda x: x * 1.0,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "TruncToInt": math.trunc,
    "OpaqueUnaryFn_sqrt": lambda x: x**0.5,
}


def active_shape_env() -> Any:
    """Return the owner of the active fake tensor mode's symbols, or None."""
    mode = _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE)
    return None if mode is None else mode.shape_env


def shape_env_of(number: torch.SymInt | torch.SymFloat) -> Any:
    """Return the owner of a number's symbols, or None for the length of a nested tensor's rows."""
    return getattr(number.node, "shape_env", None)


def name_of(symbol: torch.SymInt) -> Hashable:
    """Return what identifies a symbol. A `SymInt` has no hash, and `==` on it adds a guard."""
    return symbol.node._expr


def example_value(symbol: torch.SymInt) -> int | None:
    """Return the value of a symbol for the example inputs, or None if the data decides it."""
    return symbol.node.hint


def evaluate(number: torch.SymInt | torch.SymFloat, value_of: Callable[[Any], Any]) -> Any:
    """Compute `number` with Python's operators, from `value_of` each of its symbols."""
    env, whole = number.node.shape_env, number.node.expr

    def visit(expression: Any) -> Any:
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression.is_Symbol:
            is_bare = expression is whole
            return value_of(number if is_bare else env.create_symintnode(expression, hint=None))
        return _FUNCTIONS[type(expression).__name__](*map(visit, expression.args))

    # A float from `item` stands for any value. Reading it makes PyTorch say so.
    if any(not symbol.is_integer for symbol in whole.free_symbols):
        return float(number)
    try:
        return visit(whole)
    except KeyError:  # this fixes the sizes in it
        return int(number) if isinstance(number, torch.SymInt) else float(number)


def placeholder_size(env: Any) -> torch.SymInt:
    """Return a symbol for a size that the data decides, which no recorded operator will define."""
    with env.ignore_fresh_unbacked_symbols():
        size = env.create_unbacked_symint()
    env.constrain_symbol_range(size.node.expr, compiler_min=0, compiler_max=sys.maxsize - 1)
    return size


def require(condition: Any) -> None:
    """Guard `condition`, or if the data decides it, make the recorded program check it."""
    torch._check(condition)


def divide_pooled_sizes_plainly() -> None:
    """Make the meta functions of pooling divide a size by a stride with `//`, as 2.13 does.

    Older versions get the same result, but test the remainder, which guards a symbolic size.
    """
    meta: Any = importlib.import_module("torch._meta_registrations")
    meta.div_rtn = operator.floordiv
