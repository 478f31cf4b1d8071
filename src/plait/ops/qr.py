"""The QR factorisation of stacks of real matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plait.ir import Type, Value
from plait.ops.axes import AxisLabels
from plait.ops.base import Primitive
from plait.ops.contraction import matmul
from plait.ops.layout import matrix_transpose
from plait.ops.linalg import TriangularSolve, triangle
from plait.ops.slicing import narrow, resized


@dataclass(frozen=True)
class Qr(Primitive):
    """The orthogonal factor and the upper triangular one, with LAPACK's signs.

    If `is_complete`, the orthogonal factor is square. For a tall matrix that has no derivative.
    """

    is_complete: bool = False

    def infer(self, a: Type) -> list[Type]:
        inner = a.shape[-2] if self.is_complete else min(a.shape[-2:])
        return [resized(a, a.ndim - 1, inner), resized(a, a.ndim - 2, inner)]

    def axes(self, a: Type) -> AxisLabels:
        stack = range(a.ndim - 2)
        factors = [[*stack, "row", "inner"], [*stack, "inner", "column"]]
        return AxisLabels([[*stack, "row", "column"]], factors, ("row", "inner", "column"))

    def may_raise(self, *inputs: Type) -> bool:
        return False

    def run(self, a: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.linalg.qr(a, "complete" if self.is_complete else "reduced"))

    def batch(self, a: Value) -> Any:
        return self.emit(a)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        # With X = dA R⁻¹ on the leading columns, Qᵀ X is the skew Qᵀ dQ plus the triangular dR R⁻¹.
        (q, r), (da,), inner = outputs, tangents, outputs[0].shape[-1]
        square, leading = (narrow(x, -1, 0, inner) for x in (r, da))
        solve = TriangularSolve(upper=False)
        x = matrix_transpose(solve(matrix_transpose(square), matrix_transpose(leading)))
        projected = matmul(matrix_transpose(q), x)
        below = triangle(projected, upper=False, strict=True)
        if inner == r.shape[-1]:
            upper = triangle(projected, upper=True) + matrix_transpose(below)
            return x - matmul(q, upper), matmul(upper, r)
        skew = below - matrix_transpose(below)
        dr = matmul(matrix_transpose(q), da) - matmul(skew, r)
        return matmul(q, skew), triangle(dr, upper=True)
