"""The product of a sparse matrix and a dense tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plait.ir import Type, Value
from plait.ops.axes import AxisLabels
from plait.ops.base import Groups, Primitive, Tangent, is_linear
from plait.ops.contraction import contract
from plait.ops.indexing import Gather
from plait.ops.layout import move_axis
from plait.ops.pointwise import add_all, conj


@dataclass(frozen=True)
class SparseProduct(Primitive):
    """`matrix @ x` along the first axis of `x`, where `matrix[rows, columns] += entries`."""

    height: int

    @property
    def autograd_agrees(self) -> bool:
        return False  # it would make the matrix dense

    def infer(self, entries: Type, x: Type, rows: Type, columns: Type) -> Type:
        assert entries.shape == rows.shape == columns.shape, (entries, rows, columns)
        return x.with_shape((self.height, *x.shape[1:]))

    def axes(self, entries: Type, x: Type, rows: Type, columns: Type) -> AxisLabels:
        rest, entry = range(1, x.ndim), ["entry"]
        operands = [entry, ["column", *rest], entry, entry]
        return AxisLabels(operands, [["row", *rest]], ("entry", "row", "column"))

    def linear_in(self, *inputs: Type) -> Groups:
        return (0,), (1,)

    def run(self, entries: Tensor, x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        places, shape = torch.stack([rows, columns]), (self.height, len(x))
        matrix = torch.sparse_coo_tensor(places, entries, shape, check_invariants=False)
        product = matrix @ x.reshape(len(x), math.prod(x.shape[1:])).contiguous()
        return product.view(self.height, *x.shape[1:])

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Any:
        entries, x, *places = inputs
        if list(batched) != [False, True, False, False]:
            return NotImplemented
        return move_axis(self(entries, move_axis(x, 0, -1), *places), -1, 0)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        (entries, x, *places), (change, dx, _, _) = inputs, tangents
        return add_all([change and self(change, x, *places), dx and self(entries, dx, *places)])

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        (entries, x, rows, columns), (cotangent,) = inputs, cotangents
        if is_linear(x):
            transposed = SparseProduct(x.shape[0])
            return [None, transposed(conj(entries), cotangent, columns, rows), None, None]
        left, right, axes = Gather(0)(cotangent, rows), Gather(0)(x, columns), range(x.ndim)
        return [contract(left, axes, conj(right), axes, [0]), None, None, None]
