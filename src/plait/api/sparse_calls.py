"""Sparse arguments and results of a compiled function, which cross its boundary as dense parts.

An argument's entries are padded to a power of two. So one trace serves all patterns of about the
same size.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait import _torch
from plait.tracing.aten.sparse_tracers import (
    COO,
    CSC,
    CSR,
    Entries,
    SparseTracer,
    is_sparse,
    untraceable_error,
)
from plait.tracing.core import trees
from plait.tracing.core.modes import untraced
from plait.tracing.core.trace import Traceable, tracing

_FEWEST_ENTRIES = 128


def with_dense_parts(
    key: Any, body: Traceable, tensors: list[Tensor]
) -> tuple[Any, Traceable, list[Tensor]]:
    """Return a call's cache key, body and arguments, with each sparse tensor taken apart."""
    parts, skeleton = tensors, None
    if any(map(is_sparse, tensors)):
        parts, skeleton = trees.take_tensors([_entries(x) if is_sparse(x) else x for x in tensors])
        key = key, skeleton.structure, tuple(skeleton.leaves)

    def dense_body(*tracers: Tensor) -> tuple[Sequence[Tensor], trees.Skeleton]:
        if skeleton is None:
            results, static = body(*tracers)
        elif tracing.trace is None:  # the eager fallback, which may write to the arguments
            results, static = body(*tensors)
        else:
            results, static = _call_on_entries(body, skeleton.fill(tracers))
        if not any(map(is_sparse, results)):
            return results, static
        return trees.take_tensors(static.fill([_Result(y) if is_sparse(y) else y for y in results]))

    return key, dense_body, parts


def _entries(x: Tensor) -> Entries:
    """Return the entries of a sparse argument, padded."""
    if isinstance(x, SparseTracer):
        return x.entries
    is_matrix = x.layout in (CSR, CSC) and x.ndim == 2
    if not (is_matrix or (x.layout == COO and x.sparse_dim())):
        raise untraceable_error("a compressed tensor with blocks, batches or dense axes")
    if x.requires_grad:
        raise untraceable_error("a sparse argument that requires grad")
    if tracing.trace is not None:
        tracing.trace.guard_version(x)
    with untraced():
        (*starts, plain), values = _torch.parts_of(x)
        count = len(values)
        extra = max(_FEWEST_ENTRIES, 1 << (count - 1).bit_length()) - count
        ends = x.shape[x.layout == CSR] if is_matrix else [[n] for n in x.shape[: len(plain)]]
        plain = torch.cat([plain, plain.new_tensor(ends).expand(*plain.shape[:-1], extra)], -1)
        values = F.pad(values, (0, 0) * (values.ndim - 1) + (0, extra)).contiguous()
        length, is_coalesced = torch.tensor(count, device=x.device), is_matrix or x.is_coalesced()
    return Entries(tuple(x.shape), x.layout, (*starts, plain), values, is_coalesced, length)


def _call_on_entries(body: Traceable, arguments: list[Any]) -> tuple[Sequence[Tensor], Any]:
    parts, _ = trees.take_tensors([x for x in arguments if isinstance(x, Entries)])
    storages = [x.traced_view.storage for x in parts]  # type: ignore[attr-defined]
    before = [storage.value for storage in storages]
    returned = body(*[SparseTracer.of(x) if isinstance(x, Entries) else x for x in arguments])
    if any(storage.value is not value for storage, value in zip(storages, before)):
        raise untraceable_error("a write to a sparse argument")  # it would reach only a copy
    return returned


class _Result:
    """A pytree of the parts of a sparse result. Building it again gives a sparse tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def flatten(self) -> tuple[list[Any], Any]:
        if isinstance(self.tensor, SparseTracer):
            return [self.tensor.entries], None
        if tracing.trace is not None:
            raise untraceable_error("a sparse result that is a constant")
        return [], self.tensor  # the eager fallback made it, for this call alone

    @staticmethod
    def unflatten(children: Any, real: Tensor | None) -> Tensor:
        return children[0].build() if real is None else real


_torch.register_pytree_node(_Result, _Result.flatten, _Result.unflatten)
