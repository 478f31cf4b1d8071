"""Answering queries of sizes and strides, which some tensor subclasses send as operators.

The fake and functional tensors that `torch.compile` traces with are such subclasses. So is a
tracer with symbolic sizes, where C++ asks it for plain ones.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from plait.ir.sizes import fixed
from plait.ir.substitution import map_numbers
from plait.ir.threads import Local
from plait.tracing.core.modes import Handler, chooses_handler, untraced
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Tracer

_QUERIES = {
    *("device", "dim", "layout", "numel", "size", "storage_offset", "stride"),
    *("is_contiguous", "is_non_overlapping_and_dense", "is_strides_like_format"),
}


class FixedSizesRefused(Exception):
    """C++ has asked for the plain sizes of a tensor, inside `refusing_fixed_sizes`."""


class _SizeRefusal(Local):
    is_on: bool = False


_refusal = _SizeRefusal()


@contextlib.contextmanager
def refusing_fixed_sizes() -> Iterator[None]:
    """Run a block in which a query that would fix symbolic sizes raises `FixedSizesRefused`."""
    outer, _refusal.is_on = _refusal.is_on, True
    try:
        yield
    finally:
        _refusal.is_on = outer


@chooses_handler
def _choose(op: Any) -> Handler | None:
    name = op.overloadpacket.__name__.removeprefix("sym_")
    return _forward_to_subclass if op.namespace in ("aten", "prim") and name in _QUERIES else None


def _forward_to_subclass(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
    (tensor, *_) = args
    if isinstance(tensor, Tracer):
        return _with_fixed_sizes(tensor, op, args, kwargs)
    return tensor.__torch_dispatch__(op, (type(tensor),), args, kwargs)


def _with_fixed_sizes(tracer: Tracer, op: Any, args: Any, kwargs: Any) -> Any:
    """Answer C++ that takes no symbolic sizes, and guard the answer."""
    if _refusal.is_on:
        raise FixedSizesRefused
    view = tracer.traced_view
    layout, offset = map_numbers((view.layout, view.offset), fixed)
    with untraced():
        blank = torch.empty(offset + layout.span(), device="meta")
        blank = blank.as_strided(layout.type.shape, layout.strides, offset)
        return op(blank, *args[1:], **kwargs)
