"""Determinants, solves and factorisations of stacks of square matrices.

All operands of an op have the same leading axes. No op raises. Those that can fail also return
LAPACK's `info` code, which a separate `CheckInfo` tests.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plait.ir import Type, Value
from plait.ops.axes import AxisLabels
from plait.ops.base import Groups, Primitive, Tangent
from plait.ops.cofactors import cofactors
from plait.ops.constants import positions, zeros
from plait.ops.contraction import contract, matmul
from plait.ops.layout import matrix_transpose
from plait.ops.pointwise import (
    add_all,
    conj,
    eq,
    ge,
    gt,
    imag_part,
    keep_where,
    le,
    lt,
    make_complex,
    real,
    where,
)


class MatrixOp(Primitive):
    """An op on the last two axes of a square matrix `a` and of any right-hand sides.

    It accepts any leading axes, so batching leaves it unchanged.
    """

    def axes(self, a: Type, *sides: Type) -> AxisLabels:
        stack, results = range(a.ndim - 2), self.infer(a, *sides)
        operands = [[*stack, "row", "column"], *[[*stack, "row", "side"]] * len(sides)]
        ranks = [y.ndim for y in (results if isinstance(results, list) else [results])]
        return AxisLabels(operands, [operands[-1][:n] for n in ranks], ("row", "column", "side"))

    def linear_in(self, a: Type, *sides: Type) -> Groups:
        return ((1,),) if sides else ()  # a solution is linear in the right-hand side

    def may_raise(self, *inputs: Type) -> bool:
        return False

    def batch(self, *inputs: Value) -> Any:
        return self.emit(*inputs)


def _per_matrix(a: Type) -> Type:
    """Return the type with one element for each matrix of `a`."""
    assert a.shape[-1] == a.shape[-2], a
    return a.with_shape(a.shape[:-2])


def _info(a: Type) -> Type:
    return _per_matrix(a).with_dtype(torch.int32)


def adjoint(a: Value) -> Value:
    """Return the conjugate transpose of each matrix."""
    return conj(matrix_transpose(a))


def inverse(a: Value) -> Value:
    return Inverse().emit(a)[0]


def triangle(a: Value, upper: bool, *, strict: bool = False) -> Value:
    """Return one triangle of `a`, with structural zeros elsewhere. `strict` omits the diagonal."""
    test = (lt if strict else le) if upper else (gt if strict else ge)
    return keep_where(test(positions(a.type, -2), positions(a.type, -1)), a)


def _log_det_tangent(a: Value, da: Value) -> Value:
    """Return the tangent of `log(det(a))`: by Jacobi's formula, the trace of `inverse(a) @ da`."""
    stack = range(a.ndim - 2)
    return contract(inverse(a), [*stack, "i", "j"], da, [*stack, "j", "i"], stack)


@dataclass(frozen=True)
class Slogdet(MatrixOp):
    """The determinant's sign and the logarithm of its modulus."""

    def infer(self, a: Type) -> list[Type]:
        return [_per_matrix(a), _per_matrix(a).with_dtype(a.dtype.to_real())]

    def run(self, a: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.linalg.slogdet(a))

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        change = _log_det_tangent(inputs[0], tangents[0])
        if not change.dtype.is_complex:
            return None, change
        phase_tangent = imag_part(change)
        return make_complex(zeros(phase_tangent.type), phase_tangent) * outputs[0], real(change)


@dataclass(frozen=True)
class Det(MatrixOp):
    """The determinant."""

    @property
    def autograd_agrees(self) -> bool:
        return False  # PyTorch's higher derivatives are NaN at repeated singular values

    def infer(self, a: Type) -> Type:
        return _per_matrix(a)

    def run(self, a: Tensor) -> Tensor:
        return torch.linalg.det(a)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Value:
        axes = range(inputs[0].ndim)
        return contract(cofactors(inputs[0]), axes, tangents[0], axes, axes[:-2])


@dataclass(frozen=True)
class Inverse(MatrixOp):
    """The inverse, and `info`."""

    def infer(self, a: Type) -> list[Type]:
        return [a, _info(a)]

    def run(self, a: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.linalg.inv_ex(a))

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        return matmul(matmul(-outputs[0], tangents[0]), outputs[0]), None


@dataclass(frozen=True)
class Solve(MatrixOp):
    """The matrix `x` with `a @ x == b`, and `info`."""

    def infer(self, a: Type, b: Type) -> list[Type]:
        assert a.shape[:-1] == b.shape[:-1], (a, b)
        return [b, _info(a)]

    def run(self, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.linalg.solve_ex(a, b))

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        da, db = tangents
        return self.emit(inputs[0], _residual_tangent(da, db, outputs[0]))[0], None

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        return [None, self.emit(adjoint(inputs[0]), cotangents[0])[0]]


@dataclass(frozen=True)
class TriangularSolve(MatrixOp):
    """The matrix `x` with `a @ x == b`, reading only one triangle of `a`.

    With `unit_diagonal`, the diagonal is taken to be all ones.
    """

    upper: bool
    unit_diagonal: bool = False

    def infer(self, a: Type, b: Type) -> Type:
        assert a.shape[:-1] == b.shape[:-1], (a, b)
        return b

    def run(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(
            a, b, upper=self.upper, unitriangular=self.unit_diagonal
        )

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Value:
        da, db = tangents
        da = da and triangle(da, self.upper, strict=self.unit_diagonal)
        return self(inputs[0], _residual_tangent(da, db, outputs[0]))

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        flipped = TriangularSolve(not self.upper, self.unit_diagonal)
        return [None, flipped(adjoint(inputs[0]), cotangents[0])]


def _residual_tangent(da: Tangent, db: Tangent, x: Value) -> Value:
    """Return `db - da @ x`, which equals `a @ dx` for the solution of `a @ x == b`."""
    change = add_all([db, da and matmul(da, -x)])
    assert change is not None
    return change


@dataclass(frozen=True)
class Cholesky(MatrixOp):
    """The lower Cholesky factor, and `info`. Only the operand's lower triangle is read.

    As in PyTorch, the derivative symmetrises the tangent.
    """

    def infer(self, a: Type) -> list[Type]:
        return [a, _info(a)]

    def run(self, a: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.linalg.cholesky_ex(a))

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        # dL = L Φ(L⁻¹ dA L⁻ᴴ), where Φ keeps the lower triangle and half of the diagonal.
        factor, solve = outputs[0], TriangularSolve(upper=False)
        inner = solve(factor, adjoint(solve(factor, adjoint(tangents[0]))))
        diagonal = eq(positions(inner.type, -2), positions(inner.type, -1))
        below = triangle(inner + adjoint(inner), upper=False)
        return matmul(factor, where(diagonal, inner, below) * 0.5), None


@dataclass(frozen=True)
class CholeskySolve(MatrixOp):
    """The matrix `x` with `L @ Lᴴ @ x == b`, reading only the lower triangle of `L`.

    As in PyTorch, the derivative uses the whole tangent of `L`, not just that triangle.
    """

    def infer(self, factor: Type, b: Type) -> Type:
        assert factor.shape[:-1] == b.shape[:-1], (factor, b)
        return b

    def run(self, factor: Tensor, b: Tensor) -> Tensor:
        return torch.cholesky_solve(b, factor)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Value:
        factor, (change, db) = inputs[0], tangents
        half = change and matmul(change, adjoint(factor))
        return self(factor, _residual_tangent(half and half + adjoint(half), db, outputs[0]))

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        return [None, self(inputs[0], cotangents[0])]
