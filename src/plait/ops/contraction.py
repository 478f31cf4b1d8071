"""The contraction of two tensors (XLA's `dot_general`): matrix, dot and outer products."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import ascii_letters
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Type, Value
from plait.ir.threads import cached_property
from plait.ops.axes import AxisLabels
from plait.ops.base import Groups, Tangent, is_linear
from plait.ops.pointwise import add_all, conj
from plait.ops.precision import FULL, FlagValues, ReadsFlags, product_flags, with_flags

_Subscripts = tuple[int, ...]
# ATen's `bmm` calls BLAS for products of this many multiply-adds, and runs scalar code for fewer.
_LEAST_FOR_BLAS = 400
# The shortest last axis along which ATen's elementwise kernels are efficient.
_LEAST_VECTOR = 8
# The most terms that are added one by one. A longer sum is taken over the whole product.
_MOST_TERMS = 16


def is_low_precision(dtype: torch.dtype) -> bool:
    """Return whether `bmm` sums in a wider type than this one, which elementwise ops would not."""
    return dtype.is_floating_point and dtype.itemsize < 4


def is_tiny_product(rows: int, depth: int, columns: int) -> bool:
    """Return whether `bmm` would multiply matrices of these sizes in scalar code."""
    return rows * depth * columns < _LEAST_FOR_BLAS


def suits_broadcasting(rows: int, depth: int, columns: int) -> bool:
    """For a stack along the last axis, return whether multiplying in place beats transposing it."""
    return rows * depth * columns <= 4 * (rows * depth + depth * columns + rows * columns)


@dataclass(frozen=True)
class Contract(ReadsFlags):
    """An einsum of two operands, with an integer label on each axis.

    Each label is in at least two of `left`, `right` and `result`, and at most once in each. Emit it
    with `contract`, which numbers the labels canonically.
    """

    left: _Subscripts
    right: _Subscripts
    result: _Subscripts
    precision: FlagValues = FULL

    def attributes(self) -> dict[str, Any]:
        left, right, result = (
            "".join(ascii_letters[label % 52] for label in labels)
            for labels in (self.left, self.right, self.result)
        )
        return {"axes": f"{left},{right}->{result}"}

    def flags(self, a: Type, b: Type) -> tuple[str, ...]:  # type: ignore[override]
        return product_flags(a)

    @cached_property
    def summed(self) -> _Subscripts:
        return tuple(label for label in self.left if label not in self.result)

    def lengths(self, a: Sequence[int], b: Sequence[int]) -> dict[int, int]:
        """Return the length of each label, given the operands' shapes."""
        return dict(zip(self.left + self.right, (*a, *b), strict=True))

    def infer(self, a: Type, b: Type) -> Type:
        lengths = self.lengths(a.shape, b.shape)
        assert a.dtype == b.dtype and a.shape == tuple(lengths[i] for i in self.left), (a, b, self)
        return a.with_shape(lengths[label] for label in self.result)

    def axes(self, a: Type, b: Type) -> AxisLabels:
        is_logical = a.dtype == torch.bool  # a logical "or" is not additive, so its axes are mixed
        return AxisLabels([self.left, self.right], [self.result], self.summed if is_logical else ())

    def linear_in(self, a: Type, b: Type) -> Groups:
        return (0,), (1,)

    def may_raise(self, *inputs: Type) -> bool:
        return False

    def flops(self, a: Type, b: Type) -> int:
        return 2 * math.prod(self.lengths(a.shape, b.shape).values())

    def run(self, a: Tensor, b: Tensor) -> Tensor:
        plan = self._plan
        first, second = (b, a) if plan.swapped else (a, b)
        first, second = _permuted(first, plan.first), _permuted(second, plan.second)
        batch, terms = plan.batch_rank, len(self.summed)
        stack, rows = first.shape[:batch], first.shape[batch : first.ndim - terms]
        columns = second.shape[batch + terms :]
        m, k, n = map(math.prod, (rows, second.shape[batch : batch + terms], columns))
        if k == 1 or (k and batch and self._is_faster_by_broadcasting(a, m, k, n)):
            return self._by_broadcasting(a, b, k)
        if not (a.is_cpu or a.is_floating_point() or a.is_complex()):  # no GPU library has these
            return (torch.mul(*self._aligned(a, b))).sum(tuple(range(terms)), dtype=a.dtype)
        first, second = _reshaped(first, (*stack, m, k)), _reshaped(second, (*stack, k, n))
        if batch:
            first, second = _for_blas(first), _for_blas(second)
        product = self.multiply(torch.matmul, first, second)
        return _permuted(_reshaped(product, (*stack, *rows, *columns)), plan.order)

    def multiply(self, kernel: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
        """Return `kernel(a, b)`, a matrix product, at the op's precision."""
        if not (changes := self.overrides(a, b)):
            return kernel(a, b)
        # A recorded program cannot set a flag, and no flag lowers the precision of float64.
        if FULL[0] in changes and _torch.are_values_hidden() and (a.is_cpu or a.is_cuda):
            wide = torch.promote_types(a.dtype, torch.float64)
            return kernel(a.to(wide), b.to(wide)).to(a.dtype)
        return with_flags(changes, kernel, a, b)

    def _is_faster_by_broadcasting(self, a: Tensor, rows: int, depth: int, columns: int) -> bool:
        if is_low_precision(a.dtype):
            return False
        if rows == columns == 1:
            return True
        last = self.result[-1]
        if last in self.left and last in self.right and a.shape[self.left.index(last)] >= 32:
            return suits_broadcasting(rows, depth, columns)
        is_short = depth <= _MOST_TERMS and is_tiny_product(rows, depth, columns)
        return is_short and columns >= _LEAST_VECTOR

    def _by_broadcasting(self, a: Tensor, b: Tensor, depth: int) -> Tensor:
        """Return the contraction from elementwise products, which keep the operands' layout."""
        a, b = self._aligned(a, b)
        terms = len(self.summed)
        if depth == 1:
            return (a * b)[(0,) * terms] if terms else a * b
        if terms > 1 or depth > _MOST_TERMS or set(self.left) == set(self.right):
            return (a * b).sum(tuple(range(terms)), dtype=a.dtype)
        (x, y), *rest = zip(a.unbind(), b.unbind())
        product = x * y
        for x, y in rest:
            product.addcmul_(x, y)
        return product

    def _aligned(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        (left, into_left), (right, into_right) = self._alignments
        return _permuted(a, left)[into_left], _permuted(b, right)[into_right]

    @cached_property
    def _alignments(self) -> list[tuple[list[int], tuple[slice | None, ...]]]:
        """For each operand, the permutation and index that give it the axes `(*sum, *result)`."""
        labels = (*self.summed, *self.result)
        return [
            (
                [own.index(label) for label in labels if label in own],
                tuple(slice(None) if label in own else None for label in labels),
            )
            for own in (self.left, self.right)
        ]

    @cached_property
    def _plan(self) -> "_MatmulPlan":
        batch = [label for label in self.result if label in self.left and label in self.right]
        free = [label for label in self.result if label not in batch]
        # Put the operand with the last free axis second, so that the result needs no transpose.
        swapped = bool(free) and free[-1] in self.left
        first, second = (self.right, self.left) if swapped else (self.left, self.right)
        rows = [label for label in free if label in first]
        columns = [label for label in free if label in second]
        return _MatmulPlan(
            swapped,
            [first.index(label) for label in (*batch, *rows, *self.summed)],
            [second.index(label) for label in (*batch, *self.summed, *columns)],
            len(batch),
            [(batch + rows + columns).index(label) for label in self.result],
        )

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Value:
        left = (-1, *self.left) if batched[0] else self.left
        right = (-1, *self.right) if batched[1] else self.right
        return contract(inputs[0], left, inputs[1], right, (-1, *self.result), self.precision)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        (a, b), (da, db) = inputs, tangents
        return add_all([da and self(da, b), db and self(a, db)])

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        (a, b), (cotangent,) = inputs, cotangents
        left, right, result, precision = self.left, self.right, self.result, self.backward_precision
        if is_linear(a):
            return [contract(cotangent, result, conj(b), right, left, precision), None]
        return [None, contract(conj(a), left, cotangent, result, right, precision)]


# These two skip no-op views, which cost as much as a small product, and more under autograd.
def _permuted(x: Tensor, order: list[int]) -> Tensor:
    return x if order == sorted(order) else x.permute(order)


def _reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.shape == shape else x.reshape(shape)


def _for_blas(x: Tensor) -> Tensor:
    """Copy a stack of matrices if BLAS cannot read it, since `bmm` would copy them one by one."""
    down, across = x.stride()[-2:]
    is_readable = (across == 1 and down and x.shape[-1] > 1) or (down == 1 and across)
    return x if is_readable else x.contiguous()


@dataclass(frozen=True)
class _MatmulPlan:
    """How to permute a contraction into `(batch, rows, sum) @ (batch, sum, columns)` and back."""

    swapped: bool
    first: list[int]
    second: list[int]
    batch_rank: int
    order: list[int]


def contract(
    a: Value,
    left: Sequence[Any],
    b: Value,
    right: Sequence[Any],
    result: Sequence[Any],
    precision: FlagValues = FULL,
) -> Value:
    """Return `einsum(a, left, b, right, result)`, for any hashable labels.

    The labels are renumbered in order of appearance, so that equal contractions are equal ops.
    """
    number = {label: i for i, label in enumerate(dict.fromkeys((*left, *right)))}
    left, right, result = (tuple(map(number.__getitem__, own)) for own in (left, right, result))
    return Contract(left, right, result, precision)(a, b)


def matmul(a: Value, b: Value, precision: FlagValues = FULL) -> Value:
    """Return the product of two stacks of matrices with the same leading axes."""
    stack = range(a.ndim - 2)
    return contract(a, [*stack, "i", "k"], b, [*stack, "k", "j"], [*stack, "i", "j"], precision)
