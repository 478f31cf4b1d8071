"""The symbolic layouts of a trace's operands."""

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from plait import _torch
from plait.ir.exported_sizes import active_env
from plait.ir.sizes import ShapeEnv, fixed, hint, is_symbolic, unwrap
from plait.ir.substitution import env_of, map_numbers
from plait.tracing.core.symints import SYMBOLIC_TYPES
from plait.tracing.core.tracer import Layout, Tracer

# The attribute that marks an error which a kernel raised for the bound sizes.
RAISED_FOR_REAL_SIZES = "_plait_raised_for_real_sizes"


class IntegerHistory:
    """What a function's traces have shown of the integer that one line reads from a tensor."""

    def __init__(self) -> None:
        self.has_varied = False
        self._first: int | None = None  # the first value that a trace guarded
        self._symbols: deque[Any] = deque(maxlen=2)  # one trace may fix its symbol by chance

    @property
    def may_be_size(self) -> bool:
        """Whether a trace has needed the value, and a symbol for it might save later ones."""
        return self._first is not None and (len(self._symbols) < 2 or self.has_had_symbol)

    @property
    def has_had_symbol(self) -> bool:
        return any(map(is_symbolic, self._symbols))

    def note(self, value: int) -> None:
        self._first = value if self._first is None else self._first
        self.has_varied |= value != self._first

    def note_symbol(self, symbol: Any) -> None:
        self._symbols.append(symbol)


class SymbolicShapes:
    """The symbols of an outermost trace and of those inside it, and which operands have them."""

    def __init__(
        self,
        env: ShapeEnv | None = None,
        *,
        counts: dict[Hashable, int | None] | None = None,
        counts_vary: bool = False,
    ) -> None:
        self.env = env or ShapeEnv()
        # The sizes that the data decided in the function's earlier traces, with None for those that
        # have changed. Without this record, none of them gets a symbol.
        self.counts = counts
        self._counts_vary = counts_vary  # whether they get one before they have changed
        self.integers: dict[Hashable, IntegerHistory] = {}  # see `aten.integers`
        self.integer_sizes: list[Any] = []  # those of them that this trace takes as sizes
        self.len_callers: dict[int, dict[str, Any]] = {}  # see `lengths`
        self._is_fixed = False
        self._visits: Counter[Hashable] = Counter()

    @property
    def may_have_symbols(self) -> bool:
        """Whether there are symbols, or an earlier trace read a number that may yet get one."""
        is_expected = self.counts or any(x.may_be_size for x in self.integers.values())
        return not self._is_fixed and bool(self.env.symbols or is_expected)

    @property
    def has_integer_sizes(self) -> bool:
        """Whether an integer from a tensor is a size, other than a symbol that has been fixed."""
        return any(type(n) is int or is_symbolic(n) for n in self.integer_sizes)

    def layout_of(self, tensor: Tensor, position: int | None) -> Layout:
        """Return the layout in the traces of a real tensor, with its position if an argument."""
        return Layout.of(tensor)

    def may_explain(self, error: Exception) -> bool:
        """Return whether a trace that raised `error` might succeed with fixed sizes."""
        if self._is_fixed or not self.env.symbols or hasattr(error, RAISED_FOR_REAL_SIZES):
            return False
        return isinstance(error, TypeError | AssertionError) or not _torch.is_users_raise(error)

    def fix(self, error: Exception | None = None) -> None:
        """Make every size fixed, for another attempt at the trace that raised `error`."""
        self.counts, self._is_fixed = None, True
        for index in range(len(self.env.symbols)):
            self.env.fix(index)

    def visit(self, line: Hashable) -> Hashable:
        """Return a key for this run of a line, which the same run has in other traces."""
        self._visits[line] += 1
        return line, self._visits[line]

    def has_varied(self, line: Hashable, count: int) -> bool:
        """Record a size that the data decided at this line. Return whether it needs a symbol."""
        assert self.counts is not None
        key = self.visit(line)
        if self.counts.setdefault(key, count) != count:
            self.counts[key] = None
        return self._counts_vary or self.counts[key] is None


def exported_shapes() -> SymbolicShapes | None:
    """Return the symbols for an outermost trace, if `torch.export` or `make_fx` provides them."""
    env = active_env()
    return None if env is None else SymbolicShapes(env)


def with_fixed_sizes(x: Any) -> Any:
    """Return a symbolic size as a number, or a view of a tracer that has no symbolic sizes.

    This guards that they keep their values. Anything else is returned as it is.
    """
    if not isinstance(x, Tracer):
        return fixed(unwrap(x)) if type(x) in SYMBOLIC_TYPES else x
    view = x.traced_view
    if env_of((view.layout, view.offset)) is None:
        return x
    layout, _ = map_numbers((view.layout, view.offset), fixed)
    return x.view(layout.type.shape)


def with_shape(layout: Layout, shape: Sequence[Any]) -> Layout:
    """Return a real layout with the symbolic `shape` that it has in this call."""
    strides, type = symbolic_strides(shape, layout.strides), layout.type.with_shape(shape)
    if None in strides:
        return Layout.contiguous(type)
    return layout._replace(type=type, strides=tuple(strides))


def symbolic_strides(shape: Sequence[Any], strides: Sequence[int]) -> list[Any]:
    """Return real `strides` as products of the sizes in `shape`, with None where one is none."""
    found: list[Any] = [None] * len(shape)
    known: dict[int, Any] = {0: 0, 1: 1}
    for dim in sorted(range(len(shape)), key=lambda dim: (strides[dim], shape[dim] == 1)):
        stride = found[dim] = known.get(strides[dim])
        if stride is not None and hint(shape[dim]) > 1:
            known[strides[dim] * hint(shape[dim])] = stride * shape[dim]
        elif stride is None and hint(shape[dim]) <= 1:
            found[dim] = strides[dim]  # it addresses nothing
    return found
