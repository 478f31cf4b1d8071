"""The product of a sparse matrix and a dense tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait._torch import dispatch_mode_count
from plait.ir import Type, Value
from plait.ops.axes import AxisLabels
from plait.ops.base import Groups, Primitive, Tangent, is_linear
from plait.ops.constants import Iota
from plait.ops.contraction import contract
from plait.ops.indexing import Gather
from plait.ops.layout import Broadcast, move_axis, repeat_in_front, reshape
from plait.ops.pointwise import add, add_all, conj, mul

# With fewer entries, sorting them costs more than it saves.
_FEWEST_SORTED = 1024


@dataclass(frozen=True)
class SparseProduct(Primitive):
    """`matrix @ x` along the first axis of `x`, for a sparse matrix with `height` rows.

    The matrix is in COO form: `entries` at `(rows, columns)`, where duplicates are summed.
    """

    height: int

    @property
    def autograd_agrees(self) -> bool:
        return False  # autograd's backward would build a dense matrix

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
        table = x.reshape(len(x), math.prod(x.shape[1:])).contiguous()
        is_plain = x.is_cpu and x.dtype in (torch.float32, torch.float64) and table.numel()
        if is_plain and len(rows) >= _FEWEST_SORTED and not dispatch_mode_count():
            product = self._by_rows(entries, table, rows, columns)
        else:
            indices, shape = torch.stack([rows, columns]), (self.height, len(x))
            matrix = torch.sparse_coo_tensor(
                indices, entries, shape, device=x.device, check_invariants=False
            )
            product = matrix @ table
        return product.view(self.height, *x.shape[1:])

    def _by_rows(self, entries: Tensor, table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """Compute each row as a bag of embeddings, which is several times faster than COO's kernel.

        Unlike CSR's kernel, that accepts duplicates and columns in any order.
        """
        if (rows[1:] < rows[:-1]).any():
            rows, order = rows.sort(stable=True)
            entries, columns = entries[order], columns[order]
        if rows[0] < 0 or rows[-1] >= self.height:
            raise IndexError("A sparse matrix has a row index that is out of bounds.")
        starts = torch.searchsorted(rows.contiguous(), torch.arange(self.height, device="cpu"))
        return F.embedding_bag(columns, table, starts, mode="sum", per_sample_weights=entries)

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Any:
        entries, x, rows, columns = inputs
        if list(batched) == [False, True, False, False]:
            return move_axis(self(entries, move_axis(x, 0, -1), rows, columns), -1, 0)
        # The examples' matrices become the blocks of one: on its diagonal, or stacked if they all
        # multiply the same `x`.
        entries, rows, columns = (
            inputs[i] if batched[i] else repeat_in_front(inputs[i], size) for i in (0, 2, 3)
        )
        example = Broadcast(rows.shape, (0,))(Iota(size, rows.type.device)())
        rows = add(rows, mul(example, self.height))
        if batched[1]:
            columns = add(columns, mul(example, x.shape[1]))
            x = reshape(x, (size * x.shape[1], *x.shape[2:]))
        entries, rows, columns = (reshape(y, (y.type.size,)) for y in (entries, rows, columns))
        product = SparseProduct(size * self.height)(entries, x, rows, columns)
        return reshape(product, (size, self.height, *x.shape[1:]))

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        (entries, x, *indices), (d_entries, dx, _, _) = inputs, tangents
        from_entries = d_entries and self(d_entries, x, *indices)
        return add_all([from_entries, dx and self(entries, dx, *indices)])

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        (entries, x, rows, columns), (cotangent,) = inputs, cotangents
        if is_linear(x):
            transposed = SparseProduct(x.shape[0])
            return [None, transposed(conj(entries), cotangent, columns, rows), None, None]
        left, right, axes = Gather(0)(cotangent, rows), Gather(0)(x, columns), range(x.ndim)
        return [contract(left, axes, conj(right), axes, [0]), None, None, None]
