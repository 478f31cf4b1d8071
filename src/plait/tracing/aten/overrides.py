"""The Python calls that no ATen operator reveals, or reveals too late."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait import _torch
from plait.tracing.aten.dispatch import hidden_write
from plait.tracing.core.functionalization import DETACH, shares_memory
from plait.tracing.core.modes import overrides, untraced
from plait.tracing.core.real_tensors import NeedsRealTensors, has_local_fallback
from plait.tracing.core.scalar_index import IndexedCopy, note_stored_back
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Tracer, View
from plait.tracing.execute.concretization import concretize, evaluate

_Tensor: Any = Tensor  # for its descriptors


@overrides(_Tensor.data.__get__)
def _get_data(trace: Trace, func: Any, x: Tensor) -> Tensor:
    return Tracer.of(trace.view_of(x.detach()))  # with a version counter of its own


@overrides(_Tensor.data.__set__)
def _set_data(trace: Trace, func: Any, x: Tensor, new: Tensor) -> None:
    if _has_aliases(trace, x) and trace.view_of(new).storage is not trace.view_of(x).storage:
        # Eager code gives `x` other memory, so they keep the old values. A trace can only write.
        trace.findings.untraceable_reason = (
            "Assigning to .data while the old values are still in use"
        )
    hidden_write(trace, x, new)


def _has_aliases(trace: Trace, x: Tensor) -> bool:
    if not isinstance(x, Tracer) and _torch.has_other_users(x):
        return True
    tracers = (y for level in trace.lineage() for y in level.live_tracers())
    return any(y is not x and shares_memory(x, y) for y in tracers)


@overrides(Tensor.requires_grad_, _Tensor.requires_grad.__set__)
def _set_requires_grad(trace: Trace, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A graph's input has one flag, so it cannot be frozen for some of its uses only."""
    was_frozen = not isinstance(x, Tracer) and not x.requires_grad
    result = func(x, *args, **kwargs)
    if was_frozen and x.requires_grad and any(level.captures(x) for level in trace.lineage()):
        trace.findings.untraceable_reason = "Unfreezing a tensor that the function has used"
    return result


@overrides(_Tensor.grad.__get__)
def _get_grad(trace: Trace, func: Any, x: Tensor) -> Any:
    if not isinstance(x, Tracer):
        trace.guard_state(x)
    return func(x)


@overrides(Tensor.detach_, torch.detach_)
def _detach_in_place(trace: Trace, func: Any, x: Tensor) -> Tensor:
    if not isinstance(x, Tracer):
        with untraced():
            return func(x)
    view = x.traced_view
    (value,) = view.storage.trace.emit(DETACH.op, (view.read(),))
    func(x)
    x.traced_view = View(view.storage, (*view.path, DETACH), view.layout, view.offset, value)
    return x


@overrides(Tensor.__deepcopy__)
def _deep_copy(trace: Trace, func: Any, x: Tensor, memo: dict[int, Any]) -> Tensor:
    copy = x.detach().clone().requires_grad_(x.requires_grad)
    if x.is_leaf and isinstance(x, Tracer) and x.grad is not None:
        copy.grad = x.grad.detach().clone()
    return copy


@overrides(Tensor.tolist, Tensor.__format__)
def _read(trace: Trace, func: Any, x: Tensor, *args: Any) -> Any:
    if func is Tensor.__format__ and (x.ndim or not args[0]):
        rows = evaluate(trace, x)
        if rows.levels or x.ndim:
            return _show(trace, Tensor.__repr__, x)
    value = concretize(trace, x)
    with untraced():
        return func(value, *args)


@overrides(Tensor.numpy, Tensor.__array__)
def _read_array(trace: Trace, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if has_local_fallback():
        raise NeedsRealTensors("NumPy")
    value = concretize(trace, x)
    with untraced():
        # As in eager code, NumPy is refused a tensor whose gradient it would drop.
        value = value.detach().requires_grad_(x.requires_grad and torch.is_grad_enabled())
        array = func(value, *args, **kwargs)
    array.flags.writeable = False  # a write would not reach the tensor
    return array


@overrides(Tensor.data_ptr, Tensor.__dlpack__)
def _point(trace: Trace, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    raise NeedsRealTensors(func.__name__)


@overrides(Tensor.__repr__)
def _show(trace: Trace, func: Any, x: Tensor, **kwargs: Any) -> str:
    rows = evaluate(trace, x)
    with untraced():
        text = func(rows.tensor if isinstance(x, Tracer) else x, **kwargs)
    return "mapped(" * len(rows.levels) + text + ")" * len(rows.levels)


def _is_position(index: Any) -> bool:
    is_scalar = isinstance(index, Tensor) and index.ndim == 0
    return is_scalar and index.dtype in (torch.int64, torch.int32, torch.int16, torch.int8)


def _indexes_by_position(index: Any) -> bool:
    """Whether tensors that hold one position, whose values PyTorch would ask for, stand alone.

    Beside other index tensors they are left to PyTorch, since the result's axes would move.
    """
    items = index if isinstance(index, tuple) else (index,)
    rest = [i for i in items if not (i is None or i is ... or type(i) in (int, slice))]
    return bool(rest) and all(map(_is_position, rest))


def _positions_first(x: Tensor, items: tuple[Any, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
    """A view of `x` after the basic indices, whose first axes are the ones that tensors index."""
    view = x[tuple(slice(None) if _is_position(item) else item for item in items)]
    kept = [item for item in items if type(item) is not int]
    ellipsis = next((i for i, item in enumerate(kept) if item is ...), len(kept))
    axes = [i if i < ellipsis else i - len(kept) for i, k in enumerate(kept) if _is_position(k)]
    positions = tuple(item.long()[None] for item in kept if _is_position(item))
    return view.movedim(axes, list(range(len(axes)))), positions


@overrides(Tensor.__getitem__)
def _get_item(trace: Trace, func: Any, x: Tensor, index: Any) -> Tensor:
    if not _indexes_by_position(index):
        return func(x, _as_tensors(index))
    items = index if isinstance(index, tuple) else (index,)
    view, positions = _positions_first(x, items)
    result: Any = view[positions][0]
    copy = result.traced_view
    storage = IndexedCopy(copy, trace.view_of(view).storage, (x, *items))
    result.traced_view = View(storage, (), copy.layout, 0, storage.value)
    return result


@overrides(Tensor.__setitem__)
def _set_item(trace: Trace, func: Any, x: Tensor, index: Any, new: Any) -> None:
    if not _indexes_by_position(index):
        return func(x, _as_tensors(index), new)
    items = index if isinstance(index, tuple) else (index,)
    view, positions = _positions_first(x, items)
    if isinstance(new, Tracer):
        note_stored_back(new.traced_view.storage, (x, *items))
    view[positions] = new.to(x.dtype) if isinstance(new, Tensor) else new


def _holds_tensor(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(map(_holds_tensor, data))
    return isinstance(data, Tensor)


def _as_tensors(index: Any) -> Any:
    """Stack the lists of tensors in an index, which PyTorch would read from their storage."""
    if not isinstance(index, tuple):
        return index
    return tuple(_stacked(i) if type(i) is list and _holds_tensor(i) else i for i in index)


def _stacked(data: Any, dtype: torch.dtype | None = None) -> Tensor:
    if isinstance(data, Tensor):
        return data.detach()
    if not _holds_tensor(data):
        return torch.tensor(data, dtype=dtype)
    # PyTorch reads each tensor in a list as one number.
    items = [x.reshape(()) if isinstance(x, Tensor) else x for x in data]
    parts = [_stacked(item, dtype) for item in items]
    device = next((part.device for part in parts if part.device.type != "cpu"), "cpu")
    return torch.stack([part.to(device) for part in parts])


@overrides(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
def _from_data(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    at = int(func is Tensor.new_tensor)
    if len(args) > at and isinstance(args[at], np.ndarray):
        trace.guard_state(args[at])
    if len(args) > at and isinstance(args[at], list | tuple) and _holds_tensor(args[at]):
        dtype = kwargs.get("dtype", args[0].dtype if at else None)
        device = kwargs.get("device", args[0].device if at else None)
        result = _stacked(args[at], dtype).to(device, dtype)
        return result.requires_grad_(kwargs.get("requires_grad", False))
    return func(*args, **kwargs)
