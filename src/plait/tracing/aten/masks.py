"""Sizes that the data decides, such as the length of `x[mask]`.

Under `compile`, such a size is guarded like any value that Python reads. Once it has been seen to
change it gets a symbol, which the graph binds as it runs.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Node, Value, user_source
from plait.ir.exported_sizes import ExportedEnv
from plait.ir.sizes import SMALLEST, is_symbolic
from plait.ops import pointwise as p
from plait.ops.checks import Guard
from plait.ops.sizes import BindSize
from plait.tracing.core.modes import Recording, untraced
from plait.tracing.core.symints import for_torch
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Layout, Storage, Tracer, View
from plait.tracing.execute.concretization import evaluate

_NODES_SEARCHED = 32  # for the operators that made a mask


def _runs_once(trace: Trace) -> bool:
    """Return False in the body of a branch or a loop, which may not run, or may run many times."""
    return not any(level.options.control_flow for level in trace.lineage())


def value_to_bind(trace: Trace, count: Tensor) -> int | None:
    """Return the value of an integer in this call, or None if no symbol can stand for it here."""
    shapes = trace.shapes
    if shapes is None or shapes.counts is None or not _runs_once(trace) or _torch.is_making_fx():
        return None
    found = evaluate(trace, count)
    with untraced():
        return None if found.levels else int(found.tensor)  # it may differ between examples


class DataSize:
    """A size that is the value of `count`. It enters the graph only when it is `used`.

    If it `must_vary`, it gets a symbol without waiting for a second value.
    """

    def __init__(self, trace: Trace, count: Tensor, *, must_vary: bool = False) -> None:
        self.selections: weakref.WeakSet[Selection] = weakref.WeakSet()
        self._trace, self._count = trace, trace.view_of(count).read()
        self._index: int | None = None
        self._is_used = False
        self.size: Any
        shapes = trace.shapes
        if shapes and isinstance(shapes.env, ExportedEnv) and _runs_once(trace):
            self._index, self.size = len(shapes.env.symbols), shapes.env.new_count()
            return
        self.size = value_to_bind(trace, count)
        if shapes is None or self.size is None:
            self.size, self._is_used = int(count), True
        elif (must_vary or shapes.has_varied(user_source(), self.size)) and self.size >= SMALLEST:
            self._index = len(shapes.env.symbols)
            self.size = shapes.env.symbol(self.size, is_from_data=True)

    def used(self) -> Any:
        """Return the size as PyTorch takes it, and make later calls bind it or check it."""
        trace = self._trace
        if not self._is_used:
            self._is_used = True
            self._settle_earlier_sizes()
            for level in trace.lineage():
                level.findings.has_guards = True
            with trace:
                if self._index is None:
                    Guard().emit(p.eq(self._count, self.size))
                else:
                    BindSize(self._index, self.size, self.size.env).emit(self._count)
        return for_torch(self.size)

    def _settle_earlier_sizes(self) -> None:
        """Use or forget each earlier size, since a graph must bind its symbols in their order."""
        for level in reversed([*self._trace.lineage()]):
            for mask, other in [*level.findings.mask_sizes.items()]:
                if (
                    other._is_used
                    or None in (other._index, self._index)
                    or other._index > self._index
                ):
                    continue
                if other.selections:
                    other.used()
                else:
                    del level.findings.mask_sizes[mask]


def size_from(count: Tensor) -> Any:
    """Return the value of a traced integer with no axes, for use as a size."""
    with Recording(trace := count.traced_view.storage.trace):  # type: ignore[attr-defined]
        return DataSize(trace, count).used()


def true_count(trace: Trace, mask: Tensor) -> DataSize:
    """Return how many elements of `mask` are not zero. One mask always gets the same symbol."""
    value, known = trace.view_of(mask).read(), trace.findings.mask_sizes
    if value not in known:
        with Recording(trace):
            known[value] = DataSize(
                trace, (mask != 0).sum(), must_vary=is_symbolic(value.type.size)
            )
    return known[value]


class Selection(Storage):
    """The storage of `x[mask]`, which is computed only if it is read.

    So `y[mask] = x[mask]` can be a `where`, which needs no size and fuses.
    """

    __slots__ = ("_compute", "_value", "mask", "source", "source_value")

    def __init__(self, trace: Trace, layout: Layout, x: Tensor, mask: Tensor, compute: Any) -> None:
        super().__init__(trace, None, layout)  # type: ignore[arg-type]
        self._compute: Callable[[], Value] | None = compute
        self.source: Tensor | None = x
        self.source_value, self.mask = trace.view_of(x).read(), trace.view_of(mask).read()

    @property
    def value(self) -> Value:
        if (compute := self._compute) is not None:
            self._compute = self.source = None
            self._value = compute()
        return self._value

    @value.setter
    def value(self, new: Value) -> None:
        self._compute, self._value, self.source = None, new, None


def is_leading_mask(x: Tensor, index: Any) -> bool:
    """Return whether `index` is a Boolean mask of the first axes of `x`, which is dense."""
    if not isinstance(index, Tensor) or index.dtype != torch.bool or x.layout != torch.strided:
        return False
    return index.ndim > 0 and index.device == x.device and index.shape == x.shape[: index.ndim]


def select(trace: Trace, x: Tensor, mask: Tensor) -> Tensor:
    """Trace `x[mask]`, for a Boolean mask of the first axes of `x`."""
    count, source = true_count(trace, mask), user_source()
    operands = [(trace.read(y), trace.view_of(y).layout) for y in (x, mask)]

    def compute() -> Value:
        line, trace.source = trace.source, source
        with Recording(trace), torch.no_grad():
            table, chosen = [trace.wrap(*operand) for operand in operands]
            picked = table[torch.nonzero_static(chosen, size=count.used()).unbind(1)]
        trace.source = line
        return trace.view_of(picked).read()

    type = operands[0][1].type
    layout = Layout.contiguous(type.with_shape((count.size, *type.shape[mask.ndim :])))
    count.selections.add(storage := Selection(trace, layout, x, mask, compute))
    return Tracer.of(View.unread(storage))


def selected_from(trace: Trace, selection: Any, mask: Any) -> Tensor | None:
    """Return `x` if `selection` is `x[mask]`, and neither has been touched since. Else None."""
    if not (isinstance(selection, Tracer) and isinstance(mask, Tensor)):
        return None
    storage = selection.traced_view.storage
    if not isinstance(storage, Selection) or storage.trace is not trace or storage.source is None:
        return None
    x = storage.source
    if selection.requires_grad != (x.requires_grad and torch.is_grad_enabled()):
        return None
    is_same = _are_equal(trace.nodes[-_NODES_SEARCHED:], storage.mask, trace.view_of(mask).read())
    return x if is_same and trace.view_of(x).read() is storage.source_value else None


def _are_equal(nodes: Sequence[Node], a: Value, b: Value) -> bool:
    """Return whether two values are one, or are made alike by `nodes`, as `~m` and `~m` are."""
    if a is b:
        return True
    first, second = (next((n for n in nodes if n.outputs == (x,)), None) for x in (a, b))
    if first is None or second is None or first.op != second.op:
        return False
    return all(_are_equal(nodes, *pair) for pair in zip(first.inputs, second.inputs))
