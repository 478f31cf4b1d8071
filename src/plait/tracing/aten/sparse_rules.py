"""The functions of a `SparseTracer` that are traced. A rule may return `NotImplemented`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from plait import _torch
from plait.ir import Type, build_graph, located
from plait.ops.sparse import SparseProduct
from plait.tracing.aten.sparse_tracers import COO, CSC, CSR, SPARSE_RULES, SparseTracer, is_sparse
from plait.tracing.execute.program import Program

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


# Functions of one sparse tensor


def _rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        SPARSE_RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _changed(x: SparseTracer, **changes: Any) -> SparseTracer:
    return SparseTracer.of(x.entries._replace(**changes))


def _stored(layout: torch.layout, position: int, needs_order: bool = True) -> Callable[..., Any]:
    """Return the rule that gets one of the index tensors of this layout."""

    def get(x: SparseTracer) -> Any:
        if x.layout != layout or x.entries.is_pending or needs_order > x.entries.is_coalesced:
            return NotImplemented
        return x.entries.unpadded().indices[position]

    return get


@_rule("values")
def _values(x: SparseTracer) -> Any:
    is_known = x.entries.is_coalesced and not x.entries.is_pending
    return x.entries.unpadded().values if is_known else NotImplemented


@_rule("_values")
def _raw_values(x: SparseTracer) -> Any:
    is_known = x.layout == COO and not x.entries.is_pending
    return x.entries.unpadded().values.detach() if is_known else NotImplemented


@_rule("_nnz")
def _count(x: SparseTracer) -> Any:
    return NotImplemented if x.entries.is_pending else len(x.entries.unpadded().values)


SPARSE_RULES.update(
    indices=_stored(COO, 0),
    _indices=_stored(COO, 0, needs_order=False),
    crow_indices=_stored(CSR, 0),
    col_indices=_stored(CSR, 1),
    ccol_indices=_stored(CSC, 0),
    row_indices=_stored(CSC, 1),
    is_sparse=lambda x: x.layout == COO,
    is_sparse_csr=lambda x: x.layout == CSR,
    is_coalesced=lambda x: x.entries.is_coalesced if x.layout == COO else NotImplemented,
    requires_grad=lambda x: x.entries.values.requires_grad,
    dense_dim=lambda x: x.entries.values.ndim - 1,
    sparse_dim=lambda x: x.ndim - x.dense_dim(),
    coalesce=lambda x: _converted(x, COO) if x.layout == COO else NotImplemented,
    to_sparse_csr=lambda x: _converted(x, CSR),
    to_sparse_csc=lambda x: _converted(x, CSC),
    detach=lambda x: _changed(x, values=x.entries.values.detach()),
)


def _converted(x: SparseTracer, layout: torch.layout) -> Any:
    if x.layout == layout and x.entries.is_coalesced:
        return x
    if layout != COO and not _is_matrix(x):
        return NotImplemented
    indices = (x.entries.coordinates(),)
    return _changed(x, layout=layout, indices=indices, is_coalesced=True, is_pending=True)


def _is_matrix(x: Any) -> bool:
    return isinstance(x, SparseTracer) and x.ndim == 2 and x.entries.values.ndim == 1


@_rule("t", "T", "mT")
def _transposed(x: SparseTracer) -> Any:
    if not _is_matrix(x):
        return NotImplemented
    entries, layout = x.entries, {COO: COO, CSR: CSC, CSC: CSR}[x.layout]
    indices = (entries.indices[0].flip(0),) if len(entries.indices) == 1 else entries.indices
    is_coalesced = layout != COO or entries.is_pending
    return _changed(
        x, shape=entries.shape[::-1], layout=layout, indices=indices, is_coalesced=is_coalesced
    )


@_rule("transpose")
def _transpose(x: SparseTracer, a: int, b: int, /) -> Any:
    return _transposed(x) if {a, b} in ({0, 1}, {-2, -1}) else NotImplemented


@_rule("to_dense")
def _to_dense(x: SparseTracer) -> Any:
    entries, places = x.entries, x.entries.coordinates()
    lengths, extra = entries.shape[: len(places)], entries.length is not None
    zeros = entries.values.new_zeros([n + extra for n in lengths] + [*entries.values.shape[1:]])
    dense = zeros.index_put(tuple(places), entries.values, accumulate=True)
    return dense[tuple(map(slice, lengths))].contiguous() if extra else dense


@_rule("sum", "_sparse_sum")
def _total(x: SparseTracer) -> Any:
    values, length = x.entries.values, x.entries.length
    if not (values.is_floating_point() or values.is_complex()):
        return NotImplemented
    if length is not None:
        values = torch.where(
            torch.arange(len(values), device=x.device) < length, values.movedim(0, -1), 0
        )
    return values.sum()


@_rule("mul", "__mul__", "__rmul__")
def _scaled(x: Any, factor: Any, /) -> Any:
    if not isinstance(x, SparseTracer) or type(factor) not in (int, float):
        return NotImplemented
    return _changed(x, values=x.entries.values * factor)


SPARSE_RULES.update(neg=lambda x: _scaled(x, -1), __neg__=lambda x: _scaled(x, -1))


# Products


def require_multipliable(matrix: Tensor, x: Tensor, transposed: bool) -> None:
    """Raise unless `matrix @ x` exists, or if `transposed` `matrix.T @ x`."""
    order = slice(None, None, -1 if transposed else 1)
    if x.shape[:1] != matrix.shape[order][1:] or x.dtype != matrix.dtype:
        shapes = f"{matrix.dtype} {list(matrix.shape)} and {x.dtype} {list(x.shape[order])}"
        raise RuntimeError(located(f"Sparse and dense operands cannot be multiplied: {shapes}."))


def _times(matrix: SparseTracer, x: Tensor, transposed: bool) -> Tensor:
    require_multipliable(matrix, x, transposed)
    entries, order = matrix.entries, slice(None, None, -1 if transposed else 1)
    height, is_padded = entries.shape[order][0], entries.length is not None
    if is_padded:
        x = F.pad(x, (0, 0) * (x.ndim - 1) + (0, 1))
    operands = entries.values, x, *entries.coordinates().unbind()[order]
    graph = build_graph(SparseProduct(height + is_padded).emit, map(Type.of, operands))
    (product,) = Program(graph, (), None)(*operands)
    return product[:height] if is_padded else product


def _product(ranks: Sequence[tuple[int, int]]) -> Callable[..., Any]:
    """Return the rule for a product whose operands may have these numbers of axes."""

    def multiply(a: Any, b: Any, /) -> Any:
        matrix, x = (a, b) if isinstance(a, SparseTracer) else (b, a)
        is_dense = isinstance(x, Tensor) and x.layout == torch.strided
        if not (is_dense and _is_matrix(matrix)) or (a.ndim, b.ndim) not in ranks:
            return NotImplemented
        if _torch.is_any_autocast_enabled():
            return NotImplemented
        return _times(a, b, False) if matrix is a else _times(b, a.t(), True).t().contiguous()

    return multiply


_mm, _matmul = _product([(2, 2)]), _product([(2, 2), (2, 1), (1, 2)])
SPARSE_RULES.update(mm=_mm, spmm=_mm, _sparse_mm=_mm, mv=_product([(2, 1)]))
SPARSE_RULES.update(matmul=_matmul, __matmul__=_matmul, __rmatmul__=lambda b, a: _matmul(a, b))


@_rule("addmm", "_sparse_addmm")
def _addmm(start: Tensor, a: Tensor, b: Tensor, /, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if is_sparse(start) or (product := _mm(a, b)) is NotImplemented or start.dtype != product.dtype:
        return NotImplemented
    return alpha * product if beta == 0 else alpha * product + beta * start.expand(product.shape)
