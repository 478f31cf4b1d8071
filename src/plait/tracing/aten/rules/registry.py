"""The registries of lowering rules, and helpers for PyTorch's conventions on arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from plait import _torch
from plait.ir import Type, Value
from plait.ir.sizes import equal, hint, resolved
from plait.ops.constants import full
from plait.ops.layout import expand
from plait.ops.pointwise import cast, to_device

Rule = TypeVar("Rule", bound=Callable[..., Any])

# Each is keyed by operator overload, and filled by the decorator that is named.
RULES: dict[Any, Callable[..., Any]] = {}  # `lowers`
LIFTS_FLOATS: set[Any] = set()  # `lowers`, with `floats`
DEFINITIONS: dict[Any, Callable[..., Any]] = {}  # `defines`
BATCH_RULES: dict[Any, Callable[..., Any]] = {}  # `batches`
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}  # `decomposes`
DIFFERENTIABLE_FORMS: dict[Any, Callable[..., Any]] = {}  # `differentiates`
PRECONDITIONS: dict[Any, Callable[..., Any]] = {}  # `requires`

# A rule returns this for a result that only the kernel's own backward would read. It becomes zeros.
UNUSED: Any = object()


class Float(Value):
    """A Python float that is an input of the graph. It promotes like a number, not a tensor."""

    __slots__ = ()


def lowers(*names: str, floats: bool = False) -> Callable[[Rule], Rule]:
    """Register `rule(out, *arguments)` for ATen operators (`"add"`) or overloads (`"add.Scalar"`).

    `out` is the type of the first result. Arguments come in the schema's order, with defaults
    filled in and tensors as `Value`s. With `floats`, each Python float comes as a `Float`. The rule
    emits primitives and returns values, which are then cast and reshaped to the results' types. It
    may return `NotImplemented` to leave the call to the next route in `lowering`.
    """

    def register(rule: Rule) -> Rule:
        ops = _overloads(names)
        RULES.update(dict.fromkeys(ops, rule))
        (LIFTS_FLOATS.update if floats else LIFTS_FLOATS.difference_update)(ops)
        return rule

    return register


def defines(*names: str) -> Callable[[Rule], Rule]:
    """Register `definition(*arguments)`: PyTorch code that is traced once for each signature.

    It must not read values. Its arguments and results are as for `lowers`, but are tensors. If it
    makes the very call that it is defining, that call takes the next route in `lowering`.
    """
    return _entry_in(DEFINITIONS, names)


def batches(*names: str) -> Callable[[Rule], Rule]:
    """Keep these operators opaque, and register `rule(op, arguments)` as their batching rule."""
    return _entry_in(BATCH_RULES, names)


def decomposes(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule like those of `lowers`, for a back end to decompose an opaque operator."""
    return _entry_in(DECOMPOSITIONS, names)


def differentiates(*names: str) -> Callable[[Rule], Rule]:
    """Register a definition like those of `defines`, to differentiate in place of the operator.

    It is used if PyTorch has no derivative of the operator, whose kernel still gives the values.
    """
    return _entry_in(DIFFERENTIABLE_FORMS, names)


def requires(*names: str) -> Callable[[Rule], Rule]:
    """Register `rule(name, out, *arguments)`, which emits checks of these operators' operands.

    `name` is the operator's, and the rest is as for `lowers`. The checks precede any lowering.
    """
    return _entry_in(PRECONDITIONS, names)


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
    """Return a number or a value as a value of the type `like`, by casting and broadcasting."""
    if not isinstance(x, Value):
        return full(like, x)
    return expand(to_device(cast(x, like.dtype), like.device), like.shape)


def opmath_type(out: Type) -> Type:
    """Return the type that PyTorch computes `out` in, which is float32 for half precision."""
    is_half = out.dtype in (torch.float16, torch.bfloat16)
    return out.with_dtype(torch.float32) if is_half else out


def promoted(*operands: Any) -> torch.dtype:
    """Return the dtype of arithmetic on these numbers and values."""

    def stand_in(x: Any) -> Any:
        if isinstance(x, Float):
            return 0.0
        return torch.empty((0,)[: x.ndim], dtype=x.dtype) if isinstance(x, Value) else hint(x)

    first, *others = map(stand_in, operands)
    return functools.reduce(torch.promote_types, [torch.result_type(first, x) for x in others])


def axis(x: Value, dim: int) -> int:
    """Return `dim` as a non-negative axis of `x`. A tensor with no axes accepts 0 and -1."""
    return dim % max(x.ndim, 1)


def axes(x: Value, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """Return the sorted axes that a reduction's `dim` argument means. None and `[]` mean all."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % x.ndim for dim in dims) if dims and x.ndim else range(x.ndim))


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    """Return the shape that these shapes broadcast to."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, length in enumerate(shape, len(result) - len(shape)):
            if equal(result[dim], 1):
                result[dim] = length
            elif not (equal(length, result[dim]) or equal(length, 1)):
                raise ValueError(f"the shapes {shapes} do not broadcast")
    return tuple(map(resolved, result))
