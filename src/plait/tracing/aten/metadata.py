"""Questions about layout, which some tensor subclasses answer through an operator.

The fake and functional tensors that `torch.compile` traces with are such subclasses.
"""

from typing import Any

from plait.tracing.core.modes import Handler, chooses_handler
from plait.tracing.core.trace import Trace

_QUESTIONS = {
    *("device", "dim", "layout", "numel", "size", "storage_offset", "stride"),
    *("is_contiguous", "is_non_overlapping_and_dense", "is_strides_like_format"),
}


@chooses_handler
def _choose(op: Any) -> Handler | None:
    name = op.overloadpacket.__name__.removeprefix("sym_")
    return _ask if op.namespace in ("aten", "prim") and name in _QUESTIONS else None


def _ask(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
    (tensor, *_) = args
    return tensor.__torch_dispatch__(op, (type(tensor),), args, kwargs)
