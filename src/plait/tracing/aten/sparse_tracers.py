"""Sparse tensors whose indices or values are traced: those built in a trace, and its arguments.

Graphs hold only dense values. So a `SparseTracer` keeps its entries in dense tracers, and computes
with those above autograd. A function that it does not know makes the code run eagerly.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Type, located
from plait.tracing.core.modes import overrides, untraced
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.core.tracer import NotDense
from plait.tracing.execute.concretization import concretize

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc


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
        ends = plain.new_zeros(len(plain) + 1).index_add(0, starts[1:], torch.ones_like(starts[1:]))
        lines = ends[:-1].cumsum(0)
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


# By the name of a function, method or property, `rule(*its arguments)`. See `sparse_rules`.
SPARSE_RULES: dict[str, Callable[..., Any]] = {}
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
        rule = SPARSE_RULES.get(name)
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
