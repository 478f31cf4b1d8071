"""Sparse tensors whose indices or values are traced: those built in a trace, and its arguments.

Graphs hold only dense values. So a `SparseTracer` keeps its entries in dense tracers, and computes
with those above autograd. A function that it does not know makes the code run eagerly.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from plait import _torch
from plait.ir import Type, build_graph, located
from plait.ops.sparse import SparseProduct
from plait.tracing.core.modes import overrides, untraced
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.core.tracer import NotDense
from plait.tracing.execute.concretization import concretize
from plait.tracing.execute.program import Program

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def is_sparse(x: Any) -> bool:
    """Return whether `x` is a real or a traced tensor with one of the sparse layouts."""
    return isinstance(x, Tensor) and x.layout != torch.strided and "sparse" in str(x.layout)


def untraceable_error(what: str) -> NotDense:
    """Return the error that makes a function with sparse tensors run as eager code."""
    return NotDense(located(f"plait cannot trace {what}.", "Use a dense tensor instead."))


class Entries(NamedTuple):
    """A sparse tensor as dense ones."""

    shape: tuple[int, ...]
    layout: torch.layout
    # The indices of a COO tensor, or the compressed and the plain indices of a CSR or CSC matrix.
    indices: tuple[Tensor, ...]
    values: Tensor
    is_coalesced: bool
    # The number of entries, if padding follows them. Its indices are one past the end of each axis.
    length: Tensor | None = None
    # Whether the entries have yet to be sorted and merged, which would change their number. The
    # `indices` are then in COO form, whatever the layout.
    is_pending: bool = False

    def coordinates(self) -> Tensor:
        """Return the indices in COO form."""
        if len(self.indices) == 1:
            return self.indices[0]
        starts, plain = (x.long() for x in self.indices)
        places = torch.arange(len(plain), device=plain.device)
        lines = torch.searchsorted(starts.contiguous(), places, right=True) - 1
        return torch.stack([lines, plain] if self.layout == CSR else [plain, lines])

    def unpadded(self) -> "Entries":
        """Return the entries without padding. In a trace, this concretizes their number."""
        if self.length is None:
            return self
        *starts, plain = self.indices
        n = int(self.length)
        return self._replace(indices=(*starts, plain[..., :n]), values=self.values[:n], length=None)

    def build(self, check: bool = False) -> Tensor:
        """Return the sparse tensor: a real one, unless a trace is active."""
        shape, layout, indices, values, is_coalesced, _, is_pending = self.unpadded()
        if len(indices) == 2:
            options = {"layout": layout, "device": values.device, "check_invariants": check}
            return torch.sparse_compressed_tensor(*indices, values, shape, **options)  # type: ignore[arg-type]
        flag = (is_coalesced and not is_pending) or None
        made = torch.sparse_coo_tensor(
            indices[0],
            values,
            shape,
            device=values.device,
            check_invariants=check,
            is_coalesced=flag,
        )
        if not is_pending:
            return made
        return made.coalesce() if layout == COO else made.to_sparse(layout=layout)


# By the name of a function, method or property, `rule(*its arguments)`.
_RULES: dict[str, Callable[..., Any]] = {}
_METADATA = {"shape", "size", "dim", "ndim", "ndimension", "numel", "__len__", "dtype", "device"}
_METADATA |= {"is_cpu", "is_cuda", "is_meta", "is_nested", "is_floating_point", "is_complex"}


class SparseTracer(Tensor):
    """A sparse tensor in a trace. One that escapes becomes a real tensor when it is next used."""

    entries: Entries

    @staticmethod
    def of(entries: Entries) -> "SparseTracer":
        _, dtype, device = Type.of(entries.values)
        made = _torch.make_wrapper_subclass(SparseTracer, entries.shape, dtype=dtype, device=device)
        _torch.forbid_data_pointer(made)
        made.entries = entries
        return made

    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        return self.entries.layout  # also where `__torch_function__` is off

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        name = func.__self__.__name__ if name == "__get__" else name
        if name in _METADATA:
            with _torch.without_torch_function():
                return func(*args, **kwargs)
        if tracing.trace is None:
            return _call_with_real_tensors(func, args, kwargs)
        rule = _RULES.get(name)
        fits = rule is not None and bool(args) and _accepts(rule, args, kwargs)
        if rule is None or not fits or (result := rule(*args, **kwargs)) is NotImplemented:
            raise untraceable_error(f"this use of {name} on a sparse tensor")
        return result

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if tracing.trace is not None:
            raise untraceable_error(f"{op} on a sparse tensor")
        return _call_with_real_tensors(op, args, kwargs or {})


def _accepts(rule: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _call_with_real_tensors(func: Any, args: Any, kwargs: Any) -> Any:
    """Turn each escaped `SparseTracer` among the arguments into a real tensor, and call `func`."""
    for x in _torch.flatten_tree((args, kwargs))[0]:
        if isinstance(x, SparseTracer):
            with torch.inference_mode(False), torch.enable_grad():
                real = x.entries.build()
            _torch.swap_implementations(x, real)
            del x.entries
            x.__class__ = Tensor  # type: ignore[assignment]
    return func(*args, **kwargs)


# Construction


def _coo_arguments(indices: Any, values: Any, size: Any = None, **options: Any) -> Any:
    return (indices,), values, size, options


def _compressed_arguments(
    starts: Any, plain: Any, values: Any, size: Any = None, **options: Any
) -> Any:
    return (starts, plain), values, size, options


@overrides(torch.sparse_coo_tensor, torch.sparse_compressed_tensor)
@overrides(torch.sparse_csr_tensor, torch.sparse_csc_tensor)
@overrides(torch.sparse_bsr_tensor, torch.sparse_bsc_tensor)
def _construct(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    parse = _coo_arguments if func is torch.sparse_coo_tensor else _compressed_arguments
    if not _accepts(parse, args, kwargs):
        raise untraceable_error(f"this call of {func.__name__}")
    indices, values, size, options = parse(*args, **kwargs)
    if size is None or options.get("requires_grad"):
        raise untraceable_error("a sparse tensor that is a leaf, or whose size is inferred")
    values = torch.as_tensor(values, dtype=options.get("dtype"), device=options.get("device"))
    indices = [torch.as_tensor(x, device=values.device) for x in indices]
    indices = [x.long() for x in indices] if len(indices) == 1 else indices
    if (check := options.get("check_invariants")) is None:
        check = torch.sparse.check_sparse_tensor_invariants.is_enabled()
    # PyTorch checks the arguments, on blank values. Only its invariants need the real indices.
    given = [concretize(trace, x) if check else Type.of(x) for x in indices]
    with untraced():
        parts = [_blank(x) if isinstance(x, Type) else x for x in (*given, Type.of(values))]
        model = func(*parts, size, **{**options, "check_invariants": check})
    is_matrix = model.layout in (CSR, CSC) and model.ndim == 2
    if not is_matrix and (model.layout != COO or not model.sparse_dim()):
        raise untraceable_error("a compressed tensor with blocks, batches or dense axes")
    is_coalesced = is_matrix or model.is_coalesced()
    entries = Entries(tuple(model.shape), model.layout, tuple(indices), values, is_coalesced)
    return SparseTracer.of(entries)


def _blank(type: Type) -> Tensor:
    return torch.zeros(type.shape, dtype=type.dtype, device=type.device)


# Functions of one sparse tensor


def _rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names, rule))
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


_RULES.update(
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


_RULES.update(neg=lambda x: _scaled(x, -1), __neg__=lambda x: _scaled(x, -1))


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
_RULES.update(mm=_mm, spmm=_mm, _sparse_mm=_mm, mv=_product([(2, 1)]))
_RULES.update(matmul=_matmul, __matmul__=_matmul, __rmatmul__=lambda b, a: _matmul(a, b))


@_rule("addmm", "_sparse_addmm")
def _addmm(start: Tensor, a: Tensor, b: Tensor, /, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if is_sparse(start) or (product := _mm(a, b)) is NotImplemented or start.dtype != product.dtype:
        return NotImplemented
    return alpha * product if beta == 0 else alpha * product + beta * start.expand(product.shape)
