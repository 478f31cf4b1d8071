"""The tables of lowerings, and PyTorch's conventions for their arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from plait import _torch
from plait.ir import Type, Value
from plait.ops.constants import full
from plait.ops.layout import expand
from plait.ops.pointwise import cast, to_device

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
LIFTS_FLOATS: set[Any] = set()
DEFINITIONS: dict[Any, Callable[..., Any]] = {}
BATCH_RULES: dict[Any, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}

# A rule's result that only a kernel's own backward would read. It is filled with zeros.
BLANK: Any = object()


class Float(Value):
    """A Python float that is a run-time input. It promotes like a number, not like a tensor."""

    __slots__ = ()


def lowers(*names: str, floats: bool = False) -> Callable[[Rule], Rule]:
    """Register `rule(out, *arguments)` for ATen operators (`"add"`) or overloads (`"add.Scalar"`).

    `out` is the type of the first result. Arguments come in the schema's order with defaults filled
    in, tensors as values, and with `floats` each Python float as a `Float`. Results are cast and
    reshaped to their types. A rule may return `NotImplemented` to take the next route.
    """

    def register(rule: Rule) -> Rule:
        ops = _overloads(names)
        RULES.update(dict.fromkeys(ops, rule))
        (LIFTS_FLOATS.update if floats else LIFTS_FLOATS.difference_update)(ops)
        return rule

    return register


def defines(*names: str) -> Callable[[Rule], Rule]:
    """Register `definition(*arguments)`: PyTorch code that reads no values, to be traced.

    Arguments and results are treated as for `lowers`, but are tensors. If it calls the operator
    with the very settings that it is defining, that call takes the next route.
    """
    return _entry_in(DEFINITIONS, names)


def batches(*names: str) -> Callable[[Rule], Rule]:
    """Keep these operators whole, and register `rule(op, arguments)` to be traced under `vmap`."""
    return _entry_in(BATCH_RULES, names)


def decomposes(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule like those of `lowers`, for `spelled_out` of an operator that stays whole."""
    return _entry_in(DECOMPOSITIONS, names)


def _entry_in(table: dict[Any, Any], names: Sequence[str]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        table.update(dict.fromkeys(_overloads(names), rule))
        return rule

    return register


def _overloads(names: Sequence[str]) -> list[Any]:
    ops = []
    for name in names:
        if name.partition(".")[0] in _torch.ABSENT_OPERATORS:
            continue
        found = _torch.aten_operator(name)
        ops += [found] if "." in name else [getattr(found, each) for each in found.overloads()]
    return ops


def coerce(x: Any, like: Type) -> Value:
    """A number or a value, converted and broadcast to `like`."""
    if not isinstance(x, Value):
        return full(like, x)
    return expand(to_device(cast(x, like.dtype), like.device), like.shape)


def working(out: Type) -> Type:
    """The type that PyTorch computes `out` in: half precision is widened."""
    is_half = out.dtype in (torch.float16, torch.bfloat16)
    return out.with_dtype(torch.float32) if is_half else out


def promoted(*operands: Any) -> torch.dtype:
    """The dtype of arithmetic on these numbers and values."""

    def stand_in(x: Any) -> Any:
        if isinstance(x, Float):
            return 0.0
        return torch.empty((0,)[: x.ndim], dtype=x.dtype) if isinstance(x, Value) else x

    first, *others = map(stand_in, operands)
    return functools.reduce(torch.promote_types, [torch.result_type(first, x) for x in others])


def axis(x: Value, dim: int) -> int:
    return dim % max(x.ndim, 1)


def axes(x: Value, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes that a reduction's `dim` argument means. None and `[]` mean all."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % x.ndim for dim in dims) if dims and x.ndim else range(x.ndim))


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    return np.broadcast_shapes(*shapes)  # PyTorch's own imports SymPy, which takes a second
