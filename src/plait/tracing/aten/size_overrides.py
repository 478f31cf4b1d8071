"""Overrides of the methods that read a tensor's sizes, or that would fix symbolic ones."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import opt_einsum

from plait.ir import Type
from plait.ir.sizes import hint, is_symbolic, unwrap
from plait.tracing.core.lengths import note_caller
from plait.tracing.core.modes import overrides
from plait.tracing.core.symints import for_python
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Tracer

_Tensor: Any = Tensor  # for its descriptors


def _has_symbols(x: Any) -> bool:
    return isinstance(x, Tensor) and is_symbolic(Type.of(x).size)


@overrides(_Tensor.shape.__get__, Tensor.size, Tensor.stride, Tensor.__len__)
@overrides(Tensor.numel, torch.numel, _Tensor.nbytes.__get__)
def _read_sizes(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Any:
    result = func(*args, **kwargs)
    if trace is None or trace.shapes is None:
        return result
    if isinstance(x := args[0] if args else kwargs["input"], Tracer):
        x.traced_view.read()  # so that the size of a `masks.Selection` is guarded
    if func is Tensor.__len__:
        note_caller(trace.shapes.len_callers)
    if not trace.shapes.env.symbols:
        return result
    if isinstance(result, tuple):
        return type(result)(map(for_python, result))
    return for_python(result)


@overrides(Tensor.fill_diagonal_)
def _fill_diagonal(trace: Trace, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Fill by a mask. PyTorch's own form uses `as_strided`."""
    if kwargs or len(args) != 1 or x.ndim != 2 or not _has_symbols(x):
        return func(x, *args, **kwargs)
    return x.masked_fill_(torch.eye(*x.shape, dtype=torch.bool, device=x.device), *args)


@overrides(torch.masked_select, Tensor.masked_select)
def _masked_select(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Select by indexing. PyTorch's backward formula takes only fixed sizes."""
    given = dict(zip(("input", "mask"), args), **kwargs)
    is_plain = given.keys() == {"input", "mask"} and given["mask"].dtype == torch.bool
    if trace.shapes is None or not is_plain or given["input"].device != given["mask"].device:
        return func(*args, **kwargs)
    x, mask = torch.broadcast_tensors(given["input"], given["mask"])
    return x.flatten()[mask.flatten()]


@overrides(torch.take_along_dim, Tensor.take_along_dim)
def _take_along_dim(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    given = dict(zip(("input", "indices", "dim"), args), **kwargs)
    x, indices, dim = given["input"], given["indices"], given.get("dim")
    if len(given) != 3 or dim is None or not _has_symbols(x) or x.ndim != indices.ndim:
        return func(*args, **kwargs)
    others = torch.broadcast_shapes(*[_resized(y.shape, dim, 1) for y in (x, indices)])
    x, indices = (y.expand(_resized(others, dim, y.shape[dim])) for y in (x, indices))
    return x.gather(dim, indices % x.shape[dim])


def _resized(shape: Any, dim: int, length: Any) -> list[Any]:
    (sizes := list(shape))[dim] = length
    return sizes


@overrides(F.max_pool1d)
def _max_pool1d(trace: Trace, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Take the path that computes indices too. The other reads fixed sizes."""
    if not _has_symbols(x):
        return func(x, *args, **kwargs)
    return F.max_pool1d_with_indices(x, *args, **kwargs)[0]


@overrides(torch.einsum)
def _einsum(trace: Trace, func: Any, equation: Any, *operands: Any) -> Tensor:
    """Choose the order of contraction for the bound sizes. Any order is right for all sizes."""
    is_planned = len(operands) > 2 and opt_einsum.enabled and opt_einsum.is_available()
    if not is_planned or not any(map(_has_symbols, operands)):
        return func(equation, *operands)
    shapes = [tuple(map(hint, Type.of(x).shape)) for x in operands]
    path, _ = opt_einsum.get_opt_einsum().contract_path(
        equation, *shapes, shapes=True, optimize=opt_einsum.strategy
    )
    return torch.ops.aten.einsum(equation, operands, path=[i for pair in path for i in pair])


@overrides(torch.linspace)
def _linspace(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    given = dict(zip(("start", "end", "steps"), args), **kwargs)
    start, end, steps = (given.pop(name, None) for name in ("start", "end", "steps"))
    dtype = given.pop("dtype", None) or torch.get_default_dtype()
    is_plain = dtype.is_floating_point and given.keys() <= {"device"}
    if not (is_plain and is_symbolic(unwrap(steps)) and steps > 1) or not all(
        isinstance(x, int | float) for x in (start, end)
    ):
        return func(*args, **kwargs)
    # As in PyTorch, each half is measured from its own end, so that both ends are exact.
    places = torch.arange(steps, dtype=torch.float64, **given)
    step = (end - start) / (steps - 1)
    points = start + places * step, end - (steps - 1 - places) * step
    return torch.where(places < steps // 2, *points).to(dtype)


@overrides(torch.triu_indices, torch.tril_indices)
def _triangle_indices(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """List the pairs among a symbolic number of items."""
    given = dict(zip(("row", "col", "offset"), args), **kwargs)
    n, m, offset = (given.pop(name, 0) for name in ("row", "col", "offset"))
    gap = offset if func is torch.triu_indices else -offset
    is_plain = is_symbolic(unwrap(n)) and given.keys() <= {"device"}
    if not (is_plain and n == m and 0 <= gap <= n):
        return func(*args, **kwargs)
    keep = torch.triu if func is torch.triu_indices else torch.tril
    mask = keep(torch.ones(n, n, dtype=torch.bool, **given), offset)
    return torch.nonzero_static(mask, size=(n - gap) * (n - gap + 1) // 2).T.contiguous()
