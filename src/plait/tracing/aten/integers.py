"""Integers that Python or C++ reads from a tensor and uses as sizes, as in `batch.max().item()`.

Such a value is guarded like any other. Once it has been seen to change it gets a symbol, as the
length of `x[mask]` does, unless the code keeps fixing that symbol anyway.
"""

from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait._torch import subclasses
from plait.ir import user_source
from plait.ir.sizes import SMALLEST
from plait.tracing.aten.masks import DataSize, value_to_bind
from plait.tracing.core.modes import Recording, handles, is_recording_operators, untraced
from plait.tracing.core.shapes import IntegerHistory
from plait.tracing.core.symints import for_python
from plait.tracing.core.trace import Trace
from plait.tracing.execute.concretization import concretize

_READ = "_local_scalar_dense.default"
_COUNTS = (torch.int64, torch.int32)


class IntegerRead:
    """One read of the number in `x`, which is a tensor with one element."""

    def __init__(self, trace: Trace, x: Tensor) -> None:
        self._trace, self._x = trace, x
        shapes = trace.shapes
        if shapes is None or shapes.counts is None or x.dtype not in _COUNTS:
            self._history = IntegerHistory()
        else:
            key = shapes.visit((IntegerRead, user_source()))
            self._history = shapes.integers.setdefault(key, IntegerHistory())
        self.note = self._history.note  # for whoever guards the number

    def as_size(self) -> Any:
        """Return the number as a symbolic size, or None if it should not be one."""
        trace, history, x = self._trace, self._history, self._x
        self._x = None  # type: ignore[assignment]  # the tracer must not outlive its trace
        if not history.may_be_size or (value := value_to_bind(trace, x)) is None:
            return None
        history.note(value)
        if not history.has_varied or (value < SMALLEST and not history.has_had_symbol):
            return None
        with Recording(trace):
            count = DataSize(trace, x.reshape(()), must_vary=True)
        trace.shapes.integer_sizes.append(count.size)  # type: ignore[union-attr]
        if value >= SMALLEST:
            history.note_symbol(count.size)
        return count.used()


def read_number(trace: Trace, x: Tensor) -> Any:
    """Return the number in `x`, either guarded or as a `torch.SymInt`."""
    read = IntegerRead(trace, x)
    if (size := read.as_size()) is not None:
        return size
    value = concretize(trace, x)
    with untraced():
        number: Any = value.item()
    read.note(number)
    return number


def read_int(x: Tensor) -> Any:
    """Like `int(x)`, but the result may be a symbolic size."""
    is_plain = subclasses.is_plain_class(type(x)) and x.layout is torch.strided and not x.is_meta
    if not is_plain or x.dtype not in _COUNTS or x.numel() != 1 or not is_recording_operators():
        return int(x)
    return for_python(_torch.aten_operator(_READ)(x))


handles(_READ)(lambda trace, op, args, kwargs: read_number(trace, *args))
