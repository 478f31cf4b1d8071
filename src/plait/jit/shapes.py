"""Choosing which sizes of a compiled function's arguments are symbolic, and binding them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Type
from plait.ir.sizes import SMALLEST, compiled, resolved, tuple_code, unwrap
from plait.ir.substitution import map_numbers
from plait.tracing.core.shapes import IntegerHistory, SymbolicShapes, symbolic_strides
from plait.tracing.core.trace import tracing
from plait.tracing.core.tracer import Layout

# For each tensor: its shape, dtype, device, `requires_grad` and strides.
Metadata = tuple[tuple[Any, ...], ...]
_MOST_FAMILIES = 64
_STRIDES = -1  # stands for an axis, in the record of what has changed


class SizeHistory:
    """The sizes that a compiled function has been called with. Those that changed are symbolic."""

    def __init__(self, dynamic: bool | None) -> None:
        self.dynamic = dynamic
        # By the arguments' ranks and dtypes: the first metadata, and each tensor's changing axes.
        self._seen: dict[Hashable, tuple[Metadata, list[set[int]]]] = {}
        self.counts: dict[Hashable, int | None] = {}  # see `SymbolicShapes.counts`
        self.integers: dict[Hashable, IntegerHistory] = {}
        self.len_callers: dict[int, dict[str, Any]] = {}  # see `core.lengths`
        self.refusal: str | None = None  # why the function cannot be traced with symbolic sizes

    def generalised(self, metadata: Metadata) -> Metadata:
        """Record a call. Return its metadata, with None for each symbolic size and its strides."""
        if (outer := tracing.trace) is not None:  # the symbols, if any, are the outer trace's
            return metadata if outer.shapes is None else tuple(map(_hashable, metadata))
        if self.dynamic is False or self.refusal:
            return metadata
        if metadata and _is_carrier(last := metadata[-1]):
            return *self.generalised(metadata[:-1]), ((None, 0), *last[1:-1], None)
        family = tuple([(len(x[0]), x[1]) for x in metadata])
        if family not in self._seen:
            if len(self._seen) >= _MOST_FAMILIES:
                self._seen.clear()
            axes = [set(range(len(x[0])) if self.dynamic else ()) for x in metadata]
            self._seen[family] = metadata, axes
        first, changing = self._seen[family]
        return tuple(map(_generalised, metadata, first, changing))

    def shapes(self, arguments: Sequence[Tensor], metadata: Metadata) -> "ArgumentShapes | None":
        """Return the symbols for a new trace, given the arguments and their metadata."""
        if self.dynamic is False or self.refusal or tracing.trace is not None:
            return None
        with _torch.without_torch_function():
            return ArgumentShapes(arguments, self.generalised(metadata), self)

    def note(self, shapes: "ArgumentShapes | None") -> None:
        """Record a trace that has succeeded."""
        if shapes is not None and shapes.error is not None:
            self.refusal = f"it takes no symbolic sizes ({shapes.error})"


def _is_carrier(metadata: tuple[Any, ...]) -> bool:
    """Return whether a tensor is there only to give a symbol to an int that has changed."""
    shape, dtype = metadata[:2]
    return dtype is torch.bool and len(shape) == 2 and shape[1] == 0 and shape[0] >= SMALLEST


def _hashable(metadata: tuple[Any, ...]) -> tuple[Any, ...]:
    shape, *kind, strides = metadata
    return tuple(map(unwrap, shape)), *kind, tuple(map(unwrap, strides))


def _generalised(new: tuple[Any, ...], first: tuple[Any, ...], changing: set[int]) -> Any:
    shape, *kind, strides = new
    if new != first:
        changing.update(dim for dim, (a, b) in enumerate(zip(shape, first[0])) if a != b)
        if strides != first[-1] and None in symbolic_strides(shape, strides):
            changing.add(_STRIDES)
    if not changing:
        return new
    sizes = [None if dim in changing and n >= SMALLEST else n for dim, n in enumerate(shape)]
    return tuple(sizes), *kind, None


class ArgumentShapes(SymbolicShapes):
    """The symbolic layouts of one trace's arguments. Equal sizes start with one symbol."""

    def __init__(
        self, arguments: Sequence[Tensor], metadata: Metadata, history: SizeHistory
    ) -> None:
        super().__init__(counts=history.counts, counts_vary=bool(history.dynamic))
        self.integers, self.len_callers = history.integers, history.len_callers
        self.error: str | None = None  # what a first attempt at the trace raised
        self._symbols: dict[Hashable, Any] = {}
        self._sources: list[str] = []  # for each symbol, its value in terms of the arguments `s`
        self.layouts: dict[int, Layout] = {}  # by position, for those that are not in the key
        for i, (x, (pattern, *_, strides)) in enumerate(zip(arguments, metadata)):
            if strides is None:
                self.layouts[i] = self._symbolic(i, Layout.of(x), pattern)
        found = [f"(*s[{i}].shape, *s[{i}].stride())" for i in self.layouts]
        wanted = [(*x.type.shape, *x.strides) for x in self.layouts.values()]
        self._read = compiled(f"([{', '.join(self._sources)}], [{', '.join(found)}])")
        rows = map(tuple_code, wanted)
        self._expected = compiled(f"[{', '.join(rows)}]")

    def _symbolic(self, position: int, layout: Layout, pattern: Sequence[int | None]) -> Layout:
        def symbol(key: Hashable, value: int, source: str) -> Any:
            if key not in self._symbols:
                self._symbols[key] = self.env.symbol(value)
                self._sources.append(f"s[{position}].{source}")
            return self._symbols[key]

        shape = [
            symbol(n, n, f"shape[{dim}]") if pattern[dim] is None else n
            for dim, n in enumerate(layout.type.shape)
        ]
        strides = symbolic_strides(shape, layout.strides)
        for dim, real in enumerate(layout.strides):
            if strides[dim] is None:
                strides[dim] = symbol(("stride", real), real, f"stride({dim})")
        return Layout(Type(tuple(shape), *layout.type[1:]), tuple(strides), *layout[2:])

    def layout_of(self, tensor: Tensor, position: int | None) -> Layout:
        if position is None or position not in self.layouts:
            return Layout.of(tensor)
        return map_numbers(self.layouts[position], resolved)

    def fix(self, error: Exception | None = None) -> None:
        super().fix()
        self.error = f"{type(error).__name__}: {error}".splitlines()[0] if error else None

    def bind(self, arguments: Sequence[Tensor]) -> bool:
        """Bind the symbols for a call with this trace's key, and return whether the guards hold.

        Nothing is bound if they do not.
        """
        with _torch.without_torch_function():  # a subclass may refuse to give its strides
            return self._bind(arguments)

    def _bind(self, arguments: Sequence[Tensor]) -> bool:
        values, found = self._read(arguments)
        env = self.env
        if found != self._expected(values) or not env.holds(values):
            return False
        env.bound.values = values + env.bound.values[len(values) :] if env.from_data else values
        return True

    def test(self, tensors: list[Tensor]) -> Callable[..., bool] | None:
        """Like `_torch.likeness_test`, for the arguments and any further tensors. It binds, too."""
        is_like = _torch.likeness_test(tensors, self.layouts)
        return is_like and (lambda *given: is_like(*given) and self._bind(given))

    def mismatch(self, arguments: Sequence[Tensor]) -> str | None:
        """Return why `bind` fails for these arguments, or None if it does not."""
        with _torch.without_torch_function():
            values, found = self._read(arguments)
        if found != self._expected(values):
            return "two sizes that were equal differ, or the strides have another form"
        return self.env.failure(values)
