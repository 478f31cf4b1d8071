"""Sparse matrices that a function captures. They stay real, and only products are traced."""

from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import located
from plait.ir.errors import UntraceableOperationError
from plait.ops.sparse import SparseProduct
from plait.tracing.aten.signature import tensors_in
from plait.tracing.aten.sparse_rules import require_multipliable
from plait.tracing.aten.sparse_tracers import (
    SparseTracer,
    is_sparse,
    untraceable_error,
)
from plait.tracing.core.modes import Recording, untraced
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import not_dense_error

_PRODUCTS = ("mm", "mv", "_sparse_mm")
_SUMS = ("addmm", "addmv", "_sparse_addmm")


def _is_sparse(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout != torch.strided


def apply_sparse(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
    """Record a product with one sparse matrix, or run an operator whose operands are all sparse."""
    name, tensors = op.overloadpacket.__name__, tensors_in([*args, *kwargs.values()])
    if any(isinstance(x, SparseTracer) or x.is_nested for x in tensors):
        raise not_dense_error()
    for x in filter(_is_sparse, tensors):
        trace.guard_version(x)
    if tensors and all(map(_is_sparse, tensors)):
        with _torch.without_torch_function():
            return op(*args, **kwargs)
    matrices = [x for x in tensors if _is_sparse(x) and x.ndim == x.sparse_dim() == 2]
    if (
        name not in _PRODUCTS + _SUMS
        or len(matrices) != 1
        or matrices[0] is tensors[0] is not args[-2]
    ):
        problem = (
            f"plait supports sparse tensors only as constant factors of a product, not in {op}."
        )
        raise UntraceableOperationError(located(problem, "Use a dense tensor instead."))
    if not _has_masked_gradient(matrices[0], name):
        raise untraceable_error("a product whose gradient by a sparse matrix is dense")
    with Recording(trace):
        a, b = args[-2:]
        product = _times(trace, a, b, False) if _is_sparse(a) else _times(trace, b, a.t(), True).t()
        if name in _PRODUCTS:
            return product.contiguous()
        product, beta = product * kwargs.get("alpha", 1), kwargs.get("beta", 1)
        return (product if beta == 0 else product + beta * args[0]).contiguous()


def _has_masked_gradient(matrix: Tensor, name: str) -> bool:
    """Return whether autograd needs no more than the product's gradient at the stored entries."""
    is_tracked = matrix.requires_grad and torch.is_grad_enabled()
    return not is_tracked or name.startswith("_sparse") or _torch.is_built_from_values(matrix)


def _times(trace: Trace, matrix: Tensor, x: Tensor, transposed: bool) -> Tensor:
    """Record `matrix @ x`, or `matrix.T @ x` if `transposed`."""
    require_multipliable(matrix, x, transposed)
    order = slice(None, None, -1 if transposed else 1)
    height = matrix.shape[order][0]
    with untraced(), torch.enable_grad():
        entries, places = _torch.coordinates(matrix)
        operands = entries, x, *places.unbind()[order]
    return trace.wrap(trace.emit(SparseProduct(height), tuple(map(trace.read, operands)))[0])


def as_row(y: Tensor) -> Tensor:
    """Return `y[None]`. A sparse one is in COO form, since no other layout can be concatenated."""
    return (y.to_sparse_coo() if is_sparse(y) else y)[None]
