"""Ops with no operands: literals, structural zeros, identity matrices and index ranges."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Type, Value
from plait.ir.sizes import Symbolic, hint, resolved
from plait.ops.axes import AxisLabels
from plait.ops.base import Primitive, Tangent
from plait.ops.layout import broadcast_in_dim

Number = bool | int | float | complex


class Nullary(Primitive):
    """An op with no operands and one result."""

    def axes(self) -> AxisLabels:
        (result,) = self.result_types(())
        return AxisLabels([], [range(result.ndim)])

    def may_raise(self) -> bool:
        return False

    def flops(self) -> int:
        return 0


@dataclass(frozen=True)
class Literal(Nullary):
    """A Python number, as a 0-d tensor."""

    value: Number = field(compare=False)
    dtype: torch.dtype = field(repr=False)
    device: torch.device = field(repr=False)
    # Compared in place of the value, since 0.0 == -0.0 and nan != nan.
    text: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", _python_type(self.dtype)(self.value))
        object.__setattr__(self, "text", repr(self.value))

    def infer(self) -> Type:
        return Type((), self.dtype, self.device)

    def run(self) -> Tensor:
        # Convert from float64, so that a value out of range becomes inf and does not raise.
        wide = torch.float64 if self.dtype.is_floating_point else self.dtype
        # An upload would wait for a GPU. Other devices may lack float64.
        home = self.device if self.device.type == "cuda" else "cpu"
        return torch.full((), self.value, dtype=wide, device=home).to(self.device, self.dtype)


@dataclass(frozen=True)
class Size(Nullary):
    """A number that depends on symbolic sizes, such as a mean's divisor, as a 0-d tensor."""

    number: Any
    dtype: torch.dtype = field(repr=False)
    device: torch.device = field(repr=False)

    def infer(self) -> Type:
        return Type((), self.dtype, self.device)

    def run(self) -> Tensor:
        if self.dtype.itemsize < 4:  # it may be out of range
            return torch.full((), hint(self.number), device=self.device).to(self.dtype)
        return torch.full((), hint(self.number), dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class Zero(Nullary):
    """A structural zero, such as the tangent of a constant.

    Unlike a literal 0, it may be folded out of a product even if the other factor is inf or NaN.
    """

    dtype: torch.dtype = field(repr=False)
    device: torch.device = field(repr=False)

    def infer(self) -> Type:
        return Type((), self.dtype, self.device)

    def run(self) -> Tensor:
        return torch.zeros((), dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class Basis(Nullary):
    """The identity matrix that seeds a Jacobian. Its zeros are structural."""

    size: int
    dtype: torch.dtype = field(repr=False)
    device: torch.device = field(repr=False)

    def infer(self) -> Type:
        return Type((self.size, self.size), self.dtype, self.device)

    def run(self) -> Tensor:
        return torch.eye(self.size, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class Iota(Nullary):
    """The integers from 0 to `size - 1`."""

    size: int
    device: torch.device = field(repr=False)

    def infer(self) -> Type:
        return Type((self.size,), torch.int64, self.device)

    def run(self) -> Tensor:
        return torch.arange(self.size, device=self.device)


@dataclass(frozen=True, eq=False)
class Constant(Nullary):
    """A constant tensor inside an operator's decomposition. A user's tensor is always an input."""

    tensor: Tensor = field(repr=False)

    def infer(self) -> Type:
        return Type.of(self.tensor)

    def axes(self) -> AxisLabels:
        labels = range(self.tensor.ndim)
        return AxisLabels([], [labels], labels)  # mixed, since no formula gives an element

    def run(self) -> Tensor:
        if (
            _torch.are_values_hidden()
        ):  # fake tensor mode accepts a real tensor only through this op
            return torch.ops.aten.lift_fresh_copy(self.tensor)
        return self.tensor


def _python_type(dtype: torch.dtype) -> type:
    if dtype.is_complex:
        return complex
    if dtype.is_floating_point:
        return float
    return bool if dtype == torch.bool else int


def full(type: Type, value: Number | Symbolic) -> Value:
    """Return a value of this type with every element equal to `value`."""
    number = resolved(value)
    kind = Size if isinstance(number, Symbolic) else Literal
    return broadcast_in_dim(kind(number, type.dtype, type.device)(), type.shape, ())


def zeros(type: Type) -> Value:
    """Return structural zeros of this type. For a zero that the user wrote, use `full(type, 0)`."""
    return broadcast_in_dim(Zero(type.dtype, type.device)(), type.shape, ())


def or_zeros(tangent: Tangent, type: Type) -> Value:
    """Return `tangent`, or structural zeros of this type if it is None."""
    return zeros(type) if tangent is None else tangent


def positions(type: Type, dim: int) -> Value:
    """Return each element's index along `dim`, as int64 in the shape of `type` (XLA's `iota`)."""
    return broadcast_in_dim(Iota(type.shape[dim], type.device)(), type.shape, (dim % type.ndim,))
