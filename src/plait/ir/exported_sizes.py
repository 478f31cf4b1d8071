"""Symbolic sizes that stand for PyTorch's, under `torch.export` and symbolic `make_fx`.

Each of PyTorch's symbols gets one of ours, bound to its value in the example inputs, so tracing and
the passes work as they do under `compile`. The user's code sees only PyTorch's symbols, also in the
shapes of tracers. While a graph runs, and PyTorch records it, ours are bound to PyTorch's.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from plait._torch import symbols
from plait.ir.sizes import SMALLEST, Dim, ShapeEnv, code_of, compiled, resolved, symbols_in
from plait.ir.source import located

# The value that tracing assumes for a size that the data decides. They all get the same, so that an
# operator can require two of them to be equal. It is a prime that a fixed size is unlikely to be.
_ASSUMED_COUNT = 47


class ExportedEnv(ShapeEnv):
    """Our symbols for those of one of PyTorch's `ShapeEnv`s, which gets the guards on them."""

    is_exported = True

    def __init__(self, theirs: Any) -> None:
        super().__init__()
        self._theirs = theirs
        self._outer: list[Any] = []  # PyTorch's symbol for each of ours
        self._indices: dict[Hashable, int] = {}  # by the name of PyTorch's symbol
        self.unbound: set[int] = set()  # the counts that no graph has computed yet

    def number_for(self, theirs: Any) -> Any:
        """Return a `torch.SymInt` or `torch.SymFloat` in our symbols."""
        return resolved(symbols.evaluate(theirs, self._symbol_for))

    def _symbol_for(self, theirs: torch.SymInt) -> Any:
        if (name := symbols.name_of(theirs)) not in self._indices:
            value = symbols.example_value(theirs)
            if value is not None and value < SMALLEST:
                return int(theirs)
            self._indices[name] = len(self.symbols)
            self._outer.append(theirs)
            self.symbol(value or _ASSUMED_COUNT, is_from_data=value is None)
        return self.symbols[self._indices[name]]

    def new_count(self) -> Dim:
        """Return a symbol for a size that a graph will compute, and give to `bind_count`."""
        self.unbound.add(len(self.symbols))
        return self._symbol_for(symbols.placeholder_size(self._theirs))

    def unbound_index(self, size: Any) -> int | None:
        """Return the index of `size`, if it is a symbol that still needs `bind_count`."""
        return next((i for i in self.unbound if code_of(size) == f"s[{i}]"), None)

    def bind_count(self, index: int, size: Any, least: int = 0) -> None:
        """Bind a symbol of `new_count` to PyTorch's symbol for that size, which is >= `least`."""
        symbols.require(size >= least)
        self._outer[index] = self.bound.values[index] = size
        if isinstance(size, torch.SymInt):
            self._indices[symbols.name_of(size)] = index
        self.unbound.remove(index)
        for guard in [*self.guards]:
            if index in symbols_in(guard):
                self._hand_over(guard)

    def shown(self, number: Any) -> Any:
        return number.at(self._outer) if symbols.active_shape_env() is not None else None

    def decide(self, condition: str) -> bool:
        with self.building():
            return super().decide(condition)

    def _guard(self, condition: str) -> None:
        if condition in self.guards:
            return
        used = symbols_in(condition)
        if condition.startswith("eq(") and len(used) == 1 and used <= self.from_data:
            problem = "make_fx or torch.export: this needs a fixed size, but the data decides it."
            raise RuntimeError(located(problem, "Keep the size fixed, with torch.where."))
        super()._guard(condition)
        self._hand_over(condition)

    def _hand_over(self, guard: str) -> None:
        """Make PyTorch guard what we do, unless it is only that sizes differ or are not 0 or 1.

        Our ops broadcast explicitly, so the graph holds for those sizes too.
        """
        used = symbols_in(guard)
        is_trivial = guard.startswith("not eq(") or guard == f"s[{min(used)}] >= {SMALLEST}"
        if not is_trivial and self.unbound.isdisjoint(used):
            holds = compiled(guard.removeprefix("not "))(self._outer)
            symbols.require(torch.sym_not(holds) if guard.startswith("not ") else holds)

    def building(self) -> contextlib.AbstractContextManager[None]:
        """Return a context for passes, in which the symbols have their values in the example."""
        return self.bound_to(self._first)

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """Return a context for running a graph, in which the symbols are bound to PyTorch's."""
        # The body of a control-flow operator is given its own copies of PyTorch's symbols.
        is_nested = any(isinstance(n, torch.SymInt) for n in self.bound.values)
        return contextlib.nullcontext() if is_nested else self.bound_to(self._outer.copy())

    @contextlib.contextmanager
    def bound_to(self, values: list[Any]) -> Iterator[None]:
        """Run a block with the symbols bound to `values`."""
        before, self.bound.values = self.bound.values, values
        try:
            yield
        finally:
            self.bound.values = before


_env_for = functools.lru_cache(maxsize=8)(ExportedEnv)


def active_env() -> ExportedEnv | None:
    """Return the owner of our symbols, if fake tensors are in use and may have symbolic sizes."""
    theirs = symbols.active_shape_env()
    return None if theirs is None else _env_for(theirs)


def _adopt(number: Any) -> Any:
    theirs = symbols.shape_env_of(number)
    return number if theirs is None else _env_for(theirs).number_for(number)


ShapeEnv.adopt = staticmethod(_adopt)
