"""Overrides of the `Tensor` methods and functions that the dispatch mode cannot handle.

These either never become an ATen operator, like `.data` and `numpy()`, or read a tensor's value
before they do, like `x[i]` and `torch.tensor([x, y])`.
"""

import copy
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from plait import _torch
from plait.ir import user_source, warn_once
from plait.ops.checks import CheckBounds
from plait.tracing.aten import masks
from plait.tracing.aten.dispatch import assign_data
from plait.tracing.aten.integers import read_number
from plait.tracing.core import gradients, shared_memory, subclasses
from plait.tracing.core.aliases import shares_memory
from plait.tracing.core.formatting import note_formatting
from plait.tracing.core.functionalization import DETACH
from plait.tracing.core.modes import Recording, overrides, untraced
from plait.tracing.core.real_tensors import NeedsRealTensors, has_local_fallback
from plait.tracing.core.scalar_index import IndexedCopy, note_stored_back
from plait.tracing.core.symints import SYMBOLIC_TYPES, for_python
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Tracer, View, argument_of, change_class
from plait.tracing.execute.concretization import concretize, evaluate

_Tensor: Any = Tensor  # for its descriptors


@overrides(_Tensor.data.__get__)
def _get_data(trace: Trace, func: Any, x: Tensor) -> Tensor:
    if subclasses.is_wrapper(x):
        return func(x)
    return Tracer.of(trace.view_of(Tensor.detach(x)))  # a new tracer, with its own version counter


@overrides(_Tensor.data.__set__)
def _set_data(trace: Trace, func: Any, x: Tensor, new: Tensor) -> None:
    storage, source = trace.view_of(x).storage, trace.view_of(new).storage
    if source is storage:
        return assign_data(trace, x, new)
    # Eager code points `x` at other memory, so its aliases keep the old values, and it shares the
    # new ones. A trace can only write to the memory.
    if _has_aliases(trace, x):
        trace.findings.untraceable_reason = (
            "Assigning to .data while the old values are still in use"
        )
    elif _outermost(x) is not None and _outermost(new) is not None:
        trace.findings.untraceable_reason = "Making two tensors from outside share their .data"
    shared_memory.unlink_data(trace, storage)
    assign_data(trace, x, new)
    shared_memory.link_data(trace, storage, source)


def _outermost(x: Any) -> Tensor | None:
    """Return the real tensor that `x` is or stands for a part of, or None if a trace made it."""
    while isinstance(x, Tracer):
        x = x.traced_view.storage.origin
    return x


def _has_aliases(trace: Trace, x: Tensor) -> bool:
    tracers = (y for level in trace.lineage() for y in level.live_tracers())
    chain = [x]  # `x`, and the tensors that it stands for in the traces around
    while isinstance(last := chain[-1], Tracer) and last.traced_view.storage.origin is not None:
        if (argument := argument_of(last)) is None:
            return True  # it is a row or a view
        chain.append(argument)
    if not isinstance(chain[-1], Tracer) and _torch.has_other_users(chain[-1]):
        return True
    return any(all(y is not z for z in chain) and shares_memory(x, y) for y in tracers)


@overrides(Tensor.requires_grad_, _Tensor.requires_grad.__set__)
def _set_requires_grad(trace: Trace, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Detect unfreezing a tensor that was used already. A graph's input has only one such flag."""
    if isinstance(x, Tracer) and not x.is_leaf and argument_of(x) is not None:
        # Its history is only the link to the caller's tensor, which may be a leaf.
        (flag,) = (*args, *kwargs.values()) or (True,)
        return x if flag else _detach_in_place(trace, Tensor.detach_, x)
    before = x.requires_grad
    result = func(x, *args, **kwargs)
    if x.requires_grad != before and not isinstance(x, Tracer):
        gradients.note_requires_grad(trace, x)
    return result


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
    if subclasses.is_wrapper(x):
        return func(x, memo)
    kind, attributes = subclasses.class_of(x) or (Tensor, {})
    kind = Parameter if kind is Tensor and isinstance(x, Parameter) else kind
    with Recording(trace):
        made = memo[id(x)] = Tensor.detach(x).clone().requires_grad_(x.requires_grad)
        if x.is_leaf and x.grad is not None:
            made.grad = x.grad.detach().clone()
        change_class(made, kind)
        _torch.set_attributes(made, copy.deepcopy(attributes, memo))
    return made


@overrides(Tensor.storage_offset)
def _storage_offset(trace: Trace, func: Any, x: Tensor) -> int:
    reader = sys._getframe(2).f_globals  # the caller of the mode's handler
    if not reader.get("__name__", "").startswith("plait."):
        for level in trace.lineage():
            level.findings.has_read_offset = level.findings.depends_on_offsets = True
    return for_python(func(x))


@overrides(Tensor.as_strided, Tensor.as_strided_, torch.as_strided, torch.as_strided_copy)
def _as_strided(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Warn of a fixed offset into an example. A loop would count it from the start of the batch."""
    x = args[0] if args else kwargs["input"]
    is_fixed = (*args[3:], kwargs.get("storage_offset"))[0] is not None
    for level in trace.lineage() if is_fixed else ():
        level.findings.depends_on_offsets = True
    while is_fixed and isinstance(x, Tracer):
        storage = x.traced_view.storage
        home, x = storage.trace, storage.origin
        is_row = any(y.is_batched and y.view.storage is storage for y in home.bindings.operands)
        if is_row and not home.findings.has_read_offset:
            problem = (
                "vmap: as_strided applies this storage_offset within each example. "
                "In a loop, all examples would read the same memory."
            )
            warn_once(problem, "Add x.storage_offset() to the offset.", user_source())
            break
    return func(*args, **kwargs)


@overrides(Tensor.tolist, Tensor.__format__)
def _read_values(trace: Trace, func: Any, x: Tensor, *args: Any) -> Any:
    """Concretize `x`. Formatting it without a format spec only prints it, so needs no guard."""
    if func is Tensor.__format__ and (x.ndim or not args[0]):
        rows = evaluate(trace, x)
        if rows.levels or x.ndim:
            return _repr(trace, Tensor.__repr__, x)
    value = concretize(trace, x)
    with untraced():
        return func(value, *args)


@overrides(Tensor.numpy, Tensor.__array__)
def _read_array(trace: Trace, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if has_local_fallback():
        raise NeedsRealTensors("NumPy")
    value = concretize(trace, x)
    with untraced():
        # As in eager code, `numpy()` refuses a tensor whose gradient it would drop.
        value = value.detach().requires_grad_(x.requires_grad and torch.is_grad_enabled())
        array = func(value, *args, **kwargs)
    # With a conversion or `copy=True`, eager code makes a copy too.
    if isinstance(array.base, Tensor) and x.is_cpu:
        with untraced():
            shared_memory.link_array(trace, trace.view_of(x).storage, array)
    return array


@overrides(Tensor.data_ptr, Tensor.__dlpack__, Tensor.untyped_storage, Tensor.storage)
@overrides(Tensor.__reduce_ex__, Tensor.share_memory_)
def _data_pointer(trace: Trace, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    raise NeedsRealTensors(func.__name__)


@overrides(Tensor.__repr__)
def _repr(trace: Trace, func: Any, x: Tensor, **kwargs: Any) -> str:
    """Print the values of all active examples, inside one `mapped(...)` for each `vmap`."""
    note_formatting(trace)
    rows = evaluate(trace, x)
    with untraced():
        text = func(rows.tensor if isinstance(x, Tracer) else x, **kwargs)
    return "mapped(" * len(rows.levels) + text + ")" * len(rows.levels)


def _is_scalar_index(index: Any) -> bool:
    """Return whether `index` is an integer tensor with no axes."""
    is_scalar = isinstance(index, Tensor) and index.ndim == 0
    return is_scalar and index.dtype in (torch.int64, torch.int32, torch.int16, torch.int8)


def _has_scalar_indices(index: Any) -> bool:
    """Return whether `index` has scalar tensors, and otherwise only basic indices.

    PyTorch would read their values. Beside other index tensors they are left to PyTorch, since
    treating them as index tensors would move the result's axes.
    """
    items = index if isinstance(index, tuple) else (index,)
    rest = [i for i in items if not (i is None or i is ... or type(i) in (int, slice))]
    return bool(rest) and all(map(_is_scalar_index, rest))


def _indexed_axes_first(
    trace: Trace, x: Tensor, items: tuple[Any, ...]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Apply the basic indices to `x`, and move the axes that scalar tensors index to the front.

    Returns that view, and the scalar tensors as index tensors of length 1.
    """
    basic = tuple(slice(None) if _is_scalar_index(item) else item for item in items)
    view = Tensor.__getitem__(x, basic)  # past any `__getitem__` of a subclass, which has run
    kept = [item for item in items if type(item) is not int]
    ellipsis = next((i for i, item in enumerate(kept) if item is ...), len(kept))
    axes = [i if i < ellipsis else i - len(kept) for i, k in enumerate(kept) if _is_scalar_index(k)]
    scalars = [item for item in kept if _is_scalar_index(item)]  # eager code reads them anywhere
    positions = tuple((i if i.is_cpu else i.to(x.device)).long()[None] for i in scalars)
    view = view.movedim(axes, list(range(len(axes))))
    # Eager code reads these indices, so a bad one is no device-side assert. A definition stands for
    # a kernel, which does not read them.
    if not (x.is_cpu or trace.options.is_definition):
        for position, length in zip(positions, trace.view_of(view).layout.type.shape):
            trace.emit(CheckBounds(length, waits=True), (trace.read(position),))
    return view, positions


def _with_bounds_read(trace: Trace, index: Any) -> Any:
    """Replace the tensors that bound a slice with numbers. Python's own conversion fixes them."""
    if type(index) is tuple:
        return tuple([_with_bounds_read(trace, item) for item in index])
    if type(index) is not slice:
        return index
    bounds = index.start, index.stop
    start, stop = (read_number(trace, n) if _is_scalar_index(n) else n for n in bounds)
    return slice(start, stop, index.step)


def _without_sizes(x: Tensor, index: Any) -> tuple[Tensor, Any]:
    """Apply the symbolic ints in an index, which PyTorch would fix. Return a view, and the rest."""
    items = index if type(index) is tuple else (index,)
    sizes = [i for i, item in enumerate(items) if isinstance(item, torch.SymInt)]
    widths = [*map(_axes_indexed, items)] if sizes else []
    if not sizes or None in widths or sum(widths) > x.ndim or subclasses.class_of(x):
        return x, index
    ellipses = [i for i, item in enumerate(items) if item is ...]
    if len(ellipses) > 1 or any(map(_is_scalar_index, items)):
        return x, index
    for i in ellipses:
        widths[i] = x.ndim - sum(widths)
    for i in reversed(sizes):
        x = x.select(sum(widths[:i]), items[i])
    return x, tuple([item for i, item in enumerate(items) if i not in sizes])


def _axes_indexed(item: Any) -> Any:
    """Return how many axes an item of an index takes, with 0 for `...`, or None if unusual."""
    if isinstance(item, Tensor):
        return item.ndim if item.dtype in (torch.bool, torch.uint8) else 1
    if item is None or item is ...:
        return 0
    return 1 if type(item) in (int, slice) or isinstance(item, torch.SymInt) else None


@overrides(Tensor.__getitem__)
def get_item(trace: Trace, func: Any, x: Tensor, index: Any) -> Tensor:
    if trace.shapes is not None:
        x, index = _without_sizes(x, _with_bounds_read(trace, index))
    if not _has_scalar_indices(index) or subclasses.is_wrapper(x):
        return func(x, _as_tensors(index))
    items = index if isinstance(index, tuple) else (index,)
    view, positions = _indexed_axes_first(trace, x, items)
    result: Any = view[positions][0]
    gathered = result.traced_view
    storage = IndexedCopy(gathered, trace.view_of(view).storage, (x, *items))
    result.traced_view = View(storage, (), gathered.layout, 0, storage.value)
    return result


@overrides(Tensor.__setitem__)
def set_item(trace: Trace, func: Any, x: Tensor, index: Any, new: Any) -> None:
    if (source := masks.selected_from(trace, new, index)) is not None and _is_like(source, x):
        mask = index.reshape(*index.shape, *[1] * (x.ndim - index.ndim))
        return func(x, ..., torch.where(mask, source, x))
    if trace.shapes is not None:
        x, index = _without_sizes(x, _with_bounds_read(trace, index))
    if not _has_scalar_indices(index) or subclasses.is_wrapper(x):
        return func(x, _as_tensors(index), new)
    items = index if isinstance(index, tuple) else (index,)
    view, positions = _indexed_axes_first(trace, x, items)
    if isinstance(new, Tracer):
        note_stored_back(new.traced_view.storage, (x, *items))
    view[positions] = new.to(x.device, x.dtype) if isinstance(new, Tensor) else new


def _is_like(a: Tensor, b: Tensor) -> bool:
    are_plain = subclasses.class_of(a) is None and subclasses.class_of(b) is None
    return are_plain and (a.dtype, a.device) == (b.dtype, b.device) and a.shape == b.shape


def _holds_tensor(data: Any) -> bool:
    """Return whether `data` is or holds a tensor, or a symbolic size, which may become one."""
    if isinstance(data, list | tuple):
        return any(map(_holds_tensor, data))
    return isinstance(data, Tensor) or type(data) in SYMBOLIC_TYPES


def _as_tensors(index: Any) -> Any:
    """Stack the lists of tensors in an index, which PyTorch would read from their memory."""
    if not isinstance(index, tuple):
        return index
    return tuple(_stacked(i) if type(i) is list and _holds_tensor(i) else i for i in index)


def _stacked(data: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Return `torch.tensor(data)` for nested lists that hold tensors, without reading values."""
    if isinstance(data, Tensor):
        return subclasses.plain(data).detach()
    if type(data) in SYMBOLIC_TYPES:
        is_int = isinstance(data, torch.SymInt)
        exact = torch.scalar_tensor(data, dtype=torch.int64 if is_int else torch.float64)
        return exact.to(dtype or (exact.dtype if is_int else torch.get_default_dtype()))
    if not _holds_tensor(data):
        return torch.tensor(data, dtype=dtype)
    # PyTorch reads each tensor in a list as one number.
    items = [subclasses.plain(x).reshape(()) if isinstance(x, Tensor) else x for x in data]
    parts = [_stacked(item, dtype) for item in items]
    device = next((part.device for part in parts if part.device.type != "cpu"), "cpu")
    return torch.stack([part.to(device) for part in parts])


@overrides(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
def from_data(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    at = int(func is Tensor.new_tensor)
    if len(args) > at and isinstance(args[at], np.ndarray):
        trace.guard_state(args[at])
    if len(args) > at and not isinstance(args[at], Tensor) and _holds_tensor(args[at]):
        dtype = kwargs.get("dtype", args[0].dtype if at else None)
        device = kwargs.get("device", args[0].device if at else None)
        device = _torch.default_device() or "cpu" if device is None else device
        result = _stacked(args[at], dtype).to(device, dtype)
        return result.requires_grad_(kwargs.get("requires_grad", False))
    return func(*args, **kwargs)
