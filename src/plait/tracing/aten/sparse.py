"""Sparse matrices that a function captures. They stay real, and only products are traced."""

from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import located
from plait.ir.errors import UntraceableOperationError
from plait.ops.sparse import SparseProduct
from plait.tracing.aten.signature import tensors_in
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
    if any(x.is_nested for x in tensors):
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
    with Recording(trace):
        a, b = args[-2:]
        product = _times(trace, a, b, False) if _is_sparse(a) else _times(trace, b, a.t(), True).t()
        if name in _PRODUCTS:
            return product.contiguous()
        product, beta = product * kwargs.get("alpha", 1), kwargs.get("beta", 1)
        return (product if beta == 0 else product + beta * args[0]).contiguous()


def _times(trace: Trace, matrix: Tensor, x: Tensor, transposed: bool) -> Tensor:
    """Record `matrix @ x`, or `matrix.T @ x` if `transposed`."""
    order = slice(None, None, -1 if transposed else 1)
    height, width = matrix.shape[order]
    if x.shape[:1] != (width,) or x.dtype != matrix.dtype:
        shapes = f"{matrix.dtype} {list(matrix.shape)} and {x.dtype} {list(x.shape[order])}"
        raise RuntimeError(located(f"Sparse and dense operands cannot be multiplied: {shapes}."))
    with untraced(), torch.enable_grad():
        entries, places = _torch.coordinates(matrix)
        operands = entries, x, *places.unbind()[order]
    return trace.wrap(trace.emit(SparseProduct(height), tuple(map(trace.read, operands)))[0])
