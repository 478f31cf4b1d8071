"""Answering queries of sizes and strides, which some tensor subclasses send as operators.

The fake and functional tensors that `torch.compile` traces with are such subclasses.
"""

from typing import Any

from plait.tracing.core.modes import Handler, chooses_handler
from plait.tracing.core.trace import Trace

_QUERIES = {
    *("device", "dim", "layout", "numel", "size", "storage_offset", "stride"),
    *("is_contiguous", "is_non_overlapping_and_dense", "is_strides_like_format"),
}


@chooses_handler
def _choose(op: Any) -> Handler | None:
    name = op.overloadpacket.__name__.removeprefix("sym_")
    return _forward_to_subclass if op.namespace in ("aten", "prim") and name in _QUERIES else None


def _forward_to_subclass(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
    (tensor, *_) = args
    return tensor.__torch_dispatch__(op, (type(tensor),), args, kwargs)
