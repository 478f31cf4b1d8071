"""`Jacobi`: the op that stands for `eigh` and `svd` in the native back end, and its kernel rule."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait.backends.native.kernel_ir import Instruction
from plait.backends.native.scalarize import jacobi
from plait.backends.native.scalarize.registry import scalarizes
from plait.backends.native.scalarize.tensors import IndexSpace, ScalarizedTensor
from plait.backends.native.sign_rule import SignRule
from plait.ir import Type, Value
from plait.ops.axes import AxisLabels
from plait.ops.base import Primitive, Runner

# Above this many entries in all, an example's matrices share one copy of the code.
_MOST_UNROLLED_ENTRIES = 40
# About how many expressions the code outside the loops takes, for each entry of a factor.
_EXPRESSIONS_PER_ENTRY = 40


@dataclass(frozen=True)
class Jacobi(Primitive):
    """`eigh` or `svd` of a stack of matrices, which is given as a real and any imaginary part.

    The results are the values, and then the parts of each matrix of vectors. Those have other signs
    than LAPACK's, and two evaluations must agree. So outside a fused kernel the op calls a kernel
    of its own, and LAPACK gets only the matrices on which that fails.
    """

    form: str  # "L" or "U" for `eigh` of that triangle, and "reduced" or "full" for `svd`
    has_vectors: bool
    # `(op, types) -> function` that runs the op as a kernel
    kernel: Callable[["Jacobi", tuple[Type, ...]], Runner] = field(compare=False, repr=False)
    # Whether a last result flags the matrices on which it fails. If not, a kernel bails out.
    reports: bool = field(default=False, repr=False)

    @property
    def is_svd(self) -> bool:
        return self.form in ("reduced", "full")

    def _shapes(self, rows: int, columns: int) -> list[tuple[int, int]]:
        """Return the shapes of the matrices of vectors."""
        if not self.has_vectors or not self.is_svd:
            return [(rows, rows)] * self.has_vectors
        least = min(rows, columns)
        left, right = (rows, columns) if self.form == "full" else (least, least)
        return [(rows, left), (right, columns)]

    def largest_matrix(self, rows: int, columns: int) -> int:
        """Return the entries of the largest matrix among the operand and the results."""
        return max(map(math.prod, [(rows, columns), *self._shapes(rows, columns)]))

    def infer(self, a: Type, *imaginary: Type) -> list[Type]:
        stack, shape = a.shape[:-2], a.shape[-2:]
        shapes = [(min(shape),), *(x for x in self._shapes(*shape) for _ in (a, *imaginary))]
        flags = [a.with_shape(stack).with_dtype(torch.bool)] * self.reports
        return [a.with_shape((*stack, *x)) for x in shapes] + flags

    def axes(self, *parts: Type) -> AxisLabels:
        stack, (rows, columns) = range(parts[0].ndim - 2), parts[0].shape[-2:]
        # Axes with one label are looped or unrolled together, so only those of values and vectors
        # share one.
        left, right = ("value" if n <= min(rows, columns) else "extra" for n in (rows, columns))
        left, right = (left, right) if self.form == "full" else ("value", "value")
        vectors = [("row", left), (right, "column")][: len(self._shapes(rows, columns))]
        results = [("value",), *(x for x in vectors for _ in parts), *[()] * self.reports]
        operands = [[*stack, "row", "column"]] * len(parts)
        mixed = ("row", "column", "value", "extra")
        return AxisLabels(operands, [[*stack, *x] for x in results], mixed)

    def batch(self, *parts: Value) -> Any:
        return self.emit(*parts)

    def instructions(self, *parts: Type) -> float:
        """Return about how many instructions a kernel takes for each entry of a matrix."""
        return min(parts[0].shape[-2:]) * (12 + 12 * self.has_vectors) * len(parts) ** 2 + 30

    def run(self, *parts: Tensor) -> Sequence[Tensor]:
        if self.reports:  # the tensors are not plain memory, so its kernel could not run
            return [*self._by_lapack(parts), parts[0].new_zeros(parts[0].shape[:-2]).bool()]
        kernel = self.kernel(replace(self, reports=True), tuple(map(Type.of, parts)))
        *results, has_failed = kernel(*parts)
        if not has_failed.any():
            return results
        return [
            torch.where(has_failed[(..., *[None] * (y.ndim - has_failed.ndim))], exact, y)
            for exact, y in zip(self._by_lapack(parts), results)
        ]

    def _by_lapack(self, parts: Sequence[Tensor]) -> list[Tensor]:
        a = torch.complex(*parts) if len(parts) > 1 else parts[0]
        if not self.has_vectors:
            return [torch.linalg.svdvals(a) if self.is_svd else torch.linalg.eigvalsh(a, self.form)]
        if self.is_svd:
            u, values, vh = torch.linalg.svd(a, self.form == "full")
            vectors = [u, vh]
        else:
            values, *vectors = torch.linalg.eigh(a, self.form)
        vectors = list(SignRule().run(*vectors))
        return [
            values,
            *(x for v in vectors for x in ((v.real, v.imag) if v.is_complex() else [v])),
        ]


@scalarizes(Jacobi, attributes=lambda op: (op.form, op.has_vectors, op.reports))
def scalarize_jacobi(
    space: IndexSpace, instruction: Instruction, *parts: ScalarizedTensor
) -> tuple[ScalarizedTensor, ...]:
    form, has_vectors, reports = instruction.attributes
    builder, stack, matrix = space.builder, parts[0].axes[:-2], parts[0].axes[-2:]
    if math.prod(space.shape(stack)) * space.size(matrix) * len(parts) > _MOST_UNROLLED_ENTRIES:
        stack = tuple(_looped(space, axis) for axis in stack)
    parts = tuple(space.unrolled(space.reshaped(x, stack + matrix), (-2, -1)) for x in parts)
    inner = [ref.axes[len(stack) :] for ref in instruction.results]
    inner = [tuple(builder.new_axis(like=axis) for axis in axes) for axes in inner]
    # Looping over more axes would not shorten this code, so it must not count as too much.
    builder.limit += _EXPRESSIONS_PER_ENTRY * len(parts) * max(map(space.size, [matrix, *inner]))
    arrays = [np.empty(space.shape(stack + axes), object) for axes in inner]
    for at in np.ndindex(*space.shape(stack)):
        a = [list(zip(*rows)) for rows in zip(*[x.array[at].tolist() for x in parts])]
        values, vectors, has_failed = _factorise(a, form, has_vectors)
        planes = [[[x[k] for x in row] for row in v] for v in vectors for k in range(len(parts))]
        for array, result in zip(arrays, [values, *planes, has_failed]):
            array[at] = result
        builder.bailouts += [] if reports else [has_failed]
    return tuple(
        ScalarizedTensor(array, stack + axes, ref.dtype)
        for array, axes, ref in zip(arrays, inner, instruction.results)
    )


def _looped(space: IndexSpace, axis: int) -> int:
    """Return a looped axis of the same length, or `axis` itself if it needs no other."""
    if space.shape((axis,)) == (1,):
        return axis
    axis = space.builder.new_axis(like=axis)
    space.looped |= 1 << axis
    return axis


def _factorise(a: list[jacobi.Vector], form: str, has_vectors: bool) -> jacobi.Factors:
    """Return the factors of a matrix. It and they are lists of rows, as PyTorch has them."""
    if form in ("L", "U"):
        values, vectors, has_failed = jacobi.eigh(a if form == "L" else _adjoint(a), has_vectors)
        return jacobi.Factors(values, [_transposed(v) for v in vectors], has_failed)
    is_wide = len(a) < len(a[0])
    columns = _transposed(_adjoint(a) if is_wide else a)
    count = has_vectors * len(columns[0] if form == "full" else columns)
    values, vectors, has_failed = jacobi.svd(columns, count)
    if has_vectors:
        u, v = map(_transposed, vectors[::-1] if is_wide else vectors)
        vectors = [u, _adjoint(v)]
    return jacobi.Factors(values, vectors, has_failed)


def _transposed(a: Sequence[Sequence[Any]]) -> list[jacobi.Vector]:
    return [list(column) for column in zip(*a)]


def _adjoint(a: list[jacobi.Vector]) -> list[jacobi.Vector]:
    return [list(map(jacobi.conjugate, column)) for column in zip(*a)]
